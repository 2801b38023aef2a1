"""Every op on the benchmark's seeded random shapes and options, at a small size."""

import pytest

import jaxgpuops as jgo
from benchmarks.draws import draws
from tests.contenders import assert_contenders_are_right
from tests.support import SMALL_BLOCKS, on_both_backends, some


@on_both_backends
@pytest.mark.parametrize("draw", some(draws(1), 2), ids=lambda d: f"{d.number} {d.op}")
def test_a_random_case(draw, implementation):
    workload = draw.workload(times=3e-5, has_halves=False)
    tuning = SMALL_BLOCKS if draw.number % 3 == 0 else {}
    with jgo.use_implementation(implementation), jgo.extend.tuning(tuning):
        assert_contenders_are_right(workload, {"ours": workload.ours})
