"""Splits that need collectives, on four CPU devices, and a step across two processes."""

import os
import socket
import subprocess
import sys
from functools import partial

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgpuops as jgo
from jaxgpuops._checks import properties
from jaxgpuops._checks.comparing import assert_close, with_gradients
from tests.support import needs_devices, on_both_backends, run

rng = np.random.default_rng(0)
logits, targets = rng.standard_normal((8, 40), np.float32), rng.random((8, 40), np.float32)
masked = np.where(np.arange(40) < 10, -np.inf, logits + 1000)  # the first device has only -inf
labels, weights = np.int32([39, 10, -100, 20, 11, 29, 30, 19]), rng.random(40, np.float32)
table, bags = (
    np.round(rng.standard_normal((12, 8), np.float32)),
    rng.integers(0, 12, (8, 5), np.int32),
)
options = dict(label_smoothing=0.1, z_loss=0.01, softcap=3.0)
ROWS, COLUMNS, WHOLE = P("x"), P(None, "x"), P()

SPLITS = {
    **{name: (getattr(jgo, name), [masked], [COLUMNS]) for name in ("softmax", "logsumexp")},
    "log_softmax": (jgo.log_softmax, [logits], [COLUMNS]),
    "cross_entropy masked": (jgo.cross_entropy, [masked, labels], [COLUMNS, WHOLE]),
    "cross_entropy dense": (
        partial(jgo.cross_entropy, **options),
        [logits, targets],
        [COLUMNS] * 2,
    ),
    "cross_entropy mean": (
        lambda x, y, w: jgo.cross_entropy(x, y, class_weights=w, reduction="mean", **options),
        [logits, labels, weights],
        [COLUMNS, WHOLE, WHOLE],
    ),
    **{
        f"linear_cross_entropy {reduction}": (
            lambda x, w, y, b, r=reduction: jgo.linear_cross_entropy(
                x, w, y, bias=b, reduction=r, **options
            ),
            [table[:8], logits, labels, weights],
            [WHOLE, COLUMNS, WHOLE, ROWS],
        )
        for reduction in ("mean", "none")
    },
    **{
        f"{name} {spec}": (function, [table, bags, targets[:, :5]], [spec, WHOLE, WHOLE])
        for spec in (ROWS, COLUMNS)
        for name, function in {
            "weighted bag": lambda t, i, w: jgo.embedding_bag(t, i, weights=w),
            "mean bag": lambda t, i, _: jgo.embedding_bag(t, i, combiner="mean", ignore_index=3),
            "max bag": lambda t, i, _: jgo.embedding_bag(t, i, combiner="max", ignore_index=3),
            "bad bag": lambda t, i, _: jgo.embedding_bag(t, i + 1, combiner="max"),
            "lookup": lambda t, i, _: jgo.embedding_lookup(t, i - 1),
        }.items()
    },
    **{
        f"segment_{name} with NaN": (
            partial(getattr(jgo, f"segment_{name}"), lengths=np.int32([5, 0, 4, 9])),
            [np.where(np.arange(12)[:, None] == 7, np.nan, table)],
            [ROWS],
        )
        for name in ("max", "argmax")
    },
}


@needs_devices
@on_both_backends
@pytest.mark.parametrize("name", SPLITS)
def test_split_without_gathering(name, implementation):
    function, args, specs = SPLITS[name]
    axis_types = [AxisType.Explicit] + [AxisType.Auto] * (implementation is None)
    for program in properties.sharded(function, args, implementation, specs, axis_types):
        # A replicated argument's gradient is whole, so class weights are gathered in backward.
        assert "all-gather" not in program or name == "cross_entropy mean"


MESHES = [(AxisType.Auto,) * 2, (AxisType.Explicit,) * 2, (AxisType.Explicit, AxisType.Auto)]


@needs_devices
@pytest.mark.parametrize("axis_types", MESHES, ids=["auto", "explicit", "mixed"])
def test_batch_and_model_axes_together(axis_types):
    def model(table, bags, kernel, bias, labels):
        hidden = jgo.gelu(jgo.embedding_bag(table, bags, combiner="mean"), bias=bias)
        return jgo.linear_cross_entropy(hidden, kernel, labels, reduction="mean")

    args = [table, bags, logits, weights[:8], labels]
    specs = [P("model"), P("data"), P(None, "model"), P(), P("data")]
    mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types)
    placed = [jax.device_put(a, jax.NamedSharding(mesh, spec)) for a, spec in zip(args, specs)]
    with jax.set_mesh(mesh):
        value, gradients = with_gradients(model)(*placed)
        program = jax.jit(with_gradients(model)).lower(*placed).compile().as_text()
    assert_close((value, gradients), run(model, *args))
    if len(set(axis_types)) == 1:
        assert "all-gather" not in program
        assert gradients[0].sharding.is_equivalent_to(placed[0].sharding, 2)
        assert gradients[1].sharding.is_equivalent_to(placed[2].sharding, 2)


@needs_devices
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit], ids=str)
def test_without_a_mesh_in_context(axis_type):
    """Eager calls, vmap over the split axis, and second derivatives."""
    x = jax.device_put(logits, jax.NamedSharding(jax.make_mesh((4,), ("x",), (axis_type,)), ROWS))
    for function in (
        jgo.softmax,
        jax.vmap(jgo.softmax),
        jax.jit(jax.vmap(jax.grad(partial(jgo.cross_entropy, labels=3, reduction="sum")))),
    ):
        assert_close(function(x), function(logits))
        assert function(x).sharding.is_equivalent_to(x.sharding, 2)
    curvature = jax.grad(lambda x: (jax.grad(lambda x: jgo.logsumexp(x).sum())(x) ** 2).sum())
    expected = curvature(logits)
    with jax.set_mesh(x.sharding.mesh):
        assert_close(curvature(x), expected, 1e-4)


@pytest.mark.slow
@pytest.mark.no_device
def test_a_training_step_across_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "examples/two_hosts.py", address]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "PYTHONPATH": "."}
    processes = [
        subprocess.Popen([*command, str(i)], env=environment, stdout=subprocess.PIPE, text=True)
        for i in (0, 1)
    ]
    try:
        outputs = [process.communicate(timeout=240)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0]
    assert all("matches one device" in output for output in outputs)
