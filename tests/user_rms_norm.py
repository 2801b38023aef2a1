"""An op as a user would write it, with kernels for both passes and the name of a built-in op."""

import jax
import jax.numpy as jnp
import triton
import triton.language as tl

from jaxgpuops import extend


@triton.jit
def load_row(array, row, N: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    return tl.load(array + row.to(tl.int64) * N + column, mask=column < N, other=0).to(tl.float32)


@triton.jit
def store_row(array, row, value, N: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    tl.store(array + row.to(tl.int64) * N + column, value, mask=column < N)


@triton.jit
def forward_kernel(x, scale, y, EPS: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0)
    values, scales = load_row(x, row, N, BLOCK), load_row(scale, row * 0, N, BLOCK)
    store_row(y, row, values * tl.rsqrt(tl.sum(values * values) / N + EPS) * scales, N, BLOCK)


@triton.jit
def backward_kernel(
    dy, x, scale, dx, terms, EPS: tl.constexpr, N: tl.constexpr, BLOCK: tl.constexpr
):
    row = tl.program_id(0)
    values, cotangents = load_row(x, row, N, BLOCK), load_row(dy, row, N, BLOCK)
    inverse = tl.rsqrt(tl.sum(values * values) / N + EPS)
    normed, scaled = values * inverse, cotangents * load_row(scale, row * 0, N, BLOCK)
    store_row(dx, row, inverse * (scaled - normed * tl.sum(scaled * normed) / N), N, BLOCK)
    store_row(terms, row, cotangents * normed, N, BLOCK)


def reference(x, scale, *, eps):
    wide = x.astype(jnp.float32)
    return (wide * jax.lax.rsqrt(jnp.mean(wide**2, -1, keepdims=True) + eps) * scale).astype(
        x.dtype
    )


def per_row(kernel, x, eps, **arrays):
    n = x.shape[-1]
    return extend.launch(
        kernel, x.size // n, x=x, EPS=eps, N=n, BLOCK=triton.next_power_of_2(n), **arrays
    )


def forward(x, scale, *, eps):
    return per_row(forward_kernel, x, eps, scale=scale, y=jax.ShapeDtypeStruct(x.shape, x.dtype))[
        "y"
    ]


def backward(dy, outputs, x, scale, *, eps):
    dx, terms = jax.ShapeDtypeStruct(x.shape, x.dtype), jax.ShapeDtypeStruct(x.shape, jnp.float32)
    found = per_row(backward_kernel, x, eps, dy=dy, scale=scale, dx=dx, terms=terms)
    return found["dx"], found["terms"].reshape(-1, len(scale)).sum(0).astype(scale.dtype)


rms_norm = extend.define_op(
    "rms_norm",
    reference,
    axes="x: ... _, scale: _ -> y: ... _",
    forward=forward,
    backward=backward,
    saves=extend.Saved(args=["x", "scale"]),
)
