"""The table of ops. A row here gets every check in the `test_every_op_*` files."""

from tests.cases import (  # noqa: F401
    activations,
    graphs,
    heads,
    lattices,
    losses,
    norms,
    options,
    pooling,
    primitives,
    scans,
    segments,
    selection,
    tables,
)
from tests.cases.table import CASES, over

__all__ = ["CASES", "TRANSFORMED", "over"]

TRANSFORMED = [case for case in CASES if case.batched is not None]
