"""The segment ops in plain JAX: the calls of `jax.ops`, and faster code around them."""

import dataclasses

import jax
import jax.numpy as jnp

from benchmarks.workloads.baselines import IN_BOUNDS, also_checkpointed, widen, with_backward
from benchmarks.workloads.spec import DETERMINISTIC, Function, Variants

WITHOUT_LIBRARY_CALL = ("argmax", "logmeanexp", "prod", "var", "std")
# XLA's sorted scatter is slow for wide rows on a GPU, so those also get variants that do not
# declare their ids sorted.
_WIDE = 512

type Saved = tuple[jax.Array, ...]


@dataclasses.dataclass(frozen=True)
class Scatters:
    """The segment ops in `jax.ops`, with what a caller can declare about the ids."""

    count: int
    is_sorted: bool
    mode: str | None = None

    def sum(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        return jax.ops.segment_sum(x, ids, self.count, self.is_sorted, mode=self.mode)

    def max(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        return jax.ops.segment_max(x, ids, self.count, self.is_sorted, mode=self.mode)

    def _sizes(self, ids: jax.Array) -> jax.Array:
        return jnp.maximum(self.sum(jnp.ones(len(ids)), ids), 1)[:, None]

    def mean(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        return self.sum(x, ids) / self._sizes(ids).astype(x.dtype)

    def logsumexp(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        maxima = jax.lax.stop_gradient(self.max(x, ids))
        return maxima + jnp.log(self.sum(jnp.exp(x - maxima[ids]), ids))

    def softmax(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        powers = jnp.exp(x - jax.lax.stop_gradient(self.max(x, ids))[ids])
        return powers / self.sum(powers, ids)[ids]

    def argmax(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        rows = jnp.arange(len(x), dtype=jnp.int32)[:, None]
        from_the_end = jnp.where(x == self.max(x, ids)[ids], len(x) - rows, 0)
        greatest = self.max(from_the_end, ids)
        return jnp.where(greatest > 0, len(x) - greatest, -1)

    def logmeanexp(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        return self.logsumexp(x, ids) - jnp.log(self._sizes(ids))

    def prod(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        """For positive rows only. JAX has no gradient for `jax.ops.segment_prod`."""
        return jnp.exp(self.sum(jnp.log(x), ids))

    def var(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        deviations = x - jax.lax.stop_gradient(self.mean(x, ids))[ids]
        return self.mean(jnp.square(deviations), ids)

    def std(self, x: jax.Array, ids: jax.Array) -> jax.Array:
        variance = self.var(x, ids)
        return jnp.where(variance > 0, jnp.sqrt(jnp.where(variance > 0, variance, 1)), 0)


def _widened(function: Function) -> Function:
    """Scatters in float32, whose atomic operations do not slow down when ids repeat."""

    def widened(x: jax.Array, ids: jax.Array) -> jax.Array:
        result = function(widen(x), ids)
        return result.astype(x.dtype) if jnp.issubdtype(result.dtype, jnp.floating) else result

    return widened


def _max_by_hand(scatters: Scatters) -> Function:
    def forward(x: jax.Array, ids: jax.Array) -> tuple[jax.Array, Saved]:
        maxima = _widened(scatters.max)(x, ids)
        return maxima, (x, ids, maxima)

    def backward(saved: Saved, cotangent: jax.Array) -> tuple[jax.Array, None]:
        x, ids, maxima = saved
        wins = x == maxima[ids]
        shares = cotangent / scatters.sum(widen(wins), ids)
        return jnp.where(wins, shares.astype(x.dtype)[ids], 0), None

    return with_backward(forward, backward)


def _logsumexp_by_hand(scatters: Scatters) -> Function:
    def forward(x: jax.Array, ids: jax.Array) -> tuple[jax.Array, Saved]:
        total = scatters.logsumexp(widen(x), ids)
        return total.astype(x.dtype), (x, ids, total)

    def backward(saved: Saved, cotangent: jax.Array) -> tuple[jax.Array, None]:
        x, ids, total = saved
        return (jnp.exp(x - total[ids]) * cotangent[ids]).astype(x.dtype), None

    return with_backward(forward, backward)


def softmax_by_hand(scatters: Scatters) -> Function:
    def forward(x: jax.Array, ids: jax.Array) -> tuple[jax.Array, Saved]:
        y = _widened(scatters.softmax)(x, ids)
        return y, (y, ids)

    def backward(saved: Saved, cotangent: jax.Array) -> tuple[jax.Array, None]:
        y, ids = saved
        mean = scatters.sum(widen(y) * cotangent, ids)
        return (y * (cotangent - mean[ids])).astype(y.dtype), None

    return with_backward(forward, backward)


def sorted_sum(count: int, ids: jax.Array, rows_at: Function) -> jax.Array:
    """Sums the rows `rows_at(positions)` in the order of their ids, in float32.

    XLA then adds up each run of equal ids before it writes.
    """
    ids, positions = jax.lax.sort_key_val(ids, jnp.arange(len(ids)))
    return Scatters(count, True, IN_BOUNDS).sum(widen(rows_at(positions)), ids)


def _sum_after_sorting(count: int) -> Function:
    def forward(x: jax.Array, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        return sorted_sum(count, ids, lambda positions: x[positions]).astype(x.dtype), ids

    return with_backward(forward, lambda ids, cotangent: (cotangent[ids], None))


_BY_HAND = {"max": _max_by_hand, "logsumexp": _logsumexp_by_hand, "softmax": softmax_by_hand}


def widened_name(dtype: str) -> str:
    """The variant that scatters in float32, and promises that the ids are in bounds."""
    return "in bounds" if dtype == "f32" else "widened"


def variants(name: str, count: int, is_sorted: bool, dtype: str, width: int) -> Variants:
    """Returns the baselines of `segment_<name>`, as functions of the rows and their ids."""
    if name == "min":
        maxima = variants("max", count, is_sorted, dtype, width)
        return {label: lambda x, ids, f=f: -f(-x, ids) for label, f in maxima.items()}
    promised = Scatters(count, is_sorted, IN_BOUNDS)
    widened: Variants = {widened_name(dtype): _widened(getattr(promised, name))}
    if name in WITHOUT_LIBRARY_CALL:
        return widened if name == "argmax" else also_checkpointed(widened)
    found = {"jax.ops": getattr(Scatters(count, is_sorted), name)} | widened
    if name in _BY_HAND:
        found |= also_checkpointed(widened) | {"custom_vjp": _BY_HAND[name](promised)}
    if name == "sum" and not is_sorted:
        found["sorted first"] = _sum_after_sorting(count)
    if name == "sum":
        found[DETERMINISTIC] = found["jax.ops"]
    if is_sorted and width > _WIDE:
        unsorted = variants(name, count, False, dtype, width)
        labels = [label for label in (*widened, "custom_vjp") if label in unsorted]
        found |= {f"{label}, as if unsorted": unsorted[label] for label in labels}
    return found
