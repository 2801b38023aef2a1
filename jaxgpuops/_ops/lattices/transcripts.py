"""Checks the labels and lengths that every sequence loss takes, and joins them in `Transcripts`.

A string `op` is the public function's name, for error messages.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments


class Transcripts(NamedTuple):
    """Each example's labels and lengths, in int32 and safe to index with.

    A state is a number of labels emitted, from none to all. An invalid example has all its frames
    and no labels.
    """

    labels: jax.Array  # [*batch, states]: each state's next label, or the blank if it has none
    logit_lengths: jax.Array
    label_lengths: jax.Array
    is_valid: jax.Array

    def has_frame(self, frames: int) -> jax.Array:
        """Returns [*batch, frames], which is false for padding."""
        return jnp.arange(frames) < self.logit_lengths[..., None]

    def has_label(self) -> jax.Array:
        """Returns [*batch, states], which is true where a label follows."""
        return jnp.arange(self.labels.shape[-1]) < self.label_lengths[..., None]

    def has_cell(self, frames: int) -> jax.Array:
        """Returns [*batch, frames, states], which is false for a transducer's padding."""
        has_state = jnp.arange(self.labels.shape[-1]) <= self.label_lengths[..., None]
        return self.has_frame(frames)[..., None] & has_state[..., None, :]


def blank_index(op: str, blank: Any, classes: int) -> int:
    """Returns the blank's class, counted from 0."""
    if not arguments.is_integer(blank, -classes, classes - 1):
        raise ValueError(
            f"{op}: blank={blank!r} is not one of the {classes} classes. Pass an integer from 0 to "
            f"{classes - 1}, or -1 for the last class."
        )
    return int(blank) % classes


def _lengths(op: str, name: str, value: ArrayLike | None, batch: Any, most: int) -> jax.Array:
    if value is None:
        return jnp.full(batch, most, jnp.int32)
    lengths = jnp.asarray(value)
    if lengths.shape == (*batch, most):
        raise ValueError(
            f"{op}: {name} has shape {lengths.shape}, as optax's paddings do. Pass one integer for "
            "each example: (paddings == 0).sum(-1), or mask.sum(-1) for a mask of what is real."
        )
    arguments.same_shape(op, name, lengths, batch, "one length for each example")
    return arguments.as_ids(op, name, lengths)


def _labels(op: str, name: str, value: ArrayLike, shape: tuple[int, ...]) -> jax.Array:
    labels, batch = jnp.asarray(value), shape[:-1]
    if labels.ndim and labels.shape[:-1] == batch:
        return arguments.as_ids(op, "labels", labels)
    remedy = "Pass [*batch, labels], with each example's labels padded to one length."
    if labels.ndim == len(shape) == 2 and labels.shape[0] == shape[1]:
        remedy = f"If {name} is time-major, as in PyTorch, pass {name}.swapaxes(0, 1)."
    raise ValueError(
        f"{op}: labels has shape {labels.shape}, but {name} has a batch of shape {batch} and "
        f"{shape[-1]} frames. {remedy}"
    )


def checked(
    op: str,
    name: str,
    shape: tuple[int, ...],
    labels: ArrayLike,
    logit_lengths: ArrayLike | None,
    label_lengths: ArrayLike | None,
    *,
    classes: int,
    blank: int,
) -> Transcripts:
    """Returns the transcripts for the argument `name`, whose `shape` starts [*batch, frames]."""
    ids = _labels(op, name, labels, shape)
    batch, frames, count = shape[:-1], shape[-1], ids.shape[-1]
    logit_lengths = _lengths(op, "logit_lengths", logit_lengths, batch, frames)
    label_lengths = _lengths(op, "label_lengths", label_lengths, batch, count)
    is_valid = arguments.within(logit_lengths, frames + 1)
    is_valid &= arguments.within(label_lengths, count + 1)
    label_lengths = label_lengths.astype(jnp.int32)
    is_label = lax.broadcasted_iota(jnp.int32, ids.shape, len(batch)) < label_lengths[..., None]
    is_class = arguments.within(ids, classes) & ~arguments.equals(ids, blank)
    is_valid &= (is_class | ~is_label).all(-1)
    ids = jnp.where(is_label & is_class, ids.astype(jnp.int32), blank)
    return Transcripts(
        jnp.pad(ids, [(0, 0)] * len(batch) + [(0, 1)], constant_values=blank),
        jnp.where(is_valid, logit_lengths.astype(jnp.int32), frames),
        jnp.where(is_valid, label_lengths, 0),
        is_valid,
    )
