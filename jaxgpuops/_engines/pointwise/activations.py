"""Each activation's formula in jnp and in Triton, by name, for any op that applies one."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxgpuops._core import arguments
from jaxgpuops._engines.pointwise import scalars
from jaxgpuops._engines.pointwise.formula import Formula
from jaxgpuops.extend import LazyModule

_kernels = LazyModule("jaxgpuops._kernels.activations.formulas")


@dataclasses.dataclass(frozen=True)
class Activation:
    """An activation as a static option of an op, with the defaults of its parameters."""

    name: str
    formula: Formula = dataclasses.field(repr=False, compare=False)
    defaults: Mapping[str, float] = dataclasses.field(
        default_factory=dict, repr=False, compare=False
    )

    def __call__(self, x: jax.Array) -> jax.Array:
        """Applies the activation in jnp, with its default parameters."""
        parameters = [jnp.asarray(value, x.dtype) for value in self.defaults.values()]
        return self.formula.function(x, *parameters)


_ALL = [
    Activation("tanh", Formula(scalars.tanh, _kernels.tanh)),
    Activation("sigmoid", Formula(scalars.sigmoid, _kernels.sigmoid)),
    Activation("relu", Formula(jax.nn.relu, _kernels.relu, from_result=True)),
    Activation("silu", Formula(scalars.silu, _kernels.silu)),
    Activation("softplus", Formula(scalars.softplus, _kernels.softplus)),
    Activation("elu", Formula(scalars.elu, _kernels.elu), {"alpha": 1.0}),
    Activation(
        "leaky_relu", Formula(scalars.leaky_relu, _kernels.leaky_relu), {"negative_slope": 0.01}
    ),
    Activation("gelu", Formula(scalars.gelu, _kernels.gelu)),
    Activation("exact_gelu", Formula(scalars.exact_gelu, _kernels.exact_gelu)),
]
ACTIVATIONS = {activation.name: activation for activation in _ALL}


def activation_named(op: str, name: str) -> Activation:
    """Returns the activation that a caller of `op` has named, or raises a ValueError."""
    name = "silu" if name == "swish" else name
    arguments.one_of(op, "activation", name, ACTIVATIONS)
    return ACTIVATIONS[name]
