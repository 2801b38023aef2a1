"""Reads the text of a program that XLA has compiled."""

import dataclasses
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_HEADER = re.compile(r"(ENTRY )?(%\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?(%\S+) = (.*?) ([\w-]+)\((.*?)\)(.*)$")
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_NAME = re.compile(r"%[\w.-]+")


class Array(NamedTuple):
    size: int
    bits: int

    def bytes_in(self, elements: int) -> int:
        return min(elements, self.size) * self.bits // 8

    @property
    def bytes(self) -> int:
        return self.bytes_in(self.size)


@dataclasses.dataclass(eq=False)
class Instruction:
    name: str
    opcode: str
    results: list[Array]
    operands: list["Instruction"]
    attributes: str
    is_root: bool
    called: list[list["Instruction"]]  # the computations that its attributes name

    @property
    def size(self) -> int:
        return sum(array.size for array in self.results)

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.results)

    @property
    def trips(self) -> int | None:
        """How often a loop runs, if XLA can tell."""
        match = re.search(r'"known_trip_count":\{(?:"n":"(\d+)")?', self.attributes)
        return int(match[1] or 0) if match else None


def _arrays(type_: str) -> list[Array]:
    return [
        Array(math.prod(map(int, filter(None, sides.split(",")))), int(bits or 8))
        for bits, sides in _ARRAY.findall(type_)
    ]


def entry(program: Any) -> list[Instruction]:
    """The instructions of the main computation. Parameters come first, in their order.

    An asynchronous pair appears as the plain instruction, and a bitcast where it ends.
    """
    computations: dict[str, list[Instruction]] = {}
    for line in program.as_text().splitlines():
        if header := _HEADER.match(line):
            current = computations["ENTRY" if header[1] else header[2]] = []
            named: dict[str, Instruction] = {}
            numbers: dict[str, int] = {}
        elif match := _INSTRUCTION.match(line):
            root, name, type_, opcode, within, attributes = match.groups()
            operands = [named[n] for n in _NAME.findall(within)]
            called = [computations[n] for n in _NAME.findall(attributes) if n in computations]
            if opcode.endswith("-done"):
                start = operands[0]
                start.opcode, start.results = start.opcode.removesuffix("-start"), _arrays(type_)
                opcode = "bitcast"
            named[name] = Instruction(
                name, opcode, _arrays(type_), operands, attributes, bool(root), called
            )
            if opcode == "parameter":
                numbers[name] = int(within)
                current.insert(sum(n < numbers[name] for n in numbers.values()), named[name])
            else:
                current.append(named[name])
    return computations["ENTRY"]


def everywhere(computation: list[Instruction]) -> Iterator[Instruction]:
    for instruction in computation:
        yield instruction
        for called in instruction.called:
            yield from everywhere(called)


def sorts(program: Any) -> int:
    """Counts a compiled program's sorts, whether they are XLA's own or calls of CUB."""
    return sum(
        i.opcode == "sort" or (i.opcode == "custom-call" and "cub_sort" in i.attributes)
        for i in everywhere(entry(program))
    )


def fingerprint(program: Any) -> str:
    """A program's text without its names and source locations."""
    kept = []
    for line in program.as_text().splitlines():
        if header := _HEADER.match(line):
            kept.append(header[2])
        elif _INSTRUCTION.match(line):
            kept.append(re.sub(r", metadata=\{.*?\}(?=,|$)", "", line))
    numbers: dict[str, str] = {}
    return _NAME.sub(lambda name: numbers.setdefault(name[0], f"%{len(numbers)}"), "\n".join(kept))
