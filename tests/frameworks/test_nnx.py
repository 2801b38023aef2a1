"""`jnx.convert`, and converted models under NNX's transforms, on a mesh and in checkpoints."""

import subprocess
import sys
import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx
from jax.sharding import AxisType

from benchmarks import offline, traffic
from benchmarks.hlo import entry
from jaxgpuops import nnx as jnx
from jaxgpuops._checks.comparing import assert_close
from tests.frameworks.layers import (
    OPS,
    ROWS,
    WIDTH,
    assert_same,
    irregular,
    no_warning,
    normal,
    ops_in,
    pair,
)
from tests.support import ROOT, needs_compiler, needs_devices

IDS = np.int32([[0, 3, 3], [10, 7, 3], [1, 2, -1], [5, 5, 4]])
NORMS = {"rms_norm", "layer_norm", "group_norm"}


class Block(nnx.Module):
    def __init__(self, rngs, split=None):
        scale = {"scale_metadata": {"out_sharding": (split,)}} if split else {}
        self.rms = nnx.RMSNorm(WIDTH, rngs=rngs, **scale)
        self.norms = nnx.List([nnx.LayerNorm(WIDTH, rngs=rngs)])
        self.group = nnx.GroupNorm(WIDTH, 2, rngs=rngs, **scale)

    def __call__(self, x):
        return self.rms(x) + self.group(jnp.sin(self.norms[0](x)))


class Model(nnx.Module):
    def __init__(self, split=None):
        rngs = nnx.Rngs(0)
        table = {"embedding_metadata": {"out_sharding": (split, None)}} if split else {}
        self.embed = nnx.Embed(ROWS + 1, WIDTH, rngs=rngs, **table)
        self.block = Block(rngs, split)
        self.again = self.block.rms

    def __call__(self, ids, out_sharding=None):
        x = self.block(self.embed(ids, out_sharding=out_sharding))
        return self.embed.attend(self.again(x), out_sharding=out_sharding)


def with_copy(model):
    """Returns the model with irregular parameters, and a converted copy of it."""
    nnx.update(model, jax.tree.map(jnp.asarray, irregular(nnx.state(model))))
    copy = nnx.clone(model)
    with no_warning():
        assert jnx.convert(copy)
    return model, copy


def as_function(model, apply):
    graph = nnx.graphdef(model)
    return lambda params, *args: apply(nnx.merge(graph, params), *args)


def test_convert_changes_the_classes_and_nothing_else():
    model = Model()
    layer, before = model.block.rms, jax.tree.leaves(nnx.state(model), is_leaf=nnx.is_data)
    with no_warning():
        paths = jnx.convert(model)
        assert jnx.convert(model) == []
    assert paths == [("again",), ("block", "group"), ("block", "norms", 0), ("embed",)]
    assert model.again is model.block.rms is layer and type(layer) is jnx.RMSNorm
    after = jax.tree.leaves(nnx.state(model), is_leaf=nnx.is_data)
    assert len(after) == len(before) and all(map(lambda a, b: a is b, after, before))
    assert jnx.convert(nnx.LayerNorm(WIDTH, rngs=nnx.Rngs(0))) == [()]
    assert ops_in(nnx.clone(model), IDS) == set(OPS.values())


def test_our_layers_are_initialised_as_flaxs():
    theirs, ours = (module.Embed(ROWS, WIDTH, rngs=nnx.Rngs(0)) for module in (nnx, jnx))
    assert_close(nnx.state(ours), nnx.state(theirs), 0)


def test_layers_that_are_left_alone_are_named():
    class Gemma(nnx.RMSNorm):
        def __call__(self, x):
            return x + super().__call__(x)

    class Ours(jnx.RMSNorm):
        pass

    rngs = nnx.Rngs(0)
    model = nnx.Dict(
        channels=nnx.LayerNorm(WIDTH, reduction_axes=1, feature_axes=1, rngs=rngs),
        image=nnx.GroupNorm(WIDTH, 2, reduction_axes=(1, 2, 3), rngs=rngs),
        mine=nnx.List([Gemma(WIDTH, rngs=rngs), Ours(WIDTH, rngs=rngs)]),
        synced=nnx.RMSNorm(WIDTH, axis_name="model", rngs=rngs),
    )
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning):
        jnx.convert(model)
    with pytest.warns(UserWarning) as caught:
        assert jnx.convert(model) == [("image",)]
    assert [str(warning.message).removeprefix("jaxgpuops leaves the ") for warning in caught] == [
        "LayerNorm at channels to Flax: reduction_axes=1 is not supported.",
        "Gemma at mine/0 to Flax: it is a subclass of nnx.RMSNorm. "
        "Derive it from jaxgpuops.nnx.RMSNorm.",
        "RMSNorm at synced to Flax: axis_name='model' is not supported.",
    ]
    assert {warning.filename for warning in caught} == {__file__}
    assert type(model["mine"][0]) is Gemma and type(model["synced"]) is nnx.RMSNorm


def test_convert_refuses_what_is_no_nnx_module():
    with pytest.raises(TypeError, match=r"model is a RMSNorm.*linen\.intercept"):
        jnx.convert(nn.RMSNorm())


def test_attributes_may_change_after_conversion():
    theirs, ours = with_copy(Block(nnx.Rngs(0)))
    x, forward = normal(2, 3, WIDTH), nnx.jit(Block.__call__)
    for model in (theirs, ours):
        model.rms.epsilon, model.norms[0].bias = 0.5, None
        model.group.num_groups, model.group.group_size = 1, WIDTH
        model.norms[0].reduction_axes = (1, 2)
        model.rms.scale.set_metadata(on_get_value=lambda _, value: 1 + value)
    with pytest.warns(UserWarning, match="reduction_axes"):
        assert_close(forward(ours, x), forward(theirs, x))


def test_a_jitted_function_sees_the_conversion():
    model, forward = Model(), nnx.jit(Model.__call__)
    assert not ops_in(lambda: forward(nnx.clone(model), IDS))
    jnx.convert(model)
    assert ops_in(lambda: forward(nnx.clone(model), IDS)) == set(OPS.values())


def stacked():
    return nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(jax.random.key(0), 2))


def scanned(blocks, x):
    step = nnx.remat(lambda block, x: block(x))
    return nnx.scan(step, in_axes=(0, nnx.Carry), out_axes=nnx.Carry)(blocks, x)


TRANSFORMS = {
    "scan of remat": (stacked, nnx.jit(scanned), normal(2, 3, WIDTH)),
    "ensemble": (stacked, nnx.vmap(Block.__call__, in_axes=(0, None)), normal(2, 3, WIDTH)),
    "shared parameters": (
        Model,
        nnx.vmap(lambda model, ids: model(ids), in_axes=(None, 0)),
        IDS.reshape(2, 2, 3),
    ),
}


@pytest.mark.parametrize(
    "name", ["scan of remat", pytest.param("ensemble", marks=pytest.mark.slow), "shared parameters"]
)
def test_transforms(name):
    make, apply, x = TRANSFORMS[name]
    models = with_copy(make())
    theirs, ours = (as_function(model, apply) for model in models)
    params = nnx.state(models[0])
    assert ops_in(jax.grad(lambda p: ours(p, x).sum()), params, direction="backward") >= NORMS
    assert_same(theirs, ours, params, x, rtol=2e-4)


@needs_devices
@pytest.mark.parametrize(
    "axis_type",
    [pytest.param(AxisType.Auto, marks=pytest.mark.slow), AxisType.Explicit],
    ids=lambda t: t.name,
)
def test_a_training_step_on_a_mesh(axis_type):
    placed = jax.P("data") if axis_type == AxisType.Explicit else None

    @nnx.jit
    def step(model, optimizer, ids):
        def loss(model):
            return jnp.sin(model(ids, placed)).mean()

        value, gradients = nnx.value_and_grad(loss)(model)
        optimizer.update(model, gradients)
        return value, gradients

    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)):
        ids, found = jax.device_put(IDS, jax.P("data")), []
        original = nnx.jit(lambda: Model("model"))()
        for converts in (False, True):
            model = nnx.clone(original)
            optimizer = nnx.Optimizer(model, optax.sgd(0.1, 0.9), wrt=nnx.Param)
            if converts:  # after the optimiser is made
                jnx.convert(model)
            with no_warning():
                results = step(model, optimizer, ids), nnx.state(model)
            found.append((results, nnx.get_partition_spec(nnx.state(model))))
        assert ops_in(lambda: nnx.clone(model)(ids, placed)) == set(OPS.values())
    (expected, specs), (actual, our_specs) = found
    assert_close(actual, expected, 2e-4)
    assert jax.tree.leaves(our_specs) == jax.tree.leaves(specs) and jax.P(
        "model"
    ) in jax.tree.leaves(specs)
    for got, want in zip(jax.tree.leaves(actual), jax.tree.leaves(expected)):
        assert got.sharding.is_equivalent_to(want.sharding, got.ndim)


@needs_devices
@pytest.mark.parametrize("name", ["LayerNorm", "GroupNorm"])
def test_results_are_split_as_flaxs_are(name):
    theirs, ours, params = pair("nnx", name, normal(4, 2, WIDTH))
    with jax.set_mesh(jax.make_mesh((2, 2), ("data", "model"))):
        for of_x, of_params in [("data", "model"), (None, "model"), ("data", None)]:
            x = jax.device_put(normal(4, 2, WIDTH), jax.P(of_x))
            args = jax.device_put(params, jax.P(of_params)), x
            assert jax.make_jaxpr(ours)(*args).out_avals == jax.make_jaxpr(theirs)(*args).out_avals


def test_checkpoints_load_both_ways(tmp_path):
    trained = with_copy(Model())
    with ocp.StandardCheckpointer() as checkpointer:
        for converts, source in zip((True, False), trained):
            checkpointer.save(tmp_path / str(converts), nnx.state(source))
            checkpointer.wait_until_finished()
            target = nnx.eval_shape(Model)
            if converts:
                jnx.convert(target)
            graph, abstract = nnx.split(target)
            state = checkpointer.restore(tmp_path / str(converts), abstract)
            assert_close(state, nnx.state(source), 0)
            assert bool(ops_in(nnx.merge(graph, state), IDS)) == converts


def h100_program(function, params, x):
    leaves, structure = jax.tree.flatten((params, x))
    return offline.compile_for_h100s(lambda *flat: function(*structure.unflatten(flat)), leaves)


@needs_compiler
@pytest.mark.parametrize("framework", ["nnx", "linen"])
def test_mixed_precision_copies_neither_the_input_nor_the_table(framework):
    x, ids = normal(256, WIDTH, dtype=jnp.bfloat16), IDS[0]
    for name, given, options in [("RMSNorm", x, {}), ("Embed", ids, dict(dtype=x.dtype, rows=999))]:
        _, ours, params = pair(framework, name, given, **options)
        program = h100_program(ours, params, given)
        [kernel] = [step for step in entry(program) if step.opcode == "custom-call"]
        assert traffic.is_triton(kernel)
        assert program.memory_analysis().temp_size_in_bytes < x.nbytes


@pytest.mark.no_device
def test_importing_the_package_does_not_import_flax_and_importing_linen_retraces_nothing():
    code = """if True:
        import sys, jax, jaxgpuops
        assert not {"flax", "keras"} & set(sys.modules)
        traces = []
        step = jax.jit(lambda x: traces.append(x))
        step(1.0)
        import jaxgpuops.linen
        step(1.0)
        assert len(traces) == 1"""
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
