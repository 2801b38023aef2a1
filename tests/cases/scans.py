"""Scans, against plain loops over time."""

from functools import partial

import jaxgpuops as jgo
from tests import scan_oracles as oracles
from tests.cases.table import case, ids, normal, uniform, with_all_tests


def flags(*shape):
    return lambda rng, _: rng.random(shape) < 0.25


case(
    "recurrence",
    lambda b, a, resets: jgo.linear_recurrence(a, b, axis=1, resets=resets),
    lambda b, a, resets: oracles.recurrence(a, b, None, resets, axis=1),
    normal(4, 3, 8),
    uniform(4, 3, 8),
    flags(4, 3, 1),
    batched=with_all_tests(0, 1, 2),
    linear_in=((0,),),
    rounds_inside=True,
)
case(
    "segment_cumsum",
    partial(jgo.segment_cumsum, num_segments=3),
    partial(oracles.cumsum, count=3),
    normal(12, 8, scale=3),
    ids(12, low=-1, high=4),
    takes_integers=True,
    linear_in=((0,),),
)
case(
    "selective_scan",
    lambda u, dt, A, B, C: jgo.selective_scan(u, dt, A, B, C),
    oracles.selective,
    normal(4, 2, 4),
    uniform(4, 2, 4),
    uniform(4, 8, low=-2, high=-0.1),
    normal(4, 2, 8),
    normal(4, 2, 8),
    batched=with_all_tests(0, 1, 3, 4),
)
