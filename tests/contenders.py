"""Compares the contenders of a benchmark's workload with its right answer in float64."""

import jax
import numpy as np

from benchmarks import programs
from benchmarks.workloads import Floats
from tests.support import compiling_quickly


def tiny_inputs(workload):
    """In float32 whatever the workload's dtype, so that errors are small and nothing ties."""
    rng = np.random.default_rng(0)

    def make(spec):
        if not isinstance(spec, Floats):
            return spec.make()
        if spec.scale is None:
            return np.float32(rng.uniform(0.05, 0.95, spec.shape))
        return np.float32(spec.scale * rng.standard_normal(spec.shape))

    return [make(spec) for spec in programs.specs(workload)]


def assert_contenders_are_right(workload, contenders):
    arrays = tiny_inputs(workload)

    def all_of_them(*arrays):
        return {name: programs.both_passes(workload, f)(*arrays) for name, f in contenders.items()}

    results = jax.device_get(jax.jit(all_of_them)(*arrays))
    with jax.enable_x64(), jax.default_device(jax.devices("cpu")[0]), compiling_quickly(True):
        wide = [a.astype(np.float64) if a.dtype == np.float32 else a for a in arrays]
        right_answer = jax.jit(programs.both_passes(workload, workload.right_answer))
        expected = jax.device_get(right_answer(*wide))
    for name, found in results.items():
        for i, (got, want) in enumerate(zip(found, expected, strict=True)):
            if workload.updates:  # a small step would hide behind the table's own values
                got, want = got - wide[i], want - wide[i]
            size = np.abs(want[np.isfinite(want)]).max()
            allowed = 1e-3 if workload.updates else 1e-5
            np.testing.assert_allclose(got, want, rtol=0, atol=allowed * size, err_msg=name)
