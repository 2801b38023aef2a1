"""What the steps of Llama and Mamba share: their sizes, and the ops that the contenders bring."""

from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from benchmarks.workloads import activations, fine_tuning, norms, scans
from benchmarks.workloads.inputs import Floats, Ids, table_ids
from benchmarks.workloads.spec import Function


class Size(NamedTuple):
    layers: int
    batch: int
    length: int
    width: int
    classes: int

    def __str__(self) -> str:
        model = f"{self.layers} layers of {self.width}, {self.classes} classes"
        return f"{model}, {self.batch} x {self.length} tokens"

    def inputs(self, dtype: str) -> tuple[Ids, Ids, Floats]:
        """Returns the tokens, each one's next token, and the table, which is also the head."""
        tokens = table_ids((self.batch, self.length), self.classes)
        following = Ids(tokens.shape, lambda: np.roll(tokens.make(), -1, 1))
        return tokens, following, Floats((self.classes, self.width), dtype, self.width**-0.5)


class Parts(NamedTuple):
    lookup: Function
    norm: Function  # (x, scale)
    add_and_norm: Function  # (x, residual, scale) -> (normed, x + residual)
    gated: Function  # of one array with the gate and `up`
    scan: Function  # (u, dt, A, B, C, D) -> y
    head: Function


def _plain(norm: str, gated: Function, scan: str, head: str) -> Parts:
    """Returns the baselines that have these names in the rows of each op."""
    lookup, rms_norm = partial(jnp.take, axis=0), norms.variants("rms_norm")[norm]
    both_norms = rms_norm, norms.after_residual(rms_norm)
    return Parts(
        lookup, *both_norms, gated, scans.SELECTIVE_SCANS[scan], fine_tuning.IGNORING[head]
    )


OURS = Parts(
    lookup=jgo.embedding_lookup,
    norm=jgo.rms_norm,
    add_and_norm=norms.our_residual_norm,
    gated=jgo.gated,
    scan=scans.our_selective_scan,
    head=partial(jgo.linear_cross_entropy, reduction="mean"),
)
USUAL = _plain("flax", activations.gated, "jax", "optax")
FASTEST = _plain(
    "custom_vjp", jax.checkpoint(activations.gated), "chunks in parallel", "online custom_vjp"
)
