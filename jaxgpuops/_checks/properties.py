"""The checks that every op must pass: values, derivatives, vmap, scan, sharding and compilation.

Each takes a function that calls the op, its example arguments and an `implementation`. All but
`compiles` raise AssertionError if the results differ from those under `implementation="xla"`.
"""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AxisType

from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import (
    assert_close,
    directions,
    floats_of,
    of_floats,
    with_curvature,
    with_gradients,
    with_tangents,
)
from jaxgpuops._core.arguments import is_float
from jaxgpuops._core.table import REFERENCE, use_implementation

type Function = Callable[..., Any]


def _run(implementation: str | None, function: Function, *args: Any) -> Any:
    with use_implementation(implementation):
        return jax.block_until_ready(jax.jit(function)(*args))


def _agrees(
    implementation: str | None,
    function: Function,
    args: Sequence[Any],
    other: Function | None = None,
) -> None:
    """Asserts that `function` matches the reference's results for `other`, or else for itself."""
    expected = _run(REFERENCE, other or function, *args)
    assert_close(_run(implementation, function, *args), expected, rounded_like=args)


def values(function: Function, args: Sequence[Any], implementation: str | None) -> None:
    """Checks an eager call's values, that `eval_shape` agrees, and that a rerun is bit-equal."""
    expected = _run(REFERENCE, function, *args)
    with use_implementation(implementation):
        first, second, types = function(*args), function(*args), jax.eval_shape(function, *args)
    assert_close(first, expected, rounded_like=args)
    for one, two, type_ in zip(*map(jax.tree.leaves, (first, second, types))):
        np.testing.assert_equal((one.shape, one.dtype), (type_.shape, type_.dtype))
        np.testing.assert_equal(np.asarray(one).tobytes(), np.asarray(two).tobytes())


def gradients(function: Function, args: Sequence[Any], implementation: str | None) -> None:
    """Checks the values, and the gradient for each float argument."""
    _agrees(implementation, with_gradients(function), args)


def _stacked(array: Any, axis: int) -> np.ndarray:
    """Stacks three different examples along `axis`. Ids keep their values, and so stay valid."""
    array = np.asarray(array)
    if is_float(array.dtype):
        return np.stack([array, np.flip(array), np.roll(array, 1)], axis)
    return np.stack([array] * 3, axis)


def vmap(function: Function, args: Sequence[Any], implementation: str | None) -> None:
    """Checks vmap against a loop: over all arguments and each alone, outside `grad` and inside."""
    count = len(args)
    alone = [[-1 if i == j else None for i in range(count)] for j in range(count) if count > 1]
    choices: list[Any] = [[0] * count, *alone] if count else []
    for axes in choices:
        stacks = [a if axis is None else _stacked(a, axis) for a, axis in zip(args, axes)]

        def looped(inner: Function, axes: Sequence[int | None] = axes) -> Function:
            def at(i: jax.Array, arrays: Sequence[Any]) -> Any:
                return inner(*[a if d is None else jnp.take(a, i, d) for a, d in zip(arrays, axes)])

            return lambda *arrays: lax.map(lambda i: at(i, arrays), jnp.arange(3))

        def orders(mapper: Callable[[Function], Function]) -> Function:
            outside, inside = mapper(with_gradients(function)), with_gradients(mapper(function))
            return lambda *arrays: (outside(*arrays), inside(*arrays))

        mapped = orders(lambda inner, axes=axes: jax.vmap(inner, tuple(axes)))  # type: ignore[misc]
        _agrees(implementation, mapped, stacks, orders(looped))


def checkpoint_and_scan(
    function: Function, args: Sequence[Any], implementation: str | None
) -> None:
    """Checks the values and gradients of a `scan` whose step is under `jax.checkpoint`."""

    def scanned(*stacks: jax.Array) -> Any:
        step = jax.checkpoint(lambda _, arrays: (None, function(*arrays)))
        return lax.scan(step, None, stacks, length=3)[1]

    _agrees(implementation, with_gradients(scanned), [_stacked(a, 0) for a in args])


def forward_mode(function: Function, args: Sequence[Any], implementation: str | None) -> None:
    """Checks `jvp`, and `linearize` under vmap, which is how `jacfwd` works."""

    def linearized(*arrays: Any) -> Any:
        floats = floats_of(arrays)
        _, linear = jax.linearize(lambda *at: floats_of(of_floats(function, arrays)(*at)), *floats)
        return jax.vmap(linear)(*[jnp.stack([along, -2 * along]) for along in directions(floats)])

    if floats_of(args):
        _agrees(implementation, lambda *a: (with_tangents(function)(*a), linearized(*a)), args)


def second_derivatives(function: Function, args: Sequence[Any], implementation: str | None) -> None:
    """Checks reverse over reverse, forward over reverse (`jax.hessian`), reverse over forward."""
    if floats_of(args):
        curvature = with_curvature(function)
        expected = _run(REFERENCE, curvature, *args)
        assert_close(_run(implementation, curvature, *args), expected, slack=100, rounded_like=args)


def sharded(
    function: Function,
    args: Sequence[Any],
    implementation: str | None,
    specs: Sequence[jax.P] | None = None,
    axis_types: Sequence[AxisType] = (AxisType.Auto, AxisType.Explicit),
) -> list[str]:
    """Checks values and gradients on a mesh with one axis, "x". Returns each compiled program.

    By default, each argument is split along its first axis if that is as long as the first
    argument's, over as many devices as divide it.
    """
    rows = args[0].shape[:1] if args else ()
    count = jax.device_count()
    if specs is None:
        count = int(np.gcd(count, rows[0])) if rows else 1
        specs = [jax.P("x") if rows and a.shape[:1] == rows else jax.P() for a in args]
    both = with_gradients(function)
    expected = _run(REFERENCE, both, *args)
    programs = []
    for axis_type in axis_types:
        mesh = jax.make_mesh((count,), ("x",), (axis_type,), devices=jax.devices()[:count])
        placed = [jax.device_put(a, jax.NamedSharding(mesh, spec)) for a, spec in zip(args, specs)]
        scope = jax.set_mesh(mesh) if axis_type == AxisType.Explicit else contextlib.nullcontext()
        with scope, use_implementation(implementation):
            compiled = jax.jit(both).lower(*placed).compile()
            assert_close(compiled(*placed), expected, what=f"{axis_type}", rounded_like=args)
        programs.append(compiled.as_text() or "")
    return programs


def compiles(function: Function, args: Sequence[Any], _implementation: str | None) -> None:
    """Checks that each kernel assembles without spilling, and fits the smallest shared memory."""
    both = with_gradients(function)
    compiling.check_shared_memory(both, *args, architecture=89)
    for architecture in compiling.ARCHITECTURES:
        for record in compiling.launches(both, *args, architecture=architecture):
            kernel = compiling.compile_kernel(record, architecture)
            if kernel.spilled_bytes:
                raise AssertionError(
                    f"{kernel.name} spills {kernel.spilled_bytes} bytes on sm_{architecture}. "
                    "Use a smaller block or more warps."
                )
