"""Checks of an op, for `extend.check`, `python -m jaxgpuops` and the tests."""
