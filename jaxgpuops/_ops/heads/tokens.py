"""The statistics that a head returns for each token, and a user's loss as a function of them.

`TokenLoss` traces the function given to `linear_token_loss` for one token, and maps it over a
chunk's tokens. Its extras are the user's arrays with a value for each token, and its constants are
the arrays that it closes over. Its aux is whatever it returns beside the loss, under `has_aux`.
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._core import meshes, opaque, traced
from jaxgpuops._core.arguments import is_float, promoted, wide
from jaxgpuops._core.table import REFERENCE


class TokenStats(NamedTuple):
    """Each token's statistics, `[*batch]`. An ignored row has 0, and a prediction of -1.

    Attributes:
      log_prob: The label's log-probability. With labels of `[*batch, k]`, it has that shape.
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
    of_labels: tuple[str, ...]  # those of the extras that have one for each of a token's labels
    constants: tuple[str, ...]  # those that all tokens share
    aux: Any  # the tree structure of its aux, whose leaves follow the loss in `function`'s outputs

    @classmethod
    def of(
        cls,
        op: str,
        loss: Callable[..., Any],
        layer: Sequence[Any],
        extras: Sequence[Any],
        label_shape: tuple[int, ...],
        has_aux: bool,
    ) -> tuple["TokenLoss", dict[str, jax.Array]]:
        """Traces `loss`, and returns the option with its extras and constants by name.

        `layer` has the arrays that make the logits, which decide the statistics' dtype.
        `label_shape` is that of one token's labels, and so of its `log_prob` and extras.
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
        types = [
            [jax.ShapeDtypeStruct(label_shape, a.dtype) for a in own.values()] for own in parts
        ]
        stats = TokenStats._make([jax.ShapeDtypeStruct(label_shape, dtype), real, real, whole])
        function, closed_over, result = traced.trace(of_parts, stats, *types)
        aux = jax.tree.structure(_checked_aux(op, result, has_aux))
        of_tokens = {name: array for own in parts for name, array in own.items()}
        constants = {f"constant{i}": array for i, array in enumerate(closed_over)}
        inputs = (*constants, *TokenStats._fields, *of_tokens)
        option = cls(function, inputs, tuple(of_tokens), tuple(of_tokens), tuple(constants), aux)
        return option, of_tokens | constants

    def with_extras(self, names: Collection[str]) -> "TokenLoss":
        """The same loss, where the named scalar constants have a value for each token."""
        constants = tuple(name for name in self.constants if name not in names)
        return dataclasses.replace(self, extras=(*self.extras, *sorted(names)), constants=constants)

    def of_chunk(self, arrays: Mapping[str, jax.Array], counts: jax.Array) -> jax.Array:
        """The losses of a chunk's tokens, from the arrays named in `inputs`; 0 unless `counts`."""
        type_ = jax.typeof(arrays["entropy"])

        def losses(*operands: jax.Array) -> list[jax.Array]:
            return [self._of_tokens(*operands)[0].astype(type_.dtype)]

        operands = [counts, *[arrays[name] for name in self.inputs]]
        return _applied(losses, (type_,), operands)[0]

    def aux_of(self, arrays: Mapping[str, jax.Array], counts: jax.Array) -> Any:
        """The aux of all the tokens, with the axes of `counts` first; 0 unless `counts`.

        It needs only the statistics that the op has returned, so it is computed outside the op.
        """
        operands = meshes.vary_together([counts, *[arrays[name] for name in self.inputs]])
        rows = jax.typeof(operands[1 + self.inputs.index("entropy")])

        def of_all(leaf: Any) -> Any:
            placed = rows.sharding.update(spec=jax.P(*rows.sharding.spec, *[None] * leaf.ndim))
            return rows.update(shape=rows.shape + leaf.shape, dtype=leaf.dtype, sharding=placed)

        def leaves(*operands: jax.Array) -> list[jax.Array]:
            return self._of_tokens(*operands)[1:]

        types = tuple(map(of_all, self.function.jaxpr.out_avals[1:]))
        return self.aux.unflatten(_applied(leaves, types, operands) if types else [])

    def _of_tokens(self, counts: jax.Array, *operands: jax.Array) -> list[jax.Array]:
        """Maps `function` over the tokens. Its outputs are 0 for a token that does not count.

        Such a token might make it NaN, which would reach the constants' gradients. So it gets
        the values of the first token that counts.
        """
        places = lax.iota(jnp.int32, counts.size).reshape(counts.shape)
        is_first = counts & (places == places.min(where=counts, initial=jnp.iinfo(jnp.int32).max))

        def tamed(name: str, array: jax.Array) -> jax.Array:
            fixed = lax.stop_gradient(array)
            if name in self.constants:
                return jnp.where(counts.any(), array, fixed) if is_float(array.dtype) else array
            # A sum reads one entry of a split array without gathering it.
            first = fixed.sum(range(counts.ndim), where=over_trailing_axes(is_first, array))
            stand_in = jnp.broadcast_to(first.astype(array.dtype), array.shape)
            return jnp.where(over_trailing_axes(counts, array), array, stand_in)

        def masked(output: jax.Array) -> jax.Array:
            return jnp.where(over_trailing_axes(counts, output), output, jnp.zeros_like(output))

        function: Callable[..., Any] = self.function
        for _ in counts.shape:
            function = jax.vmap(function, [None if n in self.constants else 0 for n in self.inputs])
        return list(map(masked, function(*map(tamed, self.inputs, operands))))


def _applied(
    function: Callable[..., Any], types: tuple[Any, ...], operands: Sequence[jax.Array]
) -> list[jax.Array]:
    """Applies a function that runs a user's jaxpr, whose own types know nothing of any mesh."""
    if types[0].manual_axis_type.varying:  # opaque code need not say what varies in a shard_map
        return opaque.bind(opaque.Code("token_loss", function, types, REFERENCE), *operands)
    return meshes.left_to_xla(function, types)(*operands)


def over_trailing_axes(flags: jax.Array, array: jax.Array) -> jax.Array:
    """Returns one flag for each token, shaped to broadcast against an array with further axes."""
    return jnp.expand_dims(flags, range(flags.ndim, array.ndim))


def _checked_aux(op: str, result: Any, has_aux: bool) -> Any:
    """Checks the type of what a loss returns for one token, and returns that of its aux."""
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise ValueError(
            f"{op}: loss returns {result} for one token. With has_aux=True, return a pair: "
            "(loss, aux)."
        )
    value, aux = result if has_aux else (result, None)
    if getattr(value, "shape", None) != () or not is_float(value.dtype):
        raise ValueError(
            f"{op}: loss returns {value} for one token. Return one float, or (loss, aux) with "
            "has_aux=True, and pass arrays that have a value for each token as extras."
        )
    return aux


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
    return jax.random.wrap_key_data(jnp.stack(parts, -1), impl=jax.random.key_impl(extra))
