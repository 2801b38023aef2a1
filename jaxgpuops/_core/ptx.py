"""Makes Triton's PTX safe for the CUDA 12 and 13 assemblers."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

# CUDA 12's assembler refuses the PTX version that Triton would choose.
COMPILER_OPTIONS = {"ptx_version": 87, "enable_fp_fusion": True}

# LLVM packs pairs of small integers, such as positions in a pooling window, into these
# instructions. If only the upper result is used and an operand is constant, ptxas 12.9 and 13.0
# take the constant's lower half, so the kernel is silently wrong. 13.4 assembles it correctly.
_PACKED = re.compile(r"\b(add|sub|min|max)\.([su]16)x2\s+([^,\s]+),\s*([^,\s]+),\s*([^;\s]+);")
_ONE_BY_ONE = (
    r"{ .reg .b32 word; .reg .b16 a<2>, b<2>; "
    r"mov.b32 word, \4; mov.b32 {a0, a1}, word; mov.b32 word, \5; mov.b32 {b0, b1}, word; "
    r"\1.\2 a0, a0, b0; \1.\2 a1, a1, b1; mov.b32 \3, {a0, a1}; }"
)


@contextlib.contextmanager
def mended() -> Iterator[None]:
    """In this block, Triton spells packed 16-bit integer arithmetic one half at a time."""
    from unittest import mock

    from triton.backends.nvidia.compiler import CUDABackend

    make_ptx = CUDABackend.make_ptx

    def make_safe_ptx(*args: Any) -> str:
        return _PACKED.sub(_ONE_BY_ONE, make_ptx(*args))

    with mock.patch.object(CUDABackend, "make_ptx", make_safe_ptx):
        yield
