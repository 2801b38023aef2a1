"""Turns a workload into the programs that make its inputs, run it and check it."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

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


def lower(workload: Workload, function: Callable[..., Any], device: Any = None) -> Any:
    return jax.jit(
        both_passes(workload, function),
        donate_argnums=tuple(range(workload.updates)),
        out_shardings=device and jax.sharding.SingleDeviceSharding(device),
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
    workload: Workload, draw: Callable[[int], Sequence[jax.Array]], copies: int | None = None
) -> list[list[jax.Array]]:
    wanted = specs(workload)
    sets = []
    for seed in range(copies or timing.copies_for(nbytes(types(workload)))):
        floats = iter(draw(seed))
        sets.append(
            [next(floats) if isinstance(s, Floats) else jnp.asarray(s.make()) for s in wanted]
        )
    return sets


def lower_error(workload: Workload) -> Any:
    """The program that gives the worst ‖ours - reference‖ / ‖reference‖, in float64."""
    reference = both_passes(workload, workload.right_answer)
    wanted = specs(workload)

    def error(results: Sequence[jax.Array], arrays: Sequence[jax.Array]) -> jax.Array:
        wide = [
            array.astype(jnp.float64) if isinstance(spec, Floats) else array
            for array, spec in zip(arrays, wanted)
        ]
        expected = reference(*wide)
        errors = []
        for i, (got, want) in enumerate(zip(results, expected, strict=True)):
            # A step would hide behind the values that it changes, unless rounding is as large.
            start = wide[i] if i < workload.updates and got.dtype == jnp.float32 else 0
            want = jax.lax.optimization_barrier(want.astype(got.dtype))  # the best that fits
            got, want = got.astype(jnp.float64), want.astype(jnp.float64)
            miss = jnp.where(got == want, 0, got - want)  # equal infinities are no error
            size = jnp.where(jnp.isfinite(want), want - start, 0)
            errors.append(jnp.sqrt(jnp.sum(miss**2) / jnp.maximum(jnp.sum(size**2), 1e-300)))
        return jnp.max(jnp.stack(errors))

    inputs = types(workload)
    results = jax.eval_shape(both_passes(workload, workload.ours), *inputs)
    with jax.enable_x64():
        return jax.jit(error, keep_unused=True).lower(results, inputs)


def stopwatch(workload: Workload, program: Any, rotation: Iterator[list[jax.Array]]) -> timing.Run:
    """Each call of the program takes the next set of inputs."""

    def run(calls: int) -> None:
        for arrays in itertools.islice(rotation, calls):
            results = None  # frees the last call's outputs
            results = program(*arrays)
            arrays[: workload.updates] = results[: workload.updates]
        jax.block_until_ready(results)

    return run


def array_bytes(workload: Workload) -> int:
    """The memory that the inputs and the results take."""
    inputs = types(workload)
    results = jax.eval_shape(both_passes(workload, workload.ours), *inputs)
    return nbytes(inputs) + nbytes(results[workload.updates :])


def least_bytes(workload: Workload) -> float | None:
    """Inputs and cotangent read once, result and gradients written once, and the rereads."""
    if workload.rereads is None:
        return None
    inputs = types(workload)
    results = jax.eval_shape(both_passes(workload, workload.ours), *inputs)
    floats = [t for t, spec in zip(inputs, workload.inputs) if isinstance(spec, Floats)]
    again = workload.rereads[0] * nbytes(floats) + workload.rereads[1] * nbytes(results[0])
    return nbytes(inputs) + nbytes(results) + again * (len(results) > 1)
