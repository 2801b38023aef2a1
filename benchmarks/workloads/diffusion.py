"""The modulated norms of diffusion models: alone, in a DiT's block, and in a U-Net's.

adaLN is `layer_norm(x) * (1 + scale) + bias`, and FiLM is the same after a group norm that has its
own parameters. In both, each example's scale and bias come from its embedding of the time step.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxgpuops as jgo
from benchmarks.workloads import norms, steps
from benchmarks.workloads.baselines import also_checkpointed, attention, mean_square, widen
from benchmarks.workloads.inputs import Floats, Shape, matrix, positive
from benchmarks.workloads.scales import Scale
from benchmarks.workloads.spec import Function, Workload, of_op

GROUP = "modulated norms"
HEAD_WIDTH = 72  # of DiT-XL

type Array = jax.Array


def _our_ada_ln(x: Array, scale: Array, bias: Array) -> Array:
    return jgo.layer_norm(x, scale, bias, scale_offset=1)


def _flax_ada_ln(x: Array, scale: Array, bias: Array) -> Array:
    return norms.by_flax(nn.LayerNorm, x, use_scale=False, use_bias=False) * (1 + scale) + bias


def _ada_ln_by_hand(x: Array, scale: Array, bias: Array) -> Array:
    return norms.rows_by_hand(is_centred=True)(x, 1 + widen(scale), widen(bias))


# Functions of x and of a scale and a bias that are [batch, 1, features].
ADA_LN = also_checkpointed({"flax": _flax_ada_ln}) | {"custom_vjp": _ada_ln_by_hand}


def _folded(gamma: Array, beta: Array, film: Array | None) -> tuple[Array, Array]:
    """Returns one scale and one bias that do what the norm's own and FiLM's do in turn."""
    if film is None:
        return gamma, beta
    scale, bias = jnp.split(widen(film), 2, -1)
    return gamma * (1 + scale), beta * (1 + scale) + bias


def _over_positions(parameter: Array) -> Array:
    return parameter if parameter.ndim == 1 else parameter[:, None, None]


def _our_film(x: Array, gamma: Array, beta: Array, film: Any = None, shift: Any = None) -> Array:
    scale, bias = _folded(gamma, beta, film)
    return jgo.group_norm(x, norms.num_groups(x.shape), scale, bias, shift=shift, activation="silu")


def _flax_film(x: Array, gamma: Array, beta: Array, film: Any = None, shift: Any = None) -> Array:
    if shift is not None:
        x += _over_positions(shift).astype(x.dtype)
    y = norms.by_flax(nn.GroupNorm, x, gamma, beta, num_groups=norms.num_groups(x.shape))
    if film is not None:
        scale, bias = jnp.split(_over_positions(film), 2, -1)
        y = y * (1 + scale) + bias
    return jax.nn.silu(y)


def _film_by_hand(x: Array, gamma: Array, beta: Array, film: Any = None, shift: Any = None) -> Any:
    parameters = [*_folded(gamma, beta, film), *([] if shift is None else [widen(shift)])]
    by_hand = norms.groups_by_hand(norms.num_groups(x.shape), sums_in_stages=True)
    return by_hand(x, *map(_over_positions, parameters))


# Group norm and SiLU. `film` is [batch, 2 * channels], and `shift` is added to x first.
FILM = also_checkpointed({"flax": _flax_film}) | {"custom_vjp": _film_by_hand}


def _ada_ln(shape: Shape, dtype: str) -> Workload:
    modulation = [Floats((shape[0], 1, shape[-1]), dtype, 0.3)] * 2
    return of_op(GROUP, "layer_norm with adaLN", _our_ada_ln, ADA_LN, dtype, shape, *modulation)


def _film(shape: Shape, dtype: str) -> Workload:
    film = Floats((shape[0], 2 * shape[-1]), dtype, 0.3)
    inputs = shape, *[positive(shape[-1])] * 2, film
    return of_op(GROUP, "group_norm with FiLM and silu", _our_film, FILM, dtype, *inputs)


def _shifted(shape: Shape, dtype: str) -> Workload:
    def shifted(norm: Function, x: Array, gamma: Array, beta: Array, shift: Array) -> Array:
        return norm(x, gamma, beta, shift=shift)

    inputs = shape, *[positive(shape[-1])] * 2, (shape[0], shape[-1])
    name = "group_norm with a shift and silu"
    return of_op(GROUP, name, _our_film, FILM, dtype, *inputs).inside(shifted)


def _attention(qkv: Array) -> Array:
    heads = max(qkv.shape[-1] // (3 * HEAD_WIDTH), 1)
    return attention(*jnp.split(qkv.reshape(*qkv.shape[:-1], 3 * heads, -1), 3, -2))


def _dit_loss(ada_ln: Function, x: Array, time: Array, *weights: Array) -> Array:
    to_modulation, qkv, out, up, down = weights
    modulation = jnp.split((jax.nn.silu(time) @ to_modulation)[:, None], 6, -1)
    scale, bias, gate = modulation[:3]
    x += gate * (_attention(ada_ln(x, scale, bias) @ qkv) @ out)
    scale, bias, gate = modulation[3:]
    x += gate * (jax.nn.gelu(ada_ln(x, scale, bias) @ up) @ down)
    return mean_square(x)


def _u_net_loss(norm: Function, x: Array, time: Array, *weights: Array) -> Array:
    """The first convolution's bias is the second norm's shift."""
    to_film, first, second, first_bias, *affine = weights
    h = steps.convolve(norm(x, *affine[:2]), first, (1, 1))
    h = norm(h, *affine[2:], jax.nn.silu(time) @ to_film, first_bias)
    return mean_square(x + steps.convolve(h, second, (1, 1)))


def _dit_block(shape: Shape, dtype: str) -> Workload:
    batch, _, width = shape
    multiples = [(1, 6), (1, 3), (1, 1), (1, 4), (4, 1)]
    weights = [matrix(dtype, m * width, n * width) for m, n in multiples]
    inputs = Floats(shape, dtype), Floats((batch, width), dtype), *weights
    name = f"DiT block, layer_norm with adaLN, {dtype}{list(shape)}"
    return Workload(name, steps.GROUP, _our_ada_ln, ADA_LN, inputs).inside(_dit_loss)


def _u_net_block(shape: Shape, dtype: str) -> Workload:
    batch, channels = shape[0], shape[-1]
    inputs = (
        Floats(shape, dtype),
        Floats((batch, 4 * channels), dtype),
        matrix(dtype, 4 * channels, 2 * channels),
        *[Floats((3, 3, channels, channels), dtype, (9 * channels) ** -0.5)] * 2,
        *[positive(channels)] * 5,
    )
    name = f"U-Net block, group_norm with FiLM, {dtype}{list(shape)}"
    return Workload(name, steps.GROUP, _our_film, FILM, inputs).inside(_u_net_loss)


def workloads(scale: Scale) -> list[Workload]:
    tokens = scale.batch(256), scale.side(256), scale.side(1152)  # DiT-XL/2 on 256 x 256 pixels
    images = scale.images(32, 64, 64, 512)
    return [
        _ada_ln(tokens, scale.half),
        _film(images, scale.half),
        _shifted(images, scale.half),
        _dit_block(tokens, scale.half),
        _u_net_block(scale.images(64, 64, 64, 256), scale.half),
    ]
