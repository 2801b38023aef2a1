"""The bytes that one kernel reads and writes, if its caches never miss twice.

An array that is only gathered from, sliced or updated in place counts by the part that is
touched, taking every index to be different, and never by more than its size.
"""

import collections
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from benchmarks.hlo import Instruction

_TAKES_A_PART = ("dynamic-slice", "gather", "slice")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # and which operand is the update
_ALIAS = re.compile(r"\{\d*\}: \(\d+, \{\}\)")  # of a result and an operand
_RENAMES = ("bitcast", "reshape")


class _Indexed(NamedTuple):
    """The arguments of a Triton kernel that it touches in one row for each index."""

    indices: str
    read: tuple[str, ...] = ()
    written: tuple[str, ...] = ()  # in place, and never read
    updated: tuple[str, ...] = ()
    unread: tuple[str, ...] = ()


_PICKED = ("values", "per_segment", "per_value", "shifts")
_INDEXED = {
    "segment_reduce": _Indexed("ids", _PICKED, ("out_value", "out_companion", "out_count")),
    "segment_sift": _Indexed("ids", _PICKED),
    "segment_blanks": _Indexed("values", unread=("values",)),
    "segment_dots": _Indexed("ids", ("source", "x", "peaks", "shifts")),
    "segment_spread": _Indexed("ids", ("source", "divisors", "peaks", "x")),
    "add_rows": _Indexed("ids", updated=("table",)),
    "update_rows": _Indexed("ids", updated=("rows", "means", "squares", "row_squares")),
    "unpool_spread": _Indexed("y", unread=("owners",)),
}
_IDLE = ("unpool_claim", "unpool_settle")  # unless the pool's windows overlapped


def _update_size(instruction: Instruction) -> int:
    return instruction.operands[_UPDATES[instruction.opcode]].size


def _written(result: Instruction, in_place: set[Instruction]) -> int:
    """The bytes written for a kernel's result. Adds the updates that it finds to `in_place`."""
    if result.opcode == "tuple" or result.opcode in _RENAMES:
        return sum(_written(operand, in_place) for operand in result.operands)
    if result.opcode in _UPDATES:
        in_place.add(result)
        return sum(array.bytes_in(_update_size(result)) for array in result.results)
    return result.bytes


def _demand(user: Instruction, position: int, needed: int, is_in_place: bool) -> int:
    """The elements of an operand that `user` reads to make `needed` elements of its own."""
    operand = user.operands[position]
    if position == 0 and is_in_place:
        return _update_size(user) if user.opcode == "scatter" else 0
    is_selective = position == 0 and user.opcode in _TAKES_A_PART
    return needed if is_selective or operand.size == user.size else operand.size


def _of_fused(body: list[Instruction], parameters: Sequence[Instruction]) -> int:
    root = next((i for i in body if i.is_root), body[-1])
    in_place: set[Instruction] = set()
    written = _written(root, in_place)
    needed = collections.Counter({root: root.size})
    for user in reversed(body):
        for position, operand in enumerate(user.operands):
            needed[operand] += _demand(user, position, needed[user], user in in_place)
    return written + sum(array.bytes_in(needed[p]) for p in parameters for array in p.results)


def _nbytes(array: Any) -> int:
    return math.prod(array.shape) * array.dtype.itemsize


def _untouched(call: Instruction, launches: Sequence[Any]) -> int:
    """The bytes in a Triton call's operands and results that its kernel does not move."""
    # The call does not name its kernel, so the sizes of the arrays tell which launch it is.
    sizes = [array.bytes for i in (call, *call.operands) for array in i.results]
    count = len(sizes) - len(_ALIAS.findall(call.attributes))
    for launch in launches:
        if (count, set(sizes)) == (len(launch.arrays), set(map(_nbytes, launch.arrays.values()))):
            return sum(sizes) if launch.kernel.__name__ in _IDLE else _untouched_by(launch)
    return 0


def _untouched_by(launch: Any) -> int:
    if launch.kernel.__name__ == "segment_blanks":  # a search leaves it only the empty segments
        spared = [a for k, a in launch.arrays.items() if "ids" in launch.arrays and "out_" in k]
        unread = [launch.arrays[k] for k in ("values", "weights") if k in launch.arrays]
        return sum(map(_nbytes, [*unread, *spared]))
    indexed, arrays = _INDEXED.get(launch.kernel.__name__), launch.arrays
    if not indexed:
        return 0
    count = math.prod(arrays[indexed.indices].shape)

    def spared(names: tuple[str, ...]) -> int:
        given = [arrays[name] for name in names if name in arrays]
        return sum(_nbytes(a) // a.shape[0] * max(a.shape[0] - count, 0) for a in given)

    unread = sum(
        _nbytes(arrays[name]) for name in indexed.written + indexed.unread if name in arrays
    )
    return unread + spared(indexed.read) + spared(indexed.written) + 2 * spared(indexed.updated)


def touched(launch: Any) -> int:
    """About how many bytes a launch moves, from its record alone."""
    if launch.kernel.__name__ in _IDLE:
        return 0
    return sum(map(_nbytes, launch.arrays.values())) - _untouched_by(launch)


def is_triton(instruction: Instruction) -> bool:
    return "triton_kernel_call" in instruction.attributes


def moved(kernel: Instruction, launches: Sequence[Any] = ()) -> int:
    """`launches` are the program's, from `compiling.launches`: they name Triton's arguments."""
    if kernel.opcode == "fusion":
        body = kernel.called[0]
        return _of_fused(body, body[: len(kernel.operands)])
    if kernel.opcode != "custom-call":
        return _of_fused([kernel], list(dict.fromkeys(kernel.operands)))
    read = sum(operand.bytes for operand in kernel.operands)
    if re.search(r'custom_call_target="__cu(blas|dnn)', kernel.attributes):
        return read + kernel.results[0].bytes  # the rest is scratch space
    return read + kernel.bytes - _untouched(kernel, launches)
