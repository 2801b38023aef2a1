"""The sequence losses on edge cases and random ones, against every path and against float64."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close
from tests import lattice_oracles as oracles
from tests.support import (
    HAS_GPU,
    KERNELS,
    SELECTION,
    assert_right,
    needs_gpu,
    on_both_backends,
    on_kernels,
    some,
)

# So small that a few labels take several strips, rounds, tiles and chunks.
SMALL = {"lattice.states": 2, "lattice.unroll": 2, "lattice.tile": 8, "linear.rows": 16}
SMALL |= {"linear.tail": 4, "linear.pad_from": 1, "joint.tile": 64, "joint_gradient.tile": 32}


# Each program takes seconds to compile, so CI runs a test on only some of the implementations.
EVERY = [KERNELS, *[None] * (not HAS_GPU), "xla"]
on_most_implementations = pytest.mark.parametrize(
    "implementation", EVERY if SELECTION == "all" else EVERY[:2]
)


def on_one_backend(turn):
    chosen = EVERY if SELECTION == "all" else some(EVERY[:-1], 2, turn)
    return pytest.mark.parametrize("implementation", chosen)


def normal(seed, *shape, scale=1.0):
    return scale * np.random.default_rng(seed).standard_normal(shape, np.float32)


def with_lengths(function, **options):
    """Returns `function` with its two lengths as the last positional arguments."""

    def call(*args):
        return function(*args[:-2], logit_lengths=args[-2], label_lengths=args[-1], **options)

    return call


def both_passes(function, implementation, floats=1, tuning=None, **options):
    """Returns a function of `(cotangent, *arrays)`, which gives the losses and the gradients."""

    @jax.jit
    def run(cotangent, *arrays):
        loss = with_lengths(function, implementation=implementation, **options)
        with jgo.extend.tuning(tuning or {}):
            losses, pullback = jax.vjp(lambda *x: loss(*x, *arrays[floats:]), *arrays[:floats])
        return losses, *pullback(cotangent)

    return lambda *arrays: jax.device_get(run(*arrays))


def by_every_path(oracle, logits, labels, frames, count, blank):
    """Returns one example's loss and gradient, from an oracle that lists its paths."""
    with np.errstate(all="ignore"):
        return oracle(np.float64(logits), tuple(labels[:count].tolist()), frames, blank)


def _weighed(log_probs, arcs, is_real):
    """`arcs` indexes `log_probs` with [paths, steps]. The gradient is 0 if no path is possible."""
    scores = log_probs[arcs].sum(-1)
    total, occupancy = np.logaddexp.reduce(scores, initial=-np.inf), np.zeros_like(log_probs)
    if total > -np.inf:
        np.add.at(occupancy, arcs, np.exp(scores - total)[:, None])
    gradient = np.exp(log_probs) * occupancy.sum(-1, keepdims=True) - occupancy
    return -total, np.where(is_real[..., None], gradient, 0)


def ctc_by_paths(logits, labels, frames, blank):
    arcs = np.arange(frames), oracles.ctc_paths(labels, frames, blank)
    return _weighed(oracles.log_softmax(logits), arcs, np.arange(len(logits)) < frames)


def transducer_by_paths(logits, labels, frames, blank):
    if not frames:
        return np.inf if labels else 0.0, np.zeros_like(logits)
    arcs = tuple(np.moveaxis(oracles.transducer_paths(labels, frames, blank), -1, 0))
    frame, state = np.indices(logits.shape[:2])
    return _weighed(oracles.log_softmax(logits), arcs, (frame < frames) & (state <= len(labels)))


def awkward_batch(blank, *states):
    """Returns logits of 5 frames and 4 classes with NaN in their padding, and the transcripts."""
    a, b, c = (k for k in range(4) if k != blank % 4)
    examples = [
        ([a, a, a], 5, 3),  # repeats, with exactly enough frames for CTC
        ([a, a, b], 3, 3),  # one frame too few for CTC
        ([c, b, c], 5, 3),  # a class twice, but not in a row
        ([-7, 99, blank], 4, 0),  # no labels
        ([a, b, c], 0, 0),  # nothing at all
        ([a, b, c], 0, 1),  # no frames
        ([b, a, -1], 4, 2),  # c is banned, and so is a in one frame
        ([b, c, a], 5, 2),  # b is banned, so there is no path
        ([a, b, a], 3, 2),  # the blank is banned in one frame
    ]
    labels, frames, counts = (np.int32(column) for column in zip(*examples))
    logits = normal(0, len(examples), 5, *states, 4, scale=2)
    logits[6, ..., c] = logits[6, 2, ..., a] = logits[7, ..., b] = -np.inf
    logits[8, 1, *[0] * len(states), blank] = -np.inf
    for own, length, count in zip(logits, frames, counts):
        own[length:] = np.nan
        if states:
            own[:, count + 1 :] = np.nan
    return logits, labels, frames, counts


LOSSES = {
    "ctc": (jgo.ctc_loss, ctc_by_paths, ()),
    "transducer": (jgo.transducer_loss, transducer_by_paths, (4,)),
}


@pytest.mark.parametrize("name", LOSSES)
@on_most_implementations
@pytest.mark.parametrize("blank", some([-1, 0], 2))
def test_awkward_examples_against_every_path(name, implementation, blank):
    function, oracle, states = LOSSES[name]
    batch = awkward_batch(blank, *states)
    cotangent = np.arange(1, 10, dtype=np.float32)
    run = both_passes(function, implementation, tuning=SMALL, blank=blank)
    losses, gradient = run(cotangent, *batch)
    for i, example in enumerate(zip(*batch)):
        loss, slopes = by_every_path(oracle, *example, blank % 4)
        assert_close((losses[i], gradient[i]), (loss, cotangent[i] * slopes), what=f"{i}", slack=2)
    assert np.isinf(losses[[5, 7]]).all() and losses[4] == 0
    assert not gradient[~np.isfinite(batch[0])].any()


@on_both_backends
def test_awkward_alignments_against_every_path(implementation):
    logits, labels, frames, counts = awkward_batch(3)
    with jgo.extend.tuning(SMALL):
        align = with_lengths(jgo.ctc_align, blank=3, implementation=implementation)
        tokens, log_probs = jax.device_get(align(logits, labels, frames, counts))
    for i, length in enumerate(frames):
        paths = oracles.ctc_paths(tuple(labels[i, : counts[i]].tolist()), length, 3)
        scores = oracles.log_softmax(logits[i, :length])[np.arange(length), paths].sum(-1)
        expected, best = np.full(5, -1), scores.max(initial=-np.inf)
        if best > -np.inf:
            expected[:length] = paths[scores.argmax()]
        assert_close((tokens[i], log_probs[i]), (expected, best), what=f"{i}")


@on_one_backend(0)
def test_of_tied_paths_the_earliest_is_taken(implementation):
    logits, labels = np.zeros((2, 7, 3), np.float32), np.int32([[1, 2, 2], [1, 2, 1]])
    logits[1, :, 0] = -np.inf  # so that a label must be held
    tokens, _ = jgo.ctc_align(logits, labels, implementation=implementation)
    assert tokens.tolist() == [[1, 2, 0, 2, 0, 0, 0], [1, 2, 1, 1, 1, 1, 1]]


@pytest.mark.parametrize("name", LOSSES)
@on_one_backend(0)
def test_a_bad_example_is_nan_and_spoils_no_other(name, implementation):
    function, oracle, states = LOSSES[name]
    logits = normal(1, 9, 3, *[3] * len(states), 4)
    labels, frames, counts = np.int32([[1, 2]] * 9), np.full(9, 3), np.full(9, 2)
    labels[1:4, 1] = 0, 4, -1
    frames[4:6], counts[6] = (4, -1), 3
    logits[7, 1, ..., 3], logits[8, 1] = np.nan, -np.inf
    run, arrays = both_passes(function, implementation), (logits, labels, frames, counts)
    losses, gradient = run(np.ones(9, np.float32), *arrays)
    assert np.isnan(losses[1:]).all() and np.isnan(gradient[1:]).reshape(8, -1).any(1).all()
    assert_close((losses[0], gradient[0]), by_every_path(oracle, logits[0], labels[0], 3, 2, 0))
    _, unused = run(np.eye(9, dtype=np.float32)[0], *arrays)
    assert not unused[1:].any()


def test_a_bad_example_has_no_alignment():
    logits = normal(2, 3, 3, 4)
    logits[2, 0, 3] = np.nan
    tokens, log_probs = jgo.ctc_align(logits, np.int32([[1], [0], [1]]))
    assert (tokens[0] >= 0).all() and (tokens[1:] == -1).all() and np.isnan(log_probs[1:]).all()


def test_zero_infinity_and_the_mean_over_examples():
    logits, labels = normal(3, 2, 2, 3), np.int32([[1, 2], [1, 1]])
    loss, gradient = by_every_path(ctc_by_paths, logits[0], labels[0], 2, 2, 0)
    mean = partial(jgo.ctc_loss, labels=labels, reduction="mean", zero_infinity=True)
    expected = loss / 2, np.stack([gradient / 2, 0 * gradient])
    assert_close(jax.jit(jax.value_and_grad(mean))(logits), expected)


@on_one_backend(1)
def test_arrays_with_no_labels_frames_or_examples(implementation):
    logits, none = normal(4, 1, 3, 4), np.zeros((1, 0), np.int32)
    of_blanks = -oracles.log_softmax(logits)[..., 0].sum(1)
    with jgo.use_implementation(implementation):
        assert_close(jgo.ctc_loss(logits, none), of_blanks)
        assert_close(jgo.transducer_loss(logits[:, :, None], none), of_blanks)
        assert jgo.ctc_loss(logits[:, :0], np.int32([[1]])) == np.inf
        assert jgo.ctc_loss(logits[:0], none[:0], reduction="mean") == 0


@on_one_backend(1)
def test_random_examples(implementation):
    """One program serves every seed. Most of these have too many paths to list."""
    ctc, transducer = (both_passes(f, implementation) for f, *_ in LOSSES.values())
    align = with_lengths(jgo.ctc_align, implementation=implementation)
    for seed in range(8):
        rng = np.random.default_rng(seed)
        labels, counts = rng.integers(1, 4, (2, 9), np.int32), rng.integers(1, 10, 2, np.int32)
        frames, ones = np.int32(rng.integers(2 * counts, 20)), np.ones(2, np.float32)
        cells = normal(seed, 2, 19, 10, 5, scale=rng.choice([0.3, 1, 5]))
        rows, transcripts = cells[:, :, 0], (labels, frames, counts)
        of_ctc, of_cells = ctc(ones, rows, *transcripts), transducer(ones, cells, *transcripts)
        tokens, log_probs = jax.device_get(align(rows, *transcripts))
        for i, (t, u) in enumerate(zip(frames, counts)):
            own, scores = labels[i, :u], rows[i, :t]
            assert_close((of_ctc[0][i], of_ctc[1][i, :t]), oracles.long_ctc(scores, own), slack=10)
            expected = oracles.long_transducer(cells[i, :t, : u + 1], own)
            assert_close((of_cells[0][i], of_cells[1][i, :t, : u + 1]), expected, slack=10)
            assert_aligned(tokens[i, :t], log_probs[i], scores, own)


def assert_aligned(tokens, log_prob, logits, labels):
    best = oracles.long_viterbi(logits, labels)
    assert oracles.collapsed(tokens, 0) == labels.tolist()
    assert_close([np.float32(oracles.path_log_prob(logits, tokens)), log_prob], [best, best])


# The interpreter would take minutes over these, so the kernels need a GPU.
without_interpreter = pytest.mark.parametrize("implementation", [KERNELS if HAS_GPU else None])


@without_interpreter
@pytest.mark.parametrize(
    "name, frames, count, classes",
    [("ctc", 4000, 400, 32), ("ctc", 2300, 2050, 40)]
    + [("ctc", 4000, 1300, 3000), ("transducer", 4000, 60, 8), ("transducer", 40, 2100, 8)]
    * (SELECTION == "all"),
)
def test_long_examples_against_float64(implementation, name, frames, count, classes):
    function, _, states = LOSSES[name]
    logits = normal(5, 1, frames, *[count + 1] * len(states), classes)
    labels = np.random.default_rng(5).integers(1, classes, (1, count), np.int32)
    arrays = logits, labels, np.int32([frames]), np.int32([count])
    [loss], [gradient] = both_passes(function, implementation)(np.ones(1, np.float32), *arrays)
    right_loss, right = getattr(oracles, f"long_{name}")(logits[0], labels[0])
    assert_close(loss, right_loss)
    allowed = 2e-4 if name == "ctc" else 5e-4  # float32 sums that are not rescaled miss these
    assert np.linalg.norm(gradient - right) < allowed * np.linalg.norm(right)
    assert np.abs(gradient - right).max() < (1e-4 if HAS_GPU else 1e-3)


@without_interpreter
def test_a_long_alignment_is_the_best(implementation):
    logits, labels = normal(6, 3000, 29), np.random.default_rng(6).integers(1, 29, 1100, np.int32)
    found = jgo.ctc_align(logits, labels, implementation=implementation)
    assert_aligned(*jax.device_get(found), logits, labels)


@pytest.mark.parametrize("count", [100, pytest.param(50_000, marks=needs_gpu)])
@pytest.mark.xdist_group("huge")
def test_an_hour_of_speech_is_aligned(count):
    """At 50 frames a second. Each frame's likeliest class makes a path, which must be the best."""
    rng, frames = np.random.default_rng(7), 180_000
    labels, path = rng.integers(1, 29, count, np.int32), np.zeros(frames, np.int32)
    path[2 * np.sort(rng.choice(frames // 2, count, replace=False))] = labels
    logits = normal(7, frames, 29)
    logits[np.arange(frames), path] = logits.max(1) + 0.01
    assert_close(jgo.ctc_align(logits, labels), (path, oracles.path_log_prob(logits, path)))


def joint(seed, examples, frames, states, width, classes):
    shapes = (examples, frames, width), (examples, states, width), (width, classes), (classes,)
    return [normal(seed + i, *shape, scale=0.7) for i, shape in enumerate(shapes)]


def linear_loss(encoded, predicted, kernel, bias, *transcripts, **options):
    return jgo.linear_transducer_loss(
        encoded, predicted, kernel, *transcripts, bias=bias, **options
    )


def joint_by_numpy(layer, labels, frames, counts, cotangent):
    """Returns the losses and the four gradients of a joint network with tanh, in float64."""
    encoded, predicted, kernel, bias = map(np.float64, layer)
    losses, gradients = np.zeros(len(labels)), [np.zeros(a.shape) for a in layer]
    for i, (t, u) in enumerate(zip(frames, counts)):
        hidden = np.tanh(encoded[i, :t, None] + predicted[i, : u + 1])
        losses[i], slopes = oracles.long_transducer(hidden @ kernel + bias, labels[i, :u])
        slopes *= cotangent[i]
        inner = slopes @ kernel.T * (1 - hidden**2)
        gradients[0][i, :t], gradients[1][i, : u + 1] = inner.sum(1), inner.sum(0)
        gradients[2] += np.tensordot(hidden, slopes, [(0, 1), (0, 1)])
        gradients[3] += slopes.sum((0, 1))
    return losses, *gradients


@on_most_implementations
def test_the_joint_ignores_its_padding_and_bad_examples_that_are_not_used(implementation):
    layer = joint(8, 5, 4, 4, 12, 5)
    labels = np.int32([[1, 1, 4], [2, 9, 9], [3, 2, 1], [1, 0, 2], [1, 2, 3]])
    transcripts = labels, np.int32([4, 3, 4, 2, 2]), np.int32([3, 1, 0, 3, 1])
    cotangent = np.float32([1, -2, 3, 0, 0])
    expected = joint_by_numpy(layer, *transcripts, cotangent)
    layer[0][1, 3:] = layer[1][1, 2:] = layer[1][2, 1:] = np.nan  # padding
    layer[0][4, 1, 5] = expected[0][3:] = np.nan  # and example 3 has the blank among its labels
    tuning = SMALL if implementation else None  # without chunks, a CPU leaves no cell out
    run = both_passes(linear_loss, implementation, floats=4, tuning=tuning)
    assert_close(run(cotangent, *layer, *transcripts), expected, slack=10)
    for bad in np.eye(5, dtype=np.float32)[3:]:
        assert np.isnan(run(bad, *layer, *transcripts)[3]).any()


@without_interpreter
def test_the_cells_that_the_gradient_leaves_out_do_not_change_it(implementation):
    layer, labels = joint(9, 2, 200, 61, 72, 37), np.random.default_rng(9).integers(1, 37, (2, 60))
    transcripts = labels, np.int32([200, 131]), np.int32([60, 45])
    cotangent = np.float32([1, 1e-20])  # which cells matter must not depend on an example's weight
    run = both_passes(linear_loss, implementation, floats=4, tuning={"linear.rows": 2048})
    found, expected = (
        run(cotangent, *layer, *transcripts),
        joint_by_numpy(layer, *transcripts, cotangent),
    )
    assert_close(found, expected, 1e-3)
    assert_close(found[1][1], expected[1][1], 1e-3)


@on_kernels
@pytest.mark.parametrize("name", some(["leaky_relu", "relu", "silu", "gelu"], 4))
def test_other_activations_with_a_frozen_kernel(name, implementation):
    (encoded, predicted, kernel, _), labels = joint(10, 1, 2, 2, 8, 3), np.int32([[2]])

    def oracle(encoded, predicted):
        logits = oracles.joint_logits(encoded, predicted, kernel, 0, getattr(jax.nn, name))
        return oracles.transducer_loss(logits, labels)

    ours = partial(jgo.linear_transducer_loss, kernel=kernel, labels=labels, activation=name)
    assert_right(ours, oracle, encoded, predicted, implementation=implementation, slack=10)


def test_second_derivatives_are_finite_beside_padding_and_impossible_examples():
    logits, *transcripts = awkward_batch(0)

    @jax.jit
    def curvature(logits):
        total = with_lengths(jgo.ctc_loss, reduction="sum", zero_infinity=True)
        slopes = jax.grad(lambda x: total(x, *transcripts))
        return jax.grad(lambda x: jnp.square(slopes(x)).sum())(logits)

    found = np.asarray(curvature(logits))
    assert np.isfinite(found).all() and found[[0, 2, 3, 6, 8]].any((1, 2)).all()
    assert not found[[1, 4, 5, 7]].any()


@pytest.mark.no_device
def test_too_many_cells_are_refused():
    rows, kernel = jax.ShapeDtypeStruct((2**10, 2**10, 2), np.float32), np.ones((2, 3), np.float32)
    labels = jax.ShapeDtypeStruct((2**10, 2**10 - 1), np.int32)
    with pytest.raises(ValueError, match="Pass fewer examples"):
        jax.eval_shape(jgo.linear_transducer_loss, rows, rows, kernel, labels)


f32, i32 = (lambda *shape, dtype=dtype: np.ones(shape, dtype) for dtype in (np.float32, np.int32))


@pytest.mark.parametrize(
    "function, args, options, message",
    [
        (jgo.ctc_loss, [f32(2, 5, 4)], dict(logit_lengths=f32(2, 5)), r"paddings == 0\)\.sum"),
        (jgo.ctc_align, [f32(2, 5, 4)], dict(label_lengths=i32(2, 3)), "optax's paddings"),
        (jgo.ctc_loss, [f32(2, 5, 4)], dict(logit_paddings=f32(2, 5)), "mean logit_lengths"),
        (jgo.ctc_loss, [f32(2, 5, 4)], dict(label_lengths=f32(2)), "Cast it to an integer"),
        (jgo.ctc_loss, [f32(2, 5, 4)], dict(logit_lengths=4), "one length for each example"),
        (jgo.ctc_loss, [f32(5, 2, 4)], {}, r"time-major.*logits\.swapaxes\(0, 1\)"),
        (jgo.ctc_loss, [f32(3, 5, 4)], {}, "padded to one length"),
        (jgo.ctc_loss, [f32(4)], {}, r"\[\*batch, frames, classes\]"),
        (jgo.ctc_loss, [f32(2, 5, 4)], dict(blank=4), "from 0 to 3"),
        (jgo.ctc_loss, [f32(2, 5, 4)], dict(reduction="avg"), "Pass one of"),
        (jgo.transducer_loss, [f32(2, 5, 3, 4)], {}, r"Pass shape \(2, 5, 4, 4\)"),
        (jgo.transducer_loss, [f32(5, 2, 4, 4)], {}, "time-major"),
        (jgo.linear_transducer_loss, [f32(2, 5, 8), f32(2, 3, 8), f32(8, 4)], {}, "after the last"),
        (
            jgo.linear_transducer_loss,
            [f32(2, 5, 8), f32(2, 4, 8), f32(4, 8)],
            {},
            "hidden, classes",
        ),
        (
            jgo.linear_transducer_loss,
            [f32(5, 2, 8), f32(2, 4, 8), f32(8, 4)],
            {},
            "encoded.swapaxes",
        ),
    ],
)
@pytest.mark.no_device
def test_a_bad_argument_gets_its_remedy(function, args, options, message):
    with pytest.raises((TypeError, ValueError), match=f"{function.__name__}: .*{message}"):
        function(*args, i32(2, 3), **options)
