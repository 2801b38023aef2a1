"""The loop over chunks of rows, under every op that is fused with the linear layer before it."""
