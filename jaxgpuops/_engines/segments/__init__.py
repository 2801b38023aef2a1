"""The segment engine, on which segment ops, bags, tables and graphs are built.

`reduce` combines the rows that share an id into one row for each segment. `spread` gives each row
its segment's values, and `dots` takes the dot product of each row with its segment's row. `JNP` has
these operations in jnp, and `KERNELS` in Triton.

The records in `jobs.py` say what they compute: a `Reduction`, a `Reader`, a `SpreadFormula` and a
`Slope`. The engine knows none of them by name.
"""

from jaxgpuops._core.arguments import widen
from jaxgpuops._engines.segments import faults, products, reference
from jaxgpuops._engines.segments.jobs import Backend
from jaxgpuops.extend import LazyModule, declare_settings

declare_settings("walk", "warps", "tile", "length", "unroll", "depth", "slab", "branches")
declare_settings("pieces", "warps", "length", "unroll")
declare_settings("blanks", "tile", "search_from")
declare_settings("sift", "work")
declare_settings("spread", "warps", "tile")
declare_settings("dots", "warps", "tile")
declare_settings("segment_ids", "tile", "few_rows")
declare_settings("order", "tile")
declare_settings("product", "block")
declare_settings("faults", "tile")

PLANS = LazyModule("jaxgpuops._engines.segments.plans")
_WALKS = LazyModule("jaxgpuops._engines.segments.walk_plans")
_PRODUCTS = LazyModule("jaxgpuops._engines.segments.product_plans")
JNP = Backend(
    reduce=reference.reduce,
    spread=reference.spread,
    dots=reference.dots,
    reduce_and_dots=reference.reduce_and_dots,
    add_rows=reference.add_rows,
    product_gradient=products.gradient,
    marked=faults.marked,
    tied=faults.tied,
    for_several_uses=widen,
)
KERNELS = Backend(
    reduce=_WALKS.reduce,
    spread=PLANS.spread,
    dots=PLANS.dots,
    reduce_and_dots=_WALKS.reduce_and_dots,
    add_rows=PLANS.add_rows,
    product_gradient=_PRODUCTS.gradient,
    marked=PLANS.marked,
    tied=lambda result, *_: result,  # JAX never differentiates a kernel
    for_several_uses=lambda array: array,
)
