"""The parts of `python -m benchmarks.campaign`."""
