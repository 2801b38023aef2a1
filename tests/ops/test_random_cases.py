"""Every op on the benchmark's seeded random shapes and options, at a small size."""

import pytest

import jaxgpuops as jgo
from benchmarks.random_cases import cases_of
from tests.contenders import assert_contenders_are_right
from tests.support import SMALL_BLOCKS, on_both_backends, some


@on_both_backends
@pytest.mark.parametrize("case", some(cases_of(1), 2), ids=lambda d: f"{d.number} {d.op}")
def test_a_random_case(case, implementation):
    workload = case.workload(times=3e-5, has_halves=False)
    tuning = SMALL_BLOCKS if case.number % 3 == 0 else {}
    with jgo.use_implementation(implementation), jgo.extend.tuning(tuning):
        assert_contenders_are_right(workload, {"ours": workload.ours})
