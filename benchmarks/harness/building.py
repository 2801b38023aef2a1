"""Lowers and compiles a workload's programs and makes its ids, for another process to run.

Many processes do this at once. They use the GPU only while XLA tunes a program, or while ids are
sorted into a graph.
"""

import contextlib
import dataclasses
import fcntl
import hashlib
import math
import os
import pickle
import re
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.experimental import serialize_executable

from benchmarks import digests, hlo, programs
from benchmarks.harness import checking, recipes
from benchmarks.harness.pool import describe
from benchmarks.store import Row
from benchmarks.workloads import DETERMINISTIC, Ids, Workload

THREADS = 3
SHRINKS = (1, 8, 64)  # the batch is divided by each in turn, until the float64 check fits
LARGE_PRODUCT = 1 / 16  # of the device's memory
_UNTUNED = {"xla_gpu_autotune_level": 0}  # for programs that are not timed
_DETERMINISTIC = {"xla_gpu_deterministic_ops": True}


@dataclasses.dataclass(frozen=True)
class Program:
    """A compiled program in a form that can be pickled."""

    serialized: tuple[Any, ...]
    fingerprint: str
    temporary_bytes: int
    needed_bytes: int  # its arguments, results and temporaries

    def load(self) -> Any:
        devices = jax.devices()[:1]
        return serialize_executable.deserialize_and_load(*self.serialized, None, devices)


@dataclasses.dataclass(frozen=True)
class Inputs:
    floats: Program
    ids: list[Path | None]  # for each argument its file, or None if it is one of the floats
    updates: int
    nbytes: int


@dataclasses.dataclass(frozen=True)
class Check:
    inputs: Inputs
    ours: Program
    errors: Program
    tolerance: checking.Tolerance


@dataclasses.dataclass(frozen=True)
class Built:
    row: Row  # the fields that need no run
    inputs: Inputs
    contenders: dict[str, Program]  # "ours" first, and the slow baselines last
    slow: set[str]
    repeatable: Program  # ours, as it must give the same bits in every run
    same_bits: Program
    check: Check | None


def _largest_product(lowered: Any) -> int:
    """Returns the bytes that the operands and the result of a product or convolution take."""
    lines = re.findall(r"stablehlo\.(?:dot_general|convolution).*", lowered.as_text())
    arrays = [re.findall(r"tensor<([\dx]+)x[a-z]+(\d+)", line) for line in lines]
    sizes = [[math.prod(map(int, s.split("x"))) * int(bits) // 8 for s, bits in a] for a in arrays]
    return max(map(sum, sizes), default=0)


@dataclasses.dataclass(frozen=True)
class _Builder:
    folder: Path
    memory: int
    threads: ThreadPoolExecutor

    @contextlib.contextmanager
    def _lock(self) -> Iterator[None]:
        with open(self.folder / "lock", "w") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def start(self, lowered: Any, options: dict[str, Any] | None = None) -> Future[Program]:
        """Compiles in a thread. Only a program without `options` is tuned.

        XLA tunes a product on arrays of its real size, so programs with large ones take turns.
        """
        is_large = not options and _largest_product(lowered) > LARGE_PRODUCT * self.memory
        # What one builder has tuned, the others take over.
        options = options or {"xla_gpu_per_fusion_autotune_cache_dir": str(self.folder)}

        def compile_() -> Program:
            with self._lock() if is_large else contextlib.nullcontext():
                compiled = lowered.compile(options)
            sizes = compiled.memory_analysis()
            arrays = sizes.argument_size_in_bytes + sizes.output_size_in_bytes
            return Program(
                serialize_executable.serialize(compiled),
                f"{options} {hashlib.sha1(hlo.fingerprint(compiled).encode()).hexdigest()}",
                sizes.temp_size_in_bytes,
                arrays - sizes.alias_size_in_bytes + sizes.temp_size_in_bytes,
            )

        return self.threads.submit(compile_)

    def _saved(self, ids: Ids) -> Path:
        """Files are named by their content, since several rows share a graph of gigabytes."""
        array = np.asarray(ids.make(), order="C")
        path = self.folder / f"{hashlib.sha1(array).hexdigest()} {array.dtype}{array.shape}.npy"
        if not path.exists():
            np.save(unfinished := self.folder / f"{os.getpid()}.npy", array)
            unfinished.replace(path)
        return path

    def inputs(self, workload: Workload) -> Inputs:
        floats = self.start(programs.lower_floats(workload), _UNTUNED)
        ids = [self._saved(s) if isinstance(s, Ids) else None for s in programs.specs(workload)]
        nbytes = programs.nbytes(programs.types(workload))
        return Inputs(floats.result(), ids, workload.updates, nbytes)

    def check(self, recipe: recipes.Recipe, inputs: Inputs, ours: Program, row: Row) -> Check:
        """Returns the check of the workload itself, or of the largest version of it that fits."""
        for shrink in SHRINKS:
            workload = recipes.build(recipe, shrink)
            checked = workload.checked_as or workload
            lowered = checking.lower_errors(checked)
            errors = self.start(lowered, _UNTUNED).result()
            if errors.needed_bytes < 0.9 * self.memory:
                break
        else:
            raise MemoryError("the float64 reference does not fit on this device")
        if shrink > 1 or workload.checked_as:
            row["checked_as"] = checked.name
            with jax.default_matmul_precision("highest"):
                smaller = self.start(programs.lower(checked, checked.ours), _UNTUNED)
            inputs, ours = self.inputs(checked), smaller.result()
        return Check(inputs, ours, errors, checking.tolerance(checked, lowered))


def build(recipe: recipes.Recipe, path: str, memory: int, for_cpu: bool) -> Row:
    """Writes a workload's `Built` to `path`, and returns the fields of its row so far.

    Args:
      recipe: How to make the workload.
      path: A file in a folder that all the workers share.
      memory: The bytes that the device has for one workload.
      for_cpu: Whether to leave out the deterministic baseline, as a CPU has no other mode.
    """
    workload = recipes.build(recipe)
    row: Row = {"least_bytes": programs.least_bytes(workload), "failures": {}}
    row["array_bytes"] = programs.array_bytes(workload)
    lowered = programs.lower(workload, workload.ours)
    row["device_code"] = digests.of_lowered(lowered)
    too_large = {"skipped": f"it does not fit in {memory / 1e9:.3g} GB"}
    if row["array_bytes"] > memory:
        return too_large
    slow = {*workload.slow, DETERMINISTIC}
    with ThreadPoolExecutor(THREADS) as threads:
        builder = _Builder(Path(path).parent, memory, threads)
        uses_cudnn = re.search(r"stablehlo\.convolution|__cudnn", lowered.as_text())
        ours = repeatable = builder.start(lowered)
        if uses_cudnn:  # whose convolutions and attention add atomically, unless told not to
            again = programs.lower(workload, workload.ours)  # two threads must not share a module
            repeatable = builder.start(again, _DETERMINISTIC | _UNTUNED)
        same_bits = builder.start(checking.lower_same_bits(workload), _UNTUNED)
        started = {"ours": ours}
        for baseline in sorted(workload.plain, key=slow.__contains__):
            options = _DETERMINISTIC if baseline == DETERMINISTIC else None
            try:
                if not (options and for_cpu):
                    program = programs.lower(workload, workload.plain[baseline])
                    started[baseline] = builder.start(program, options)
            except Exception as error:
                row["failures"][baseline] = describe(error)
        if repeatable.result().needed_bytes + same_bits.result().needed_bytes / 2 > memory:
            threads.shutdown(cancel_futures=True)
            return too_large
        inputs, check = builder.inputs(workload), None
        try:
            check = builder.check(recipe, inputs, ours.result(), row)
        except Exception as error:
            row["failure"] = f"not checked: {describe(error)}"
    contenders = {"ours": ours.result()}
    for contender, future in started.items():
        if error := future.exception():
            row["failures"][contender] = describe(error)
        else:
            contenders[contender] = future.result()
    built = Built(row, inputs, contenders, slow, repeatable.result(), same_bits.result(), check)
    Path(path).write_bytes(pickle.dumps(built))
    return row
