"""Kernels that select: top-k, nearest neighbours, farthest points and sampling."""
