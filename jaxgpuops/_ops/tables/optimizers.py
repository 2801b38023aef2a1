"""The optimisers that a collection fuses into its update."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._kernels.tables import formulas
from jaxgpuops._kernels.tables.formulas import Rates

type LearningRate = float | Callable[[jax.Array], Any]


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


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """What `sgd`, `adagrad`, `rowwise_adagrad`, `adam` and `rowwise_adam` return."""

    rule: Rule
    learning_rate: LearningRate
    weight_decay: float = 0.0
    eps: float = 0.0
    b1: float = 0.0
    b2: float = 0.0

    def __post_init__(self) -> None:
        limits = dict(learning_rate=np.inf, weight_decay=np.inf, eps=np.inf, b1=1, b2=1)
        for name, limit in limits.items():
            value, is_rate = getattr(self, name), name == "learning_rate"
            if is_rate and callable(value):
                continue
            if isinstance(value, jax.Array | np.ndarray) and not isinstance(value, jax.core.Tracer):
                value = value.tolist()
            if not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
                raise ValueError(
                    f"{self.rule}: {name}={value!r}. Pass a Python number in [0, {limit})"
                    + (", or a schedule." if is_rate else ".")
                )
            object.__setattr__(self, name, float(value))

    def _rates(self, step: jax.Array, scheduled: Any, dtype: Any) -> jax.Array:
        """The `Rates` of the update that follows `step` earlier ones, as an array.

        `scheduled` is the schedule's value at that step, if there is a schedule.
        """
        rate = scheduled if callable(self.learning_rate) else self.learning_rate
        if jnp.shape(rate) != ():
            raise ValueError(f"{self.rule}: the schedule gave shape {jnp.shape(rate)}. Return ().")

        def correction(decay: float) -> Any:
            return -1 / jnp.expm1((step + 1).astype(dtype) * float(np.log(decay))) if decay else 1

        rates = Rates(
            learning_rate=rate,
            weight_decay=self.weight_decay,
            eps=self.eps,
            means_gain=1 - self.b1,
            squares_gain=1 - self.b2,
            means_correction=correction(self.b1),
            squares_correction=correction(self.b2),
        )
        return jnp.stack([jnp.asarray(number, dtype) for number in rates])


SGD = Rule(formulas.sgd)
ADAGRAD = Rule(formulas.adagrad, ("squares",))
ROWWISE_ADAGRAD = Rule(formulas.adagrad, ("squares",), is_rowwise=True)
ADAM = Rule(formulas.adam, ("means", "squares"))
ROWWISE_ADAM = Rule(formulas.adam, ("means", "squares"), is_rowwise=True)


def sgd(learning_rate: LearningRate, *, weight_decay: float = 0.0) -> Optimizer:
    """`w -= learning_rate * (g + weight_decay * w)`, for the rows that a batch uses.

    `g` is a row's gradient, summed over all its uses. In every optimiser, `learning_rate` may be
    an optax schedule, which gets the number of earlier updates.
    """
    return Optimizer(SGD, learning_rate, weight_decay)


def adagrad(
    learning_rate: LearningRate, eps: float = 1e-8, *, weight_decay: float = 0.0
) -> Optimizer:
    """`s += g**2`, and then `sgd` along `g / (sqrt(s) + eps)`. `s` starts at 0."""
    return Optimizer(ADAGRAD, learning_rate, weight_decay, eps)


def rowwise_adagrad(
    learning_rate: LearningRate, eps: float = 1e-8, *, weight_decay: float = 0.0
) -> Optimizer:
    """`adagrad` with one `s += mean(g**2)` for each row."""
    return Optimizer(ROWWISE_ADAGRAD, learning_rate, weight_decay, eps)


def adam(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 0.0,
) -> Optimizer:
    """`optax.adamw`, for the rows that a batch uses. The others' moments do not decay.

    The bias correction counts all the collection's updates, and not those of the row.
    """
    return Optimizer(ADAM, learning_rate, weight_decay, eps, b1, b2)


def rowwise_adam(
    learning_rate: LearningRate,
    b1: float = 0.9,
    b2: float = 0.999,
    eps: float = 1e-8,
    *,
    weight_decay: float = 0.0,
) -> Optimizer:
    """`adam` with one second moment, of `mean(g**2)`, for each row."""
    return Optimizer(ROWWISE_ADAM, learning_rate, weight_decay, eps, b1, b2)
