"""The selection engine: each row's k best entries, and each query's k nearest points.

`top_k.py` and `nearest.py` have the ops. Their passes are written once, over a backend: the
reference `JNP`, `CPU`, or `KERNELS`, which has the same functions as Triton launches.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from jaxgpuops._engines import segments
from jaxgpuops._engines.selection import cpu, reference
from jaxgpuops.extend import LazyModule, declare_settings

declare_settings("select", "most", "direct", "turns", "block", "tile", "held", "ranked")
declare_settings("maxima", "tile", "warps")
declare_settings("order_chosen", "tile", "warps")
declare_settings("cuts", "chunk", "tile", "warps", "stages", "ways", "passes", "listed")
declare_settings("nearest", "bytes", "block", "few")
declare_settings("scores", "tile", "warps", "width")
declare_settings("slopes", "tile")
declare_settings("narrow", "queries", "tile", "warps", "unroll")
declare_settings("wide", "queries", "tile", "width", "warps", "stages", "steps")


class Backend(NamedTuple):
    """The functions that a pass calls, all in jnp or all in Triton. `reference.py` defines them."""

    top_k: Callable[..., Any]
    place: Callable[..., Any]
    nearest: Callable[..., Any]
    slopes: Callable[..., Any]
    segments: segments.jobs.Backend


JNP = Backend(reference.top_k, reference.place, reference.nearest, reference.slopes, segments.JNP)
CPU = JNP._replace(top_k=cpu.top_k, nearest=cpu.nearest, segments=segments.CPU)
_TOP_K = LazyModule("jaxgpuops._engines.selection.top_k_plans")
_NEAREST = LazyModule("jaxgpuops._engines.selection.nearest_plans")
KERNELS = Backend(_TOP_K.top_k, _TOP_K.place, _NEAREST.nearest, _NEAREST.slopes, segments.KERNELS)
