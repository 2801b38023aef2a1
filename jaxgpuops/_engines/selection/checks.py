"""The checks of arguments that `jaxgpuops.nearest` and a collection's `nearest` share."""

from typing import Any

import jax

from jaxgpuops._core import arguments
from jaxgpuops._engines.segments.jobs import MOST_ROWS


def as_k(op: str, name: str, k: Any) -> int:
    """Returns a number of results as an int. Raises ValueError unless it is a positive integer."""
    if not arguments.is_integer(k, 1, MOST_ROWS):
        raise ValueError(f"{op}: {name}={k!r}. Pass an integer from 1 to {MOST_ROWS}.")
    return int(k)


def check_queries(op: str, queries: jax.Array, width: int, metric: str) -> None:
    """Raises ValueError unless `queries` fits points of `width` columns, and `metric` is known."""
    arguments.one_of(op, "metric", metric, ("l2", "dot"))
    if queries.ndim < 2 or queries.shape[-1] != width:
        raise ValueError(
            f"{op}: queries has shape {queries.shape}. Pass [..., queries, {width}], with the "
            "width of the points; for one query, `query[None]`."
        )
