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
from benchmarks.programs import nbytes

_TAKES_A_PART = ("dynamic-slice", "gather", "slice")
_UPDATES = {"dynamic-update-slice": 1, "scatter": -1}  # and which operand is the update
_ALIAS = re.compile(r"\{\d*\}: \(\d+, \{\}\)")  # of a result and an operand
_RENAMES = ("bitcast", "reshape")


class _Access(NamedTuple):
    """The arguments of a Triton kernel that it does not read or write exactly once."""

    indices: str = ""
    indexed: tuple[str, ...] = ()  # one row is read, or one written, for each index
    updated: tuple[str, ...] = ()  # one row is read and written for each index
    skipped: tuple[str, ...] = ()  # given indices, it leaves their rows to a later launch
    unread: tuple[str, ...] = ()


_GATHERED = ("values", "per_segment", "per_value", "shifts")
_STATES = ("out_value", "out_aux", "out_count")
_ACCESSES = {
    "segment_reduce": _Access("ids", _GATHERED + _STATES),
    "segment_small_reduce": _Access("ids", _GATHERED),
    "segment_fill_empty": _Access("ids", skipped=_STATES, unread=("values", "weights")),
    "segment_dots": _Access("ids", ("source", "x", "maxima", "shifts")),
    "segment_spread": _Access("ids", ("source", "divisors", "maxima", "x")),
    "mark_faults": _Access(unread=("ids", "cotangent", "gradient")),  # unless an id is bad
    "add_rows": _Access("ids", updated=("table",)),
    "update_rows": _Access("ids", updated=("rows", "means", "squares", "row_squares")),
    "unpool_spread": _Access(unread=("owners",)),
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


def _indexed_bytes(array: Any, indices: Any) -> int:
    """Returns the bytes of one row for each index, and at most those of the whole array."""
    mapped = indices.shape[:-1]  # the axes that vmap has put first, and perhaps in the array too
    axes = 1 + len(mapped) * (array.shape[: len(mapped)] == mapped)
    rows = math.prod(array.shape[:axes])
    return nbytes(array) * min(math.prod(indices.shape), rows) // rows


def _launch_of(call: Instruction, launches: Sequence[Any]) -> Any:
    """Returns the record of a Triton call, or None.

    The call does not name its kernel, so the sizes of its arrays tell which launch it is.
    """
    sizes = [array.bytes for i in (call, *call.operands) for array in i.results]
    count = len(sizes) - len(_ALIAS.findall(call.attributes))
    for launch in launches:
        if (count, set(sizes)) == (len(launch.arrays), set(map(nbytes, launch.arrays.values()))):
            return launch
    return None


def touched(launch: Any) -> int:
    """Returns about how many bytes a launch reads and writes, from its record alone."""
    kernel, arrays = launch.kernel.__name__, launch.arrays
    if kernel in _IDLE:
        return 0
    access = _ACCESSES.get(kernel, _Access())
    indices = arrays.get(access.indices)

    def of_argument(name: str, array: Any) -> int:
        if name in access.unread or (indices is not None and name in access.skipped):
            return 0
        if indices is None or name not in access.indexed + access.updated:
            return nbytes(array)
        return _indexed_bytes(array, indices) * (2 if name in access.updated else 1)

    return sum(of_argument(name, array) for name, array in arrays.items())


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
    launch = _launch_of(kernel, launches) if is_triton(kernel) else None
    if launch and launch.kernel.__name__ in (*_ACCESSES, *_IDLE):
        return touched(launch)
    return read + kernel.bytes
