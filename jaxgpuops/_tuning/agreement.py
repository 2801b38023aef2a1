"""Tells whether a pass's outputs agree with its reference's, on the user's own data.

A fixed tolerance is not enough there: a sum may cancel, and a near tie may fall either way. So
outputs also agree if they differ no more than the reference's own do, once its inputs are rounded
differently.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

_ROUNDINGS = 4  # how many times the effect of one rounding an output may be off by
_FLOAT32_TOLERANCE = 1e-3  # a GPU's matrix products keep ten bits of a float32
_FLOAT64_TOLERANCE = 1e-9


class Expected:
    """The reference's outputs for some operands."""

    def __init__(
        self, reference: Callable[..., Sequence[jax.Array]], operands: Sequence[jax.Array]
    ) -> None:
        self._reference, self._operands = reference, operands
        self._outputs = jax.block_until_ready(reference(*operands))
        arrays = (*operands, *self._outputs)
        eps = max((float(jnp.finfo(a.dtype).eps) for a in arrays if _is_inexact(a)), default=0)
        least = _FLOAT32_TOLERANCE if eps > _FLOAT64_TOLERANCE else _FLOAT64_TOLERANCE
        self._tolerance = max(_ROUNDINGS * eps, least)

    @functools.cached_property
    def _noise(self) -> list[np.ndarray]:
        """The largest and the typical change of each output, when the inputs move by a rounding."""
        moved = self._reference(*_moved(self._operands))
        return [np.asarray(_errors(a, b, 0.0)[2:]) for a, b in zip(moved, self._outputs)]

    def disagreement(self, names: Sequence[str], outputs: Sequence[jax.Array]) -> str | None:
        """Returns a sentence about the first of the outputs that is wrong, or None."""
        for i, (name, got, want) in enumerate(zip(names, outputs, self._outputs)):
            special, wrong, *errors = np.asarray(_errors(got, want, self._tolerance))
            if special or (wrong and any(errors > _ROUNDINGS * self._noise[i])):
                return f"{int(special + wrong):,} of the {got.size:,} values of {name} are wrong"
        return None


@jax.jit
def _errors(got: jax.Array, want: jax.Array, tolerance: float) -> jax.Array:
    """Returns four figures: how many values differ where either is NaN or infinite; how many
    others differ by more than the tolerance; and the others' largest and root mean square error.
    """
    is_exact = not _is_inexact(want)
    is_same = (got == want) | (jnp.isnan(got) & jnp.isnan(want))
    is_finite = jnp.isfinite(got) & jnp.isfinite(want)
    wide = jnp.float32 if is_exact or want.dtype.itemsize < 4 else want.dtype
    size = jnp.where(is_finite, abs(want.astype(wide)), 0)
    error = jnp.where(is_finite, abs(got.astype(wide) - want.astype(wide)), 0)
    if is_exact:
        error, is_wrong = jnp.where(is_same, 0, jnp.maximum(error, 1)), ~is_same
    else:  # small values are held to the size of a typical one, and not to their own
        typical = jnp.sum(size / jnp.maximum((size > 0).sum(dtype=size.dtype), 1))
        is_wrong = error > tolerance * (size + typical) + jnp.finfo(want.dtype).smallest_subnormal
    counts = [(~is_finite & ~is_same).sum(dtype=error.dtype), is_wrong.sum(dtype=error.dtype)]
    largest = error.max(initial=0)
    spread = jnp.sqrt(jnp.mean(jnp.square(error / jnp.where(largest > 0, largest, 1))))
    return jnp.stack([*counts, largest, largest * spread])


@jax.jit
def _moved(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Returns the arrays with each float moved up or down at random, by about one rounding."""

    def moved(array: jax.Array, key: jax.Array) -> jax.Array:
        eps = jnp.finfo(array.dtype).eps
        return array + array * eps * jax.random.rademacher(key, array.shape).astype(array.dtype)

    keys = jax.random.split(jax.random.key(0), len(arrays))
    return [moved(a, key) if _is_inexact(a) else a for a, key in zip(arrays, keys)]


def _is_inexact(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)
