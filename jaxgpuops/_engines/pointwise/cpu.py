"""The CPU backend of a formula that has a `cpu` form: the reference, with that form's values.

On a CPU, XLA sums a formula without storing its parts only if it has few `where`s, and shares no
part with its gradient. Such a form seldom has the right derivatives, so it gives only the values.
"""

import dataclasses
from typing import Any

import jax

from jaxgpuops._engines.fast_value import with_fast_value
from jaxgpuops._engines.pointwise import reference
from jaxgpuops._engines.pointwise.formula import Arrays, Use


def forward(use: Use, *others: Any) -> tuple[jax.Array, Arrays]:
    """As `reference.forward`."""
    exact, fast = use.formula.function, use.formula.cpu
    assert fast is not None
    formula = dataclasses.replace(
        use.formula, function=lambda *arrays: with_fast_value(exact(*arrays), fast(*arrays))
    )
    return reference.forward(dataclasses.replace(use, formula=formula), *others)


backward = reference.backward
