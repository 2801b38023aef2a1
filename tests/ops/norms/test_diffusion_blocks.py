"""A DiT's block and a U-Net's, with our norms in place of Flax's and the same parameters."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests.support import assert_right, on_both_backends

GROUPS = 2


class DiTBlock(nn.Module):
    is_fused: bool

    def ada_ln(self, x, stream, scale, bias):
        """Returns the modulated norm of `x + stream`, and that sum."""
        if self.is_fused:
            return jgo.layer_norm(x, scale, bias, scale_offset=1, residual=stream)
        total = x + stream
        return nn.LayerNorm(use_scale=False, use_bias=False)(total) * (1 + scale) + bias, total

    @nn.compact
    def __call__(self, x, time):
        width = x.shape[-1]
        positions = self.param("positions", nn.initializers.zeros, x.shape[1:])
        modulation = jnp.split(nn.Dense(6 * width)(nn.silu(time))[:, None], 6, -1)
        h, x = self.ada_ln(x, positions, *modulation[:2])
        update = modulation[2] * nn.MultiHeadDotProductAttention(2, use_bias=False)(h)
        h, x = self.ada_ln(update, x, *modulation[3:5])
        return x + modulation[5] * nn.Dense(width)(nn.gelu(nn.Dense(2 * width)(h)))


class UNetBlock(nn.Module):
    is_fused: bool

    def norm(self, name, x, shift, scale, bias):
        if self.is_fused:
            own = self.variables["params"][name]
            factor, offset = own["scale"] * (1 + scale), own["bias"] * (1 + scale) + bias
            return jgo.group_norm(x, GROUPS, factor, offset, shift=shift, activation="silu")
        shift, scale, bias = (each[:, None, None] for each in (shift, scale, bias))
        return nn.silu(nn.GroupNorm(GROUPS, name=name)(x + shift) * (1 + scale) + bias)

    @nn.compact
    def __call__(self, x, time):
        channels, h = x.shape[-1], x
        for name in ("first", "second"):
            film = jnp.split(nn.Dense(3 * channels)(nn.silu(time)), 3, -1)
            h = nn.Conv(channels, (3, 3))(self.norm(name, h, *film))
        return x + h


@on_both_backends
@pytest.mark.parametrize(
    "block, shape", [(DiTBlock, (3, 5, 8)), (UNetBlock, (3, 4, 5, 8))], ids=["DiT", "U-Net"]
)
def test_a_block_has_flax_s_values_and_gradients(block, shape, implementation):
    rng = np.random.default_rng(0)
    x, time = rng.standard_normal(shape, np.float32), rng.standard_normal((3, 6), np.float32)
    types, structure = jax.tree.flatten(
        jax.eval_shape(block(False).init, jax.random.key(0), x, time)
    )
    weights = [0.3 * rng.standard_normal(each.shape, np.float32) for each in types]

    def applied(module):
        return lambda x, time, *weights: module.apply(structure.unflatten(weights), x, time)

    ours, oracle = applied(block(is_fused=True)), applied(block(is_fused=False))
    assert_right(ours, oracle, x, time, *weights, implementation=implementation, slack=10)
