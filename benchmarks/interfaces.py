"""Times a random case beside plain JAX through one interface: eager, jit, grad or vmap."""

import functools
import itertools
import json
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import programs, timing
from benchmarks.harness import building, measuring, recipes
from benchmarks.store import Row
from benchmarks.workloads import Floats, Workload
from benchmarks.workloads.spec import Function

type Case = tuple[Workload, list[list[jax.Array]]]  # with sets of arguments to rotate through

EXAMPLES = 4  # under vmap
CPU_ROUNDS = 5


def _case(recipe: recipes.Recipe) -> Case:
    workload = recipes.build(recipe)
    specs, rng = programs.specs(workload), np.random.default_rng(0)

    def draw(_seed: int) -> Iterator[jax.Array]:
        """NumPy draws these, since compiling JAX's generator takes longer than most ops."""
        for spec in filter(lambda spec: isinstance(spec, Floats), specs):
            if spec.scale is None:
                yield jnp.asarray(np.asarray(rng.uniform(0.05, 0.95, spec.shape), spec.dtype))
            else:
                normal = rng.standard_normal(spec.shape, np.float32)
                yield jnp.asarray(np.asarray(spec.scale * normal, spec.dtype))

    ids = [None if isinstance(spec, Floats) else spec.make() for spec in specs]
    return workload, programs.input_sets(draw, ids, timing.copies_for(programs.nbytes(specs)))


def _forward(workload: Workload, sets: list[list[jax.Array]]) -> Case:
    """Leaves out the backward pass, and copies the arrays that a call updates in place."""
    inputs, updates = (
        tuple(replace(i, has_gradient=False) for i in workload.inputs),
        workload.updates,
    )
    sets = [[*map(jnp.copy, s[:updates]), *s[updates : len(inputs)]] for s in sets]
    return replace(workload, inputs=inputs), sets


def _mapped(workload: Workload, sets: list[list[jax.Array]]) -> Case:
    """Maps the first input and those with as many rows, such as labels, and shares the others."""
    axes = [0 if i.shape[:1] == workload.inputs[0].shape[:1] else None for i in workload.inputs]
    vmap = functools.partial(jax.vmap, in_axes=tuple(axes), axis_size=EXAMPLES)
    examples = zip(*itertools.islice(itertools.cycle(sets), EXAMPLES))
    arrays = [each[0] if axis is None else jnp.stack(each) for each, axis in zip(examples, axes)]
    inputs = tuple(replace(i, shape=array.shape) for i, array in zip(workload.inputs, arrays))
    plain = {name: vmap(function) for name, function in workload.plain.items()}
    return replace(workload, ours=vmap(workload.ours), plain=plain, inputs=inputs), [arrays]


def _compiled(interface: str, case: Case, function: Function) -> Any:
    workload, sets = case
    if interface != "eager":
        return programs.lower(workload, function).compile()
    function(*sets[0])
    return programs.both_passes(workload, function)


@functools.lru_cache(1)
def _prepared(job: str) -> dict[str, tuple[Case, dict[str, Future[Any]]]]:
    """Compiles for all of a case's interfaces at once, since that takes most of the time."""
    jax.clear_caches()  # or the eager calls would keep thousands of programs
    recipe, baselines = json.loads(job)
    whole, found = _case(recipe), {}
    with ThreadPoolExecutor(building.THREADS) as threads:
        for interface, names in baselines.items():
            case = whole if interface == "grad" else _forward(*whole)
            workload, _ = case = _mapped(*case) if interface == "vmap" else case
            functions = {"ours": workload.ours} | {name: workload.plain[name] for name in names}
            start = functools.partial(threads.submit, _compiled, interface, case)
            found[interface] = case, {name: start(f) for name, f in functions.items()}
    return found


def measure(
    recipe: recipes.Recipe, interface: str, baselines: dict[str, list[str]], for_cpu: bool
) -> Row:
    """Returns a row with the times of ours and the baselines. It checks no values.

    `baselines` has their names for this interface, and for the case's others that are to follow.
    """
    (workload, sets), futures = _prepared(json.dumps([recipe, baselines]))[interface]
    ready = {name: future.result() for name, future in futures.items()}
    rotation, failures = itertools.cycle(sets), dict[str, str]()
    runs = {name: programs.stopwatch(f, rotation, workload.updates) for name, f in ready.items()}
    times = measuring.race(runs, set(), failures, CPU_ROUNDS * for_cpu)
    if interface == "eager":
        return {"times": times, "failures": failures}
    for name, found in times.items():
        found["temporary_bytes"] = ready[name].memory_analysis().temp_size_in_bytes
    return {"times": times, "failures": failures, "array_bytes": programs.array_bytes(workload)}
