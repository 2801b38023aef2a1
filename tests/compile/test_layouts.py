"""Channels-first ops take the layout that XLA gives the convolutions around them."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import jaxgpuops as jgo
from benchmarks import offline, static
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, with_gradients
from jaxgpuops._core import convolutions
from tests.support import needs_compiler, needs_devices, needs_triton, on_kernels, run, some

LAST = {"layout.channels_last": 1}


def layout(axis):
    return "channels_first" if axis == 1 else "channels_last"


def group_norm(x, axis):
    scale = x.reshape(-1)[: x.shape[axis]] if x.size < 1000 else None
    return jgo.group_norm(x, 2, scale, scale, activation="silu", layout=layout(axis))


def unpooled(x, axis):
    y, indices = jgo.max_pool(x, (2, 2), 2, layout=layout(axis), return_indices=True)
    return jgo.max_unpool(y, indices, np.delete(x.shape, [0, axis]).tolist(), layout=layout(axis))


def cross_entropy(x, axis):
    labels = lax.broadcasted_iota(np.int32, np.delete(x.shape, axis).tolist(), 2) % x.shape[axis]
    return jgo.cross_entropy(x, labels, axis=axis, reduction="mean")


# Functions of images and their channel axis, which is 1 or -1.
OPS = {
    "group_norm": group_norm,
    "max_pool": lambda x, axis: jgo.max_pool(x, (3, 2), 2, "SAME", layout=layout(axis)),
    "avg_pool": lambda x, axis: jgo.avg_pool(x, (2, 3), 2, "SAME", layout=layout(axis)),
    "max_unpool": unpooled,
    "cross_entropy": cross_entropy,
    "softmax": jgo.softmax,
    "log_softmax": jgo.log_softmax,
    "logsumexp": jgo.logsumexp,
    "silu": lambda x, axis: jgo.silu(x),
    "squared_error": lambda x, axis: jgo.squared_error(x, 0 * x + 1, reduction="mean"),
}
IMAGES = np.random.default_rng(0).standard_normal((2, 6, 4, 8), np.float32)
OPTIONS = {
    "blend": lambda x, axis: jgo.avg_pool(x, (2, 2), 1, "SAME", layout=layout(1), beta=2, blend=x),
    "where": lambda x, axis: jgo.softmax(x, axis, where=np.arange(8) % 3 > 0),
    "dense targets": lambda x, axis: jgo.cross_entropy(x, x**2, axis=axis, weights=x[:, 0] ** 2),
    "vmap": lambda x, axis: jax.vmap(partial(group_norm, axis=axis))(jnp.stack([x, x**2])),
}


@on_kernels
@pytest.mark.parametrize("name", OPS | OPTIONS)
def test_values_with_the_channels_moved_last(name, implementation):
    function = partial((OPS | OPTIONS)[name], axis=1)
    actual = run(function, IMAGES, implementation=implementation, tuning=LAST)
    assert_close(actual, run(function, IMAGES, implementation="xla"), slack=10)
    with jgo.extend.tuning(LAST):
        records = compiling.launches(with_gradients(function), IMAGES)
    assert not any(a.shape[-2:] == (4, 8) and 6 in a.shape for a in records[0].arrays.values())


@needs_devices
@needs_triton
@pytest.mark.parametrize("name", ["group_norm", "cross_entropy"])
@pytest.mark.parametrize("spec", [P(None, "x"), P(None, None, "x")], ids=["channels", "positions"])
def test_a_split_image_with_the_channels_moved_last(name, spec):
    norm = partial(jgo.group_norm, num_groups=1, layout="channels_first")
    function = norm if name == "group_norm" else partial(cross_entropy, axis=1)
    expected = run(function, IMAGES, implementation="xla")
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):
        actual = run(
            function, jax.device_put(IMAGES, spec), implementation="interpret", tuning=LAST
        )
    assert_close(actual, expected, slack=10)


def compiled(op, axis, dtype, *, is_alone=False, specs=None):
    """Both passes of an op on 128 channels, by default between convolutions from and to 8."""
    spelled = "NCHW" if axis == 1 else "NHWC"

    def conv(x, kernel):
        return lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", None, None, (spelled, "HWIO", spelled)
        )

    def model(x, first, second):
        y = op(x if is_alone else conv(x, first), axis)
        return y if is_alone or y.ndim < 4 else conv(y, second)

    def both_passes(*args):
        y, pullback = jax.vjp(model, *args)
        return y, pullback(y)

    channels = 128 if is_alone else 8
    shape = (32, channels, 64, 64) if axis == 1 else (32, 64, 64, channels)
    args = [jax.ShapeDtypeStruct(s, dtype) for s in (shape, (3, 3, 8, 128), (3, 3, 128, 8))]
    return offline.compile_for_h100s(both_passes, args, specs)


def moved(program):
    return sum(size for _, size in static.kernels(program))


@needs_compiler
@pytest.mark.parametrize(
    "name, dtype",
    [("group_norm", "bfloat16"), ("group_norm", "float32"), ("silu", "float32")]
    + [(name, "bfloat16") for name in some(list(OPS)[1:], 2)],
)
def test_between_convolutions_channels_first_moves_what_channels_last_moves(name, dtype):
    """But for the model's own small input and output, which XLA does transpose."""
    first, last = (moved(compiled(OPS[name], axis, jnp.dtype(dtype))) for axis in (1, -1))
    assert first <= 1.06 * last


@needs_compiler
def test_a_pointwise_op_leaves_channels_last_images_as_they_are():
    """Their sides and channels are equal, so their shape alone could be that of either layout."""

    def model(x, kernel):
        conv = lax.conv_general_dilated(
            x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
        )
        return jgo.silu(conv)

    args = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in ((8, 64, 64, 64), (3, 3, 64, 64))]
    assert "transpose" not in offline.lower_for_gpu(model, args).as_text()


@pytest.mark.slow
@needs_compiler
def test_so_it_does_on_an_automatic_mesh():
    on_eight = partial(compiled, group_norm, dtype=jnp.bfloat16, specs=[P("x"), P(), P()])
    assert moved(on_eight(1)) <= 1.06 * moved(on_eight(-1))


@needs_compiler
@pytest.mark.parametrize("name", ["group_norm", "max_pool", "softmax"])
def test_alone_an_op_transposes_nothing(name):
    assert "transpose(%" not in compiled(OPS[name], 1, jnp.bfloat16, is_alone=True).as_text()


@needs_compiler
@pytest.mark.parametrize("architecture", [80, 90])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_which_convolutions_xla_runs_channels_last(architecture, dtype, rank):
    args = [jax.ShapeDtypeStruct((64, 64, *[n] * rank), jnp.dtype(dtype)) for n in (16, 3)]
    conv = partial(lax.conv, window_strides=(1,) * rank, padding="SAME")
    lowered = offline.lower_for_gpu(conv, args, architecture)
    [labels] = re.findall(r"dim_labels=(\w+?)_", lowered.compile().as_text())
    expected = (((16,) * rank, 64),) if labels.endswith("f") else ()
    assert convolutions.stored_channels_last(lowered.compiler_ir(), architecture) == expected
