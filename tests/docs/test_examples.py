"""The examples learn, and the ops drop into other libraries' models."""

import equinox as eqx
import jax
import numpy as np
import optax
import pytest

import jaxgpuops as jgo
from examples import (
    adopt,
    bag_of_words,
    digits,
    dlrm,
    graph_attention,
    language_model,
    pointnet,
    two_tower,
)
from jaxgpuops._checks.comparing import assert_close
from tests.support import on_kernels, some


def test_the_cnn_reaches_97_percent():
    assert digits.main() >= 0.97


@on_kernels
def test_the_cnn_s_steps_through_the_kernels(implementation):
    images, _, labels, _ = digits.load()

    def three_steps(implementation):
        params = digits.initial_params()
        state, losses = digits.optimiser.init(params), []
        with jgo.use_implementation(implementation):
            for batch in np.arange(24).reshape(3, 8):
                params, state, loss = digits.step(params, state, images[batch], labels[batch])
                losses.append(loss)
        return losses, params[-1]

    assert_close(three_steps(implementation), three_steps("xla"), 1e-3)


@pytest.mark.slow
def test_the_converted_and_tuned_model_trains_as_flax_s_does():
    losses, tuning = adopt.main(steps=20)
    model, optimizer, batches = adopt.set_up(20)
    assert_close(losses, [float(adopt.train_step(model, optimizer, b)) for b in batches], 1e-3)
    counts = {call.op: call.count for call in tuning.calls}
    assert counts == {"embedding_lookup": 1, "rms_norm": 2, "layer_norm": 1}


@pytest.mark.slow
def test_the_language_model_follows_optax():
    ours, theirs = language_model.main(steps=60)
    assert_close(ours, theirs, 1e-4)
    assert ours[-1] < 0.75 * ours[0]


@pytest.mark.slow
@pytest.mark.parametrize("example, least", [(bag_of_words, 0.75), (graph_attention, 0.9)])
def test_two_runs_learn_and_give_the_same_bits(example, least):
    first = example.main()
    jax.clear_caches()
    assert first == example.main()
    assert first[0] >= least


@pytest.mark.slow
@pytest.mark.no_device
def test_the_dlrm_learns_and_serves_as_well_from_8_bit_rows():
    scores = dlrm.main(steps=500)
    assert scores["float32"][1] >= 0.75
    assert_close(np.array(scores["8-bit"]), np.array(scores["float32"]), 1e-3)


def pointnet_learns_digits_from_their_ink():
    assert pointnet.main(epochs=2) >= 0.4


def two_towers_retrieve_as_well_from_8_bit_rows():
    losses, scores = two_tower.main(steps=40)
    assert np.isnan(losses["in the bad batch"])
    assert losses["at the end"] < losses["after the bad batch"] < losses["before the bad batch"]
    assert losses["after growing"] < losses["before growing"]
    assert scores["float32 rows"][1] >= 0.3 > 10 * scores["most popular"][1]
    np.testing.assert_allclose(scores["8-bit export"], scores["float32 rows"], atol=0.01)


@pytest.mark.slow
@pytest.mark.no_device
@pytest.mark.parametrize(
    "check",
    some([pointnet_learns_digits_from_their_ink, two_towers_retrieve_as_well_from_8_bit_rows], 2),
)
def test_the_examples_of_selection(check):
    check()


IMAGES, _, LABELS, _ = digits.load()


def head(features, linear):
    pooled = jgo.max_pool(jgo.gelu(features), (2, 2), 2)
    return linear(pooled.reshape(*pooled.shape[:-3], -1))


def test_a_flax_nnx_model():
    from flax import nnx  # it can lag behind jax, which should not fail the other tests

    class Model(nnx.Module):
        def __init__(self, rngs):
            self.conv, self.linear = (
                nnx.Conv(1, 8, (3, 3), rngs=rngs),
                nnx.Linear(128, 10, rngs=rngs),
            )

    @nnx.jit
    def step(model, optimiser):
        loss, gradients = nnx.value_and_grad(
            lambda m: jgo.cross_entropy(
                head(m.conv(IMAGES[:128]), m.linear), LABELS[:128], reduction="mean"
            )
        )(model)
        optimiser.update(model, gradients)
        return loss

    model = Model(nnx.Rngs(0))
    optimiser = nnx.Optimizer(model, optax.adam(3e-2), wrt=nnx.Param)
    assert [step(model, optimiser) for _ in range(40)][-1] < 0.1


def test_an_equinox_model():
    key, optimiser = jax.random.key(0), optax.adam(3e-2)
    model = eqx.nn.Conv2d(1, 8, 3, padding=1, key=key), eqx.nn.Linear(128, 10, key=key)

    def one_loss(model, image, label):
        return jgo.cross_entropy(head(model[0](image.T).T, model[1]), label)

    @eqx.filter_jit
    def step(model, state):
        loss, gradients = eqx.filter_value_and_grad(
            lambda m: jax.vmap(one_loss, (None, 0, 0))(m, IMAGES[:128], LABELS[:128]).mean()
        )(model)
        updates, state = optimiser.update(gradients, state)
        return eqx.apply_updates(model, updates), state, loss

    state = optimiser.init(model)
    for _ in range(40):
        model, state, loss = step(model, state)
    assert loss < 0.1
