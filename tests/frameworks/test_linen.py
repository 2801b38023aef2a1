"""`jgo.linen.intercept` in whole models: lifted transforms, trace caches, subclasses and a mesh."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from jax.sharding import AxisType

from jaxgpuops._checks.comparing import assert_close
from jaxgpuops.linen import intercept
from tests.frameworks.layers import (
    OPS,
    ROWS,
    WIDTH,
    assert_same,
    intercepted,
    irregular,
    no_warning,
    normal,
    ops_in,
)
from tests.support import needs_devices

IDS = np.int32([[0, 3, 3], [10, 7, 3], [1, 2, -1], [5, 5, 4]])
KEY, X = jax.random.key(0), normal(2, 3, WIDTH)
SCALE = {"params": {"scale": normal(WIDTH)}}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        drawn = nn.with_partitioning(nn.initializers.normal(1.0), ("model",))
        h = jnp.sin(nn.LayerNorm(scale_init=drawn, bias_init=drawn)(x))
        return nn.RMSNorm()(x) + nn.GroupNorm(2, scale_init=drawn)(h), None


class Model(nn.Module):
    block: type = Block

    @nn.compact
    def __call__(self, ids):
        table = nn.with_partitioning(nn.initializers.normal(1.0), ("model", None))
        embed = nn.Embed(ROWS + 1, WIDTH, embedding_init=table)
        return embed.attend(self.block(name="block")(embed(ids), None)[0])


def variables_of(model, *args):
    return irregular(nn.unbox(jax.eval_shape(model.init, KEY, *args)))


STACKED = dict(
    variable_axes={"params": 0},
    split_rngs={"params": True},
    metadata_params={nn.PARTITION_NAME: None},
)
SHARED = dict(variable_axes={"params": None}, split_rngs={"params": False}, in_axes=(0, None))
LIFTED = {
    "jit": nn.jit(Block),
    "scan of remat": nn.scan(nn.remat(Block), length=2, **STACKED),
    "vmap": nn.vmap(Block, **SHARED),
}


@pytest.mark.parametrize(
    "name", [pytest.param("jit", marks=pytest.mark.slow), "scan of remat", "vmap"]
)
def test_lifted_transforms(name):
    model = Model(LIFTED[name])
    variables, ours = variables_of(model, IDS), intercepted(model.apply)
    with no_warning():
        gradient = jax.grad(lambda variables: ours(variables, IDS).sum())
        assert ops_in(gradient, variables, direction="backward") == set(OPS.values())
    assert not ops_in(model.apply, variables, IDS)
    assert_same(model.apply, ours, variables, IDS, rtol=2e-4)


def test_init_gives_flaxs_variables_and_checkpoints_load_both_ways(tmp_path):
    init = jax.jit(Model().init)
    theirs, ours = init(KEY, IDS), intercepted(init)(KEY, IDS)
    assert jax.tree.structure(ours) == jax.tree.structure(theirs)  # which has the partitioning
    assert_close(ours, theirs, 0)
    with ocp.StandardCheckpointer() as checkpointer:
        for name, source, target in (("ours", ours, theirs), ("theirs", theirs, ours)):
            checkpointer.save(tmp_path / name, source)
            checkpointer.wait_until_finished()
            assert_close(checkpointer.restore(tmp_path / name, target), source, 0)


def scanned(apply):
    def step(x, _):
        return apply(SCALE, x), None

    return lambda _, x: jax.lax.scan(step, x, length=2)[0]


CACHED = {
    "jit": lambda: jax.jit(nn.RMSNorm().apply),
    "checkpoint": lambda: jax.checkpoint(nn.RMSNorm().apply),
    "scan": lambda: scanned(nn.RMSNorm().apply),
    "nn.jit": lambda: nn.jit(nn.RMSNorm)().apply,
    "nn.remat": lambda: nn.remat(nn.RMSNorm)().apply,
}


@pytest.mark.every_case_in_ci
@pytest.mark.parametrize("name", CACHED)
def test_a_trace_does_not_cross_the_edge_of_the_block(name):
    for order in ([False, True, False], [True, False, True]):
        apply = CACHED[name]()
        for is_inside in order:
            found = ops_in(intercepted(apply) if is_inside else lambda *a, f=apply: f(*a), SCALE, X)
            assert found == ({"rms_norm"} if is_inside else set())


def test_a_compiled_function_is_traced_once_inside_and_once_outside():
    traces = []

    @jax.jit
    def apply(x):
        traces.append(ops_in(lambda: nn.RMSNorm().apply(SCALE, x)))
        return x

    for _ in range(2):
        apply(X), intercepted(apply)(X)
    assert traces == [set(), {"rms_norm"}]


def test_the_block_ends_with_an_error_too():
    with pytest.raises(ZeroDivisionError), intercept():
        raise ZeroDivisionError
    assert not ops_in(lambda: nn.RMSNorm().apply(SCALE, X))


def test_a_subclass_keeps_its_own_call():
    class Residual(nn.RMSNorm):
        def __call__(self, x, gain):
            return x + gain * super().__call__(x=x)

    class Gemma(nn.RMSNorm):
        @nn.compact
        def __call__(self, x):
            return x * (1 + self.param("scale", nn.initializers.zeros, x.shape[-1:]))

    for layer, args, ops in ((Residual(), (X, 3.0), {"rms_norm"}), (Gemma(), (X,), set())):
        with no_warning():
            assert ops_in(intercepted(layer.apply), SCALE, *args) == ops
        assert_close(intercepted(layer.apply)(SCALE, *args), layer.apply(SCALE, *args))


def test_a_layer_that_is_left_alone_is_named():
    model = nn.Sequential([nn.RMSNorm(), nn.LayerNorm(force_float32_reductions=False)])
    variables = variables_of(model, X)
    message = "the LayerNorm at layers_1 to Flax: force_float32_reductions=False"
    with pytest.warns(UserWarning, match=message):
        assert ops_in(intercepted(model.apply), variables, X) == {"rms_norm"}


def test_no_other_interceptor_is_skipped():
    def doubling(proceed, args, kwargs, _):
        return 2 * proceed(*args, **kwargs)

    def apply():
        return nn.RMSNorm().apply(SCALE, X)

    expected = 2 * apply()
    with no_warning(), intercept(), nn.intercept_methods(doubling), intercept():
        assert_close(apply(), expected)
        assert ops_in(apply) == {"rms_norm"}
    with pytest.warns(UserWarning, match="another interceptor"):  # noqa: SIM117
        with intercept(), nn.intercept_methods(doubling):
            assert_close(apply(), expected)


@needs_devices
def test_on_a_mesh():
    model = Model()
    boxed = irregular(jax.eval_shape(model.init, KEY, IDS))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (AxisType.Auto,) * 2)):
        variables = jax.tree.map(jax.device_put, nn.unbox(boxed), nn.get_partition_spec(boxed))
        variables, ids = nn.meta.replace_boxed(boxed, variables), jax.device_put(IDS, jax.P("data"))
        step = jax.jit(jax.value_and_grad(lambda v: jnp.sin(model.apply(v, ids)).mean()))
        expected, actual = step(variables), intercepted(step)(variables)
        assert ops_in(intercepted(step), variables) == set(OPS.values())
    assert_close(actual, expected, 2e-4)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert got.sharding.is_equivalent_to(want.sharding, got.ndim)
