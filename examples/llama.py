"""A Llama-style model with tied embeddings, up to its last hidden state, and its loader.

It follows Transformers' `LlamaModel`, with plain rotary embeddings or Llama 3's, and refuses a
checkpoint that needs anything else.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jaxgpuops as jgo

# Our name for each of a layer's tensors, and that in a Hugging Face checkpoint.
LAYER = {
    "attention_norm": "input_layernorm",
    "mlp_norm": "post_attention_layernorm",
    **{name: f"self_attn.{name}_proj" for name in "qkvo"},
    **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
}
# The settings of which only one value is implemented. Each is Transformers' default.
FIXED = {
    "attention_bias": False,
    "attention_dropout": 0,
    "hidden_act": "silu",
    "mlp_bias": False,
    "partial_rotary_factor": 1,
    "quantization_config": None,
}


def load(name_or_folder):
    """A model's configuration, its tensors, and a function from text to ids."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    files = ["config.json", "model.safetensors", "tokenizer.json"]
    folder = Path(name_or_folder)
    if not folder.is_dir():
        folder = Path(snapshot_download(name_or_folder, allow_patterns=files))
    config = json.loads((folder / "config.json").read_text())
    if config.get("model_type") != "llama" or not config.get("tie_word_embeddings"):
        raise ValueError(f"{name_or_folder} is not a Llama model with tied embeddings.")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    return config, load_file(folder / "model.safetensors"), lambda text: tokenizer.encode(text).ids


def settings(config):
    """The configuration with its rotary settings at the top level, or an error if it cannot run.

    Transformers 5 saves those as `rope_parameters`, and earlier versions as `rope_theta` and
    `rope_scaling`.
    """
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    found = {"rms_norm_eps": 1e-6, "rope_theta": 1e4} | config | rope
    found["rope_type"] = rope.get("rope_type", rope.get("type", "default"))
    allowed = {name: [value] for name, value in FIXED.items()}
    for name, values in (allowed | {"rope_type": ["default", "llama3"]}).items():
        if found.get(name) not in (None, *values):
            raise ValueError(
                f"The model has {name}={found[name]!r}, and this example implements only "
                f"{' and '.join(map(repr, values))}."
            )
    return found


def rotary_rates(config, width):
    """The angle by which each pair of a head's features turns from one position to the next."""
    rates = config["rope_theta"] ** (-np.arange(0, width, 2) / width)
    if config["rope_type"] == "default":
        return rates
    # Llama 3 slows the pairs that turn fewer than `low` times in the context of its pretraining,
    # keeps those that turn more than `high` times, and interpolates in between.
    context = config.get("original_max_position_embeddings") or config["max_position_embeddings"]
    low, high = config["low_freq_factor"], config["high_freq_factor"]
    return rates * np.interp(context * rates / (2 * np.pi), [low, high], [1 / config["factor"], 1])


def parameters(config, tensors):
    """In float32, with the layers stacked. A tensor that the model would not use is an error."""
    layers, left = range(settings(config)["num_hidden_layers"]), dict(tensors)

    def stacked(name):
        return np.stack([left.pop(f"model.layers.{i}.{name}.weight").T for i in layers])

    found = {
        "table": left.pop("model.embed_tokens.weight"),
        "layers": {ours: stacked(theirs) for ours, theirs in LAYER.items()},
        "norm": left.pop("model.norm.weight"),
    }
    # Some checkpoints also hold a copy of the table as the head, and the rotary rates.
    if np.array_equal(left.get("lm_head.weight"), found["table"]):
        del left["lm_head.weight"]
    if unused := [name for name in left if not name.endswith("rotary_emb.inv_freq")]:
        raise ValueError(f"The checkpoint has tensors that this example cannot use: {unused[:4]}.")
    return jax.tree.map(lambda array: jnp.asarray(array, jnp.float32), found)


def hidden_states(config, params, tokens):
    """From `[batch, length]` ids to `[batch, length, hidden]`. The head is `params["table"].T`."""
    config = settings(config)
    width = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    angles = np.arange(tokens.shape[1])[:, None, None] * rotary_rates(config, width)
    cos, sin = np.float32(np.cos(angles)), np.float32(np.sin(angles))

    def normed(x, scale):
        return jgo.rms_norm(x, scale, epsilon=config["rms_norm_eps"])

    def rotated(x):
        a, b = jnp.split(x, 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def block(x, layer):
        y = normed(x, layer["attention_norm"])
        q, k, v = ((y @ layer[name]).reshape(*tokens.shape, -1, width) for name in "qkv")
        attended = jax.nn.dot_product_attention(rotated(q), rotated(k), v, is_causal=True)
        x += attended.reshape(*tokens.shape, -1) @ layer["o"]
        y = normed(x, layer["mlp_norm"])
        return x + jgo.gated(y @ layer["gate"], y @ layer["up"]) @ layer["down"], None

    x, _ = jax.lax.scan(block, jgo.embedding_lookup(params["table"], tokens), params["layers"])
    return normed(x, params["norm"])
