"""The cross-entropy of logits, which `cross_entropy` and the language-model heads share."""
