"""The recipes of docs/frameworks.md run, and train as the frameworks' own layers do."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from flax import nnx

import jaxgpuops as jgo
import jaxgpuops.linen
from jaxgpuops._checks.comparing import assert_close
from tests.frameworks.layers import irregular, no_warning, normal, ops_in
from tests.support import ROOT

pytestmark = pytest.mark.no_device

PAGE = (ROOT / "docs/frameworks.md").read_text()
OURS = {"embedding_lookup", "rms_norm", "gated_halves", "linear_cross_entropy"}


def recipe(title):
    """Runs the code block under a heading, and returns its names."""
    names = {"__name__": __name__}
    with no_warning():
        exec(re.search(rf"## {title}\n.*?```python\n(.*?)```", PAGE, re.DOTALL)[1], names)
    return names


def stock_loss(tokens, embed, norm, up, down, table):
    x = embed(tokens[:, :-1])
    gate, value = jnp.split(up(norm(x)), 2, -1)
    logits = (x + down(jax.nn.silu(gate) * value)) @ table.T
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def after_a_step(names, stock, params):
    """Checks the recipe's loss against `stock`, and returns `params` after a step on that."""
    value, gradients = jax.jit(jax.value_and_grad(stock))(params)
    assert_close(names["value"], value)
    return jax.tree.map(lambda p, g: p - 0.1 * g, params, gradients)


def test_nnx():
    names = recipe("Flax NNX")
    tokens, start = names["tokens"], names["LanguageModel"](100, 16, nnx.Rngs(0))

    def stock(m):
        return stock_loss(tokens, m.embed, m.norm, m.up, m.down, m.embed.embedding[...])

    assert_close(nnx.state(names["model"]), after_a_step(names, stock, start))
    assert ops_in(names["loss"], names["model"], tokens) == OURS


def test_linen():
    names = recipe("Flax Linen")
    tokens = names["tokens"]

    class Stock(nn.Module):
        @nn.compact
        def __call__(self):
            embed, dense = nn.Embed(100, 16), [nn.Dense(n, use_bias=False) for n in (64, 16)]
            return stock_loss(tokens, embed, nn.RMSNorm(), *dense, embed.embedding)

    start = jax.jit(Stock().init)(jax.random.key(0))
    assert_close(names["variables"], after_a_step(names, Stock().apply, start))
    assert ops_in(names["loss"], start, tokens) == OURS


def test_equinox():
    names = recipe("Equinox")
    tokens, start = names["tokens"], irregular(names["model"])  # whose norm has a bias
    names["value"], trained = names["step"](start, tokens)

    def stock(m):
        layers = [jax.vmap(jax.vmap(layer)) for layer in (m.embed, m.norm, m.up, m.down)]
        return stock_loss(tokens, *layers, m.embed.weight)

    assert_close(trained, after_a_step(names, stock, start), slack=10)
    assert ops_in(names["loss"], start, tokens) == OURS


def test_equinoxs_group_norm():
    import equinox as eqx  # here, since a GPU host collects this file and need not have Equinox

    names = dict(jgo=jgo, norm=irregular(eqx.nn.GroupNorm(2, 4)), image=normal(4, 3, 5))
    ours = eval(re.search(r"`(jgo\.group_norm\(image.*?)`", PAGE)[1], names)
    assert_close(ours, jax.jit(lambda image: names["norm"](image))(names["image"]))


def test_keras(keras):
    names = recipe("Keras 3")
    model, tokens = names["model"], names["tokens"]
    embed, norm = keras.layers.Embedding(100, 16), keras.layers.RMSNormalization(epsilon=1e-6)
    embed.build(), norm.build((16,))

    def stock(weights):
        def bound(layer, weight):
            return lambda x: layer.stateless_call([weight], [], x)[0]

        layers = map(bound, (embed, norm, model.up, model.down), weights)
        return stock_loss(tokens, *layers, weights[0])

    start = model.get_weights()
    history = model.fit(tokens[:, :-1], tokens[:, 1:], shuffle=False, verbose=0)
    names["value"] = jnp.float32(history.history["loss"][0])
    assert_close(model.get_weights(), after_a_step(names, stock, start))
