"""Helpers for the tests of collections: meshes, gradients, and programs for absent H100s."""

import contextlib

import jax
import numpy as np
from jax import P
from jax.sharding import AxisType

from benchmarks import offline
from benchmarks.workloads import recommenders
from jaxgpuops._checks.comparing import cotangent_for
from tests.support import SMALL_BLOCKS

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit
SMALL = SMALL_BLOCKS | {"update.chunk": 8}


def gradients_for(pooled, seed=0):
    return {k: cotangent_for(v, seed + i) + 1 / 16 for i, (k, v) in enumerate(pooled.items())}


def on_mesh(shape, *axis_types):
    if not shape:
        return contextlib.nullcontext()
    devices = np.reshape(jax.devices()[: np.prod(shape)], shape)
    return jax.set_mesh(jax.sharding.Mesh(devices, ("data", "model")[: len(shape)], axis_types))


def split(batch, parts):
    return jax.tree.map(lambda a: a if len(a) % parts else jax.device_put(a, P("data")), batch)


def assert_same_bits(left, right):
    assert jax.tree.structure(left) == jax.tree.structure(right)
    for ours, theirs in zip(jax.tree.leaves(left), jax.tree.leaves(right)):
        assert np.asarray(ours).tobytes() == np.asarray(theirs).tobytes()


def h100s(devices):
    return jax.sharding.Mesh(np.array(offline.absent_gpus()[:devices]), ("x",), (AUTO,))


def step_for_h100s(collection, devices, shapes, step=recommenders.step):
    """Compiles a step. Each of `shapes` makes a feature's input, from a function of a shape."""
    mesh = h100s(devices)

    def placed(shape):
        return jax.ShapeDtypeStruct(shape, np.int32, sharding=jax.NamedSharding(mesh, P("x")))

    with jax.set_mesh(mesh):
        batch = {name: make(placed) for name, make in zip(collection.features, shapes)}
        step = jax.jit(step, static_argnums=0, donate_argnums=1)
        return step.lower(collection, collection.abstract_state(), batch).compile()
