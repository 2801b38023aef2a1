"""The optimisers' arithmetic.

These functions use nothing but operators, and this module does not import Triton. So the jnp code
calls them as they are, and the kernels wrap the same ones in `triton.jit`. Annotations are
quoted because Triton would evaluate them.

A rule takes a row's gradient, the square of that (or the mean of its squares), and the row's two
moments, with 0 for one that the optimiser does not keep. It returns a direction, a factor on it,
and the new moments.
"""

from typing import Any, NamedTuple


class Rates(NamedTuple):
    """The numbers of one step. A kernel gets them as an array, in this order."""

    learning_rate: Any
    weight_decay: Any
    eps: Any
    means_gain: Any  # 1 - b1
    squares_gain: Any  # 1 - b2
    means_correction: Any  # 1 / (1 - b1**t)
    squares_correction: Any


def sgd(
    gradient: "Any", square: "Any", means: "Any", squares: "Any", rates: "Any", root: "Any"
) -> Any:
    """Returns the gradient as the direction, with a factor of 1."""
    return gradient, 1.0, means, squares


def adagrad(
    gradient: "Any", square: "Any", means: "Any", squares: "Any", rates: "Any", root: "Any"
) -> Any:
    """Adds `square` to `squares`, and scales the gradient by `1 / (sqrt(squares) + eps)`."""
    squares = squares + square
    return gradient, 1 / (root(squares) + rates.eps), means, squares


def adam(
    gradient: "Any", square: "Any", means: "Any", squares: "Any", rates: "Any", root: "Any"
) -> Any:
    """Updates both moments. The direction is the first; the factor has the bias corrections."""
    means = means + rates.means_gain * (gradient - means)
    squares = squares + rates.squares_gain * (square - squares)
    spread = root(squares * rates.squares_correction) + rates.eps
    return means, rates.means_correction / spread, means, squares


def descended(row: "Any", direction: "Any", factor: "Any", rates: "Any") -> Any:
    """Returns the row after a step along `factor * direction`, with decoupled weight decay."""
    return row - rates.learning_rate * (factor * direction + rates.weight_decay * row)
