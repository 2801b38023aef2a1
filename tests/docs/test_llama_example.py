"""`examples/llama.py` against the model's equations in float64, and the checkpoints it refuses."""

import math

import numpy as np
import pytest

from examples import llama
from jaxgpuops._checks.comparing import assert_close

HEADS, SHARED_HEADS, WIDTH, HIDDEN = 4, 2, 16, 24
CONFIG = dict(
    attention_bias=False,
    attention_dropout=0.0,
    head_dim=WIDTH,
    hidden_act="silu",
    hidden_size=HIDDEN,
    max_position_embeddings=256,
    mlp_bias=False,
    num_attention_heads=HEADS,
    num_hidden_layers=2,
    rms_norm_eps=1e-5,
)
# Llama 3.2's, but for a short context, so that pairs of all three kinds matter within 24 tokens.
LLAMA3 = dict(
    rope_type="llama3",
    factor=32.0,
    low_freq_factor=1.0,
    high_freq_factor=4.0,
    original_max_position_embeddings=64,
)


def checkpoint():
    shapes = {
        "input_layernorm": (HIDDEN,),
        "post_attention_layernorm": (HIDDEN,),
        "self_attn.q_proj": (HEADS * WIDTH, HIDDEN),
        "self_attn.k_proj": (SHARED_HEADS * WIDTH, HIDDEN),
        "self_attn.v_proj": (SHARED_HEADS * WIDTH, HIDDEN),
        "self_attn.o_proj": (HIDDEN, HEADS * WIDTH),
        "mlp.gate_proj": (40, HIDDEN),
        "mlp.up_proj": (40, HIDDEN),
        "mlp.down_proj": (HIDDEN, 40),
    }
    shapes = {f"layers.{i}.{name}": shape for i in range(2) for name, shape in shapes.items()}
    shapes |= {"embed_tokens": (50, HIDDEN), "norm": (HIDDEN,)}
    normal = np.random.default_rng(0).standard_normal
    return {f"model.{name}.weight": normal(s) / s[-1] ** 0.25 for name, s in shapes.items()}


def llama3_rate(rate):
    wavelength = 2 * math.pi / rate
    if wavelength < 64 / 4:
        return rate
    if wavelength > 64 / 1:
        return rate / 32
    share = (64 / wavelength - 1) / (4 - 1)
    return (1 - share) * rate / 32 + share * rate


def by_the_equations(tensors, tokens, rates):
    """One sequence's hidden states. A pair of features is a complex number."""
    turns = np.exp(1j * np.outer(range(len(tokens)), rates))

    def normed(x, scale):
        return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * scale

    def head(x, weight, number):
        return x @ weight[number * WIDTH : (number + 1) * WIDTH].T

    def turned(x):
        return (x[:, : WIDTH // 2] + 1j * x[:, WIDTH // 2 :]) * turns

    x = tensors["model.embed_tokens.weight"][tokens]
    for i in range(2):
        w = {name.split(".")[-2]: a for name, a in tensors.items() if f"layers.{i}." in name}
        y, attended = normed(x, w["input_layernorm"]), []
        for own in range(HEADS):
            shared = own * SHARED_HEADS // HEADS
            q, k = turned(head(y, w["q_proj"], own)), turned(head(y, w["k_proj"], shared))
            weights = np.tril(np.exp((q @ k.conj().T).real / math.sqrt(WIDTH)))
            attended.append(weights / weights.sum(1, keepdims=True) @ head(y, w["v_proj"], shared))
        x = x + np.hstack(attended) @ w["o_proj"].T
        y = normed(x, w["post_attention_layernorm"])
        gate = y @ w["gate_proj"].T
        x = x + (gate / (1 + np.exp(-gate)) * (y @ w["up_proj"].T)) @ w["down_proj"].T
    return normed(x, tensors["model.norm.weight"])


@pytest.mark.parametrize(
    "rope, scaled",
    [
        (dict(rope_theta=500.0, rope_scaling=None), float),
        (dict(rope_theta=500.0, rope_scaling=LLAMA3), llama3_rate),
        (dict(rope_parameters=dict(rope_theta=500.0, rope_type="default")), float),
        (dict(rope_parameters=dict(rope_theta=500.0, **LLAMA3)), llama3_rate),
    ],
    ids=["plain", "llama3", "plain, Transformers 5", "llama3, Transformers 5"],
)
def test_the_hidden_states(rope, scaled):
    config, tensors, tokens = CONFIG | rope, checkpoint(), np.arange(24) * 7 % 50
    rates = [scaled(500 ** (-2 * pair / WIDTH)) for pair in range(WIDTH // 2)]
    copies = {"lm_head.weight": tensors["model.embed_tokens.weight"]}
    [states] = llama.hidden_states(config, llama.parameters(config, tensors | copies), tokens[None])
    assert_close(states, by_the_equations(tensors, tokens, rates), 1e-4)


@pytest.mark.parametrize(
    "changes, message",
    [
        (dict(attention_bias=True), "attention_bias=True"),
        (dict(mlp_bias=True), "mlp_bias=True"),
        (dict(attention_dropout=0.1), "attention_dropout=0.1"),
        (dict(hidden_act="gelu"), "hidden_act='gelu'"),
        (dict(quantization_config=dict(quant_method="fp8")), "quantization_config="),
        (dict(rope_scaling=dict(type="linear", factor=2.0)), "rope_type='linear'"),
        (dict(rope_parameters=dict(rope_type="yarn")), "rope_type='yarn'"),
        (dict(rope_parameters=dict(partial_rotary_factor=0.5)), "partial_rotary_factor=0.5"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_would_change_the_result_is_refused(changes, message):
    with pytest.raises(ValueError, match=message):
        llama.parameters(CONFIG | changes, checkpoint())


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.q_proj.bias", "lm_head.weight"])
def test_a_tensor_that_would_be_ignored_is_refused(name):
    with pytest.raises(ValueError, match=name):
        llama.parameters(CONFIG, checkpoint() | {name: np.ones((50, HIDDEN))})
