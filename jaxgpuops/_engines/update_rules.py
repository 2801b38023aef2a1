"""The optimisers' update rules for table rows, which sparse steps and collections share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgpuops._kernels.tables import formulas
from jaxgpuops._kernels.tables.formulas import Rates


class Rule(NamedTuple):
    """The static part of an optimiser: its formula, and the moments that it keeps."""

    formula: Callable[..., Any]
    moments: tuple[str, ...] = ()  # which of "means" and "squares" it keeps
    is_rowwise: bool = False  # whether "squares" has one number for each row, not for each cell

    def __repr__(self) -> str:
        return "rowwise_" * self.is_rowwise + self.formula.__name__

    def shapes(self, rows: int, width: int) -> dict[str, tuple[int, ...]]:
        """Returns the shape of each moment, for a `[rows, width]` table."""
        is_flat = {"means": False, "squares": self.is_rowwise}
        return {name: (rows,) if is_flat[name] else (rows, width) for name in self.moments}

    def squared(self, gradient: jax.Array) -> jax.Array:
        """Returns `gradient**2`, or its mean over each row if the rule is row-wise."""
        square = jnp.square(gradient)
        return (
            square.mean(tuple(range(1, square.ndim)), keepdims=True) if self.is_rowwise else square
        )

    def factor(self, squares: jax.Array, eps: Any) -> jax.Array:
        """Returns Adagrad's `1 / (sqrt(squares) + eps)`, where `squares` includes this step."""
        rates = Rates(*[None] * len(Rates._fields))._replace(eps=eps)
        return self.formula(None, 0, None, squares, rates, jnp.sqrt)[1]

    def apply(
        self, gradient: jax.Array, moments: dict[str, jax.Array], rates: Rates
    ) -> tuple[jax.Array, Any, dict[str, jax.Array]]:
        """Returns the step's direction, the factor on it and the new moments, for whole rows."""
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
