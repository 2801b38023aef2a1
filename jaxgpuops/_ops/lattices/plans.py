"""The sequence losses on a GPU: the functions of `reference.py`, as launches of kernels.

`triton_kernels/lattices/walk.py` describes the walk through a lattice.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._engines.rows.jobs import Stats
from jaxgpuops._kernels.lattices import ctc, joint, transducer
from jaxgpuops._ops.lattices.reference import JointInput
from jaxgpuops._ops.lattices.transcripts import Transcripts
from jaxgpuops._triton import tiling
from jaxgpuops._triton.tiling import cdiv, ceil_pow2, floor_pow2
from jaxgpuops.extend import InPlace, launch, setting

_WARP = 32
# A step's latency bounds the walk, so each state has a thread of its own while these warps last.
_MOST_WARPS = 8
_MOST_STATES = 1024  # in one strip
# The steps in a round of the walk's loop. Each thread holds the scores of two rounds.
_LONG_ROUND, _SHORT_ROUND = 8, 4
_OCCUPANCY_TILE = 1024
_JOINT_BLOCK, _HIDDEN_TILE = 128, 2048
# One warp takes a tile of the joint's gradient, so that it skips an idle tile without a barrier.
_GRADIENT_TILE, _GRADIENT_PROGRAMS = 1024, 128 * tiling.MULTIPROCESSORS


@dataclasses.dataclass(frozen=True)
class Lattice:
    """The constants of a lattice's kernels: the arrays' sizes, and how programs cut them up."""

    examples: int
    frames: int
    states: int
    classes: int
    blank: int
    is_diagonal: bool  # whether a label takes a step of its own, as in the transducer
    is_float64: bool
    directions: int  # 2 if the reversed walk runs beside the forward one
    block: int  # the states in a strip
    unroll: int  # the steps in a round
    tile_frames: int  # of a tile of the occupancy
    tile_states: int
    group: int = _WARP  # the frames of a program that goes through CTC's labels

    @property
    def steps(self) -> int:
        return self.frames + (self.states if self.is_diagonal else 1)

    @property
    def rounds(self) -> int:
        return cdiv(self.steps, self.unroll)

    @property
    def tiles_down(self) -> int:
        return cdiv(self.frames, self.tile_frames)

    @property
    def tiles_across(self) -> int:
        return cdiv(self.states, self.tile_states)

    @property
    def frame_groups(self) -> int:
        return cdiv(self.frames, self.group)

    @property
    def huge(self) -> bool:
        return tiling.is_huge(self.examples * self.steps * max(2 * self.states, self.classes))


def _lattice(
    scores: jax.Array, transcripts: Transcripts, blank: int | None, directions: int = 1
) -> Lattice:
    """Plans CTC's lattice for its logits; or with no `blank`, the transducer's for its scores."""
    (examples, frames, width), states = scores.shape, transcripts.labels.shape[1]
    is_float64 = scores.dtype == jnp.float64
    most = floor_pow2(setting("lattice.states", _MOST_STATES // (2 if is_float64 else 1)))
    block = min(max(ceil_pow2(states), _WARP), most)
    has_registers = states <= _MOST_WARPS * _WARP and not is_float64
    unroll = setting("lattice.unroll", _LONG_ROUND if has_registers else _SHORT_ROUND)
    tile, tile_states = floor_pow2(setting("lattice.tile", _OCCUPANCY_TILE)), ceil_pow2(states)
    tile_states = min(tile_states, _WARP, tile)
    return Lattice(
        examples=examples,
        frames=frames,
        states=states,
        classes=width,
        blank=blank or 0,
        is_diagonal=blank is None,
        is_float64=is_float64,
        directions=directions,
        block=block,
        unroll=min(max(unroll, 1), 16),  # a round's choices must fit one word
        tile_frames=min(tile // tile_states, ceil_pow2(frames)),
        tile_states=tile_states,
    )


def _float64(*shape: int) -> jax.ShapeDtypeStruct:
    """An output that holds float64 values, whether or not JAX has that dtype."""
    return jax.ShapeDtypeStruct((*shape, 2), jnp.uint32)


def _lengths(transcripts: Transcripts) -> dict[str, Any]:
    return dict(logit_lengths=transcripts.logit_lengths, label_lengths=transcripts.label_lengths)


def _walk(kernel: Any, plan: Lattice, transcripts: Transcripts, **arrays: Any) -> dict[str, Any]:
    """Launches a walk. With two directions it also returns their variables, as `sums`."""
    programs, keeps = plan.examples * plan.directions, plan.directions == 2
    return launch(
        kernel,
        programs,
        warps=setting("lattice.warps", tiling.warps_for(plan.block, 1, _MOST_WARPS)),
        **arrays,
        **_lengths(transcripts),
        totals=tiling.like(transcripts.is_valid, jnp.float64 if plan.is_float64 else jnp.float32),
        edges=_float64(programs, 2, plan.steps) if plan.states > plan.block else None,
        sums=_float64(programs, plan.frames + 1, plan.states) if keeps else None,
        exact_totals=_float64(plan.examples) if keeps else None,
        L=plan,
    )


def _occupancy(
    kernel: Any, plan: Lattice, transcripts: Transcripts, walked: dict[str, Any], **arrays: Any
) -> dict[str, Any]:
    return launch(
        kernel,
        plan.examples * plan.tiles_down * plan.tiles_across,
        sums=walked["sums"],
        exact_totals=walked["exact_totals"],
        **_lengths(transcripts),
        **arrays,
        L=plan,
    )


def ctc_sums(
    logits: jax.Array, row_max: jax.Array, transcripts: Transcripts, blank: int, for_grad: bool
) -> tuple[jax.Array, jax.Array | None]:
    """As `reference.ctc_sums`."""
    plan = _lattice(logits, transcripts, blank, 1 + for_grad)
    arrays = dict(logits=logits, row_max=row_max, labels=transcripts.labels, choices=None)
    walked = _walk(ctc.ctc_walk, plan, transcripts, **arrays)
    if not for_grad:
        return walked["totals"], None
    out = jax.ShapeDtypeStruct((plan.examples, plan.states, plan.frames), row_max.dtype)
    found = _occupancy(ctc.ctc_occupancy, plan, transcripts, walked, out=out)
    return walked["totals"], found["out"]


def ctc_best_path(
    logits: jax.Array, row_max: jax.Array, transcripts: Transcripts, blank: int
) -> tuple[jax.Array, jax.Array]:
    """As `reference.ctc_best_path`. The tokens past an example's end are undefined."""
    plan = _lattice(logits, transcripts, blank)
    word = jnp.dtype(f"uint{max(ceil_pow2(2 * plan.unroll), 8)}")
    choices = jax.ShapeDtypeStruct((plan.examples, plan.rounds, plan.states), word)
    arrays = dict(logits=logits, row_max=row_max, labels=transcripts.labels, choices=choices)
    walked = _walk(ctc.ctc_walk, plan, transcripts, **arrays)
    found = launch(
        ctc.ctc_backtrack,
        plan.examples,
        warps=1,
        choices=walked["choices"],
        labels=transcripts.labels,
        **_lengths(transcripts),
        tokens=tiling.like(row_max, jnp.int32),
        L=plan,
    )
    return walked["totals"], found["tokens"]


def ctc_label_gradients(
    gradient: jax.Array,
    logits: jax.Array,
    stats: Stats,
    factors: jax.Array,
    occupancy: jax.Array,
    transcripts: Transcripts,
    blank: int,
) -> jax.Array:
    """As `reference.ctc_label_gradients`."""
    plan = _lattice(logits, transcripts, blank)
    keys = jnp.where(transcripts.has_label(), transcripts.labels, plan.classes)
    sorted_labels, order = lax.sort_key_val(keys, lax.broadcasted_iota(jnp.int32, keys.shape, 1))
    return launch(
        ctc.ctc_label_gradients,
        plan.examples * plan.frame_groups,
        warps=1,
        logits=logits,
        row_max=stats.row_max,
        sumexp_minus_one=stats.sumexp_minus_one,
        factors=factors,
        shares=occupancy,
        sorted_labels=sorted_labels,
        order=order,
        label_lengths=transcripts.label_lengths,
        gradient=InPlace(gradient),
        L=plan,
    )["gradient"]


def transducer_sums(
    blank_scores: jax.Array, label_scores: jax.Array, transcripts: Transcripts, for_grad: bool
) -> tuple[jax.Array, ...]:
    """As `reference.transducer_sums`."""
    plan = _lattice(blank_scores, transcripts, None, 1 + for_grad)
    scores = dict(blank_scores=blank_scores, label_scores=label_scores)
    walked = _walk(transducer.transducer_walk, plan, transcripts, **scores)
    if not for_grad:
        return (walked["totals"],)
    outputs = dict.fromkeys(("of_blanks", "of_labels"), tiling.like(blank_scores))
    kernel = transducer.transducer_occupancy
    found = _occupancy(kernel, plan, transcripts, walked, **scores, **outputs)
    return walked["totals"], found["of_blanks"], found["of_labels"]


@dataclasses.dataclass(frozen=True)
class Joint:
    """The constants of the kernels around a transducer's output layer."""

    frames: int
    states: int
    width: int
    rows: int  # of the chunk
    parameter: float | None  # the activation's
    tile: int  # the rows that a program holds at once
    block: int  # and their columns
    programs: int  # that share the tasks of a gradient
    huge: bool

    @property
    def blocks(self) -> int:
        return cdiv(self.width, self.block)


def _joint(given: JointInput, tile: int) -> Joint:
    """Plans tiles of about `tile` elements."""
    encoded, predicted, rows = given.encoded, given.predicted, len(given.cells)
    (examples, frames, width), states = encoded.shape, predicted.shape[1]
    block = tiling.block(width, min(setting("joint.block", _JOINT_BLOCK), tile))
    return Joint(
        frames=frames,
        states=states,
        width=width,
        rows=rows,
        parameter=next(iter(given.activation.defaults.values()), None),
        tile=floor_pow2(tile // block),
        block=block,
        programs=0,
        huge=tiling.is_huge(encoded.size, predicted.size, rows * width, examples * frames * states),
    )


def joint_hidden(given: JointInput) -> jax.Array:
    """As `reference.joint_hidden`."""
    plan = _joint(given, setting("joint.tile", _HIDDEN_TILE))
    return launch(
        joint.joint_hidden,
        cdiv(plan.rows, plan.tile) * plan.blocks,
        encoded=given.encoded,
        predicted=given.predicted,
        cells=given.cells,
        counts=given.counts,
        hidden=jax.ShapeDtypeStruct((plan.rows, plan.width), given.encoded.dtype),
        J=plan,
        ACTIVATION=given.activation.formula.value.load(),
    )["hidden"]


def add_joint_gradients(
    gradients: dict[str, jax.Array], given: JointInput, cotangent: jax.Array, places: jax.Array
) -> dict[str, jax.Array]:
    """As `reference.add_joint_gradients`, for a chunk of cells that are consecutive in `places`."""
    encoded, predicted, cells, _, activation = given
    plan = _joint(given, setting("joint_gradient.tile", _GRADIENT_TILE))
    warps = setting("joint_gradient.warps", 1)
    bounds = jnp.stack([cells[0], cells.max()])

    def added(name: str, gradient: jax.Array) -> jax.Array:
        own, others = (encoded, predicted) if name == "encoded" else (predicted, encoded)
        tasks = own.size // plan.width * plan.blocks
        programs = min(tasks, setting("joint_gradient.programs", _GRADIENT_PROGRAMS))
        return launch(
            joint.joint_gradient,
            programs,
            warps=warps,
            own=own,
            others=others,
            cotangent=cotangent,
            places=places,
            bounds=bounds,
            gradient=InPlace(gradient),
            J=dataclasses.replace(plan, programs=programs),
            OF_ENCODED=name == "encoded",
            SLOPE=activation.formula.gradient.load(),
        )["gradient"]

    return {name: added(name, gradient) for name, gradient in gradients.items()}
