"""Sequence losses: CTC, its alignment and the transducer, at the sizes of speech recognition."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks import data
from benchmarks.workloads import lattice_scans as scans
from benchmarks.workloads.inputs import Floats, Ids, matrix
from benchmarks.workloads.scales import FULL, Scale
from benchmarks.workloads.spec import Function, Variants, Workload

GROUP = "sequence losses"
ACTIVATIONS: dict[str, Function] = {"tanh": jnp.tanh, "relu": jax.nn.relu}
CTC_LOSSES: Variants = {
    "optax": scans.optax_ctc,
    "scan custom_vjp": scans.ctc,
    "scan custom_vjp, not unrolled": partial(scans.ctc, unroll=1),
    "scan custom_vjp, unrolled by 16": partial(scans.ctc, unroll=16),
}
_SCORES = {"whole": scans.gathered_scores, "custom_vjp": scans.lean_scores}


class Size(NamedTuple):
    """The arguments of `data.transcripts`."""

    examples: int
    frames: int
    labels: int
    classes: int
    real: float = 1.0  # the share of a transducer's cells that are not padding

    def __str__(self) -> str:
        padding = f", {1 - self.real:.0%} padding" * (self.real < 1)
        return f"{' x '.join(map(str, self[:4]))}{padding}"

    def transcripts(self) -> tuple[Ids, ...]:
        """The labels, and the numbers of frames and of labels."""
        shapes = (self.examples, self.labels), (self.examples,), (self.examples,)
        return tuple(Ids(s, lambda i=i: data.transcripts(*self)[i]) for i, s in enumerate(shapes))

    def at(self, scale: Scale) -> "Size":
        examples, classes = scale.batch(self.examples), scale.width(self.classes)
        if scale.side(self.frames) == self.frames:
            return self._replace(examples=examples, classes=classes)
        return Size(examples, scale.side(self.frames), 3, classes, self.real)


def with_lengths(function: Function, *arrays: jax.Array) -> Any:
    """Calls one of our functions, whose two lengths are the last of `arrays`."""
    return function(*arrays[:-2], logit_lengths=arrays[-2], label_lengths=arrays[-1])


def _of_logits(name: str, size: Size, dtype: str, plain: Variants) -> Workload:
    """Returns the workload of our function `name`, which takes logits and transcripts."""
    states = (size.labels + 1,) * (name == "transducer_loss")
    shape = size.examples, size.frames, *states, size.classes
    return Workload(
        f"{name} {dtype} {size}",
        GROUP,
        partial(with_lengths, getattr(jgo, name)),
        plain,
        (Floats(shape, dtype, has_gradient=name != "ctc_align"), *size.transcripts()),
        rereads=(1, 0) if states else None,
        peer=dict(op=name, size=list(size), dtype=dtype),
    )


def ctc_loss(size: Size, dtype: str) -> Workload:
    return _of_logits("ctc_loss", size, dtype, CTC_LOSSES)


def ctc_align(size: Size, dtype: str) -> Workload:
    plain = {"whole": partial(scans.viterbi, unroll=1), "unrolled": scans.viterbi}
    return _of_logits("ctc_align", size, dtype, plain)


def transducer_loss(size: Size, dtype: str) -> Workload:
    plain = {name: partial(scans.transducer, scores) for name, scores in _SCORES.items()}
    return _of_logits("transducer_loss", size, dtype, plain)


def linear_transducer_loss(
    size: Size, hidden: int, dtype: str, activation: str = "tanh"
) -> Workload:
    def ours(encoded: Any, predicted: Any, kernel: Any, bias: Any, *transcripts: Any) -> Any:
        loss = partial(jgo.linear_transducer_loss, bias=bias, activation=activation)
        return with_lengths(loss, encoded, predicted, kernel, *transcripts)

    function = ACTIVATIONS[activation]
    plain: Variants = {n: partial(scans.whole_joint, f, function) for n, f in _SCORES.items()}
    plain["map of checkpoints"] = partial(scans.mapped_joint, function)
    if size.real < 1:
        _, frames, labels = data.transcripts(*size)
        bound = int((frames * (labels + 1)).sum())
        plain["custom_vjp, live cells"] = partial(scans.live_joint, bound + -bound % 128, function)
    shapes = [(size.examples, rows, hidden) for rows in (size.frames, size.labels + 1)]
    return Workload(
        f"linear_transducer_loss {activation} {dtype} hidden {hidden}, {size}",
        GROUP,
        ours,
        plain,
        (
            *[Floats(shape, dtype, 0.5) for shape in shapes],
            matrix(dtype, hidden, size.classes),
            Floats((size.classes,), dtype, 0.1),
            *size.transcripts(),
        ),
        reference=plain["map of checkpoints"],
        peer=dict(op="linear_transducer_loss", size=list(size), hidden=hidden, dtype=dtype),
    )


CHARACTERS, WORD_PIECES = Size(32, 750, 250, 32), Size(64, 500, 100, 1024)
TRANSDUCER = Size(32, 400, 100, 1024)


def workloads(scale: Scale) -> list[Workload]:
    half, hidden = scale.half, scale.width(640)
    unfused = transducer_loss(TRANSDUCER.at(scale), scale.f16)  # torchaudio takes no bfloat16
    if scale is FULL:
        few = transducer_loss(TRANSDUCER._replace(examples=4), scale.f16)
        unfused = dataclasses.replace(unfused, checked_as=few)
    padded = TRANSDUCER.at(scale)._replace(real=0.5)
    return [
        ctc_loss(CHARACTERS.at(scale), half),
        ctc_loss(WORD_PIECES.at(scale), half),
        ctc_align(CHARACTERS.at(scale), half),
        unfused,
        linear_transducer_loss(TRANSDUCER.at(scale), hidden, half),
        linear_transducer_loss(padded._replace(examples=max(padded.examples, 2)), hidden, half),
    ]
