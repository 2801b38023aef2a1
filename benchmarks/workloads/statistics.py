"""The segment ops that have no namesake in `jax.ops`, or none with a gradient, and the minimum."""

import dataclasses
from functools import partial

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks.workloads import segments
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.segments import GROUP, IN_BOUNDS, Scatters
from benchmarks.workloads.spec import (
    DTYPES,
    Floats,
    Function,
    Shape,
    Workload,
    also_checkpointed,
    widen,
)


def _sizes(scatters: Scatters, ids: jax.Array) -> jax.Array:
    return jnp.maximum(scatters.sum(jnp.ones(len(ids), jnp.float32), ids), 1)[:, None]


def _argmax(scatters: Scatters, x: jax.Array, ids: jax.Array) -> jax.Array:
    rows = jnp.arange(len(x), dtype=jnp.int32)[:, None]
    from_the_end = jnp.where(x == scatters.max(x, ids)[ids], len(x) - rows, 0)
    greatest = scatters.max(from_the_end, ids)
    return jnp.where(greatest > 0, len(x) - greatest, -1)


def _logmeanexp(scatters: Scatters, x: jax.Array, ids: jax.Array) -> jax.Array:
    return scatters.logsumexp(x, ids) - jnp.log(_sizes(scatters, ids))


def _prod(scatters: Scatters, x: jax.Array, ids: jax.Array) -> jax.Array:
    """For positive rows only. JAX has no gradient for `jax.ops.segment_prod`."""
    return jnp.exp(scatters.sum(jnp.log(x), ids))


def _var(scatters: Scatters, x: jax.Array, ids: jax.Array) -> jax.Array:
    deviations = x - jax.lax.stop_gradient(scatters.mean(x, ids))[ids]
    return scatters.mean(jnp.square(deviations), ids)


def std(scatters: Scatters, x: jax.Array, ids: jax.Array) -> jax.Array:
    variance = _var(scatters, x, ids)
    return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)


_FORMULAS = {"argmax": _argmax, "logmeanexp": _logmeanexp, "prod": _prod, "var": _var, "std": std}
NAMES = ("min", *_FORMULAS)


def _widened(formula: Function, x: jax.Array, ids: jax.Array) -> jax.Array:
    result = formula(widen(x), ids)
    return result.astype(x.dtype) if jnp.issubdtype(result.dtype, jnp.floating) else result


def statistic(
    group: str,
    name: str,
    shape: Shape,
    count: int,
    dtype: str,
    skew: str = "power law",
    given: str = "sorted",
) -> Workload:
    """`given` is "sorted" or "unsorted"."""
    maximum = segments.segments(group, "max", shape, count, dtype, skew, given)
    is_sorted, op = given == "sorted", getattr(jgo, f"segment_{name}")

    def mirrored(of_maximum: Function) -> Function:
        return lambda x, ids: -of_maximum(-x, ids)

    if name == "min":
        plain = {label: mirrored(function) for label, function in maximum.plain.items()}
    else:
        formula = partial(_FORMULAS[name], Scatters(count, is_sorted, IN_BOUNDS))
        plain = {segments.widened_name(dtype): partial(_widened, formula)}
        plain = plain if name == "argmax" else also_checkpointed(plain)
    data = Floats(shape, DTYPES[dtype], None if name == "prod" else 1.0, name != "argmax")
    return dataclasses.replace(
        maximum,
        name=maximum.name.replace("segment_max", f"segment_{name}"),
        ours=lambda x, ids: op(x, ids, num_segments=count, indices_are_sorted=is_sorted),
        plain=plain,
        inputs=(data, maximum.inputs[1]),
    )


def workloads(scale: Scale) -> list[Workload]:
    shape, count = scale.matrix(2**21, 128), scale.batch(100_000)
    return [statistic(GROUP, name, shape, count, scale.half) for name in NAMES]
