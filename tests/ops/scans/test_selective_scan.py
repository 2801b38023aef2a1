"""`selective_scan`, against a loop in float64 that holds every state."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from benchmarks import programs
from jaxgpuops._checks.comparing import assert_close, with_curvature, with_tangents
from tests import scan_oracles as oracles
from tests.support import (
    assert_right,
    needs_gpu,
    on_both_backends,
    on_kernels,
    right_answer,
    run,
    some,
)

NAMES = ("u", "dt", "A", "B", "C", "D", "initial", "resets")
IN_TIME = ("u", "dt", "B", "C", "resets")


def ours(*args):
    return jgo.selective_scan(**dict(zip(NAMES, args)))


def inputs(batch, length, channels, state, dtype=np.float32, resets=0.2):
    """Returns every argument, by name."""
    rng = np.random.default_rng(length)
    u, dt = rng.standard_normal((2, batch, length, channels))
    B, C = rng.standard_normal((2, batch, length, state)).astype(dtype)
    A = -rng.uniform(0.1, 4, (channels, state)).astype(np.float32)
    D, initial = (rng.standard_normal(s, np.float32) for s in (channels, (batch, channels, state)))
    flags = rng.random((batch, length)) < resets
    return dict(
        zip(NAMES, (u.astype(dtype), (0.1 * dt**2).astype(dtype), A, B, C, D, initial, flags))
    )


@pytest.mark.parametrize(
    "shape, tuning",
    some(
        [
            ((1, 19, 66, 16), {}),
            ((2, 1, 8, 4), {}),
            ((1, 5, 34, 64), {"chunk": 4}),
            ((2, 7, 3, 1), {"chunk": 4, "spans": 2}),
            ((1, 11, 5, 6), {"chunk": 2, "spans": 3}),
            ((1, 3, 6, 256), {}),
            ((1, 6, 20, 7), {"chunk": 4}),
            ((1, 2, 2, 260), {}),
        ],
        4,
    ),
    ids=str,
)
@on_both_backends
def test_values_and_gradients(shape, tuning, implementation):
    options = dict(implementation=implementation, tuning=tuning, slack=3)
    assert_right(ours, oracles.selective, *inputs(*shape).values(), **options)


@pytest.mark.parametrize("seed", some(range(8), 8))
@on_kernels
def test_random_shapes_and_cuts(seed, implementation):
    rng = np.random.default_rng(seed)
    shape = [int(rng.integers(1, high)) for high in (3, 8, 24, 40)]
    tuning = {"chunk": int(rng.choice([1, 2, 4])), "spans": int(rng.integers(1, 3))}
    args, result = list(inputs(*shape).values())[: rng.integers(5, 9)], rng.integers(2)
    functions = (lambda *args, f=f: f(*args)[result] for f in (ours, oracles.selective))
    assert_right(*functions, *args, implementation=implementation, tuning=tuning, slack=3)


@on_kernels
def test_a_sequence_in_pieces_down_to_one_step(implementation):
    def in_pieces(*args):
        given, pieces = dict(zip(NAMES, args)), []
        for piece in (slice(0, 1), slice(1, 3), slice(3, 4)):
            y, given["initial"] = jgo.selective_scan(
                **{name: x[:, piece] if name in IN_TIME else x for name, x in given.items()}
            )
            pieces.append(y)
        return jnp.concatenate(pieces, 1), given["initial"]

    args = inputs(1, 4, 2, 4).values()
    assert_right(in_pieces, oracles.selective, *args, implementation=implementation, slack=3)


@on_both_backends
def test_nothing_crosses_a_reset(implementation):
    """The outer documents, their cotangents and the initial state hold NaN and inf."""
    given, inner = inputs(1, 10, 2, 4), slice(3, 7)
    given["resets"][:] = np.isin(np.arange(10), [3, 7])
    dy = np.cos(given["u"])

    def both(scan, dy, u, dt, B, C, **fixed):
        def y(u, dt, B, C):
            return scan(u=u, dt=dt, B=B, C=C, **fixed)[0]

        value, pullback = jax.vjp(y, u, dt, B, C)
        return [value, *pullback(dy)]

    alone = {name: x[:, inner] if name in IN_TIME else x for name, x in given.items()}
    expected = both(oracles.selective, dy[:, inner], **alone)
    given["initial"][:], given["u"][:, [0, 7]], given["dt"][:, [2, 7]] = np.nan, np.inf, np.nan
    dy[:, [2, 7]] = np.nan
    with jgo.use_implementation(implementation), jgo.extend.tuning({"chunk": 2, "spans": 3}):
        found = jax.jit(both, static_argnums=0)(jgo.selective_scan, dy, **given)
    assert_close([x[:, inner] for x in found], expected, slack=3)
    assert not np.isfinite(found[0][:, [0, 1, 2, 7, 8, 9]]).any()


@on_kernels
def test_gates_of_0_and_above_1(implementation):
    given = inputs(1, 3, 2, 4)
    given["A"][0], given["dt"] = [-np.inf, -1e9, 0, 2], given["dt"] + 0.1
    found = run(ours, *given.values(), implementation=implementation)
    given["A"][0, 0] = -1e9
    assert_close(found, right_answer(oracles.selective, *given.values()), slack=3)


def test_bfloat16_over_thousands_of_steps():
    given = inputs(1, 3001, 2, 4, jnp.bfloat16, resets=0)
    given["u"], given["B"], given["A"] = abs(given["u"]), abs(given["B"]), given["A"] / 500
    (y, final), _ = assert_right(ours, oracles.selective, *given.values(), slack=30)
    assert (y.dtype, final.dtype) == (jnp.bfloat16, jnp.float32)


@on_kernels
def test_vmap_gives_shared_parameters_one_gradient(implementation):
    def of_one(A, D, *example):
        u, dt, B, C = (x[None] for x in example)
        return [x[0] for x in ours(u, dt, A, B, C, D)]

    def mapped(u, dt, A, B, C, D):
        return jax.vmap(of_one, (None, None, 0, 0, 0, 0))(A, D, u, dt, B, C)

    args = list(inputs(2, 2, 2, 4).values())[:6]
    assert_right(mapped, oracles.selective, *args, implementation=implementation, slack=3)


def test_no_steps_leave_the_state_as_it_is():
    given = inputs(2, 0, 3, 4)
    (y, final), gradients = run(ours, *given.values())
    assert y.shape == (2, 0, 3) and not gradients[2].any() and gradients[-1].any()
    np.testing.assert_array_equal(final, given["initial"])


@pytest.mark.parametrize("transform", some([with_tangents, with_curvature], 2))
def test_other_derivatives_across_chunks(transform):
    args = inputs(1, 5, 2, 2).values()
    expected = right_answer(oracles.selective, *args, transform=transform)
    with jgo.extend.tuning({"chunk": 2}):
        assert_close(jax.jit(transform(ours))(*args), expected, slack=100)


@pytest.mark.no_device
@pytest.mark.parametrize("implementation", some([None, "xla"], 2))
def test_a_cpu_never_holds_every_state(implementation):
    sizes = dict(u=(2, 1000, 512), dt=(2, 1000, 512), A=(512, 64), B=(2, 1000, 64), C=(2, 1000, 64))
    types = [jax.ShapeDtypeStruct(shape, np.float32) for shape in sizes.values()]
    gradient = jax.grad(lambda *args: jnp.sin(ours(*args)[0]).sum(), range(5))
    with jgo.use_implementation(implementation):
        program = jax.jit(gradient).lower(*types).compile()
    every_state = 64 * programs.nbytes(types[0])
    assert program.memory_analysis().temp_size_in_bytes < 0.4 * every_state


@needs_gpu
@pytest.mark.parametrize(
    "shape, dtype",
    [
        ((5, 100, 2000, 16), "bfloat16"),
        ((1, 3001, 96, 16), "float32"),
        ((2, 70, 900, 64), "float16"),
    ],
)
def test_full_size_is_right_and_gives_the_same_bits(shape, dtype):
    args = inputs(*shape, jnp.dtype(dtype), resets=0.01).values()
    first = assert_right(ours, oracles.selective, *args, slack=10)
    for _ in range(5):
        assert_close(run(ours, *args), first, rtol=0)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.no_device
def test_a_shape_that_does_not_fit_is_named(name):
    given = inputs(2, 3, 5, 4)
    given[name] = given[name][0] if name == "u" else given[name].T[:1]
    with pytest.raises(ValueError, match=rf"selective_scan: {name} has shape \(.*Pass .*\["):
        jgo.selective_scan(**given)
