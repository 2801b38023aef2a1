"""One small call of each op, for `python -m jaxgpuops`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from jaxgpuops._ops.graph import functions
from jaxgpuops._ops.graph.structure import Graph


def _on_edges(function: Callable[..., Any], x: Any, senders: Any, receivers: Any) -> Any:
    return function(Graph.from_edges(senders, receivers, len(x)), x)


def samples() -> dict[str, tuple[Callable[..., Any], list[Any]]]:
    rng = np.random.default_rng(0)
    args = [rng.standard_normal((12, 2, 8), np.float32), *rng.integers(0, 12, (2, 40), np.int32)]
    found: dict[str, Callable[..., Any]] = {
        "graph_gather": functions.gather,
        "edge_dot": lambda graph, x: functions.edge_dot(graph, x, x),
        "edge_softmax": lambda graph, x: functions.edge_softmax(graph, functions.gather(graph, x)),
        "sort_edges": partial(functions.gather, end="receivers"),
        "attention": lambda graph, x: functions.attention(graph, x, x, x),
        "additive_attention": lambda graph, x: functions.additive_attention(
            graph, x[..., 0], x[..., 1], x
        ),
        "gatv2_attention": lambda graph, x: functions.gatv2_attention(graph, x, x, x[0]),
        "aggregate_var": partial(functions.aggregate, reduce="std"),
    }
    for name in ("sum", "mean", "max", "min"):
        found[f"aggregate_{name}"] = partial(functions.aggregate, reduce=name)
    return {name: (partial(_on_edges, function), args) for name, function in found.items()}
