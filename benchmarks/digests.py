"""`python -m benchmarks.digests`: whether today's device code is that which has run on a GPU.

The campaign records with each row and each test of values a digest of the PTX that ran. This
command compiles the same programs for an H100, which need not be there, lists those whose digest
differs, and stores today's digests for the README's statement.
"""

import argparse
import functools
import hashlib
import multiprocessing
import os
import re
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxlib.mlir import ir

from benchmarks import offline, store
from jaxgpuops._checks.comparing import with_gradients

DTYPES = ("float32", "bfloat16", "float16", "float64")
TODAY = store.RESULTS / "device-code.jsonl"

_KERNEL = re.compile(rb"\.version \d.*?// -- End function\n}", re.DOTALL)
_LINE_NUMBERS = re.compile(r"//.*|\.loc\s.*|\$L__(tmp|func_begin|func_end)\d+:|\.reg \S+\s+%\w+<.*")


def kernels(lowered: jax.stages.Lowered) -> list[str]:
    """The PTX of each Triton launch in a program, as the GPU's assembler gets it."""
    found = []

    def visit(operation: Any) -> Any:
        attributes = operation.attributes
        if "call_target_name" in attributes and "triton" in attributes["call_target_name"].value:
            call = zlib.decompress(attributes["mhlo.backend_config"]["opaque"].value_bytes)
            [ptx] = _KERNEL.findall(call)
            found.append(ptx.decode())
        return ir.WalkResult.ADVANCE

    module: Any = lowered.compiler_ir()
    module.operation.walk(visit)
    return found


def instructions(ptx: str) -> str:
    """PTX without line numbers, the kernel's name, or the numbers of its registers."""
    [name] = re.findall(r"\.entry (\w+)", ptx)
    bare = re.sub(rf"\b{name}(?=\(|_param)", "kernel", _LINE_NUMBERS.sub("", ptx))
    numbers: dict[str, int] = {}
    bare = re.sub(
        r"(%[a-z]+)\d+", lambda m: f"{m[1]}{numbers.setdefault(m[0], len(numbers))}", bare
    )
    return " ".join(bare.split())


def of_lowered(lowered: jax.stages.Lowered) -> str:
    """A digest of all the device code of ours in a program."""
    distinct = sorted({instructions(ptx) for ptx in kernels(lowered)})
    return hashlib.sha256("\n".join(distinct).encode()).hexdigest()[:16]


def ops_in(function: Callable[..., Any], args: Any) -> list[str]:
    """The names of the ops that a function calls."""
    return sorted(set(re.findall(r"call=(\w+)\.forward", str(jax.make_jaxpr(function)(*args)))))


def name_of_test(case_name: str, dtype: str) -> str:
    return f"test: {case_name}, {dtype}"


def _of_case(case: Any, dtype: str) -> dict[str, Any]:
    args = case.arguments(jnp.dtype(dtype))
    with jax.enable_x64(dtype == "float64"), jax.default_matmul_precision("highest"):
        lowered = offline.lower_for_gpu(with_gradients(case.function), args)
        return {"ops": ops_in(case.function, args), "device_code": of_lowered(lowered)}


def _of_workload(workload: Any) -> dict[str, Any]:
    from benchmarks import programs

    both = programs.both_passes(workload, workload.ours)
    return {"device_code": of_lowered(offline.lower_for_gpu(both, programs.types(workload)))}


@functools.cache
def _programs() -> dict[str, Callable[[], dict[str, Any]]]:
    """For each test case in each dtype, and for each workload: how to get today's row."""
    from benchmarks.workloads import workloads
    from tests.cases import CASES

    return {
        name_of_test(case.name, dtype): functools.partial(_of_case, case, dtype)
        for case in CASES
        for dtype in DTYPES
    } | {w.name: functools.partial(_of_workload, w) for w in workloads(small=False)}


def row(name: str) -> dict[str, Any]:
    """Today's digest of one program."""
    return {"name": name} | _programs()[name]()


def _rows(names: list[str], jobs: int) -> Iterator[dict[str, Any]]:
    if jobs == 1:
        yield from map(row, names)
    else:
        with multiprocessing.get_context("spawn").Pool(jobs) as pool:
            yield from pool.imap(row, names, chunksize=len(DTYPES))


def _results(gpu: str) -> list[store.Row]:
    files = (store.RESULTS / f"{gpu}{kind}.jsonl" for kind in ("-tests", ""))
    return [row for file in files for row in store.read(file).values()]


def changed(today: dict[str, dict[str, Any]]) -> list[str]:
    """The programs whose device code has not passed on a GPU, or has failed there since."""
    rows = [row for gpu in store.GPUS for row in _results(gpu)]
    ran = {(row["name"], row.get("device_code")) for row in rows if store.has_passed(row)}
    # A crash may leave no digest. It then counts against the code that had passed.
    attempts = (row | store.latest(row) for row in rows)
    ran -= {(row["name"], row.get("device_code")) for row in attempts if "failure" in row}
    return [name for name, row in today.items() if (name, row["device_code"]) not in ran]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.digests", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regex for the programs' names")
    parser.add_argument("--print", action="store_true", help="print the digests, and store nothing")
    options = parser.parse_args()
    names = [name for name in _programs() if re.search(options.pattern, name)]
    if options.print:
        for found in _rows(names, jobs=1):
            print(found["device_code"], found["name"], flush=True)
        return
    before = store.read(TODAY)
    fresh = {found["name"]: found for found in _rows(names, os.cpu_count() or 1)}
    known = before | fresh
    store.rewrite(TODAY, [known[name] for name in _programs() if name in known])
    moved = sum(before.get(name) != found for name, found in fresh.items())
    print(f"{moved} of {len(fresh)} digests differ from those that this command last stored.")
    for name in changed(fresh):
        print(f"Has not run on a GPU: {name}")


if __name__ == "__main__":
    os.environ["JAX_PLATFORMS"] = "cpu"  # for the workers
    jax.config.update("jax_platforms", "cpu")
    main()
