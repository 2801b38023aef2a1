"""The matrix product."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxgpuops._core import arguments
from jaxgpuops._core.arguments import public, wide
from jaxgpuops._core.op import Saved, define_op


def _reference(a: jax.Array, b: jax.Array, *, precision: Any) -> jax.Array:
    return jnp.matmul(a, b, precision=precision, preferred_element_type=wide(a.dtype)).astype(
        a.dtype
    )


_matmul = define_op(
    "matmul",
    _reference,
    axes=lambda _, b, **__: f"... m k, {'...' * (b.ndim > 2)} k n -> ... m n",
    forward="jaxgpuops.primitives.plans:matmul",
    backward="jaxgpuops.primitives.plans:matmul_backward",
    saves=Saved(args=[0, 1]),
)


def _parsed(precision: Any) -> Any:
    if isinstance(precision, tuple):
        return tuple(map(_parsed, precision))
    if not isinstance(precision, str):
        return precision
    try:
        return lax.DotAlgorithmPreset.__members__.get(precision) or lax.Precision(precision)
    except ValueError:
        raise ValueError(
            f"matmul: precision={precision!r} is unknown. Pass 'default', 'high', 'highest' or "
            "another value that jnp.matmul takes."
        ) from None


@public("precision")
def matmul(
    a: ArrayLike, b: ArrayLike, *, precision: Any = None, implementation: str | None = None
) -> jax.Array:
    """`a @ b`, with jnp's rules for batch axes and vectors.

    On a GPU float32 runs as TF32, as in jnp, unless `precision` or
    `jax.default_matmul_precision` asks for `"highest"`.

    Example:
      >>> print(jgo.primitives.matmul(jnp.ones((2, 3)), jnp.arange(3.0), precision="highest"))
      [3. 3.]
    """
    dtype = arguments.promoted("matmul", a, b, integers=True)
    stored = jnp.int32 if dtype == jnp.bool_ else dtype
    a, b = jnp.asarray(a).astype(stored), jnp.asarray(b).astype(stored)
    batches = zip(a.shape[-3::-1], b.shape[-3::-1])
    if (
        0 in (a.ndim, b.ndim)
        or a.shape[-1] != b.shape[-2:][0]
        or any(m != n and 1 not in (m, n) for m, n in batches)
    ):
        raise ValueError(
            f"matmul: a has shape {a.shape} and b {b.shape}. Pass [..., m, k] or [k], and "
            "[..., k, n] or [k], with batch axes that broadcast."
        )
    product = _matmul(
        a[None] if a.ndim == 1 else a,
        b[:, None] if b.ndim == 1 else b,
        precision=_parsed(
            jax.config.jax_default_matmul_precision if precision is None else precision
        ),
        implementation=implementation,
    )
    return product.squeeze([-2] * (a.ndim == 1) + [-1] * (b.ndim == 1)).astype(dtype)
