"""The segment engine, on which segment ops, bags, tables and graphs are built.

It has three main operations. `reduce` combines the rows that share an id into one row for each
segment, as `segment_sum` does. `spread` gives each row its segment's values, as a gather does.
`dots` takes the dot product of each row with its segment's row. A record from `jobs.py` tells each
what to compute.

There are three backends: `JNP` is the reference, `CPU` is jnp code that is faster on a CPU, and
`KERNELS` launches Triton. An op passes all three to `define_op_over`.
"""

from typing import Any

from jaxgpuops._core.arguments import widen
from jaxgpuops._engines.segments import cpu, faults, products, reference
from jaxgpuops._engines.segments.jobs import Backend
from jaxgpuops.extend import LazyModule, declare_settings

declare_settings("walk", "warps", "tile", "length", "unroll", "depth", "slab", "branches")
declare_settings("pieces", "warps", "length", "unroll")
declare_settings("fill_empty", "tile", "search_from")
declare_settings("small_reduce", "work")
declare_settings("spread", "warps", "tile")
declare_settings("dots", "warps", "tile")
declare_settings("segment_ids", "tile", "few_rows")
declare_settings("order", "tile")
declare_settings("product", "block")
declare_settings("faults", "tile")

PLANS = LazyModule("jaxgpuops._engines.segments.plans")
_WALKS = LazyModule("jaxgpuops._engines.segments.walk_plans")
_PRODUCTS = LazyModule("jaxgpuops._engines.segments.product_plans")
# JAX differentiates only the reference, so the other two backends need not prepare for that.
_NOT_DIFFERENTIATED: dict[str, Any] = dict(
    tied=lambda result, *_: result, for_several_uses=lambda array: array
)

JNP = Backend(
    reduce=reference.reduce,
    spread=reference.spread,
    dots=reference.dots,
    reduce_and_dots=lambda sums, dots: (reference.reduce(sums).value, reference.dots(dots)),
    add_rows=reference.add_rows,
    product_gradient=products.gradient,
    marked=faults.marked,
    tied=faults.tied,
    for_several_uses=widen,
)
CPU = JNP._replace(
    reduce=cpu.reduce,
    spread=cpu.spread,
    dots=cpu.dots,
    reduce_and_dots=lambda sums, dots: (cpu.reduce(sums).value, cpu.dots(dots)),
    product_gradient=cpu.factors.gradient,
    softmax=cpu.softmax,
    **_NOT_DIFFERENTIATED,
)
KERNELS = Backend(
    reduce=_WALKS.reduce,
    spread=PLANS.spread,
    dots=PLANS.dots,
    reduce_and_dots=_WALKS.reduce_and_dots,
    add_rows=PLANS.add_rows,
    product_gradient=_PRODUCTS.gradient,
    marked=PLANS.marked,
    **_NOT_DIFFERENTIATED,
)
