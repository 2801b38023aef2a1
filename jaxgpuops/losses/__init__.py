"""Losses: pointwise ones, cross-entropy, and cross-entropy fused with its linear layer."""
