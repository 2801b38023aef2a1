"""The optimisers' update rules for table rows, which sparse steps and collections share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxgpuops._kernels.tables import formulas
from jaxgpuops._kernels.tables.formulas import Rates

# The moments that a rule may keep: two with a number for each cell, and one with one for each row.
ROLES = ("means", "squares", "row_squares")


class Rule(NamedTuple):
    """The static part of an optimiser: its formula, and the moments that it keeps."""

    formula: Callable[..., Any]
    roles: tuple[str, ...] = ()  # of its moments

    def __repr__(self) -> str:
        return "rowwise_" * self.is_rowwise + self.formula.__name__

    @property
    def is_rowwise(self) -> bool:
        """Whether its second moment has one number for each row."""
        return "row_squares" in self.roles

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
        second = "row_squares" if self.is_rowwise else "squares"
        before = moments.get("means", 0), moments.get(second, 0)
        direction, factor, means, squares = self.formula(gradient, square, *before, rates, jnp.sqrt)
        after = {"means": means, second: squares}
        return direction, factor, {role: after[role] for role in self.roles}


SGD = Rule(formulas.sgd)
ADAGRAD = Rule(formulas.adagrad, ("squares",))
ROWWISE_ADAGRAD = Rule(formulas.adagrad, ("row_squares",))
ADAM = Rule(formulas.adam, ("means", "squares"))
ROWWISE_ADAM = Rule(formulas.adam, ("means", "row_squares"))
RULES = {repr(rule): rule for rule in (SGD, ADAGRAD, ROWWISE_ADAGRAD, ADAM, ROWWISE_ADAM)}
