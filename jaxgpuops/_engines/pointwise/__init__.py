"""The engine under every op that applies a formula to each element, and may sum the results.

`formula.py` says what an op computes, and `op.py` makes the op. Its passes are in `reference.py`
for jnp, and in `passes.py` for the kernel, which `plans.py`, `spaces.py` and `tiles.py` launch.
`cpu.py` is for the few formulas that a CPU computes faster in another form.
"""

from jaxgpuops.extend import declare_settings

declare_settings("pointwise", "tile", "warps")
declare_settings("transpose", "tile", "warps", "width")
declare_settings("fold", "above", "bytes")
declare_settings("sum", "tile", "warps", "width", "waves")
declare_settings("map_and_sum", "tile", "warps", "width", "waves")
