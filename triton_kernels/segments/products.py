"""For each row, the product of the other rows of its segment: the gradient of `segment_prod`.

Rows are in the order of their ids, and are cut into blocks of `S.block`. A thread holds one column
of one block in registers, and multiplies the rows before each row with those after it.

Only a block's first and last segment can reach beyond it. `product_ends` writes the block's product
for each of the two. These are again rows in the order of their ids, and the same kernels find the
products of their others, which is what the block lacks. `S` is a `product_plans.ProductPlan`.
"""

import triton
import triton.language as tl

from ..common import program, store, times, widen


@triton.jit
def _multiply(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """A product in which 0 cancels an infinity, but not NaN."""
    cancels = ((left == 0) & (right == right)) | ((right == 0) & (left == left))
    return tl.where(cancels, 0, left * right)


@triton.jit
def _cells(S: tl.constexpr) -> tl.tuple:
    """Each thread's block and column."""
    cell = program(S.huge) * S.tile + tl.arange(0, S.tile)
    return cell // S.width, cell % S.width


@triton.jit
def _rows(
    x: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    block: tl.tensor,
    column: tl.tensor,
    S: tl.constexpr,
) -> tl.tuple:
    """A block's values, ids and offsets in `x`, each as a tuple. A dropped row has the value 1."""
    values, segments, offsets = (), (), ()
    for i in tl.static_range(tl.constexpr(S.block)):
        row = block * S.block + i
        exists = row < S.rows
        segment = tl.load(ids + row, mask=exists, other=-1)
        if order is not None:
            row = tl.load(order + row, mask=exists, other=0).to(row.dtype)
        offset = row * S.width + column
        values = values + (widen(tl.load(x + offset, mask=segment >= 0, other=1)),)
        segments, offsets = segments + (segment,), offsets + (offset,)
    return values, segments, offsets


@triton.jit
def product_ends(
    x: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    ends: tl.tensor,
    end_ids: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Writes two rows for each block: its products for its first and for its last segment.

    If the block lies inside one segment, the second row is 1.
    """
    block, column = _cells(S)
    values, segments, _ = _rows(x, ids, order, block, column, S)
    first, last = segments[0], segments[S.block - 1]
    head, tail = values[0], tl.full((S.tile,), 1, values[0].dtype)
    for i in tl.static_range(1, tl.constexpr(S.block)):
        head = tl.where(segments[i] == first, _multiply(head, values[i]), head)
        tail = tl.where((segments[i] == last) & (last != first), _multiply(tail, values[i]), tail)
    exists = block * S.block < S.rows
    tl.store(ends + 2 * block * S.width + column, head, mask=exists)
    tl.store(ends + (2 * block + 1) * S.width + column, tail, mask=exists)
    tl.store(end_ids + 2 * block, first, mask=exists & (column == 0))
    tl.store(end_ids + 2 * block + 1, last, mask=exists & (column == 0))


@triton.jit
def product_others(
    x: tl.tensor,
    ids: tl.tensor,
    order: tl.tensor,
    beyond: tl.tensor,
    cotangent: tl.tensor,
    out: tl.tensor,
    S: tl.constexpr,
) -> None:
    """Writes, for each row, the product of the other rows of its segment.

    `beyond` is the result for the rows that `product_ends` wrote, or None for a lone block.

    With a `cotangent`, each product is multiplied by its segment's. A dropped row then gets 0.
    """
    block, column = _cells(S)
    values, segments, offsets = _rows(x, ids, order, block, column, S)
    before = tl.full((S.tile,), 1, values[0].dtype)
    after = before
    if beyond is not None:
        exists = block * S.block < S.rows
        before = tl.load(beyond + 2 * block * S.width + column, mask=exists, other=1)
        is_another = exists & (segments[S.block - 1] != segments[0])
        after = tl.load(beyond + (2 * block + 1) * S.width + column, mask=is_another, other=1)

    earlier = (before,)
    for i in tl.static_range(1, tl.constexpr(S.block)):
        before = tl.where(segments[i] == segments[i - 1], _multiply(before, values[i - 1]), 1)
        earlier = earlier + (before,)
    for i in tl.static_range(tl.constexpr(S.block - 1), -1, -1):
        others = _multiply(earlier[i], after)
        if cotangent is not None:
            of_segment = cotangent + segments[i].to(block.dtype) * S.width + column
            others = times(widen(tl.load(of_segment, mask=segments[i] >= 0, other=0)), others)
        store(out + offsets[i], others, block * S.block + i < S.rows)
        if i > 0:
            after = tl.where(segments[i - 1] == segments[i], _multiply(after, values[i]), 1)
