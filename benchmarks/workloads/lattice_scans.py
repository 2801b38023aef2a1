"""CTC and the transducer in the fastest plain JAX that we found, as baselines.

On a GPU every step of a scan is a launch, so each loss walks both directions in one unrolled scan,
and writes its gradient by hand. The blank is class 0. After its logits, each function takes the
labels and the numbers of frames and of labels.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from benchmarks.workloads.baselines import IN_BOUNDS, widen, with_backward
from benchmarks.workloads.spec import Function

UNROLL = 8
NEVER = -1e30  # a log-probability that, unlike -inf, leaves derivatives finite


def _moved_up(values: jax.Array) -> jax.Array:
    edges = [(0, 0, 0)] * (values.ndim - 1) + [(1, -1, 0)]
    return lax.pad(values, jnp.asarray(NEVER, values.dtype), edges)


def _is_before(size: int, lengths: jax.Array) -> jax.Array:
    return jnp.arange(size) < lengths[:, None]


def _starts(states: int, first: jax.Array, dtype: Any) -> jax.Array:
    return jnp.where(jnp.arange(states) == first[:, None], 0, NEVER).astype(dtype)


def optax_ctc(logits: jax.Array, labels: jax.Array, frames: jax.Array, counts: jax.Array) -> Any:
    logits = widen(logits)
    of_frames = 1 - _is_before(logits.shape[1], frames).astype(logits.dtype)
    of_labels = 1 - _is_before(labels.shape[1], counts).astype(logits.dtype)
    return optax.ctc_loss(logits, of_frames, labels, of_labels)


def _ctc_scores(logits: jax.Array, labels: jax.Array, frames: Any, counts: Any) -> tuple[Any, Any]:
    """Returns the blank's and the labels' log-probabilities, time-major."""
    totals = jax.nn.logsumexp(widen(logits), -1, keepdims=True)
    has_frame = _is_before(logits.shape[1], frames)[..., None]
    has_label = has_frame & _is_before(labels.shape[1], counts)[:, None]
    of_blank = jnp.where(has_frame, widen(logits[..., :1]) - totals, 0)
    picked = widen(jnp.take_along_axis(logits, labels[:, None], 2, mode=IN_BOUNDS))
    return of_blank.swapaxes(0, 1), jnp.where(has_label, picked - totals, NEVER).swapaxes(0, 1)


def _with_last_state(values: jax.Array, fill: float) -> jax.Array:
    return jnp.pad(values, [(0, 0)] * (values.ndim - 1) + [(0, 1)], constant_values=fill)


def ctc(logits: jax.Array, *transcripts: jax.Array, unroll: int = UNROLL) -> jax.Array:
    def forward(logits: jax.Array, labels: jax.Array, frames: Any, counts: Any) -> tuple[Any, Any]:
        (batch, most), scores = labels.shape, _ctc_scores(logits, labels, frames, counts)
        of_blank, of_label = (jnp.concatenate([s, s[::-1, :, ::-1]], 1) for s in scores)
        both = _with_last_state(jnp.concatenate([labels, labels[:, ::-1]]), 0)
        can_skip = both != jnp.roll(both, 1, 1)

        def step(carry: tuple[Any, Any], frame: tuple[Any, Any]) -> tuple[Any, Any]:
            blank, label = carry
            to_blank = jnp.logaddexp(blank, _moved_up(label))
            to_label = jnp.logaddexp(label, jnp.where(can_skip, to_blank, blank))
            return (to_blank + frame[0], to_label + frame[1]), to_label

        start = _starts(most + 1, jnp.concatenate([0 * counts, most - counts]), of_blank.dtype)
        frames_of_both = of_blank, _with_last_state(of_label, NEVER)
        carry = start, jnp.full_like(start, NEVER)
        (blank, label), sums = lax.scan(step, carry, frames_of_both, unroll=unroll)
        ends = jnp.logaddexp(blank, _moved_up(label))[:batch]
        total = jnp.take_along_axis(ends, counts[:, None], 1)
        through = sums[:, :batch, :most] + sums[::-1, batch:, :most][..., ::-1] + scores[1]
        return -total[:, 0], (logits, labels, frames, jnp.exp(through - total))

    def backward(saved: Any, cotangent: jax.Array) -> tuple[Any, ...]:
        logits, labels, frames, occupancy = saved
        classes = logits.shape[2]
        moves = jax.nn.one_hot(labels, classes) - jax.nn.one_hot(0, classes)
        shares = jnp.einsum("tbu,buc->btc", occupancy, moves) + jax.nn.one_hot(0, classes)
        factors = jnp.where(_is_before(logits.shape[1], frames), cotangent[:, None], 0)
        slopes = factors[..., None] * (jax.nn.softmax(widen(logits)) - shares)
        return slopes.astype(logits.dtype), None, None, None

    return with_backward(forward, backward)(logits, *transcripts)


def viterbi(
    logits: jax.Array, labels: jax.Array, frames: Any, counts: Any, unroll: int = UNROLL
) -> tuple[jax.Array, jax.Array]:
    """Returns CTC's likeliest path and its log-probability, over the usual 2 * labels + 1 nodes."""
    nodes = _with_last_state(jnp.stack([0 * labels, labels], 2).reshape(len(labels), -1), 0)
    has_frame = _is_before(logits.shape[1], frames)
    shifted = widen(logits) - widen(logits).max(2, keepdims=True)
    normaliser = jnp.where(has_frame, jax.nn.logsumexp(shifted, 2), 0).sum(1)
    scores = jnp.take_along_axis(shifted, nodes[:, None], 2, mode=IN_BOUNDS)
    scores = jnp.where(has_frame[..., None], scores, jnp.where(nodes == 0, 0, NEVER)[:, None])
    can_skip = (nodes != 0) & (nodes != jnp.roll(nodes, 2, 1))

    def step(best: jax.Array, frame: jax.Array) -> tuple[Any, Any]:
        one = _moved_up(best)
        two = jnp.where(can_skip, _moved_up(one), NEVER)
        near = jnp.maximum(best, one)
        moves = jnp.where(two > near, 2, one > best).astype(jnp.int8)
        return jnp.maximum(near, two) + frame, moves

    def back(node: jax.Array, moves: jax.Array) -> tuple[Any, Any]:
        return node - jnp.take_along_axis(moves, node, 1, mode=IN_BOUNDS), node[:, 0]

    start = _starts(nodes.shape[1], 0 * counts, scores.dtype)
    best, moves = lax.scan(step, start, scores.swapaxes(0, 1), unroll=unroll)
    last = 2 * counts[:, None]
    on_blank, on_label = (jnp.take_along_axis(b, last, 1) for b in (best, _moved_up(best)))
    _, path = lax.scan(back, last - (on_label > on_blank), moves, reverse=True, unroll=unroll)
    tokens = jnp.where(has_frame, jnp.take_along_axis(nodes, path.T, 1), -1)
    return tokens, jnp.maximum(on_blank, on_label)[:, 0] - normaliser


def _skewed(cells: jax.Array, fill: float) -> jax.Array:
    """Returns [frames + states - 1, batch, states], with cell (t, u) at step t + u."""
    batch, frames, states = cells.shape
    rows = jnp.pad(cells.swapaxes(1, 2), ((0, 0), (0, 0), (0, states)), constant_values=fill)
    steps = frames + states - 1
    skewed = rows.reshape(batch, -1)[:, : states * steps]
    return skewed.reshape(batch, states, steps).transpose(2, 0, 1)


def _unskewed(diagonals: jax.Array) -> jax.Array:
    steps, batch, states = diagonals.shape
    rows = jnp.pad(diagonals.transpose(1, 2, 0).reshape(batch, -1), ((0, 0), (0, states)))
    return rows.reshape(batch, states, steps + 1)[..., : steps + 1 - states].swapaxes(1, 2)


def has_cell(shape: tuple[int, ...], frames: jax.Array, counts: jax.Array) -> jax.Array:
    return _is_before(shape[1], frames)[..., None] & _is_before(shape[2], counts + 1)[:, None]


def _transducer_lattice(blanks: jax.Array, labels: jax.Array, frames: Any, counts: Any) -> Any:
    """The loss, from each cell's log-probabilities of the blank and of the next label."""

    def forward(blanks: jax.Array, labels: jax.Array, frames: Any, counts: Any) -> tuple[Any, Any]:
        (batch, _, states), has_blank = blanks.shape, has_cell(blanks.shape, frames, counts)
        stay = _skewed(jnp.where(has_blank, blanks, 0), 0)
        rise = _skewed(jnp.where(has_cell(blanks.shape, frames, counts - 1), labels, NEVER), NEVER)

        def step(sums: jax.Array, diagonal: tuple[Any, Any]) -> tuple[Any, Any]:
            return jnp.logaddexp(sums + diagonal[0], _moved_up(sums) + diagonal[1]), sums

        start = _starts(states, jnp.concatenate([0 * counts, states - 1 - counts]), blanks.dtype)
        diagonals = (
            jnp.concatenate([stay, stay[::-1, :, ::-1]], 1),
            jnp.concatenate([_moved_up(rise), rise[::-1, :, ::-1]], 1),
        )
        ends, sums = lax.scan(step, start, diagonals, unroll=UNROLL)
        total = jnp.take_along_axis(ends[:batch], counts[:, None], 1)
        before, after = sums[:, :batch] - total, sums[::-1, batch:, ::-1]
        arcs = stay + after, rise + _with_last_state(after[..., 1:], NEVER)
        shares = [jnp.where(has_blank, _unskewed(jnp.exp(before + arc)), 0) for arc in arcs]
        return -total[:, 0], shares

    def backward(shares: Any, cotangent: jax.Array) -> tuple[Any, ...]:
        return *[-cotangent[:, None, None] * share for share in shares], None, None

    return with_backward(forward, backward)(blanks, labels, frames, counts)


def gathered_scores(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each row's two log-probabilities, in the plainest way."""
    log_probs = jax.nn.log_softmax(widen(logits))
    return log_probs[..., 0], jnp.take_along_axis(log_probs, labels[..., None], -1)[..., 0]


def lean_scores(logits: jax.Array, labels: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The same, saving only the logits, and with their gradient in one pass."""

    def forward(logits: jax.Array, labels: jax.Array) -> tuple[Any, Any]:
        totals = jax.nn.logsumexp(widen(logits), -1)
        picked = jnp.take_along_axis(logits, labels[..., None], -1, mode=IN_BOUNDS)
        scores = widen(logits[..., 0]) - totals, widen(picked[..., 0]) - totals
        return scores, (logits, labels, totals)

    def backward(saved: Any, cotangents: Any) -> tuple[Any, ...]:
        (logits, labels, totals), (of_blank, of_label) = saved, (c[..., None] for c in cotangents)
        column = jnp.arange(logits.shape[-1])
        slopes = jnp.where(column == 0, of_blank, 0)
        slopes += jnp.where(column == labels[..., None], of_label, 0)
        slopes -= (of_blank + of_label) * jnp.exp(widen(logits) - totals[..., None])
        return slopes.astype(logits.dtype), None

    return with_backward(forward, backward)(logits, labels)


def _labels_of_cells(labels: jax.Array, frames: int) -> jax.Array:
    return jnp.repeat(_with_last_state(labels, 0)[:, None], frames, 1)


def transducer(scores: Function, logits: jax.Array, labels: jax.Array, *lengths: Any) -> jax.Array:
    return _transducer_lattice(*scores(logits, _labels_of_cells(labels, logits.shape[1])), *lengths)


def whole_joint(scores: Function, activation: Function, *arrays: jax.Array) -> jax.Array:
    """The transducer's loss of `(encoded, predicted, kernel, bias)`, on all the logits at once."""
    encoded, predicted, kernel, bias, *transcripts = arrays
    logits = activation(encoded[:, :, None] + predicted[:, None]) @ kernel + bias
    return transducer(scores, logits, *transcripts)


def mapped_joint(activation: Function, *arrays: jax.Array) -> jax.Array:
    """Holds one example's logits at a time, and makes them again in backward."""
    encoded, predicted, kernel, bias, labels, *lengths = arrays

    @partial(jax.checkpoint, prevent_cse=False)
    def of_example(example: Any) -> Any:
        return lean_scores(activation(example[0][:, None] + example[1]) @ kernel + bias, example[2])

    scores = lax.map(of_example, (encoded, predicted, _labels_of_cells(labels, encoded.shape[1])))
    return _transducer_lattice(*scores, *lengths)


def live_joint(bound: int, activation: Function, *arrays: jax.Array) -> jax.Array:
    """Takes the products on the cells that are not padding, given a bound on their number."""
    encoded, predicted, kernel, bias, labels, *lengths = arrays
    shape = (*encoded.shape[:2], predicted.shape[1])
    example, frame, state = jnp.nonzero(has_cell(shape, *lengths), size=bound, fill_value=shape)

    def taken(array: jax.Array, index: jax.Array) -> jax.Array:
        return array.at[example, index].get(mode="fill", fill_value=0)

    joined = taken(widen(encoded), frame) + taken(widen(predicted), state)
    logits = activation(joined).astype(kernel.dtype) @ kernel + bias
    scores = [
        jnp.zeros(shape, s.dtype).at[example, frame, state].set(s, mode="drop", unique_indices=True)
        for s in lean_scores(logits, taken(_with_last_state(labels, 0), state))
    ]
    return _transducer_lattice(*scores, *lengths)
