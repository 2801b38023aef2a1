"""Tells whether a pass's outputs agree with its reference's, on the user's own data.

A fixed tolerance is not enough there: a sum may cancel, and a near tie may fall either way. So
outputs also agree if they differ little more than the reference's own do, once its inputs are
rounded differently.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

type Arrays = Sequence[jax.Array]

_ROUNDINGS = 4  # how many times the effect of one rounding an output may be off by
_FLOAT32_TOLERANCE, _FLOAT64_TOLERANCE = 1e-3, 1e-9
_TF32_ROUNDING = 2.0**-10  # of a float32 that a GPU feeds to a matrix product
_MOST_NEAR_TIES = 0.05  # the share of an integer output that they may excuse


class Expected:
    """The reference's outputs for some operands.

    `updates` maps an operand to the output that is its update, of which only the change is judged.
    `has_products` says whether the pass has a matrix product.
    """

    def __init__(
        self,
        reference: Callable[..., Arrays],
        operands: Arrays,
        updates: Mapping[int, int],
        has_products: bool,
    ) -> None:
        self._reference, self._operands, self._has_products = reference, operands, has_products
        self._updated = {output: operand for operand, output in updates.items()}
        self._outputs = jax.block_until_ready(reference(*operands))
        arrays = (*operands, *self._outputs)
        eps = max((float(jnp.finfo(a.dtype).eps) for a in arrays if _is_inexact(a)), default=0)
        least = _FLOAT32_TOLERANCE if eps > _FLOAT64_TOLERANCE else _FLOAT64_TOLERANCE
        self._tolerance = max(_ROUNDINGS * eps, least)

    def _errors(self, i: int, output: jax.Array, operands: Arrays) -> np.ndarray:
        """Returns `_errors` for output `i`, which was computed from these operands."""
        start = self._updated.get(i)
        starts = (0, 0) if start is None else (operands[start], self._operands[start])
        return np.asarray(_errors(output, self._outputs[i], self._tolerance, *starts))

    @functools.cached_property
    def _noise(self) -> list[np.ndarray]:
        """The largest and the typical change of each output, when the inputs move by a rounding."""
        moved = _moved(self._operands, _TF32_ROUNDING * self._has_products)
        return [self._errors(i, out, moved)[2:] for i, out in enumerate(self._reference(*moved))]

    def disagreement(self, names: Sequence[str], outputs: Arrays) -> str | None:
        """Returns a sentence about the first of the outputs that is wrong, or None."""
        for i, (name, got) in enumerate(zip(names, outputs)):
            special, wrong, *errors = self._errors(i, got, self._operands)
            is_beyond_ties = not _is_inexact(got) and wrong > max(_MOST_NEAR_TIES * got.size, 1)
            if special or is_beyond_ties or (wrong and any(errors > _ROUNDINGS * self._noise[i])):
                return f"{int(special + wrong):,} of the {got.size:,} values of {name} are wrong"
        return None


@jax.jit
def _errors(
    got: jax.Array, want: jax.Array, tolerance: float, got_start: Any, want_start: Any
) -> jax.Array:
    """Compares `got - got_start` with `want - want_start`, and returns four figures.

    They are how many values differ where either is NaN or infinite, how many others differ by more
    than the tolerance, and those others' largest and root mean square error. An integer that
    differs has the error 1.
    """
    is_same = (got == want) | (jnp.isnan(got) & jnp.isnan(want))
    is_finite = jnp.isfinite(got) & jnp.isfinite(want)
    if _is_inexact(want):
        wide, least = jnp.result_type(want, jnp.float32), jnp.finfo(want.dtype).smallest_subnormal
        got, want = got.astype(wide) - got_start, want.astype(wide) - want_start
        size, error = (jnp.where(is_finite, abs(x), 0) for x in (want, got - want))
        # Small values are held to the size of a typical one, and not to their own.
        typical = jnp.sum(size / jnp.maximum((size > 0).sum(dtype=size.dtype), 1))
        is_wrong = error > tolerance * (size + typical) + least
    else:
        error, is_wrong = (~is_same).astype(jnp.float32), ~is_same
    counts = [(~is_finite & ~is_same).sum(dtype=error.dtype), is_wrong.sum(dtype=error.dtype)]
    largest = error.max(initial=0)
    spread = jnp.sqrt(jnp.mean(jnp.square(error / jnp.where(largest > 0, largest, 1))))
    return jnp.stack([*counts, largest, largest * spread])


@jax.jit(static_argnums=1)
def _moved(arrays: Arrays, least: float) -> list[jax.Array]:
    """Moves each float up or down at random, by one rounding or the share `least` of itself."""

    def moved(array: jax.Array, key: jax.Array) -> jax.Array:
        eps = max(float(jnp.finfo(array.dtype).eps), least * (array.dtype != jnp.float64))
        return array + array * eps * jax.random.rademacher(key, array.shape).astype(array.dtype)

    keys = jax.random.split(jax.random.key(0), len(arrays))
    return [moved(a, key) if _is_inexact(a) else a for a, key in zip(arrays, keys)]


def _is_inexact(array: jax.Array) -> bool:
    return jnp.issubdtype(array.dtype, jnp.inexact)
