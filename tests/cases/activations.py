"""Activations and softmax."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo
from tests.cases.table import case, fixed, normal, uniform

for name in ("tanh", "sigmoid", "relu", "silu", "softplus", "elu", "gelu", "leaky_relu"):
    ours, stock = getattr(jgo, name), getattr(jax.nn, name)
    is_weak = name != "gelu"  # jax.nn.gelu loses a weak type to a NumPy constant inside it
    case(name, ours, stock, normal(3, 67, scale=3), keeps_weak_types=is_weak)
    case(
        f"{name} with bias",
        lambda x, bias, ours=ours: ours(x, bias=bias),
        lambda x, bias, stock=stock: stock(x + bias),
        normal(4, 11, 24),
        normal(24),
        batched=(0,) if name in ("relu", "gelu") else None,
        keeps_weak_types=is_weak,
    )
case(
    "exact gelu",
    partial(jgo.gelu, approximate=False),
    partial(jax.nn.gelu, approximate=False),
    normal(150, scale=3),
)
case("elu with alpha", jgo.elu, jax.nn.elu, normal(4, 9), uniform())
case(
    "leaky_relu with slopes",
    jgo.leaky_relu,
    jax.nn.leaky_relu,
    normal(4, 9),
    uniform(9),
    batched=(0,),
)
for name in ("silu", "gelu", "relu", "elu"):
    case(
        f"gated {name}",
        partial(jgo.gated, activation=name),
        lambda gate, up, name=name: getattr(jax.nn, name)(gate) * up,
        normal(4, 50),
        normal(4, 50),
        batched=(0, 1) if name == "silu" else None,
        keeps_weak_types=name != "gelu",
    )

for name in ("softmax", "log_softmax", "logsumexp"):
    ours, stock = getattr(jgo, name), getattr(jax.nn, name)
    for label, shape, axis in [
        ("", (4, 5, 24), -1),
        (" odd rows", (3, 333), -1),
        (" long rows", (2, 40_008), -1),
        (" middle axis", (2, 37, 6), 1),
        (" two axes", (3, 4, 5), (0, 2)),
    ]:
        batched = None if label else (0,)
        case(
            name + label,
            partial(ours, axis=axis),
            partial(stock, axis=axis),
            normal(*shape, scale=2),
            batched=batched,
            keeps_weak_types=not label,
            rounds_inside=label == " two axes",  # a gradient that cancels, from a rounded y
        )
mask = np.arange(150) <= np.arange(0, 150, 30)[:, None]
case(
    "softmax where",
    lambda x, m: jgo.softmax(x, where=m),
    lambda x, m: jax.nn.softmax(x, where=m),
    normal(4, 5, 150),
    fixed(mask),
    batched=(0,),
)
case(
    "log_softmax where",
    lambda x, m: jgo.log_softmax(x, 0, m),
    lambda x, m: jnp.where(m, jax.nn.log_softmax(x, 0, m), -jnp.inf),
    normal(150, 5),
    fixed(mask.T),
)
