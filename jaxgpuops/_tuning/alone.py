"""`Bench` runs one pass by itself, on operands that were recorded in the user's step.

It checks the pass against its reference, times it, and searches for faster launch settings.
"""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgpuops._tuning import stopwatch
from jaxgpuops._tuning.agreement import Expected
from jaxgpuops._tuning.passes import DEFAULT, PLAIN_REFERENCE, Choice
from jaxgpuops._tuning.step import Recorded

MARGIN = 0.05  # the share of the default's time by which another choice must win
# A setting may add this much temporary memory: 25% of the default's, plus 32 MiB.
_MORE_MEMORY, _MORE_BYTES = 0.25, 2**25


class _Rejected(Exception):
    """A way to run a pass does not compile, fails, or gives wrong values."""


class _Checked(NamedTuple):
    program: stopwatch.Program
    temporary_bytes: int


@contextlib.contextmanager
def bench_for(recorded: Recorded) -> Iterator["Bench"]:
    """Gives a pass's `Bench`, under JAX's options at the op's call, and outside the step's mesh."""
    with recorded.pass_.call.config.restored(), jax.set_mesh(None):
        bench = Bench(recorded)
        try:
            yield bench
        finally:
            vars(bench).clear()  # frees its arrays before the next one's are made


class Bench:
    """A pass with its operands on the device, and its reference's outputs for them.

    If the pass has collectives, it runs on as many devices as in the step, with equal operands.
    """

    def __init__(self, recorded: Recorded) -> None:
        self._pass, self._mesh, place = recorded.pass_, None, recorded.device
        if sizes := self._pass.mesh:
            devices = jax.devices(recorded.device.platform)[: math.prod(sizes.values())]
            self._mesh = jax.sharding.Mesh(np.reshape(devices, [*sizes.values()]), tuple(sizes))
            place = jax.NamedSharding(self._mesh, jax.P())
        self._operands = jax.device_put(recorded.operands(), place)
        self._default: _Checked | None = None
        self._expected = Expected(
            self._compiled(PLAIN_REFERENCE),
            self._operands,
            self._pass.updated_in_place,
            has_products="dot_general" in self._pass.reference_ops,
        )

    def _compiled(self, choice: Choice, donated: tuple[int, ...] = ()) -> Any:
        function: Callable[..., Any] = functools.partial(self._pass.run, choice)
        if self._mesh:
            function = jax.shard_map(
                function, mesh=self._mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False
            )
        return jax.jit(function, donate_argnums=donated).lower(*self._operands).compile()

    def problems(self, choices: list[Choice]) -> dict[Choice, str]:
        """Checks the choices, and returns what is wrong with each that cannot be used."""
        found = {}
        for choice in choices:
            try:
                self._checked(choice)
            except _Rejected as problem:
                found[choice] = f"{self._pass.call.direction} pass {problem}"
        return found

    def seconds(self) -> float:
        """Returns the time that the pass takes by default."""
        return stopwatch.seconds(self._checked(DEFAULT).program)

    def _checked(self, choice: Choice) -> _Checked:
        """Returns the pass as a program to time, or raises `_Rejected`."""
        if choice == DEFAULT and self._default:
            return self._default
        updated = self._pass.updated_in_place
        operands = [a.copy() if i in updated else a for i, a in enumerate(self._operands)]

        def program() -> list[jax.Array]:  # an update goes on from its own last result
            outputs = compiled(*operands)
            for operand, output in updated.items():
                operands[operand] = outputs[output]
            return outputs

        try:
            compiled = self._compiled(choice, tuple(updated))
            outputs = jax.block_until_ready(program())
        except Exception as error:
            if choice == DEFAULT and "out of memory" in str(error).lower():
                raise  # that is no fault of the kernel's
            raise _Rejected(f"fails with {summary(error)}") from error
        if problem := self._expected.disagreement(self._pass.call.wanted, outputs):
            raise _Rejected(f"disagrees with the reference: {problem}")
        checked = _Checked(program, compiled.memory_analysis().temp_size_in_bytes)
        self._default = checked if choice == DEFAULT else self._default
        return checked

    def best_settings(self, end: float) -> tuple[dict[str, int], float]:
        """Searches the launch settings, and returns the best and the seconds that they save.

        Each setting in turn is halved or doubled, for as long as that wins. Nothing is started
        after `end`, a value of `time.monotonic`.
        """
        tried = {self._pass.code(DEFAULT)}
        chosen: dict[str, int] = {}
        best, saved = self._checked(DEFAULT), 0.0
        most_bytes = best.temporary_bytes * (1 + _MORE_MEMORY) + _MORE_BYTES
        margin = MARGIN * self.seconds()
        for name, default in sorted(self._pass.defaults.items(), key=lambda item: _rank(item[0])):
            for values in _neighbours(name, default):
                for value in values:
                    if time.monotonic() > end:
                        return chosen, saved
                    trial = None  # frees the last one's copy of a table
                    trial = self._if_new(chosen | {name: value}, tried)
                    if trial is None or trial.temporary_bytes > most_bytes:
                        break
                    race = stopwatch.race(best.program, trial.program, margin)
                    if not race.is_won:
                        break
                    best, chosen[name] = trial, value
                    saved += race.holder - race.challenger
                if name in chosen:
                    break
        return chosen, saved

    def _if_new(self, overrides: dict[str, int], tried: set[str]) -> _Checked | None:
        """Returns the pass with these settings, unless it was tried already or cannot be used."""
        choice = Choice(settings=tuple(sorted(overrides.items())))
        try:
            code = self._pass.code(choice)
            if code in tried or not self._pass.saves_the_same(choice):
                return None
            tried.add(code)
            return self._checked(choice)
        except Exception:  # a plan may refuse a value in any way
            return None


def summary(error: Exception) -> str:
    """Returns an error's type and the start of its message."""
    return f"{type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _rank(name: str) -> bool:
    """Sorts the settings that usually matter most to the front, in case the time runs out."""
    return name.rpartition(".")[2] not in ("tile", "warps", "held")


def _neighbours(name: str, default: int) -> Iterator[list[int]]:
    """Yields the values to try above the default, and those below it, each nearest first."""
    steps = range(1, 4)
    if name.endswith(".stages"):
        yield [default + step for step in steps]
        yield [default - step for step in steps if step < default]
    else:
        yield [max(default << step, 1) for step in steps]
        yield [default >> step for step in steps if default >> step]
