"""Device functions that every family uses.

Shapes are compile-time constants throughout, which is what lets Triton use 16-byte accesses.
"""

import triton
import triton.language as tl


@triton.jit
def program(HUGE: tl.constexpr) -> tl.tensor:
    """This program's number, in a type wide enough for the offsets computed from it."""
    return tl.program_id(0).to(tl.int64 if HUGE else tl.int32)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """Casts half precision to float32, and leaves other types as they are."""
    if x.dtype == tl.float16 or x.dtype == tl.bfloat16:
        x = x.to(tl.float32)
    return x


@triton.jit
def store(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Stores `value` where `mask` is true, cast to the pointers' element type."""
    tl.store(pointers, value.to(pointers.dtype.element_ty), mask=mask)


@triton.jit
def beats(value: tl.tensor, best: tl.tensor) -> tl.tensor:
    """Whether `value` replaces an earlier maximum: NaN beats every number, and ties do not."""
    return ~(value <= best) & (best == best)


@triton.jit
def put(items: tl.tuple, INDEX: tl.constexpr, item: tl.tensor) -> tl.tuple:
    """Returns the tuple `items` with the item at `INDEX` replaced."""
    result = ()
    for i in tl.static_range(len(items)):
        result = result + ((item if i == INDEX else items[i]),)
    return result


@triton.jit
def strided(index: tl.tensor, TERMS: tl.constexpr) -> tl.tensor:
    """Returns an array's offset for a flat index. `TERMS` comes from `tiling.terms`."""
    offset = 0
    for i in tl.static_range(0, len(TERMS), 3):
        if TERMS[i + 1] == 0:
            offset += index // TERMS[i] * TERMS[i + 2]
        else:
            offset += index // TERMS[i] % TERMS[i + 1] * TERMS[i + 2]
    return offset


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Returns the elementwise maximum. Unlike Triton's default, it propagates NaN."""
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def instruction(PTX: tl.constexpr, x: tl.tensor) -> tl.tensor:
    """Applies a PTX instruction from float32 to float32. The interpreter must know it."""
    return tl.inline_asm_elementwise(PTX, "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Returns e^x. In float32 it takes two instructions, and flushes subnormal results to 0."""
    if x.dtype == tl.float64:
        return tl.exp(x)
    else:
        return instruction("ex2.approx.ftz.f32 $0, $1;", x * 1.4426950408889634)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Returns 1 / x. In float32 it is one instruction, and neither x nor 1 / x may be subnormal."""
    if x.dtype == tl.float64:
        return 1 / x
    else:
        return instruction("rcp.approx.ftz.f32 $0, $1;", x)


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    """Whether `x` is neither infinite nor NaN."""
    return tl.abs(x) < float("inf")


@triton.jit
def shift(max_value: tl.tensor) -> tl.tensor:
    """What to subtract before `exp`: the maximum, unless that would give inf - inf."""
    return tl.where(is_finite(max_value), max_value, 0)


@triton.jit
def times(weight: tl.tensor, value: tl.tensor) -> tl.tensor:
    """Returns `weight * value`, but 0 wherever `weight` is 0, even if `value` is inf or NaN."""
    return tl.where(weight == 0, 0, weight * value)
