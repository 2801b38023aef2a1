"""The optimisers' update rules for table rows, which sparse steps and collections share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgpuops._kernels.tables import formulas
from jaxgpuops._kernels.tables.formulas import Rates


class Rule(NamedTuple):
    """What is static about an optimiser."""

    formula: Callable[..., Any]
    moments: tuple[str, ...] = ()  # which of "means" and "squares" it keeps
    is_rowwise: bool = False  # whether a row has one of the latter, not one for each column

    def __repr__(self) -> str:
        return "rowwise_" * self.is_rowwise + self.formula.__name__

    def shapes(self, rows: int, width: int) -> dict[str, tuple[int, ...]]:
        is_flat = {"means": False, "squares": self.is_rowwise}
        return {name: (rows,) if is_flat[name] else (rows, width) for name in self.moments}

    def squared(self, gradient: jax.Array) -> jax.Array:
        square = jnp.square(gradient)
        return (
            square.mean(tuple(range(1, square.ndim)), keepdims=True) if self.is_rowwise else square
        )

    def factor(self, squares: jax.Array, eps: Any) -> jax.Array:
        """Adagrad's factor on a gradient whose square is in `squares` already."""
        rates = Rates(*[None] * len(Rates._fields))._replace(eps=eps)
        return self.formula(None, 0, None, squares, rates, jnp.sqrt)[1]

    def apply(
        self, gradient: jax.Array, moments: dict[str, jax.Array], rates: Rates
    ) -> tuple[jax.Array, Any, dict[str, jax.Array]]:
        """For some rows, with all their axes: the direction, its factor and the new moments."""
        square = self.squared(gradient)
        before = moments.get("means", 0), moments.get("squares", 0)
        direction, factor, means, squares = self.formula(gradient, square, *before, rates, jnp.sqrt)
        after = {"means": means, "squares": squares}
        return direction, factor, {name: after[name] for name in self.moments}


SGD = Rule(formulas.sgd)
ADAGRAD = Rule(formulas.adagrad, ("squares",))
ROWWISE_ADAGRAD = Rule(formulas.adagrad, ("squares",), is_rowwise=True)
ADAM = Rule(formulas.adam, ("means", "squares"))
ROWWISE_ADAM = Rule(formulas.adam, ("means", "squares"), is_rowwise=True)
