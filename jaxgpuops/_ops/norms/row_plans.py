"""Cuts rows up for the kernels of RMS norm and layer norm, and launches those.

A program takes a tile of `tile_rows` rows by `parts * block` columns. That is the whole row
("resident"), unless the row is too long or is split over devices; then each chunk of it has a
program. A backward program walks down many tiles, and sums the parameters' gradients as it goes.
A walk stays within one example, as `examples.py` defines that.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import triton.language as tl

from jaxgpuops._core.toolchain import SHARED_MEMORY_BYTES
from jaxgpuops._engines.rows.plans import Mode, body_alignment
from jaxgpuops._kernels.norms import rows as kernels
from jaxgpuops._ops.norms.examples import Examples, Terms, row_offsets
from jaxgpuops._ops.norms.norm import Norm
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2
from jaxgpuops.extend import architecture, launch, setting

_WARP = 32  # threads
# Backward threads that a multiprocessor has registers for: usually, and if each has more than its
# share of a row, several rows, or the edges of an odd one.
_MOST_THREADS, _MOST_LADEN_THREADS = 512, 384
_LEAST_THREADS = 128
# One program takes a small backward pass, so that no second launch has to add up its sums.
_LONE_ELEMENTS, _LONE_THREADS = 2**15, 256
# What a thread holds of a row, once widened. Backward, it has four more arrays of that size.
_FORWARD_BYTES_PER_THREAD, _BACKWARD_BYTES_PER_THREAD = 128, 64
_RESIDENT_BYTES = 65_536  # the longest row that one program takes, once widened
_CHUNK_BYTES = 16_384  # of a longer one
_LEAST_STEPS = 4  # so that the partial sums are small beside the rows
_MOST_WAVES = 4  # a wave is as many programs as the GPU runs at once
# For rows that are loaded ahead. Every GPU has this much shared memory on a multiprocessor.
_PREFETCH_BYTES, _MOST_PREFETCHED = 96 * 1024, 2
_ROOMY, _ROOMY_PREFETCH_BYTES = (90, 100, 103), 192 * 1024  # architectures that have more
_REDUCTION_BYTES = 1024  # of shared memory, for sums across warps


@dataclasses.dataclass(frozen=True, kw_only=True)
class RowNormPlan:
    """The kernels' constants. Those that say where a row lies are as in the row engine's plan."""

    norm: Norm
    mode: Mode
    is_backward: bool
    dtype: np.dtype
    rows: int
    length: int
    examples: Examples
    first_row: Terms  # from an example to its first row
    later_row: Terms  # from a row's place in its example to its distance from that first row
    residual_rows: Terms | None  # from a row to its offset in a residual that broadcasts
    inner: int = 1
    alignment: int
    tile_rows: int
    block: int
    parts: int  # the blocks of a chunk
    chunks: int
    warps: int
    huge: bool
    steps: int = 1  # the tiles that a program walks down
    stages: int = 1
    rereads: bool = False
    holds_scale: bool = True
    sums_while_gathering: bool = False

    @classmethod
    def of(
        cls,
        norm: Norm,
        read: Mapping[str, jax.Array],
        examples: Examples,
        *,
        is_backward: bool,
        is_split: bool,
    ) -> "RowNormPlan":
        """Plans a pass that reads the large arrays `read`. `is_split`: devices share a row."""
        x, name = read["x"], "norm_backward" if is_backward else "norm"
        batch, length, dtype = x.shape[:-1], x.shape[-1], norm.arithmetic(x.dtype)
        stored = [array.dtype for array in read.values()]
        vector = max(map(tiling.vector, stored if norm.dtype is None else [*stored, norm.dtype]))
        rows, residual = x.size // length, read.get("residual", x).shape[:-1]
        example_rows = rows // examples.count
        example = tuple(size // count for size, count in zip(batch, examples.shape))
        later_row = row_offsets(example, batch, 1)
        # Only among adjacent rows can a walk pick those that start at one place in a vector.
        are_adjacent = later_row == tiling.terms([example_rows], [1])
        has_bodies = are_adjacent and example_rows >= vector
        is_lone = is_backward and x.size <= setting("norm_backward.lone", _LONE_ELEMENTS)
        alignment = body_alignment(length, vector) if has_bodies and not is_lone else 1
        body = length // alignment * alignment
        is_resident = body <= setting(f"{name}.resident", _RESIDENT_BYTES // dtype.itemsize)
        columns = body if is_resident else setting(f"{name}.tile", _CHUNK_BYTES // dtype.itemsize)
        usual = _BACKWARD_BYTES_PER_THREAD if is_backward else _FORWARD_BYTES_PER_THREAD
        held = setting(f"{name}.held", usual // dtype.itemsize)

        row_threads = _row_threads(columns, vector=vector, held=held)
        block = max(min(row_threads * vector, ceil_pow2(columns)), alignment)
        parts = cdiv(columns, block)
        threads = max(row_threads, _LONE_THREADS if is_lone else _LEAST_THREADS)
        filling = max(threads // row_threads, floor_pow2(threads * held // (parts * block)))
        tile_rows = min(filling, ceil_pow2(cdiv(example_rows, alignment)))
        plan = cls(
            norm=norm,
            mode="resident" if is_resident and not is_split else "gather",
            is_backward=is_backward,
            dtype=dtype,
            rows=rows,
            length=length,
            examples=examples,
            first_row=row_offsets(examples.shape, batch, 1),
            later_row=later_row,
            residual_rows=None if residual == batch else row_offsets(batch, residual, length),
            alignment=alignment,
            tile_rows=tile_rows,
            block=block,
            parts=parts,
            chunks=cdiv(body, parts * block),
            warps=min(threads // _WARP, max(tile_rows * block // (_WARP * vector), 1)),
            huge=tiling.is_huge((rows + tile_rows * alignment) * length),
        )
        cell_bytes = sum(each.itemsize for each in stored)
        return plan._walking(cell_bytes, held, is_lone) if is_backward else plan

    def _steps(self, wave: int) -> int:
        """Returns the length of a walk that ends the pass soonest, if `wave` walks run at once.

        Each example has a whole number of walks, so one wave may leave much of the GPU idle.
        """

        def duration(steps: int) -> int:
            waves = cdiv(self.examples.count * cdiv(self._tiles, steps), wave)
            return waves * (steps + _LEAST_STEPS)  # a walk's partial sums cost a few steps

        walks = [max(n * wave // self.examples.count, 1) for n in range(1, _MOST_WAVES + 1)]
        lengths = [min(max(cdiv(self._tiles, each), _LEAST_STEPS), self._tiles) for each in walks]
        return min(lengths, key=duration)

    def _walking(self, cell_bytes: int, held: int, is_lone: bool) -> "RowNormPlan":
        """Returns the backward plan: as many programs as run at once, each with many rows."""
        threads, cells = self.warps * _WARP, self.tile_rows * self.parts * self.block
        is_laden = cells > threads * held or self.tile_rows > 1 or self.alignment > 1
        fitting = max((_MOST_LADEN_THREADS if is_laden else _MOST_THREADS) // threads, 1)
        each = setting("norm_backward.programs", fitting)
        walks = max(each * tiling.MULTIPROCESSORS // (self.chunks * self.alignment), 1)
        steps = self._tiles if is_lone else self._steps(walks)
        is_crowded = threads == _MOST_THREADS and is_laden
        walked = steps * self.tile_rows * self.alignment  # the last walk may end this far past
        tile_bytes = cells * cell_bytes
        room = _ROOMY_PREFETCH_BYTES if is_crowded and architecture() in _ROOMY else _PREFETCH_BYTES
        # Triton also moves a block through shared memory to change its layout, as between dtypes.
        scratch = self.tile_rows * self.block * self.dtype.itemsize + _REDUCTION_BYTES
        own_room = min(room // each, max(SHARED_MEMORY_BYTES[architecture()] - scratch, 0))
        ahead = min(own_room // tile_bytes, _MOST_PREFETCHED)
        # The sums for a mean or a bias would take the registers that hold the row.
        has_few_sums = not self.norm.is_centred and self.examples.bias is None
        can_hold = ahead == _MOST_PREFETCHED and has_few_sums and self.alignment == 1
        rereads = bool(setting("norm_backward.rereads", int(is_crowded and not can_hold)))
        return dataclasses.replace(
            self,
            steps=steps,
            stages=setting("norm_backward.stages", 1 if rereads else 1 + ahead),
            rereads=rereads,
            holds_scale=not (is_crowded or rereads),
            huge=tiling.is_huge((self.rows + walked) * self.length),
        )

    @property
    def example_rows(self) -> int:
        return self.rows // self.examples.count

    @property
    def _tiles(self) -> int:
        """The number of tiles among an example's rows whose bodies start in the same column."""
        return cdiv(cdiv(self.example_rows, self.alignment), self.tile_rows)

    @property
    def set_parts(self) -> int:
        """The number of slots for one row's partial statistics."""
        return self.chunks

    @property
    def partial_sums(self) -> int:
        """The number of walks in an example. Each has its own sums for the parameters."""
        return cdiv(self._tiles, self.steps) * self.alignment

    def launch(self, **arrays: Any) -> dict[str, jax.Array]:
        """Launches the pass's kernel and returns its outputs. An array not given is None."""
        kernel = kernels.norm_rows_backward if self.is_backward else kernels.norm_rows
        given = arrays | {"R": self, "DTYPE": getattr(tl, self.dtype.name)}
        named = {name: given.get(name) for name in kernel.arg_names}
        walks = self.examples.count * self.partial_sums
        return launch(kernel, walks * self.chunks, warps=self.warps, **named)


def _row_threads(columns: int, *, vector: int, held: int) -> int:
    """Returns how many threads share a row. Each takes up to `1.5 * held` values, so few idle."""
    one_vector_each = min(ceil_pow2(cdiv(columns, vector)), _WARP)
    return min(max(ceil_pow2(cdiv(columns, held * 3 // 2)), one_vector_each), _MOST_THREADS)
