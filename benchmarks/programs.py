"""Turns a workload into the programs that make its inputs and run it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import timing
from benchmarks.workloads import Floats, Workload

_HUGE = 2**25  # elements


def nbytes(tree: Any) -> int:
    return sum(math.prod(a.shape) * jnp.dtype(a.dtype).itemsize for a in jax.tree.leaves(tree))


def result_types(workload: Workload) -> list[jax.ShapeDtypeStruct]:
    inputs = [jax.ShapeDtypeStruct(i.shape, i.dtype) for i in workload.inputs]
    return jax.tree.leaves(jax.eval_shape(workload.ours, *inputs))


def specs(workload: Workload) -> list[Any]:
    """The inputs, and then a cotangent for each result unless it is a loss or has no gradient."""
    has_backward = any(i.has_gradient for i in workload.inputs) and not workload.updates
    return [
        *workload.inputs,
        *[Floats(r.shape, r.dtype) for r in result_types(workload) if has_backward and r.ndim > 0],
    ]


def types(workload: Workload) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct(spec.shape, spec.dtype) for spec in specs(workload)]


def both_passes(workload: Workload, function: Callable[..., Any]) -> Callable[..., Any]:
    count = len(workload.inputs)
    moving = [i for i, spec in enumerate(workload.inputs) if spec.has_gradient]

    def step(*arrays: jax.Array) -> tuple[Any, ...]:
        args, cotangent = arrays[:count], arrays[count:]
        if workload.updates or not moving:
            return tuple(jax.tree.leaves(function(*args)))

        def of_moving(*moved: jax.Array) -> list[jax.Array]:
            replaced = dict(zip(moving, moved))
            return jax.tree.leaves(function(*[replaced.get(i, a) for i, a in enumerate(args)]))

        values, pullback = jax.vjp(of_moving, *[args[i] for i in moving])
        if not cotangent:
            return *values, *pullback([jnp.ones_like(value) for value in values])
        # A model keeps the two passes apart.
        values, pullback, late = jax.lax.optimization_barrier((values, pullback, cotangent))
        return *values, *pullback([g.astype(value.dtype) for g, value in zip(late, values)])

    return step


def output_types(workload: Workload) -> tuple[jax.ShapeDtypeStruct, ...]:
    """Returns the types of the results, and then those of the gradients."""
    return jax.eval_shape(both_passes(workload, workload.ours), *types(workload))


def lower(workload: Workload, function: Callable[..., Any], device: Any = None) -> Any:
    return jax.jit(
        both_passes(workload, function),
        donate_argnums=tuple(range(workload.updates)),
        out_shardings=device and jax.sharding.make_single_device_sharding(device),
    ).lower(*types(workload))


def lower_floats(workload: Workload) -> Any:
    """The program that draws the float inputs."""
    floats = [spec for spec in specs(workload) if isinstance(spec, Floats)]
    # Arrays that are not huge are cut from one draw, since each draw takes long to compile.
    together: dict[Any, list[int]] = {}
    for i, spec in enumerate(floats):
        is_huge = math.prod(spec.shape) > _HUGE
        together.setdefault((i if is_huge else -1, spec.scale is None), []).append(i)

    def draw(seed: jax.Array) -> list[jax.Array]:
        drawn = {}
        for key, members in zip(
            jax.random.split(jax.random.key(seed), len(together)), together.values()
        ):
            sizes = [math.prod(floats[i].shape) for i in members]
            if floats[members[0]].scale is None:
                numbers = jax.random.uniform(key, (sum(sizes),), jnp.float32, 0.05, 0.95)
            else:
                numbers = jax.random.normal(key, (sum(sizes),), jnp.float32)
            if len(members) > 1:
                numbers = jax.lax.optimization_barrier(numbers)
            drawn |= dict(zip(members, jax.lax.split(numbers, sizes)))
        return [
            (drawn[i] * (spec.scale or 1)).reshape(spec.shape).astype(spec.dtype)
            for i, spec in enumerate(floats)
        ]

    return jax.jit(draw).lower(0)


def input_sets(
    draw: Callable[[int], Sequence[jax.Array]], ids: Sequence[np.ndarray | None], copies: int
) -> list[list[jax.Array]]:
    """Returns sets of arguments: the `ids`, and the floats that `draw` gives in place of None."""
    drawn = (iter(draw(seed)) for seed in range(copies))
    return [[next(floats) if i is None else jnp.array(i) for i in ids] for floats in drawn]


def inputs_to_time(workload: Workload) -> list[list[jax.Array]]:
    """Makes in this process as many sets of a workload's arguments as keep them out of L2."""
    ids = [None if isinstance(spec, Floats) else spec.make() for spec in specs(workload)]
    copies = timing.copies_for(nbytes(types(workload)))
    return input_sets(lower_floats(workload).compile(), ids, copies)


def stopwatch(program: Any, rotation: Iterator[list[jax.Array]], updates: int = 0) -> timing.Run:
    """Each call of the program takes the next set of inputs, and replaces the first `updates`."""

    def run(calls: int) -> None:
        for arrays in itertools.islice(rotation, calls):
            results = None  # frees the last call's outputs
            results = program(*arrays)
            arrays[:updates] = results[:updates]
        jax.block_until_ready(results)

    return run


def array_bytes(workload: Workload) -> int:
    """The memory that the inputs and the results take."""
    inputs, results = types(workload), output_types(workload)
    return nbytes(inputs) + nbytes(results[workload.updates :])


def least_bytes(workload: Workload) -> float | None:
    """Inputs and cotangent read once, result and gradients written once, and the rereads."""
    if workload.rereads is None:
        return None
    inputs, results = types(workload), output_types(workload)
    floats = [t for t, spec in zip(inputs, workload.inputs) if isinstance(spec, Floats)]
    again = workload.rereads[0] * nbytes(floats) + workload.rereads[1] * nbytes(results[0])
    return nbytes(inputs) + nbytes(results) + again * (len(results) > 1)
