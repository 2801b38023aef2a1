"""Tensor primitives: arithmetic, sums, changes of shape, array creation and `matmul`."""
