"""Chooses how a head cuts its rows into chunks, and pads its classes.

`plan` takes the sizes of `x @ kernel`, and returns chunks that are large enough for fast matrix
products and small enough that their logits take bounded memory. `kernel` is the layer's weight
matrix. Where ignored rows are skipped, smaller chunks ("tails") take the rows that are left over.
"""

from typing import NamedTuple

import jax

from jaxgpuops._triton.tiling import cdiv
from jaxgpuops.extend import declare_settings, setting

declare_settings("linear", "rows", "tail", "half", "pad_from")


class _Figures(NamedTuple):
    """The sizes that differ between a GPU and a CPU."""

    logits: int  # in a chunk, if there are few classes
    least_tail: int  # fewer rows take no less time, since the kernel must still be read


_ON_GPU, _ON_CPU = _Figures(2**27, 512), _Figures(2**20, 128)
_GOOD_ROWS = 4096  # more do not speed the products up
_CHUNK_BYTES = 2**30  # of each product's logits, with their gradient
# Each chunk moves the kernel's whole gradient. So that this does not take most of the time, a chunk
# has at least half as many rows as x has columns, up to this many.
_LEAST_ROWS = 1024
_ROW_MULTIPLE = 16
_TAILS_IN_A_CHUNK = 8
# Matrix products are several times slower unless the classes are a multiple of the first figure.
_ALIGNED_CLASSES, _PADDED_CLASSES = 8, 128


class Plan(NamedTuple):
    """The number and sizes of a head's chunks, and its padded number of classes."""

    chunks: int  # if every row counts
    size: int  # the rows of a chunk
    tail: int  # the rows of the small chunks that take a remainder; 0 if there are none
    classes: int  # with the masked ones that align the products
    half: int = 0  # the rows of one chunk that stands in for several small ones; 0 if there is none

    @property
    def is_one_chunk(self) -> bool:
        return not jax.export.is_symbolic_dim(self.chunks) and self.chunks == 1

    @property
    def skips(self) -> bool:
        """Whether leaving out rows can save any time."""
        return not self.is_one_chunk or self.tail > 0


def plan(
    on_gpu: bool,
    rows: int,
    hidden: int,
    classes: int,
    logit_bytes: int,
    examples: int,
    shares_kernel: bool,
    row_bytes: int = 0,
) -> Plan:
    """Plans the chunks of one example's `rows`. Under vmap, all `examples` run a chunk at once.

    `logit_bytes` is what a chunk holds for each logit of each product. `shares_kernel` is false if
    each example has a kernel, or a gradient of it, of its own. `row_bytes` is what else a chunk
    holds for each row, if the caller makes `x` a chunk at a time.
    """
    figures, examples = _ON_GPU if on_gpu else _ON_CPU, max(examples, 1)
    least = min(hidden // 2, _LEAST_ROWS) // (examples if shares_kernel else 1)
    fitting = max(_CHUNK_BYTES // (examples * (classes * logit_bytes + row_bytes)), least)
    good = min(max(_GOOD_ROWS, figures.logits // classes), fitting)
    most = setting("linear.rows", max(good // _ROW_MULTIPLE, 1) * _ROW_MULTIPLE)
    if jax.export.is_symbolic_dim(rows):
        return Plan((rows + most - 1) // most, jax.core.min_dim(rows, most), 0, classes)

    count = cdiv(max(rows, 1), most)
    size = rows if count == 1 else min(cdiv(rows, count * _ROW_MULTIPLE) * _ROW_MULTIPLE, most)
    part = size // (_TAILS_IN_A_CHUNK * _ROW_MULTIPLE) * _ROW_MULTIPLE
    tail = setting("linear.tail", max(part, figures.least_tail))
    pads = on_gpu and classes % _ALIGNED_CLASSES and rows >= setting("linear.pad_from", 1024)
    padded = cdiv(classes, _PADDED_CLASSES) * _PADDED_CLASSES if pads else classes
    # A GPU adds to the kernel's gradient within the product, but a CPU in a pass of its own.
    has_half = setting("linear.half", int(not on_gpu and tail >= figures.least_tail))
    half = size // 2 if has_half and 4 * tail <= size else 0
    return Plan(count, size, tail if 2 * tail <= size else 0, padded, half)
