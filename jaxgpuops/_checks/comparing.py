"""Compares results with tolerances that are relative to the right answer.

The `with_*` wrappers make a function return its derivatives too, along fixed pseudo-random
directions, so that two implementations' derivatives can be compared in the same way.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import is_float, wide, widen
from jaxgpuops._core.masks import of_masked

_TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 1e-3, "bfloat16": 8e-3}


def _tolerance(dtype: Any, slack: float, rounded_like: Any) -> float:
    inputs = [a.dtype for a in jax.tree.leaves(rounded_like) if is_float(a.dtype)]
    # An intermediate rounding adds to that of a result in the same dtype.
    roundings = [
        _TOLERANCES[a.name] * (2 * slack if a == dtype != wide(a) else 0.5) for a in inputs
    ]
    return max(_TOLERANCES[dtype.name], slack * _TOLERANCES[wide(dtype).name], *roundings)


def assert_close(
    actual: Any,
    expected: Any,
    rtol: float | None = None,
    what: str = "",
    *,
    slack: float = 1,
    rounded_like: Any = (),
) -> None:
    """Asserts that `|actual - expected| <= tolerance * (|expected| + mean(|expected|))`.

    The mean is over each array's finite elements. Integers, infinities and NaN must match exactly.

    Args:
      actual: A tree of arrays.
      expected: The right answer.
      rtol: The tolerance. By default each array has that of its own dtype, so a float32 result
        is held to float32 whatever it was computed from.
      what: The start of a failure's message.
      slack: A factor on the error of the arithmetic, which is in float32 or wider.
      rounded_like: Arrays whose dtypes intermediate results may have been rounded to.
    """
    leaves = jax.tree.leaves_with_path(actual)
    for (path, got), want in zip(leaves, jax.tree.leaves(expected), strict=True):
        message = f"{what}{jax.tree_util.keystr(path)}"
        got, want = np.asarray(got), np.asarray(want)
        if got.shape != want.shape:
            raise AssertionError(f"{message}: shape {got.shape}, but expected {want.shape}")
        if not is_float(got.dtype):
            np.testing.assert_array_equal(got, want, message)
            continue
        least = float(jnp.finfo(got.dtype).smallest_subnormal)
        allowed = _tolerance(got.dtype, slack, rounded_like) if rtol is None else rtol
        got, want = got.astype(np.float64), want.astype(np.float64)
        finite = np.abs(want[np.isfinite(want)])
        scale = finite.mean() if finite.size else 0.0
        np.testing.assert_allclose(got, want, allowed, allowed * scale + least, err_msg=message)


def cotangent_for(value: Any, seed: int = 0) -> np.ndarray:
    """A fixed, irregular cotangent or tangent that every float dtype holds exactly."""
    steps = np.random.default_rng(seed).integers(-16, 17, value.shape)
    return np.asarray(steps / 8, value.dtype)


def directions(values: Sequence[Any]) -> list[jax.Array]:
    """Returns a different `cotangent_for` array for each value, sharded as that value is."""
    return [jnp.zeros_like(value) + cotangent_for(value, i) for i, value in enumerate(values)]


def floats_of(tree: Any) -> list[Any]:
    """Returns the floating-point leaves of a pytree."""
    return [leaf for leaf in jax.tree.leaves(tree) if is_float(leaf.dtype)]


def of_floats(function: Callable[..., Any], args: Sequence[Any]) -> Callable[..., Any]:
    """Returns `function` as a function of `floats_of(args)` alone. The other leaves stay fixed."""
    leaves, structure = jax.tree.flatten(list(args))
    moving = [is_float(leaf.dtype) for leaf in leaves]
    return of_masked(lambda *flat: function(*jax.tree.unflatten(structure, flat)), leaves, moving)


def with_gradients(function: Callable[..., Any]) -> Callable[..., tuple[Any, Sequence[Any]]]:
    """Makes a function also return the gradient of all its results for each float argument."""

    def both(*args: Any) -> tuple[Any, Sequence[Any]]:
        def with_value(*floats: Any) -> tuple[Any, Any]:
            value = of_floats(function, args)(*floats)
            return floats_of(value), value

        results, pullback, value = jax.vjp(with_value, *floats_of(args), has_aux=True)
        return value, pullback(directions(results)) if results else ()

    return both


def with_tangents(function: Callable[..., Any]) -> Callable[..., tuple[Any, Any]]:
    """Makes a function return its float results and their tangents, by forward mode."""

    def both(*args: Any) -> tuple[Any, Any]:
        floats = floats_of(args)
        moved = of_floats(function, args)
        return jax.jvp(lambda *at: floats_of(moved(*at)), floats, directions(floats))

    return both


def with_curvature(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns a function that gives the second derivatives of `sin(function(*args))`.

    The sine gives a linear op second derivatives too. They are taken by all float arguments, in
    three ways: reverse over reverse, forward over reverse, and reverse over forward.
    """

    def curved(*args: Any) -> list[jax.Array]:
        values = map(widen, floats_of(function(*args)))
        return [jnp.sin(jnp.where(jnp.isfinite(value), value, 0)) for value in values]

    def slopes(*args: Any) -> Any:
        return with_gradients(curved)(*args)[1]

    def along(*args: Any) -> Any:
        return with_tangents(curved)(*args)[1]

    orders = (with_gradients(slopes), with_tangents(slopes), with_gradients(along))
    return lambda *args: [order(*args)[1] for order in orders]
