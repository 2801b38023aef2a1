"""Sequence losses, beside optax's CTC and a sum over every path."""

import jax
import numpy as np
import optax

import jaxgpuops as jgo
from tests import lattice_oracles
from tests.cases.table import case, fixed, normal, with_all_tests

# Each row has its number of frames, its number of labels, and the labels. There is a repeated label
# with just enough frames, an example with no labels, and padding that is no class.
transcripts = fixed(np.int32([[3, 2, 1, 2, 0], [3, 2, 3, 3, 0], [2, 0, -1, 9, 0], [2, 1, 2, 0, 7]]))


def unpacked(function, **options):
    """One argument for the labels and lengths makes the tests of vmap much shorter."""

    def call(*args):
        *floats, packed = args
        lengths = dict(logit_lengths=packed[:, 0], label_lengths=packed[:, 1])
        return function(*floats, packed[:, 2:], **lengths, **options)

    return call


def optax_ctc_loss(logits, labels, logit_lengths, label_lengths):
    of_frames = np.arange(logits.shape[1]) >= logit_lengths[:, None]
    of_labels = np.arange(labels.shape[1]) >= label_lengths[:, None]
    paddings = [padding.astype(logits.dtype) for padding in (of_frames, of_labels)]
    return optax.ctc_loss(logits, paddings[0], np.where(of_labels, 0, labels), paddings[1])


def _float_first(align):
    return lambda *args, **lengths: align(*args, **lengths)[::-1]


def _linear(encoded, predicted, kernel, bias, labels, **lengths):
    options = dict(bias=bias, reduction="mean", **lengths)
    return jgo.linear_transducer_loss(encoded, predicted, kernel, labels, **options)


def _linear_oracle(encoded, predicted, kernel, bias, labels, **lengths):
    logits = lattice_oracles.joint_logits(encoded, predicted, kernel, bias, jax.nn.tanh)
    return lattice_oracles.transducer_loss(logits, labels, **lengths).mean()


case(
    "ctc_loss",
    unpacked(jgo.ctc_loss),
    unpacked(optax_ctc_loss),
    normal(4, 3, 5),
    transcripts,
    batched=with_all_tests(0, 1),
    slack=4,
)
case(
    "ctc_align",
    unpacked(_float_first(jgo.ctc_align)),
    unpacked(_float_first(lattice_oracles.ctc_align)),
    normal(4, 3, 5),
    transcripts,
    batched=with_all_tests(0, 1),
)
case(
    "transducer_loss",
    unpacked(jgo.transducer_loss),
    unpacked(lattice_oracles.transducer_loss),
    normal(4, 3, 4, 5),
    transcripts,
    batched=with_all_tests(0, 1),
    slack=4,
)
case(
    "linear_transducer_loss",
    unpacked(_linear),
    unpacked(_linear_oracle),
    normal(4, 3, 8),
    normal(4, 4, 8),
    normal(8, 5, scale=0.5),
    normal(5),
    transcripts,
    batched=with_all_tests(0, 1, 4),
    rounds_inside=True,
    slack=10,
)
