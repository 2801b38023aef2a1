"""Each example's own scale, bias and shift, a residual that broadcasts, and the result's dtype."""

from functools import partial

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgpuops as jgo
from benchmarks import offline, static
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, with_gradients
from tests.cases import norms as flax
from tests.ops.norms.test_norms import LONG_ROWS, both_passes, modes, normals, with_residual
from tests.support import (
    assert_right,
    needs_compiler,
    needs_devices,
    needs_triton,
    on_both_backends,
    on_kernels,
    right_answer,
    run,
    some,
    x64_if,
)

ada_ln = flax.modulated(flax.layer_norm)
WALKS = {"norm_backward.lone": 0, "held": 4}  # settings that give a small example several walks
# An input in 3 groups, and the settings, for each mode of group norm.
GROUP_MODES = {
    "resident": ((2, 6, 12), {}),
    "streamed": ((2, 12, 12), {"tile": 128}),
    "gather": ((2, 10, 12), {"tile": 8}),
}


def film(groups, **options):
    def function(x, scale=None, bias=None, shift=None):
        return jgo.group_norm(x, groups, scale, bias, shift=shift, **options)

    return function


def flax_film(groups, **options):
    return lambda x, *parameters: flax.film(x, groups, *parameters, **options)


@on_both_backends
@pytest.mark.parametrize("seed", some(range(12), 2))
def test_random_broadcasts_over_rows(seed, implementation):
    rng = np.random.default_rng(seed)
    batch, width = rng.integers(2, 5, rng.integers(1, 4)), rng.integers(3, 150)

    def any_shape():
        return (
            (width,)
            if rng.random() < 0.2
            else (*np.where(rng.random(len(batch)) < 0.5, batch, 1), width)
        )

    name = rng.choice(["rms_norm", "layer_norm"])
    assert_right(
        with_residual(getattr(jgo, name)),
        flax.after_residual(flax.modulated(getattr(flax, name))),
        *normals((*batch, width), any_shape(), any_shape(), any_shape(), seed=seed),
        implementation=implementation,
        tuning=[{}, WALKS, LONG_ROWS][seed % 3],
        slack=3,
    )


@on_kernels
@pytest.mark.parametrize(
    "shape, tuning, alignment",
    [
        ((2, 37, 136), WALKS, 1),
        ((3, 5, 333), WALKS, 4),  # each example starts at another place in a vector
        ((2, 3, 200), LONG_ROWS, 1),
        ((2, 5, 136), WALKS | {"norm_backward.rereads": 1}, 1),
    ],
    ids=["several walks", "odd rows", "long rows", "read twice"],
)
def test_each_cut_of_an_example_s_rows(shape, tuning, alignment, implementation):
    args = normals(shape, *[(shape[0], 1, shape[-1])] * 2)
    with jgo.extend.tuning(tuning):
        plan = compiling.launches(with_gradients(jgo.layer_norm), *args)[1].constants["R"]
    assert plan.alignment == alignment and (plan.partial_sums > 1 or shape[1] < 37)
    assert_right(jgo.layer_norm, ada_ln, *args, implementation=implementation, tuning=tuning)


@on_kernels
def test_odd_rows_of_examples_that_are_interleaved(implementation):
    args = normals((2, 2, 3, 333), (1, 2, 1, 333))
    assert_right(jgo.layer_norm, ada_ln, *args, implementation=implementation, tuning=WALKS)


@on_kernels
@pytest.mark.parametrize("mode", GROUP_MODES)
def test_each_mode_of_a_modulated_group_norm(mode, implementation):
    shape, tuning = GROUP_MODES[mode]
    args = normals(shape, (2, 12), 12, (2, 12))
    assert modes(film(3), *args, tuning=tuning)[0] == mode
    assert_right(
        film(3), flax_film(3), *args, implementation=implementation, tuning=tuning, slack=10
    )


@on_both_backends
@pytest.mark.parametrize("seed", some(range(6), 2))
def test_random_modulated_groups(seed, implementation):
    rng = np.random.default_rng(seed)
    groups, spatial = int(rng.integers(1, 5)), rng.integers(3, 7, rng.integers(3))
    channels, layout = groups * rng.choice([3, 4, 10, 70]), rng.choice(["last", "first"])
    shape = (3, *spatial, channels) if layout == "last" else (3, channels, *spatial)
    shapes = [[channels, (1, channels), (3, channels)][i] for i in rng.integers(3, size=3)]
    assert_right(
        film(groups, layout=f"channels_{layout}", activation="elu"),
        lambda *args: jax.nn.elu(flax_film(groups, layout=f"channels_{layout}")(*args)),
        *normals(shape, *shapes, seed=seed),
        implementation=implementation,
        tuning={"tile": 2 ** int(rng.integers(8, 12)), "layout.channels_last": seed // 2 % 2},
        slack=10,
    )


@on_both_backends
@pytest.mark.parametrize("mode", GROUP_MODES)
def test_values_that_a_shift_makes_equal_give_exactly_0(mode, implementation):
    shape, tuning = GROUP_MODES[mode]
    x = np.full(shape, 1e-4, jnp.bfloat16)  # so small that adding the shift rounds it
    shift = np.repeat(np.float32([[1000.1], [-77.7]]), 12, 1)
    with jgo.use_implementation(implementation), jgo.extend.tuning(tuning):
        assert not jgo.group_norm(x, 3, shift=shift).any()


@on_both_backends
def test_a_shift_is_added_in_float32(implementation):
    x, shift = normals((2, 5, 8), (2, 8))
    args = x.astype(jnp.bfloat16), shift + 300  # in bfloat16, the sum would have steps of 2
    ours = partial(jgo.group_norm, num_groups=2, dtype=jnp.float32)
    pair = lambda x, shift: ours(x, shift=shift), lambda x, shift: flax.film(x, 2, shift=shift)
    assert_right(*pair, *args, implementation=implementation, slack=30)


@on_both_backends
@pytest.mark.parametrize("spoiled", [0, 2])
def test_nan_stays_in_its_example_s_gradients(spoiled, implementation):
    x, scale, bias = normals((3, 5, 8), (3, 1, 8), (3, 1, 8))  # a tile ends past an example
    x[spoiled, [0, -1], 3] = np.nan
    _, (_, d_scale, d_bias) = run(jgo.layer_norm, x, scale, bias, implementation=implementation)
    assert np.isnan(d_scale).any((1, 2)).tolist() == [i == spoiled for i in range(3)]
    assert np.isfinite(d_bias).all()


@on_both_backends
@pytest.mark.parametrize("shape", [(), (8,), (3, 5, 1)], ids=str)
def test_a_residual_of_a_lower_rank_or_one_feature(shape, implementation):
    x, residual = map(np.asarray, normals((3, 5, 8), shape))
    ours, oracle = with_residual(jgo.rms_norm), flax.after_residual(flax.rms_norm)
    assert_right(ours, oracle, x, residual, implementation=implementation)


@on_both_backends
@pytest.mark.parametrize("results", [slice(2), slice(1, 2)], ids=["both results", "the sum"])
def test_a_float32_residual_s_gradient_is_not_rounded_beside_bfloat16(results, implementation):
    x, residual = normals((6, 3, 8), (3, 8))
    args = x.astype(jnp.bfloat16), residual
    ours, oracle = with_residual(jgo.layer_norm), flax.after_residual(flax.layer_norm)
    pair = [lambda *args, f=f: f(*args)[results] for f in (ours, oracle)]
    _, gradients = assert_right(*pair, *args, implementation=implementation)
    assert [g.dtype for g in gradients] == [a.dtype for a in args]


@pytest.mark.parametrize("implementation", [None, "xla"])
def test_a_half_precision_residual_s_gradient_is_summed_in_float32(implementation):
    def total(residual):
        x = jnp.zeros((1024, 2), jnp.bfloat16)
        return jgo.rms_norm(x, residual=residual, implementation=implementation)[1].sum()

    assert jax.grad(total)(jnp.ones(2, jnp.bfloat16)).tolist() == [1024, 1024]


@needs_triton
def test_a_fixed_residual_that_broadcasts_costs_no_gradient():
    x, residual = normals((6, 3, 8), (3, 8))
    frozen = with_gradients(partial(jgo.layer_norm, residual=residual))
    _, backward = compiling.launches(frozen, x.astype(jnp.bfloat16))
    assert backward.outputs == ("dx",)


@on_both_backends
@pytest.mark.parametrize(
    "given, asked", [("float32", "bfloat16"), ("float16", "float32"), ("bfloat16", "float64")]
)
def test_the_result_has_the_dtype_and_its_accuracy(given, asked, implementation):
    x, scale = normals((2, 5, 8), 8)
    args = x.astype(jnp.dtype(given)), scale

    def of_each(layer_norm, group_norm):
        return lambda x, scale: (layer_norm(x, scale), group_norm(x, 2, scale))

    ours = of_each(partial(jgo.layer_norm, dtype=asked), partial(jgo.group_norm, dtype=asked))
    expected = right_answer(of_each(flax.layer_norm, flax.group_norm), *args)
    with x64_if(jnp.dtype(asked)):
        results, gradients = actual = run(ours, *args, implementation=implementation)
        assert_close(actual, expected, slack=3)
    assert [a.dtype for a in (*results, *gradients)] == [asked, asked, given, "float32"]


def test_the_dtype_is_the_result_s_alone_and_is_not_weak():
    weak = jnp.full((2, 4), 1.0)
    y, total = jgo.rms_norm(weak.astype(jnp.float16), residual=1.0, dtype=jnp.bfloat16)
    assert (y.dtype, total.dtype) == (jnp.bfloat16, jnp.float16)
    for norm in (jgo.layer_norm, partial(jgo.group_norm, num_groups=2)):
        assert norm(weak).weak_type and not norm(weak, dtype=float).weak_type


@on_both_backends
@pytest.mark.parametrize("shape", [(0, 3, 4), (2, 0, 4)])
def test_empty_examples(shape, implementation):
    for norm, each in [(jgo.layer_norm, (shape[0], 1, 4)), (film(2), (shape[0], 4))]:
        y, (_, d_scale) = run(norm, *normals(shape, each), implementation=implementation)
        assert y.shape == shape and d_scale.shape == each and not d_scale.any()


rows, image = np.ones((3, 3, 8), np.float32), np.ones((2, 4, 4, 6), np.float32)
BAD_CALLS = {
    # It would broadcast, but along the tokens.
    r"layer_norm: scale has shape \(3, 8\).* \(3, 1, 8\) for each.*\[:, None, :\]": lambda: (
        jgo.layer_norm(rows, rows[0])
    ),
    r"rms_norm: bias has shape \(2, 1, 8\). Pass shape \(8,\)": lambda: jgo.rms_norm(
        rows, bias=rows[:2, :1]
    ),
    r"rms_norm: scale has shape \(3, 1, 1\)": lambda: jgo.rms_norm(rows, rows[:, :1, :1]),
    r"residual has shape \(3, 3, 8\).*fits \(3, 8\)": lambda: jgo.rms_norm(rows[0], residual=rows),
    r"group_norm: shift has shape \(2, 1, 1, 6\).* \(2, 6\) for each": lambda: jgo.group_norm(
        image, 2, shift=image[:, :1, :1]
    ),
    r"scale has shape \(2, 6\).*its first axis is the batch": lambda: jgo.group_norm(
        image[0], 2, image[:, 0, 0]
    ),
    r"layer_norm: dtype='int32' .* Pass float32": lambda: jgo.layer_norm(rows, dtype="int32"),
    r"group_norm: dtype='half precision'": lambda: jgo.group_norm(image, 2, dtype="half precision"),
}


@pytest.mark.parametrize("message", BAD_CALLS)
@pytest.mark.no_device
def test_a_wrong_shape_or_dtype_gets_the_remedy(message):
    with pytest.raises(TypeError if "dtype=" in message else ValueError, match=message):
        BAD_CALLS[message]()


def test_equinox_s_norms_under_vmap():
    x, weight, bias = normals((2, 6, 4, 5), 6, 6)

    def with_parameters(module):
        return jax.vmap(eqx.tree_at(lambda m: (m.weight, m.bias), module, (weight, bias)))

    def of_one_image(image):
        return jgo.group_norm(image[None], 2, weight, bias, layout="channels_first")[0]

    assert_close(jax.vmap(of_one_image)(x), with_parameters(eqx.nn.GroupNorm(2, 6, 1e-6))(x))
    x = x[..., 0, 0]
    assert_close(jgo.rms_norm(x, weight, bias), with_parameters(eqx.nn.RMSNorm(6, 1e-6))(x))


# A function of x and three smaller arrays, their shapes, and how all four are split.
EACH, EACH_IMAGE = (4, 1, 64), (4, 64)
SPLIT = {
    "tokens": (
        with_residual(jgo.layer_norm),
        [(32, 64), EACH, EACH],
        [P("b", "m"), P("m"), P("b"), P("b")],
    ),
    "features": (with_residual(jgo.layer_norm), [EACH] * 3, [P("b", None, "m")] * 4),
    "positions": (film(4), [EACH_IMAGE] * 3, [P("b", "m"), *[P("b")] * 3]),
    "groups": (film(4), [EACH_IMAGE] * 3, [P("b", None, "m"), *[P("b", "m")] * 3]),
    "one group": (film(1), [EACH_IMAGE] * 3, [P("b", None, "m"), *[P("b", "m")] * 3]),
}


@needs_devices
@on_both_backends
@pytest.mark.parametrize("name", some(list(SPLIT), 2))
def test_on_a_mesh_only_small_sums_are_exchanged(name, implementation):
    norm, shapes, specs = SPLIT[name]
    args = normals((4, 32, 64), *shapes)
    expected = run(norm, *args, implementation="xla")
    kind = AxisType.Explicit if implementation else AxisType.Auto
    with jax.set_mesh(jax.make_mesh((2, 2), ("b", "m"), (kind, kind))):
        placed = list(map(jax.device_put, args, specs))
        with jgo.use_implementation(implementation):
            program = jax.jit(with_gradients(norm)).lower(*placed).compile()
        assert_close(program(*placed), expected, slack=10)
    kinds, sizes = zip(*static.collectives(program) or [("all-reduce", 0)])
    assert set(kinds) == {"all-reduce"} and max(sizes) <= sum(a.nbytes for a in args[1:])


def halves(*shapes):
    return [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]


FULL_SIZE = {
    "FiLM": (film(32, activation="silu"), halves((32, 64, 64, 512), *[(32, 512)] * 3)),
    "adaLN": (jgo.layer_norm, halves((256, 256, 1152), *[(256, 1, 1152)] * 2)),
}


@needs_compiler
@pytest.mark.parametrize("name", FULL_SIZE)
def test_a_modulated_norm_takes_five_passes(name):
    function, args = FULL_SIZE[name]
    program = offline.compile_for_h100s(partial(both_passes, function), args)
    assert sum(moved for _, moved in static.kernels(program)) <= 1.03 * 5 * 2 * args[0].size


@needs_triton
@pytest.mark.parametrize("name", some(list(FULL_SIZE), 2))
def test_a_modulated_norm_uses_whole_vectors_and_fits_its_registers(name):
    function, args = FULL_SIZE[name]
    for record in compiling.launches(partial(both_passes, function), *args)[:2]:
        kernel = compiling.compile_kernel(record, 90)
        assert kernel.widest("ld") == kernel.widest("st") == 16 and not kernel.spilled_bytes
