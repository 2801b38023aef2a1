"""A row of the table of ops, and the inputs that rows are made of."""

import dataclasses
import zlib
from collections.abc import Callable

import numpy as np
import pytest

from tests.support import SELECTION


def with_all_tests(*batched):
    """`batched` for an op whose transforms compile so slowly that only TESTS=all runs them all."""
    return batched if SELECTION == "all" else None


def normal(*shape, scale=1.0):
    return lambda rng, dtype: (scale * rng.standard_normal(shape)).astype(dtype)


def uniform(*shape, low=0.05, high=0.95):
    return lambda rng, dtype: rng.uniform(low, high, shape).astype(dtype)


def tied(*shape):
    """Few distinct values, so that maxima tie."""
    return lambda rng, dtype: rng.integers(-3, 4, shape).astype(dtype)


def ids(*shape, low=0, high, sort=False):
    order = np.sort if sort else np.asarray
    return lambda rng, _: order(rng.integers(low, high, shape, np.int32))


def fixed(values):
    return lambda *_: np.asarray(values)


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    function: Callable
    oracle: Callable
    inputs: tuple
    # The arguments whose first axis is the batch. Giving it also opts in to the transform tests.
    batched: tuple[int, ...] | None = None
    takes_integers: bool = False
    slack: float = 1  # a factor on the error of float32 or float64 arithmetic
    rounds_inside: bool = False  # whether it rounds an intermediate result to the inputs' dtype
    linear_in: tuple[tuple[int, ...], ...] = ()  # each group of arguments that it is linear in
    keeps_weak_types: bool = False  # whether the oracle is a jnp function that takes them

    def is_multilinear(self):
        floats = {i for i, a in enumerate(self.arguments()) if a.dtype == np.float32}
        return floats == {i for group in self.linear_in for i in group}

    def tolerances(self, args):
        return dict(slack=self.slack, rounded_like=args if self.rounds_inside else ())

    def arguments(self, dtype=np.float32):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return [np.asarray(make(rng, dtype)) for make in self.inputs]


CASES = []


def case(name, function, oracle, *inputs, **options):
    CASES.append(Case(name, function, oracle, inputs, **options))


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=lambda case: case.name)
