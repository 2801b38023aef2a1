"""`linear_recurrence` and `segment_cumsum`, against loops over time in float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, with_curvature, with_gradients
from jaxgpuops._core import opaque
from tests import scan_oracles as oracles
from tests.support import (
    HAS_GPU,
    assert_right,
    needs_gpu,
    needs_triton,
    on_both_backends,
    on_every_implementation,
    on_kernels,
    right_answer,
    run,
    some,
)

# Small inputs then take several tiles: one program walks them, or each has its own.
WALKING = {"tile": 32, "recurrence.programs": 0, "recurrence_backward.programs": 0}
LOOKING_BACK = {"tile": 32, "walked": 1}


def ours(a, b, initial=None, resets=None, **options):
    return jgo.linear_recurrence(a, b, initial=initial, resets=resets, **options)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("seed", some(range(24), 8))
@on_both_backends
def test_random_shapes_and_broadcasts(seed, implementation):
    rng = np.random.default_rng(seed)
    shape = [int(rng.choice([1, 2, 3, 8])) for _ in range(rng.integers(1, 4))]
    axis = int(rng.integers(len(shape)))
    shape[axis] = int(rng.integers(1, 2 + 120 * shape[axis] // np.prod(shape)))

    def thinned(shape):
        return [size if rng.random() < 0.7 else 1 for size in shape]

    a = rng.choice(np.float32([0, -1, -0.7, 0.3, 0.9, 1, 1.1]), thinned(shape))
    initial = normal(*thinned(np.delete(shape, axis)), seed=1)
    args = a, normal(*shape), initial, rng.random(thinned(shape)) < 0.15
    options = dict(axis=axis - len(shape), reverse=bool(rng.integers(2)))
    assert_right(
        partial(ours, **options),
        partial(oracles.recurrence, **options),
        *args,
        implementation=implementation,
        tuning=[WALKING, LOOKING_BACK][rng.integers(2)],
        slack=4,
    )


@on_kernels
def test_a_tree_of_several_levels_joins_the_tiles(implementation):
    args, tuning = (
        (1 - 0.01 * normal(19, 16) ** 2, normal(19, 16, seed=1)),
        {"tile": 32, "radix": 2},
    )
    with jgo.extend.tuning(tuning):
        [record] = compiling.launches(ours, *args)
    assert len(record.constants["S"].level_starts) > 3
    assert_right(ours, oracles.recurrence, *args, implementation=implementation, tuning=tuning)


@on_both_backends
def test_complex_numbers(implementation):
    def on_pairs(function):
        def real_function(a, b, initial, resets):
            h = function(*[jax.lax.complex(*x) for x in (a, b, initial)], resets)
            return h.real, h.imag

        return real_function

    args = 0.5 * normal(2, 4), normal(2, 19, 4, seed=1), normal(2, 4, seed=2), normal(19, 1) > 1
    options = dict(implementation=implementation, tuning=LOOKING_BACK, slack=4)
    assert_right(on_pairs(ours), on_pairs(oracles.recurrence), *args, **options)


def test_a_complex_tangent_is_that_of_jax():
    a, b = (normal(5, 2, seed=i) + 1j * normal(5, 2, seed=i + 1) for i in (0, 2))
    found, expected = (jax.jvp(f, (a, b), (b, a))[1] for f in (ours, oracles.recurrence))
    np.testing.assert_allclose(found, expected, 1e-4)


@pytest.mark.parametrize("reverse", some([False, True], 2))
@on_every_implementation
def test_nothing_crosses_a_reset(reverse, implementation):
    """The outer documents, the initial state and the gates at the resets hold NaN and inf."""
    a, b, resets = normal(30, 2), normal(30, 2, seed=1), np.isin(np.arange(30), [9, 21])[:, None]
    inner, cotangent = slice(9, 21), normal(30, 2, seed=2)
    _, expected = jax.vjp(oracles.recurrence, a[inner], b[inner])
    a[[3, 9, 21, 25]], b[[0, 8, 21]], cotangent[[8, 21]] = np.nan, np.inf, np.nan
    direction = slice(None, None, -1 if reverse else 1)

    def function(a, b):
        flipped = [x[direction] for x in (a, b, resets)]
        return ours(*flipped[:2], np.nan, flipped[2], reverse=reverse)[direction]

    with jgo.use_implementation(implementation), jgo.extend.tuning(LOOKING_BACK):
        h, pullback = jax.vjp(jax.jit(function), a, b)
        gradients = pullback(cotangent)
    assert_close(h[inner], oracles.recurrence(np.nan_to_num(a[inner]), b[inner]))
    assert_close([g[inner] for g in gradients], expected(cotangent[inner]))
    assert not np.isfinite(h[:9]).any() and not np.isfinite(h[21:]).any()


@pytest.mark.parametrize("gate", some([np.nan, 0.0], 2))
@on_kernels
def test_only_a_reset_stops_nan(gate, implementation):
    a, b = np.full(100, 0.5, np.float32), normal(100)
    a[40], b[3] = gate, np.nan if gate == 0 else 1
    with jgo.extend.tuning(LOOKING_BACK):
        h = ours(a, b, implementation=implementation)
    np.testing.assert_array_equal(np.isnan(h), np.isnan(oracles.recurrence(a, b)))


@on_both_backends
def test_gates_whose_product_overflows_leave_a_state_of_0_alone(implementation):
    b = np.zeros(300, np.float32)
    b[-3] = 1
    assert_close(ours(10.0, b, implementation=implementation), oracles.recurrence(10.0, b))


@on_both_backends
def test_bfloat16_over_thousands_of_steps(implementation):
    """A state in bfloat16 would stall at 256, and a gate in bfloat16 would be 1."""
    h = ours(0.999, jnp.ones((3001, 1), jnp.bfloat16), implementation=implementation)
    assert h.dtype == jnp.bfloat16
    assert_close(h[:, 0], (1 - 0.999 ** np.arange(1, 3002)) / 0.001)


@pytest.mark.parametrize("reverse", some([True, False], 2))
def test_a_long_sequence_in_blocks(reverse):
    args = 1 - 0.01 * normal(301, 2) ** 2, normal(301, 2, seed=1), normal(2), normal(301, 1) > 3
    functions = (partial(f, reverse=reverse) for f in (ours, oracles.recurrence))
    assert_right(*functions, *args, slack=4)


@on_kernels
def test_a_sequence_in_pieces(implementation):
    def in_pieces(a, b):
        pieces, h = [], None
        for piece in (slice(0, 1), slice(1, 6), slice(6, 7)):
            pieces.append(ours(a[piece], b[piece], h))
            h = pieces[-1][-1]
        return jnp.concatenate(pieces)

    args = normal(7, 3), normal(7, 3, seed=1)
    assert_right(in_pieces, oracles.recurrence, *args, implementation=implementation)


@pytest.mark.parametrize("shape", [(0, 3), (3, 0)])
def test_empty_arrays(shape):
    args = np.ones(shape, np.float32), np.ones(shape, np.float32), np.ones(shape[1], np.float32)
    assert_right(ours, oracles.recurrence, *args)


def test_dtypes_promote_as_in_jnp():
    half = jnp.ones(3, jnp.bfloat16)
    for args, dtype in [
        ((half, half, 1.0), jnp.bfloat16),
        ((np.float32(1), half), jnp.float32),
        ((half, half.astype(jnp.float16)), jnp.float32),
        ((2, np.arange(3)), jnp.float32),
        ((1j, half), jnp.complex64),
    ]:
        assert jax.eval_shape(ours, *args).dtype == dtype


def test_second_derivatives_with_shared_gates_and_an_initial_state():
    args = 0.5 * normal(3), normal(5, 3, seed=1), normal(3, seed=2), normal(5, 1) > 0.5
    expected = right_answer(oracles.recurrence, *args, transform=with_curvature)
    assert_close(jax.jit(with_curvature(ours))(*args), expected, slack=100)


@needs_triton
def test_every_order_of_derivative_stays_on_the_kernel(monkeypatch):
    references = []
    monkeypatch.setattr(opaque, "bind", lambda code, *_: references.append(code))
    second = with_gradients(lambda *args: with_gradients(ours)(*args)[1])
    assert len(compiling.launches(second, normal(5, 3), normal(5, 3), normal(3))) > 2
    assert not references


@needs_gpu
@pytest.mark.parametrize(
    "shape, gates",
    [
        ((4, 1000, 4096), None),
        ((1, 1_000_003, 4), None),
        ((1, 20_001, 200), (1, 1, 200)),
        ((3, 70_001, 3), (3, 70_001, 1)),
        ((600, 5000, 1), None),
    ],
)
def test_full_size_is_right_and_gives_the_same_bits(shape, gates):
    a, resets = 1 - 0.01 * normal(*(gates or shape)) ** 2, normal(*shape[:2], 1) > 3.5
    args, function = (a, normal(*shape, seed=1), normal(*shape[::2]), resets), partial(ours, axis=1)
    first = assert_right(function, partial(oracles.recurrence, axis=1), *args, slack=20)
    for _ in range(5):
        assert_close(run(function, *args), first, rtol=0)


# segment_cumsum


@pytest.mark.parametrize("seed", some(range(16), 7))
@on_both_backends
def test_random_segments(seed, implementation):
    rng = np.random.default_rng(seed)
    lengths = rng.choice([0, 1, 2, 5, 23], 6).astype(np.int32)
    ids = np.append(np.repeat(np.arange(6), lengths), [-1] * 3).astype(np.int32)
    ids = rng.permutation(ids) if seed % 4 < 2 else ids
    where = [
        dict(segment_ids=ids, num_segments=6),
        dict(segment_ids=jgo.Segments.from_ids(ids, 6)),
        dict(lengths=lengths),
        dict(offsets=np.append(0, lengths.cumsum())),
    ][seed % 4]
    options = dict(exclusive=bool(rng.integers(2)), reverse=bool(rng.integers(2)))
    data = normal(len(ids), *[(), (3,), (2, 4)][seed % 3])
    data[ids < 0] = np.nan
    assert_right(
        partial(jgo.segment_cumsum, **where, **options),
        partial(oracles.cumsum, ids=ids, count=6, **options),
        data,
        implementation=implementation,
        tuning={"tile": 128, "walked": 1},
    )


@pytest.mark.parametrize("exclusive", some([True, False], 2))
@on_both_backends
def test_a_small_segment_after_a_huge_one(exclusive, implementation):
    data, lengths = np.float32([1e30, np.inf, 1e-3, 1e-3, 1e20]), np.int32([2, 3])
    sums = jgo.segment_cumsum(
        data, lengths=lengths, exclusive=exclusive, implementation=implementation
    )
    np.testing.assert_allclose(sums[2:], [0, 1e-3, 2e-3] if exclusive else [1e-3, 2e-3, 1e20], 1e-6)


def test_a_long_sum_keeps_its_accuracy():
    rows = 2**22 if HAS_GPU else 2**14
    sums = jgo.segment_cumsum(np.full(rows, 0.1, np.float32), lengths=np.int32([rows]))
    np.testing.assert_allclose(sums, 0.1 * np.arange(1, rows + 1), 1e-5)


@pytest.mark.parametrize("dtype", some([np.int32, np.uint8, np.uint32], 3))
@on_both_backends
def test_integers_are_exact_and_wrap_around(dtype, implementation):
    data = np.random.default_rng(0).integers(0, np.iinfo(dtype).max, 70, dtype)
    with jgo.extend.tuning(LOOKING_BACK):
        sums = jgo.segment_cumsum(data, lengths=np.int32([70]), implementation=implementation)
    np.testing.assert_array_equal(sums, data.cumsum(dtype=dtype), strict=True)


@on_every_implementation
def test_a_bad_segment_gives_nan_and_in_the_gradient_if_it_is_used(implementation):
    function = partial(jgo.segment_cumsum, lengths=np.int32([2, 9]), implementation=implementation)
    sums, pullback = jax.vjp(function, np.ones(4, np.float32))
    np.testing.assert_array_equal(sums, [1, 2, np.nan, np.nan])
    np.testing.assert_array_equal(pullback(np.float32([1, 1, 0, 0]))[0], [2, 1, 0, 0])
    np.testing.assert_array_equal(pullback(np.float32([1, 1, 0, 1]))[0], [2, 1, 0, np.nan])


@on_kernels
def test_each_example_has_its_own_segments_under_vmap(implementation):
    data, ids = normal(2, 9), np.random.default_rng(0).integers(-1, 3, (2, 9), np.int32)
    functions = partial(jgo.segment_cumsum, num_segments=3), partial(oracles.cumsum, count=3)
    assert_right(*map(jax.vmap, functions), data, ids, implementation=implementation)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda x: ours(x[:2], x), r"a has shape \(2, 4\).*\(3, 4\)"),
        (lambda x: ours(x, x[0]), r"a has shape \(3, 4\).*\(4,\)"),
        (lambda x: ours(x, x, x[:, 0]), r"initial has shape \(3,\).*\(4,\)"),
        (lambda x: ours(x, x, None, x[:, 0] > 0), r"resets has shape \(3,\).*\(3, 4\)"),
        (lambda x: ours(x, x, None, x), "resets has dtype float32. Pass booleans"),
        (lambda x: ours(x, x, axis=2), "axis=2 does not fit"),
        (lambda x: ours(1.0, 1.0), "Give it an axis"),
        (lambda x: jgo.segment_cumsum(x), "segment_cumsum: .*Pass exactly one"),
        (lambda x: jgo.segment_cumsum(x, np.arange(4), 4), r"segment_ids has shape \(4,\)"),
        (lambda x: jgo.segment_cumsum(1.0, lengths=np.arange(2)), "Give it a first axis"),
    ],
)
@pytest.mark.no_device
def test_bad_arguments(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call(normal(3, 4))


@pytest.mark.parametrize(
    "shape, shared",
    [
        ((1501, 12, 4), (1, 12, 1)),
        ((3, 701, 12, 4), (3, 1, 1, 4)),
        ((1, 1501, 12, 4), (1501, 1, 1)),
    ],
    ids=["shared gates", "two batch axes", "a batch of one"],
)
@pytest.mark.every_case_in_ci
def test_many_short_sequences_which_a_cpu_takes_in_groups(shape, shared):
    a, b, initial = np.tanh(normal(*shared)), normal(*shape), normal(*shape[:-2], 4, seed=1)
    options = dict(resets=normal(*shape[-3:-1], 1, seed=2) > 1, axis=len(shape) - 2, reverse=True)
    function, oracle = partial(ours, **options), partial(oracles.recurrence, **options)
    assert_right(function, oracle, a, b, initial, implementation=None)
