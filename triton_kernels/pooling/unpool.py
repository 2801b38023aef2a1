"""Unpooling, on [batch, depth, height, width, channels]. `U` is an `unpool_plans.Unpool`.

The output is cut into one box for each value. An index that came from a pool whose stride is its
window lies in its own box, so `unpool_spread` writes the whole output in one pass. Any other index
is a stray, and only tiles that hold one have work for `unpool_claim` and `unpool_settle`.

Indices may repeat, and then the last value wins. An integer maximum settles that whatever order
the programs run in, so the result is deterministic although `unpool_claim` uses atomics.

A worker is one row of a program's tile. It has one box, for a vector of channels. A
plane is one channel of one image.
"""

import triton
import triton.language as tl

from ..common import program, store
from .windows import inside, unravel, workers

# A value's destination is DROPPED if it is not in the output, AT_ITS_INDEX if it is where its index
# says, FIRST_CELL + k if it is in cell k of its own box, and INVALID if a bad index has made its
# plane NaN. `unpool_reference.max_unpool` gives all but the third.
DROPPED, AT_ITS_INDEX, FIRST_CELL = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
INVALID = tl.constexpr(255)


@triton.jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) != 0


@triton.jit
def _position(d: tl.tensor, h: tl.tensor, w: tl.tensor, SIZES: tl.constexpr) -> tl.tuple:
    """A position in the flattened spatial axes, and whether there is one."""
    return (d * SIZES[1] + h) * SIZES[2] + w, (d < SIZES[0]) & (h < SIZES[1]) & (w < SIZES[2])


@triton.jit
def _offsets(
    worker: tl.tuple, position: tl.tensor, PLANE: tl.constexpr, U: tl.constexpr
) -> tl.tensor:
    image, channel = worker[0], worker[1]
    if U.channels == 1:
        return image * PLANE + position
    else:
        return (image * PLANE + position) * U.channels + channel


@triton.jit
def _worker(tile: tl.tensor, U: tl.constexpr) -> tl.tuple:
    """Returns each worker's image, its channels, whether it has a box, and that box's (d, h, w)."""
    item, channel = workers(tile * U.workers_used, U.workers, U.vector, U)
    image, d, h, w = unravel(item, U.boxes[0], U.boxes[1], U.boxes[2])
    live = (image < U.batch) & (tl.arange(0, U.workers)[:, None] < U.workers_used)
    return image, channel, live, d, h, w


@triton.jit
def _value(worker: tl.tuple, U: tl.constexpr) -> tl.tuple:
    """The position and the offsets of a worker's values, and whether it has any."""
    _, _, live, d, h, w = worker
    position, exists = _position(d, h, w, U.small)
    return position, _offsets(worker, position, U.small_plane, U), live & exists


@triton.jit
def _cells(worker: tl.tuple, FIRST: tl.constexpr, COUNT: tl.constexpr, U: tl.constexpr) -> tl.tuple:
    """The output positions of neighbouring cells in a worker's box, and whether they exist."""
    _, _, live, d, h, w = worker
    w = w * U.box[2] + FIRST % U.box[2]
    if COUNT > 1:
        w = w + tl.arange(0, COUNT)[None, :]
    h = h * U.box[1] + FIRST // U.box[2] % U.box[1]
    position, exists = _position(d * U.box[0] + FIRST // U.box[2] // U.box[1], h, w, U.large)
    return position, live & exists


@triton.jit
def _destination_in_box(worker: tl.tuple, index: tl.tensor, U: tl.constexpr) -> tl.tensor:
    """Returns FIRST_CELL + k where `index` is cell k of the worker's box, and otherwise DROPPED."""
    destination = tl.full(index.shape, DROPPED, tl.int32)
    for cell in tl.static_range(tl.constexpr(U.cells)):
        position, exists = _cells(worker, cell, 1, U)
        destination = tl.where(exists & (index == position), FIRST_CELL + cell, destination)
    return destination


@triton.jit
def _strays(indices: tl.tensor, worker: tl.tuple, U: tl.constexpr) -> tl.tuple:
    """Returns each worker's indices, and masks of strays inside the output and of bad indices."""
    _, offsets, exists = _value(worker, U)
    index = tl.load(indices + offsets, mask=exists, other=-1)
    lands = inside(index, U.large_plane)
    return index, lands & (_destination_in_box(worker, index, U) == DROPPED), ~lands & (index != -1)


@triton.jit
def _rival(
    indices: tl.tensor, worker: tl.tuple, index: tl.tensor, mask: tl.tensor, U: tl.constexpr
) -> tl.tuple:
    """Returns the position of the value whose box a stray points into, and if it has that index."""
    _, d, h, w = unravel(index, U.large[0], U.large[1], U.large[2])
    position, exists = _position(d // U.box[0], h // U.box[1], w // U.box[2], U.small)
    offsets = _offsets(worker, position, U.small_plane, U)
    return position, mask & (tl.load(indices + offsets, mask=mask & exists, other=-1) == index)


@triton.jit
def _claim(
    indices: tl.tensor, owners: tl.tensor, invalid: tl.tensor, worker: tl.tuple, U: tl.constexpr
) -> tl.tensor:
    """Records the last stray for each output cell, and the planes that hold a bad index."""
    position, _, _ = _value(worker, U)
    index, strays, is_bad = _strays(indices, worker, U)
    claimed = owners + _offsets(worker, index, U.large_plane, U)
    tl.atomic_max(claimed, position.to(tl.int32), mask=strays, sem="relaxed")
    tl.store(invalid + _offsets(worker, 0, 1, U), 1, mask=is_bad)
    return _any(is_bad)


@triton.jit
def _settle(
    y: tl.tensor,
    indices: tl.tensor,
    owners: tl.tensor,
    invalid: tl.tensor,
    out: tl.tensor,
    destinations: tl.tensor,
    worker: tl.tuple,
    U: tl.constexpr,
) -> None:
    """Writes the strays that won, and the planes that hold a bad index."""
    position, offsets, exists = _value(worker, U)
    is_invalid = tl.load(invalid + _offsets(worker, 0, 1, U), mask=worker[2], other=0) != 0
    index, strays, _ = _strays(indices, worker, U)
    target = _offsets(worker, index, U.large_plane, U)
    wins = tl.load(owners + target, mask=strays & ~is_invalid, other=-1) == position
    rival, is_contested = _rival(indices, worker, index, wins, U)
    wins &= ~is_contested | (rival < position)
    tl.store(out + target, tl.load(y + offsets, mask=exists), mask=wins)
    tl.store(destinations + offsets, AT_ITS_INDEX, mask=wins)
    tl.store(
        destinations + _offsets(worker, rival, U.small_plane, U), DROPPED, mask=wins & is_contested
    )
    if _any(is_invalid):
        store(destinations + offsets, tl.where(index == -1, DROPPED, INVALID), exists & is_invalid)
        for cell in tl.static_range(tl.constexpr(U.cells)):
            spot, in_output = _cells(worker, cell, 1, U)
            filled = out + _offsets(worker, spot, U.large_plane, U)
            tl.store(filled, tl.full((), U.invalid, out.dtype.element_ty), in_output & is_invalid)


@triton.jit
def unpool_spread(
    y: tl.tensor,
    indices: tl.tensor,
    out: tl.tensor,
    destinations: tl.tensor,
    owners: tl.tensor,
    invalid: tl.tensor,
    has_strays: tl.tensor,
    any_invalid: tl.tensor,
    U: tl.constexpr,
) -> None:
    """Writes the whole output, with each value whose index lies in its own box, and zeros.

    It also clears what `unpool_claim` and `unpool_settle` will use. If a tile has whole images, it
    does their work too.
    """
    worker = _worker(program(U.huge), U)
    position, offsets, exists = _value(worker, U)
    index = tl.load(indices + offsets, mask=exists, other=-1)
    value = tl.load(y + offsets, mask=exists, other=0)
    for cell in tl.static_range(0, tl.constexpr(U.cells), tl.constexpr(U.columns)):
        spot, in_output = _cells(worker, cell, U.columns, U)
        spread = tl.where(index == spot, value, tl.zeros((), value.dtype))
        tl.store(out + _offsets(worker, spot, U.large_plane, U), spread, mask=in_output)
    destination = _destination_in_box(worker, index, U)
    store(destinations + offsets, destination, exists)
    tl.store(invalid + _offsets(worker, 0, 1, U), 0, mask=exists & (position == 0))

    is_unfinished = _any((destination == DROPPED) & (index != -1))
    if is_unfinished:
        stray_index, strays, _ = _strays(indices, worker, U)
        tl.store(owners + _offsets(worker, stray_index, U.large_plane, U), -1, mask=strays)
        if U.has_whole_images:
            tl.debug_barrier()
            _claim(indices, owners, invalid, worker, U)
            tl.debug_barrier()
            _settle(y, indices, owners, invalid, out, destinations, worker, U)
    if not U.has_whole_images:
        store(has_strays + program(U.huge), is_unfinished, True)
        tl.store(any_invalid, 0, mask=program(U.huge) == 0)


@triton.jit
def _any_strays(has_strays: tl.tensor, U: tl.constexpr) -> tl.tensor:
    """Whether this program's tiles hold any strays. One load lets it leave if they do not."""
    tiles = program(U.huge) * U.tiles_each + tl.arange(0, U.tiles_each)
    return _any(tl.load(has_strays + tiles, mask=tiles < U.tiles, other=0))


@triton.jit
def unpool_claim(
    indices: tl.tensor,
    has_strays: tl.tensor,
    owners: tl.tensor,
    invalid: tl.tensor,
    any_invalid: tl.tensor,
    U: tl.constexpr,
) -> None:
    """Records in `owners` the last stray for each output cell, and flags the invalid planes."""
    if _any_strays(has_strays, U):
        for i in range(U.tiles_each):
            worker = _worker(program(U.huge) * U.tiles_each + i, U)
            tl.store(any_invalid, 1, mask=_claim(indices, owners, invalid, worker, U))


@triton.jit
def unpool_settle(
    y: tl.tensor,
    indices: tl.tensor,
    has_strays: tl.tensor,
    owners: tl.tensor,
    invalid: tl.tensor,
    any_invalid: tl.tensor,
    out: tl.tensor,
    destinations: tl.tensor,
    U: tl.constexpr,
) -> None:
    """Writes the strays that won their cells, and fills the invalid planes with `U.invalid`."""
    if _any_strays(has_strays, U) | (tl.load(any_invalid) != 0):
        for i in range(U.tiles_each):
            worker = _worker(program(U.huge) * U.tiles_each + i, U)
            _settle(y, indices, owners, invalid, out, destinations, worker, U)


@triton.jit
def unpool_backward(
    cotangent: tl.tensor,
    indices: tl.tensor,
    destinations: tl.tensor,
    dy: tl.tensor,
    U: tl.constexpr,
) -> None:
    """Writes `dy`: the cotangent at each value's destination, or 0 if the value was dropped."""
    worker = _worker(program(U.huge), U)
    _, offsets, exists = _value(worker, U)
    destination = tl.load(destinations + offsets, mask=exists, other=DROPPED).to(tl.int32)
    gradient = tl.zeros(destination.shape, dy.dtype.element_ty)
    for cell in tl.static_range(tl.constexpr(U.cells)):
        spot, in_output = _cells(worker, cell, 1, U)
        found = tl.load(
            cotangent + _offsets(worker, spot, U.large_plane, U), mask=in_output, other=0
        )
        gradient = tl.where(destination == FIRST_CELL + cell, found, gradient)
    strays = (destination == AT_ITS_INDEX) | (destination == INVALID)
    if _any(strays):
        index = tl.load(indices + offsets, mask=exists, other=0)
        index = tl.where(inside(index, U.large_plane), index, U.large_plane - 1)
        fetched = tl.load(
            cotangent + _offsets(worker, index, U.large_plane, U), mask=strays, other=0
        )
        fetched = tl.where((destination == INVALID) & (fetched != 0), float("nan"), fetched).to(
            fetched.dtype
        )
        gradient = tl.where(strays, fetched, gradient)
    tl.store(dy + offsets, gradient, mask=exists)
