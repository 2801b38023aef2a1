"""`Tuning` holds what `tune` found. It prints as a table, applies in a block, and is stored."""

import contextvars
import dataclasses
import hashlib
import json
import os
from pathlib import Path
from typing import Any

from jaxgpuops._core import settings
from jaxgpuops._tuning.choices import Choices, Entry
from jaxgpuops._tuning.passes import Choice

_FORMAT, _VERSION = "jaxgpuops tuning", 1
_blocks: contextvars.ContextVar[tuple[Any, ...]] = contextvars.ContextVar("blocks", default=())


@dataclasses.dataclass
class TunedPass:
    """The launch settings of one pass, with the `name` and `digest` of its `Pass`."""

    name: str
    digest: str
    settings: dict[str, int] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class TunedCall:
    """One row of the table: an op on arguments of certain types. Times are seconds for each step.

    A time that was not measured is None.
    """

    op: str
    arguments: str
    count: int
    passes: list[TunedPass]
    backend: str | None = None
    atomics: bool = False
    cost: float | None = None
    gain: float | None = None
    saved: float = 0.0
    notes: list[str] = dataclasses.field(default_factory=list)

    def choice(self, pass_: TunedPass) -> Choice:
        """Returns how one of the passes runs."""
        if self.backend:
            return Choice(self.backend, self.atomics)
        return Choice(settings=tuple(sorted(pass_.settings.items())))

    @property
    def runs(self) -> str:
        """What was chosen, in words."""
        if self.backend:
            return f'"{self.backend}"' + " with atomics" * self.atomics
        named = [
            f"{tuned.name.partition('(')[0]} {name}={value}"
            for tuned in self.passes
            for name, value in tuned.settings.items()
        ]
        return ", ".join(dict.fromkeys(named)) or "the default"


@dataclasses.dataclass(frozen=True, repr=False)
class Tuning:
    """What `tune` found for a step on one kind of device. Print it for a table.

    Ops that are called in a `with tuning:` block run as it says, and a jitted function is traced
    again for that. A call with other shapes keeps its default. So does one whose entry was made on
    another kind of device or for other kernels, with a warning.

    Attributes:
      device: The kind of the device, as JAX names it.
      calls: The table's rows, each with `op`, `arguments`, `count`, `backend` and `notes`, and with
        `cost`, `gain` and `saved` in seconds for each step.
      before: The seconds that a step takes by default, or None if the time ran out.
      after: The seconds that it takes with this tuning.
    """

    device: str
    calls: list[TunedCall]
    before: float | None = None
    after: float | None = None

    def __enter__(self) -> "Tuning":
        block = settings.tuner(choices_of(self.device, self.calls))
        block.__enter__()
        _blocks.set((*_blocks.get(), block))
        return self

    def __exit__(self, *error: Any) -> None:
        *outer, block = _blocks.get()
        _blocks.set(tuple(outer))
        block.__exit__(*error)

    def __repr__(self) -> str:
        rows = [["Op", "Calls", "Cost", "Gain over jnp", "Tuning saves", "Arguments", "Runs"]]
        for call in self.calls:
            times = map(_milliseconds, (call.cost, call.gain, call.saved or None))
            rows.append([call.op, str(call.count), *times, call.arguments, call.runs])
        widths = [max(map(len, column)) for column in zip(*rows)]
        table = ["  ".join(map("{:{}{}}".format, row, "<>>>><<", widths)).rstrip() for row in rows]
        before, after = map(_milliseconds, (self.before, self.after))
        title = f"On {self.device}, a step takes {before} by default and {after} with this tuning."
        notes = [f"{c.op}({c.arguments}): {note}" for c in self.calls for note in c.notes]
        return "\n".join([title if self.before else f"On {self.device}:", "", *table, "", *notes])

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes a JSON file. A file that is there already is replaced only by a whole one."""
        content = {"format": _FORMAT, "version": _VERSION} | dataclasses.asdict(self)
        partial = Path(f"{os.fspath(path)}.{os.getpid()}.partial")
        partial.write_text(json.dumps(content | {"checksum": _checksum(content)}, indent=1) + "\n")
        partial.replace(path)

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Tuning":
        """Reads a file that `save` wrote. If it is damaged, raises a ValueError that names it."""
        problem = f"Tuning.load: {os.fspath(path)}"
        remedy = "Restore it, or run jgo.tune again."
        try:
            content = _parsed(Path(path).read_bytes())
        except ValueError as error:
            raise ValueError(f"{problem} is damaged, and no JSON: {error}. {remedy}") from error
        if not isinstance(content, dict) or content.get("format") != _FORMAT:
            raise ValueError(f"{problem} is not a tuning. Pass a file that Tuning.save wrote.")
        if isinstance(version := content.get("version"), int) and version > _VERSION:
            raise ValueError(f"{problem} has format {version}, so it needs a later jaxgpuops.")
        if content.pop("checksum", None) != _checksum(content):
            raise ValueError(f"{problem} is damaged or edited: its checksum is wrong. {remedy}")
        calls = [
            TunedCall(**call | {"passes": [TunedPass(**tuned) for tuned in call["passes"]]})
            for call in content["calls"]
        ]
        return cls(content["device"], calls, content["before"], content["after"])


def choices_of(device: str, calls: list[TunedCall]) -> Choices:
    """Returns the tuner that runs the calls as they say now."""
    entries = [
        Entry(call.op, call.arguments, tuned.name, tuned.digest, call.choice(tuned))
        for call in calls
        for tuned in call.passes
    ]
    return Choices(device, tuple(entries))


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1e3:,.{3 if abs(seconds) < 0.01 else 1}f} ms"


def _parsed(text: str | bytes) -> Any:
    """Reads JSON, in which 8 and 8.0 are one number. It gives an integer for both."""
    return json.loads(text, parse_float=lambda s: int(x) if (x := float(s)).is_integer() else x)


def _checksum(content: dict[str, Any]) -> str:
    """Hashes the values, so that a tool may lay the file out anew."""
    values = _parsed(json.dumps(content))
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]
