"""`tune`: records a step's op calls, checks each, and looks for faster ways to run them."""

import dataclasses
import numbers
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxgpuops._core.table import CPU, REFERENCE, TRITON
from jaxgpuops._tuning import stopwatch
from jaxgpuops._tuning.alone import MARGIN, bench_for, summary
from jaxgpuops._tuning.passes import DEFAULT, PLAIN_REFERENCE, Choice
from jaxgpuops._tuning.step import Recorded, Step
from jaxgpuops._tuning.tuning import TunedCall, TunedPass, Tuning, choices_of


def tune(
    step: Callable[..., Any],
    *args: Any,
    deterministic: bool = True,
    seconds: float = 600,
    progress: bool = True,
) -> Tuning:
    """Checks and times the ops in `step(*args)` on this device, and finds faster ways to run them.

    Each op call is checked against the reference on the step's own data. One that disagrees is
    reported, and gets the reference. Then its launch settings are timed, and it is tried as jnp
    code inside the whole step; on a CPU, on each of its other backends too. The default stays
    unless another choice saves 5% of the op's time. Nothing changes until you enter the result.

    Args:
      step: A function that `jax.jit` can compile, such as a training step. It may be jitted
        already, and may donate or mutate its arguments: yours stay as they are.
      *args: Its arguments, with real data. Leaves that are not arrays are static.
      deterministic: Whether to leave out jnp code that has atomic scatters, which a GPU adds up in
        no fixed order.
      seconds: The time after which nothing more is tried. The costliest ops go first.
      progress: Whether to print each stage to standard error.

    Returns:
      A `Tuning`, to print, to enter with `with`, and to save.

    Example:
      >>> step = jax.jit(jax.grad(lambda x: jgo.avg_pool(x, (2, 2)).sum()))
      >>> x = jnp.ones((2, 8, 8, 4))
      >>> tuning = jgo.tune(step, x, progress=False)
      >>> with tuning:
      ...     print(step(x).sum())
      392.0
    """
    if not callable(step):
        raise TypeError(f"tune: step must be a function, not {type(step).__name__}.")
    if not isinstance(seconds, numbers.Real) or not seconds > 0:
        raise ValueError(f"tune: seconds={seconds!r} is not valid. Pass a positive number.")
    if jax.process_count() > 1:
        raise RuntimeError(
            "tune: several processes would make different choices. Tune in one process, with the "
            "same share of the arrays on each device, and load the saved file in all of them."
        )
    return _Search(Step(step, args), deterministic, float(seconds), progress).run()


@dataclasses.dataclass
class _OpCall:
    """An op call's row of the table, with its recorded passes, and the backends that are right."""

    row: TunedCall
    recorded: list[Recorded]
    counts: list[int]
    alternatives: list[Choice] = dataclasses.field(default_factory=list)

    def __str__(self) -> str:
        return f"{self.row.op}({self.row.arguments})"


def _op_calls(recorded: list[Recorded]) -> list[_OpCall]:
    """Groups the passes by op, types and options: a call's two passes get the same backend."""
    groups: dict[Any, dict[tuple[str, str], list[Recorded]]] = {}
    for one in recorded:
        found = one.pass_
        key = (found.call.op.name, found.arguments, found.options, found.target.backend)
        groups.setdefault(key, {}).setdefault((found.name, found.digest), []).append(one)
    calls = []
    for (op, arguments, *_), passes in groups.items():
        firsts = [equal[0] for equal in passes.values()]
        counts = [sum(w.count for w in {one.watched for one in equal}) for equal in passes.values()]
        forward = [n for n, one in zip(counts, firsts) if one.pass_.call.direction == "forward"]
        row = TunedCall(op, arguments, sum(forward or counts), [TunedPass(*key) for key in passes])
        calls.append(_OpCall(row, firsts, counts))
    return calls


def candidates(call: _OpCall, device: str, deterministic: bool) -> list[Choice]:
    """Returns the ways to run a call besides the default, the reference first."""
    passes = [one.pass_ for one in call.recorded]
    first, found = passes[0], [Choice(REFERENCE)]
    if first.target.backend in (CPU, REFERENCE) and device == "cpu":
        if first.call.implementation is None and not first.mesh:
            others = sorted(first.call.op.backends.entries.keys() - {REFERENCE, TRITON})
            found += map(Choice, others)
    else:
        scatters = {op for one in passes for op in one.reference_ops if "scatter" in op}
        if scatters and not deterministic:
            found.append(PLAIN_REFERENCE)
        elif "select_and_scatter" in scatters:  # the one scatter that no kernel replaces
            found = []
    return [choice for choice in found if choice.backend != first.target.backend]


class _Search:
    """The stages of `tune`. Each writes what it finds into the calls' rows."""

    def __init__(self, step: Step, deterministic: bool, seconds: float, progress: bool) -> None:
        self.step, self.deterministic, self.progress = step, deterministic, progress
        self.start = time.monotonic()
        self.end = self.start + seconds
        self.say("recording the step's op calls")
        try:  # on the reference, so that a wrong kernel cannot spoil the data of later calls
            recorded = step.record(PLAIN_REFERENCE)
        except jax.errors.JaxRuntimeError:  # it may need more memory than there is
            recorded = step.record(DEFAULT)
        if not recorded:
            raise ValueError(
                "tune: the step runs no op of jaxgpuops. It must return or mutate what it "
                "computes, and an op with implementation='xla' is plain jnp code."
            )
        self.device, self.calls = recorded[0].device.device_kind, _op_calls(recorded)

    @property
    def rows(self) -> list[TunedCall]:
        return [call.row for call in self.calls]

    def say(self, text: str) -> None:
        if self.progress:
            print(f"tune [{time.monotonic() - self.start:4.0f} s] {text}", file=sys.stderr)

    def has_time(self) -> bool:
        return time.monotonic() < self.end

    def each(self, calls: list[_OpCall], doing: str, missed: str) -> Iterator[_OpCall]:
        """Yields the calls while there is time, and notes in the others what was `missed`."""
        for number, call in enumerate(calls, 1):
            if self.has_time():
                self.say(f"{doing} {number} of {len(calls)}: {call}")
                yield call
            else:
                call.row.notes.append(f"The time ran out before {missed}.")

    def compiled(self) -> stopwatch.Program:
        """Compiles the step as the rows say now, and runs it once."""
        program = self.step.compiled(choices_of(self.device, self.rows))
        jax.block_until_ready(program())
        return program

    def run(self) -> Tuning:
        self.calls.sort(key=lambda call: -sum(a.nbytes for a in call.recorded[0].watched.operands))
        for call in self.each(self.calls, "checking", "it was checked"):
            self.check(call)
        self.calls.sort(key=lambda call: -(call.row.cost or 0))
        if not self.has_time():
            return Tuning(self.device, self.rows)
        self.say("compiling the step")
        default = self.compiled()
        best = self.with_settings(default)
        with_others = [call for call in self.calls if call.alternatives]
        for call in self.each(with_others, "trying other backends for", "it was tried as jnp code"):
            best = self.with_best_backend(call, best)
        if best is default:
            before = after = stopwatch.seconds(default)
        else:
            before, after, _ = stopwatch.race(default, best, 0)
        self.say("done")
        return Tuning(self.device, self.rows, before, after)

    def check(self, call: _OpCall) -> None:
        """Checks and times the default, and checks the others. A wrong default is replaced."""
        row, cost = call.row, 0.0
        problems: dict[Choice, str] = {}
        others = candidates(call, self.device, self.deterministic)
        for recorded, count in zip(call.recorded, call.counts):
            try:
                with bench_for(recorded) as bench:
                    problems = bench.problems([DEFAULT, *others]) | problems
                    cost += 0 if DEFAULT in problems else count * bench.seconds()
            except jax.errors.JaxRuntimeError as error:  # there is too little memory, as a rule
                row.notes.append(f"Its check is not whole, as it fails with {summary(error)}")
                if DEFAULT not in problems:
                    return
        for choice, why in problems.items():
            who = f'"{choice.backend}"' if choice.backend else "The default"
            row.notes.append(f"{who} is not used, since its {why}.")
        call.alternatives = [choice for choice in others if choice not in problems]
        if DEFAULT not in problems:
            row.cost = cost
            if call.recorded[0].pass_.call.implementation is not None:  # the user has chosen
                call.alternatives = []
            return
        problem = f"tune: in {call}, the {problems[DEFAULT]}."
        if not call.alternatives or call.alternatives[0].backend != REFERENCE:
            raise RuntimeError(
                f"{problem} No deterministic reference can replace it. Pass deterministic=False."
            )
        warnings.warn(f"{problem} The tuning gives it the reference.", stacklevel=4)
        row.backend, row.atomics, _ = call.alternatives.pop(0)

    def with_settings(self, default: stopwatch.Program) -> stopwatch.Program:
        """Tunes the launch settings in half of the time left, and returns the step with them."""
        calls = [c for c in self.calls if c.row.cost and any(r.pass_.defaults for r in c.recorded)]
        end = (time.monotonic() + self.end) / 2
        for call in self.each(calls, "timing the settings of", "its settings were timed"):
            for recorded, count, tuned in zip(call.recorded, call.counts, call.row.passes):
                if recorded.pass_.defaults and time.monotonic() < end:
                    try:
                        with bench_for(recorded) as bench:
                            tuned.settings, saved = bench.best_settings(end)
                        call.row.saved += count * saved
                    except jax.errors.JaxRuntimeError as error:
                        call.row.notes.append(f"Timing its settings fails with {summary(error)}")
            if time.monotonic() >= end:
                call.row.notes.append("The time ran out before all its settings were timed.")
        if not (changed := [call.row for call in calls if call.row.saved]):
            return default
        try:
            program = self.compiled()
            if not stopwatch.race(program, default, 0).is_won:
                return program
            why = "is slower with them"
        except Exception as error:
            why = f"fails with {summary(error)}"
        for row in changed:
            row.notes.append(f"Settings that won alone are not used, as the whole step {why}.")
            row.saved, row.passes = 0.0, [TunedPass(t.name, t.digest) for t in row.passes]
        return default

    def with_best_backend(self, call: _OpCall, best: stopwatch.Program) -> stopwatch.Program:
        """Tries a call's other backends inside the whole step, and returns the fastest step."""
        row = call.row
        margin = MARGIN * (row.cost or 0)
        for choice in call.alternatives:
            if not self.has_time():
                break
            kept = row.backend, row.atomics
            row.backend, row.atomics, _ = choice
            try:
                program = self.compiled()
                race = stopwatch.race(best, program, margin)
            except Exception as error:
                row.notes.append(f"On {row.runs} the whole step fails with {summary(error)}")
                row.backend, row.atomics = kept
                continue
            if choice == Choice(REFERENCE):
                row.gain = race.challenger - race.holder
            if race.is_won:
                best, row.saved = program, row.saved + race.holder - race.challenger
            else:
                row.backend, row.atomics = kept
        return best
