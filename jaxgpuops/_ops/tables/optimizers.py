"""The optimisers that a collection fuses into its update."""

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._engines.update_rules import ADAGRAD, ADAM, ROWWISE_ADAGRAD, ROWWISE_ADAM, SGD, Rule
from jaxgpuops._kernels.tables.formulas import Rates

type LearningRate = float | Callable[[jax.Array], Any]

NUMBERS = ("learning_rate", "weight_decay", "eps", "b1", "b2", "initial_accumulator")


@dataclasses.dataclass(frozen=True)
class Optimizer:
    """What `sgd`, `adagrad`, `rowwise_adagrad`, `adam` and `rowwise_adam` return."""

    rule: Rule
    learning_rate: LearningRate
    weight_decay: float = 0.0
    eps: float = 0.0
    b1: float = 0.0
    b2: float = 0.0
    initial_accumulator: float = 0.0

    def __post_init__(self) -> None:
        for name in NUMBERS:
            limit = 1 if name in ("b1", "b2") else np.inf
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


def check_optimizer(op: str, optimizer: Any) -> None:
    """Raises TypeError unless `optimizer` is one of ours, or None."""
    if not isinstance(optimizer, Optimizer | None):
        raise TypeError(
            f"{op}: optimizer is a {type(optimizer).__name__}. Pass one from "
            "jaxgpuops.tables, such as rowwise_adagrad(0.01); those of optax are not fused."
        )


def sgd(learning_rate: LearningRate, *, weight_decay: float = 0.0) -> Optimizer:
    """`w -= learning_rate * (g + weight_decay * w)`, for the rows that a batch uses.

    `g` is a row's gradient, summed over all its uses. In every optimiser, `learning_rate` may be
    an optax schedule, which gets the number of earlier updates.
    """
    return Optimizer(SGD, learning_rate, weight_decay)


def adagrad(
    learning_rate: LearningRate,
    eps: float = 1e-8,
    *,
    weight_decay: float = 0.0,
    initial_accumulator: float = 0.0,
) -> Optimizer:
    """`s += g**2`, and then `sgd` along `g / (sqrt(s) + eps)`.

    `s` starts at `initial_accumulator`.
    """
    return Optimizer(
        ADAGRAD, learning_rate, weight_decay, eps, initial_accumulator=initial_accumulator
    )


def rowwise_adagrad(
    learning_rate: LearningRate,
    eps: float = 1e-8,
    *,
    weight_decay: float = 0.0,
    initial_accumulator: float = 0.0,
) -> Optimizer:
    """`adagrad` with one `s += mean(g**2)` for each row."""
    return Optimizer(
        ROWWISE_ADAGRAD, learning_rate, weight_decay, eps, initial_accumulator=initial_accumulator
    )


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
