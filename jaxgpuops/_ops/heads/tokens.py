"""The statistics that a head returns for each token, and a user's loss as a function of them.

`TokenLoss` traces the function given to `linear_token_loss` for one token, and maps it over a
chunk's tokens. Its extras are the user's arrays with a value for each token, and its constants are
the arrays that it closes over.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgpuops._core import opaque, traced
from jaxgpuops._core.arguments import is_float, promoted, wide
from jaxgpuops._core.table import REFERENCE


class TokenStats(NamedTuple):
    """Each token's statistics, in the labels' shape. An ignored row has 0, and a prediction of -1.

    Attributes:
      log_prob: The label's log-probability.
      logsumexp: The logsumexp of the logits.
      entropy: The entropy of their softmax, in nats.
      prediction: The class of the first maximum, as int32; -1 if a logit is NaN.
    """

    log_prob: jax.Array
    logsumexp: jax.Array
    entropy: jax.Array
    prediction: jax.Array


@dataclasses.dataclass(frozen=True)
class TokenLoss:
    """A user's loss of one token, as a static option. The op gets the arrays that it reads."""

    function: traced.Traced
    inputs: tuple[str, ...]  # the names of its arguments: statistics, extras and constants
    extras: tuple[str, ...]  # those with a value for each token
    constants: tuple[str, ...]  # those that all tokens share

    @classmethod
    def of(
        cls, op: str, loss: Callable[..., Any], layer: Sequence[Any], extras: Sequence[Any]
    ) -> tuple["TokenLoss", dict[str, jax.Array]]:
        """Traces `loss`, and returns the option with its extras and constants by name.

        `layer` has the arrays that make the logits, which decide the statistics' dtype.
        """
        if not callable(loss):
            raise TypeError(
                f"{op}: loss is a {type(loss).__name__}. Pass a function of (stats, *extras) first."
            )
        extras = list(map(jnp.asarray, extras))
        parts = [_parts(f"extra{i}", extra) for i, extra in enumerate(extras)]

        def of_parts(stats: TokenStats, *scalars: list[jax.Array]) -> Any:
            return loss(stats, *map(_joined, scalars, extras))

        dtype = wide(promoted(op, *[jnp.asarray(a) for a in layer if a is not None]))
        real, whole = jax.ShapeDtypeStruct((), dtype), jax.ShapeDtypeStruct((), jnp.int32)
        types = [[jax.ShapeDtypeStruct((), a.dtype) for a in own.values()] for own in parts]
        stats = TokenStats._make([real, real, real, whole])
        function, closed_over, result = traced.trace(of_parts, stats, *types)
        if getattr(result, "shape", None) != () or not is_float(result.dtype):
            raise ValueError(
                f"{op}: loss returns {result} for one token. Return one float, and pass arrays "
                "that have a value for each token as extras."
            )
        of_tokens = {name: array for own in parts for name, array in own.items()}
        constants = {f"constant{i}": array for i, array in enumerate(closed_over)}
        inputs = (*constants, *TokenStats._fields, *of_tokens)
        return cls(function, inputs, tuple(of_tokens), tuple(constants)), of_tokens | constants

    def with_extras(self, names: Collection[str]) -> "TokenLoss":
        """The same loss, where the named scalar constants have a value for each token."""
        constants = tuple(name for name in self.constants if name not in names)
        return dataclasses.replace(self, extras=(*self.extras, *sorted(names)), constants=constants)

    def __call__(self, arrays: Mapping[str, jax.Array]) -> jax.Array:
        """The losses of a chunk's tokens, from the arrays that `inputs` names."""
        type_ = jax.typeof(arrays["log_prob"])
        token_axes = [None if name in self.constants else 0 for name in self.inputs]

        def losses(*operands: jax.Array) -> list[jax.Array]:
            [each] = jax.vmap(self.function, token_axes)(*operands)
            return [each.astype(type_.dtype)]

        operands = [arrays[name] for name in self.inputs]
        if not type_.manual_axis_type.varying:
            return losses(*operands)[0]
        # The jaxpr's own types do not say what varies inside this shard_map. Opaque code has none.
        return opaque.bind(opaque.Code("token_loss", losses, (type_,), REFERENCE), *operands)[0]


def _parts(name: str, extra: jax.Array) -> dict[str, jax.Array]:
    """An extra as arrays of numbers in its own shape: itself, or each word of its PRNG keys."""
    if not traced.is_key(extra):
        return {name: extra}
    words = jnp.unstack(jax.random.key_data(extra), axis=-1)
    return {f"{name}_word{i}": word for i, word in enumerate(words)}


def _joined(parts: Sequence[jax.Array], extra: jax.Array) -> jax.Array:
    """One token's value of an extra, from its values of the `_parts`."""
    if not traced.is_key(extra):
        return parts[0]
    return jax.random.wrap_key_data(jnp.stack(parts), impl=jax.random.key_impl(extra))
