"""Sequence losses, beside optax's CTC and a sum over every path."""

import jax
import numpy as np
import optax

import jaxgpuops as jgo
from tests import lattice_oracles
from tests.cases.table import case, fixed, normal

# A repeated label with just enough frames, no labels, and padding that is no class.
labels = fixed(np.int32([[1, 2], [3, 3], [-1, 9], [2, 0]]))
logit_lengths, label_lengths = fixed(np.int32([3, 3, 2, 2])), fixed(np.int32([2, 2, 0, 1]))


def with_lengths(function, **options):
    """Returns `function` with its two lengths as the last positional arguments."""

    def call(*args):
        return function(*args[:-2], logit_lengths=args[-2], label_lengths=args[-1], **options)

    return call


def optax_ctc_loss(logits, labels, logit_lengths, label_lengths, blank=0):
    of_frames = np.arange(logits.shape[1]) >= logit_lengths[:, None]
    of_labels = np.arange(labels.shape[1]) >= label_lengths[:, None]
    paddings = [padding.astype(logits.dtype) for padding in (of_frames, of_labels)]
    labels = np.where(of_labels, blank, labels)
    return optax.ctc_loss(logits, paddings[0], labels, paddings[1], blank_id=blank)


def _aligned(align):
    """The float result comes first, as the tests of every op expect."""
    return lambda *args: with_lengths(align)(*args)[::-1]


def _linear(encoded, predicted, kernel, bias, *transcripts):
    loss = with_lengths(jgo.linear_transducer_loss, bias=bias, reduction="mean")
    return loss(encoded, predicted, kernel, *transcripts)


def _linear_oracle(encoded, predicted, kernel, bias, *transcripts):
    logits = lattice_oracles.joint_logits(encoded, predicted, kernel, bias, jax.nn.tanh)
    return lattice_oracles.transducer_loss(logits, *transcripts).mean()


transcripts = labels, logit_lengths, label_lengths
for name, function, oracle, logits in [
    ("ctc_loss", with_lengths(jgo.ctc_loss), optax_ctc_loss, normal(4, 3, 5)),
    ("ctc_align", _aligned(jgo.ctc_align), _aligned(lattice_oracles.ctc_align), normal(4, 3, 5)),
    (
        "transducer_loss",
        with_lengths(jgo.transducer_loss),
        lattice_oracles.transducer_loss,
        normal(4, 3, 3, 5),
    ),
]:
    case(name, function, oracle, logits, *transcripts, batched=(0, 1, 2, 3), slack=4)
case(
    "linear_transducer_loss",
    _linear,
    _linear_oracle,
    normal(4, 3, 8),
    normal(4, 3, 8),
    normal(8, 5, scale=0.5),
    normal(5),
    *transcripts,
    batched=(0, 1, 4, 5, 6),
    rounds_inside=True,
    slack=10,
)
