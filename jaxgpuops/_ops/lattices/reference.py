"""The recursions of CTC (Graves et al., 2006) and the transducer (Graves, 2012), in jnp.

A state is a number of labels emitted. A path's score is the sum of its arcs' scores, and a `total`
is the log of the sum of exp(score) over an example's paths. An arc's occupancy is the share of that
sum in the paths that take it, which is the total's derivative by the arc's score.

Every array has one batch axis. `plans.py` has the same functions on a GPU.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core.arguments import widen
from jaxgpuops._core.numerics import shift
from jaxgpuops._engines.pointwise.activations import Activation
from jaxgpuops._engines.rows.jobs import Stats
from jaxgpuops._ops.lattices.transcripts import Transcripts

type Pair = tuple[jax.Array, jax.Array]


def _log_add(a: jax.Array, b: jax.Array) -> jax.Array:
    """Returns `logaddexp(a, b)`, with derivatives that stay finite where both terms are -inf."""
    high, low = jnp.where(a > b, a, b), jnp.where(a > b, b, a)
    return high + jnp.log1p(jnp.exp(low - shift(high)))


def _from_state_below(values: jax.Array) -> jax.Array:
    """Gives each state the value of the state below it."""
    return jnp.pad(values[:, :-1], ((0, 0), (1, 0)), constant_values=-jnp.inf)


def _walk(
    move: Callable[[Any, Any], Any], start: Any, steps: Any, transcripts: Transcripts
) -> tuple[jax.Array, Any]:
    """Runs `variables, output = move(variables, step)`, and returns the totals and the outputs.

    The variables are a tuple of [batch, states], and the total is the last state's in the first.
    Their maximum is taken out at each step, so that float32 keeps their differences.
    """

    def rescaled(variables: Any, step: Any) -> Any:
        variables, output = move(variables, step)
        maximum = shift(lax.stop_gradient(jnp.stack(variables)).max((0, 2)))
        return tuple(values - maximum[:, None] for values in variables), (maximum, output)

    end, (maxima, outputs) = lax.scan(rescaled, start, steps)
    is_last = jnp.arange(end[0].shape[1]) == transcripts.label_lengths[:, None]
    return jnp.where(is_last, end[0], 0).sum(1) + maxima.sum(0), outputs


def _start(transcripts: Transcripts, dtype: Any) -> Pair:
    """Returns the variables with every path in the first state, and with no path anywhere."""
    nowhere = jnp.full_like(transcripts.labels, -jnp.inf, dtype)
    return jnp.where(jnp.arange(nowhere.shape[1]) == 0, 0, nowhere), nowhere


def _with_occupancy(total_of: Callable[..., jax.Array], *scores: jax.Array) -> tuple[Any, ...]:
    """Returns the totals, and each array's occupancy: 0 in an example that has no path."""
    total, pullback = jax.vjp(total_of, *scores)
    has_path = (total > -jnp.inf)[:, None, None]
    return total, *[jnp.where(has_path, share, 0) for share in pullback(jnp.ones_like(total))]


# CTC. State `u` has two nodes: the blank before label `u`, and that label. Past an example's end a
# blank scores 0 and a label -inf, so one more step brings every whole path to the last blank.


def _ctc_frames(logits: jax.Array, row_max: jax.Array, transcripts: Transcripts) -> Pair:
    """Returns the scores of all classes, and whether each frame is real, with one more frame."""
    scores = jnp.pad(widen(logits) - row_max[..., None], ((0, 0), (0, 1), (0, 0)))
    has_frame = transcripts.has_frame(scores.shape[1])
    return jnp.where(has_frame[..., None], scores, 0), has_frame


def _ctc_label_scores(scores: jax.Array, has_frame: jax.Array, transcripts: Transcripts) -> Any:
    """Returns [batch, frames, states] from [batch, frames, classes]."""
    picked = jnp.take_along_axis(scores, transcripts.labels[:, None], 2, mode="clip")
    return jnp.where(has_frame[..., None] & transcripts.has_label()[:, None], picked, -jnp.inf)


def _can_skip(transcripts: Transcripts) -> jax.Array:
    """Whether each label may follow the one before it with no blank between."""
    return transcripts.labels != jnp.roll(transcripts.labels, 1, 1)


def ctc_sums(
    logits: jax.Array, row_max: jax.Array, transcripts: Transcripts, blank: int, for_grad: bool
) -> tuple[jax.Array, jax.Array | None]:
    """Returns the totals, and with `for_grad` the labels' occupancy as [batch, states, frames].

    A score is a logit less its frame's `row_max`.
    """
    scores, has_frame = _ctc_frames(logits, row_max, transcripts)
    can_skip = _can_skip(transcripts)

    def move(variables: Pair, step: Pair) -> tuple[Pair, None]:
        (at_blank, at_label), (blank_score, label_score) = variables, step
        to_blank = _log_add(at_blank, _from_state_below(at_label))
        to_label = _log_add(at_label, jnp.where(can_skip, to_blank, at_blank))
        return (to_blank + blank_score[:, None], to_label + label_score), None

    def total_of(label_scores: jax.Array) -> jax.Array:
        steps = scores[..., blank].T, label_scores.swapaxes(0, 1)
        # Computing a step again is faster than storing all that its derivative reads.
        again = jax.checkpoint(move, prevent_cse=False)
        return _walk(again, _start(transcripts, scores.dtype), steps, transcripts)[0]

    label_scores = _ctc_label_scores(scores, has_frame, transcripts)
    if not for_grad:
        return total_of(label_scores), None
    total, occupancy = _with_occupancy(total_of, label_scores)
    return total, occupancy[:, :-1].swapaxes(1, 2)


def ctc_best_path(
    logits: jax.Array, row_max: jax.Array, transcripts: Transcripts, blank: int
) -> Pair:
    """Returns the best path's score, and its class at each of the example's frames.

    In a tie the path was already in its node, so a label comes as early as it can.
    """
    scores, has_frame = _ctc_frames(logits, row_max, transcripts)
    can_skip = _can_skip(transcripts)

    def move(variables: Pair, frame: Pair) -> tuple[Pair, jax.Array]:
        """Also returns by how many nodes each node's best path has moved, in one byte a state."""
        at_blank, at_label = variables
        row, is_real = (part[:, None] for part in frame)
        from_below = _from_state_below(at_label) > at_blank
        to_blank = jnp.where(from_below, _from_state_below(at_label), at_blank)
        entering = jnp.where(can_skip, to_blank, at_blank)
        enters = entering > at_label
        to_label = jnp.where(enters, entering, at_label)
        label_moves = jnp.where(enters, jnp.where(can_skip & from_below, 2, 1), 0)
        label_scores = _ctc_label_scores(row, is_real, transcripts)[:, 0]
        variables = to_blank + row[..., blank], to_label + label_scores
        return variables, (2 * label_moves + from_below).astype(jnp.uint8)

    def back(node: jax.Array, moves: jax.Array) -> Pair:
        """Node `2 * u` is the blank before label `u`, and the next node is that label."""
        state, on_label = node[:, None] // 2, node % 2 == 1
        own = jnp.take_along_axis(moves, state, 1, mode="clip")[:, 0].astype(node.dtype)
        label = jnp.take_along_axis(transcripts.labels, state, 1, mode="clip")[:, 0]
        return node - jnp.where(on_label, own // 2, own % 2), jnp.where(on_label, label, blank)

    steps = scores.swapaxes(0, 1), has_frame.T
    best, moves = _walk(move, _start(transcripts, scores.dtype), steps, transcripts)
    _, tokens = lax.scan(back, 2 * transcripts.label_lengths, moves, reverse=True)
    return best, tokens[:-1].T


def ctc_label_gradients(
    gradient: jax.Array,
    logits: jax.Array,
    stats: Stats,
    factors: jax.Array,
    occupancy: jax.Array,
    transcripts: Transcripts,
    blank: int,
) -> jax.Array:
    """Turns `factors * (softmax - one_hot(blank))` into CTC's gradient, in the logits' dtype.

    Each label's occupancy moves from the blank to the label's class.
    """
    shares = occupancy.swapaxes(1, 2) * factors[..., None]
    to_blank = jnp.where(logits[..., blank] == -jnp.inf, factors, shares.sum(2))
    gradient += jnp.where(jnp.arange(logits.shape[2]) == blank, to_blank[..., None], 0)

    def subtract(frames: jax.Array, labels: jax.Array, own: jax.Array) -> jax.Array:
        return frames.at[:, labels].add(-own, mode="promise_in_bounds")

    return jax.vmap(subtract)(gradient, transcripts.labels, shares).astype(logits.dtype)


# The transducer. From node (t, u), a blank leads to (t + 1, u) and the next label to (t, u + 1).
# Past an example's end a blank scores 0 and a label -inf.


def _diagonals(cells: jax.Array, fill: float) -> jax.Array:
    """Returns [frames + states, batch, states], with cell (t, u) at step t + u."""
    batch, frames, states = cells.shape
    steps = frames + states
    # Read with one entry fewer in a row, each row starts one place later than the one before.
    rows = jnp.pad(cells.swapaxes(1, 2), ((0, 0), (0, 0), (0, states + 1)), constant_values=fill)
    skewed = rows.reshape(batch, states * (steps + 1))[:, : states * steps]
    return skewed.reshape(batch, states, steps).transpose(2, 0, 1)


def transducer_sums(
    blank_scores: jax.Array, label_scores: jax.Array, transcripts: Transcripts, for_grad: bool
) -> tuple[jax.Array, ...]:
    """Returns the totals, and with `for_grad` the occupancy of the blanks and of the labels.

    The scores and the occupancies are [batch, frames, states], by the node that an arc leaves.
    """
    has_blank = transcripts.has_cell(blank_scores.shape[1])
    has_label = has_blank & transcripts.has_label()[:, None]

    def move(variables: tuple[jax.Array], step: Pair) -> tuple[tuple[jax.Array], None]:
        [at_node], (blank_score, label_score) = variables, step
        return (_log_add(at_node + blank_score, _from_state_below(at_node + label_score)),), None

    def total_of(blanks: jax.Array, labels: jax.Array) -> jax.Array:
        steps = (
            _diagonals(jnp.where(has_blank, blanks, 0), 0),
            _diagonals(jnp.where(has_label, labels, -jnp.inf), -jnp.inf),
        )
        return _walk(move, _start(transcripts, blanks.dtype)[:1], steps, transcripts)[0]

    if not for_grad:
        return (total_of(blank_scores, label_scores),)
    return _with_occupancy(total_of, blank_scores, label_scores)


# The fused transducer's hidden layer.


class JointInput(NamedTuple):
    """What `activation(encoded + predicted)` is made from, for a chunk of cells."""

    encoded: jax.Array
    predicted: jax.Array
    cells: jax.Array  # their numbers, in the order of [batch, frames, states]
    counts: jax.Array  # false for a row that only fills the chunk
    activation: Activation


def _summed(given: JointInput) -> tuple[jax.Array, dict[str, Pair]]:
    """Returns `encoded + predicted` for each cell, and its index in each of the two."""
    frames, states, cells = given.encoded.shape[1], given.predicted.shape[1], given.cells
    example, frame, state = cells // (frames * states), cells // states % frames, cells % states
    x = widen(given.encoded).at[example, frame].get(mode="promise_in_bounds")
    x += widen(given.predicted).at[example, state].get(mode="promise_in_bounds")
    index = dict(encoded=(example, frame), predicted=(example, state))
    return jnp.where(given.counts[:, None], x, 0), index


def joint_hidden(given: JointInput) -> jax.Array:
    """Returns `activation(encoded + predicted)` for each cell, as [cells, hidden]."""
    return given.activation(_summed(given)[0]).astype(given.encoded.dtype)


def add_joint_gradients(
    gradients: dict[str, jax.Array], given: JointInput, cotangent: jax.Array, places: jax.Array
) -> dict[str, jax.Array]:
    """Adds what the `cotangent` of `joint_hidden` gives to `gradients`, by the argument's name.

    Only the kernels need `places`, which numbers the cells that are in any chunk.
    """
    x, index = _summed(given)
    [terms] = jax.vjp(given.activation, x)[1](widen(cotangent))
    return {
        name: total.at[index[name]].add(terms, mode="promise_in_bounds")
        for name, total in gradients.items()
    }
