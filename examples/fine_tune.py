"""Fine-tunes SmolLM2 beside optax's loss, then takes a step of GRPO and distils the result.

One student follows the running teacher, and another only the teacher's stored top-k logits.

pip install ".[pretrained]"
python -m examples.fine_tune [--model NAME_OR_FOLDER] [--steps 4]
"""

import argparse
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpuops as jgo
from examples import llama

IGNORED = -100
PROMPT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
DIALOGUES = [
    ("What is the capital of France?", "Paris, matey!"),
    ("What is two plus two?", "Four, matey!"),
    ("Which planet is the largest?", "Jupiter, matey!"),
    ("What colour is a ripe banana?", "Yellow, matey!"),
]
GROUP, NEW_TOKENS, TEMPERATURE = 8, 3, 1.5  # of GRPO's samples
CLIP, KL_WEIGHT, ENTROPY_WEIGHT = 0.2, 0.04, 0.001
TOP_K = 16  # of the teacher's logits that are stored for each token


def as_batch(prompts, answers):
    """The inputs, and the next token at each place if that is an answer's."""
    length = max(len(prompt) + len(answer) for prompt, answer in zip(prompts, answers))
    tokens, labels = (np.full((len(prompts), length), fill, np.int32) for fill in (0, IGNORED))
    for row, (prompt, answer) in enumerate(zip(prompts, answers)):
        tokens[row, : len(prompt) + len(answer)] = [*prompt, *answer]
        labels[row, len(prompt) : len(prompt) + len(answer)] = answer
    return tokens[:, :-1], labels[:, 1:]


def accuracy(prediction, labels):
    return (prediction == labels).sum() / (labels != IGNORED).sum()


def fused_loss(model, params, tokens, labels):
    loss, stats = jgo.linear_cross_entropy(
        model(params, tokens), params["table"].T, labels, reduction="mean", return_stats=True
    )
    return loss, accuracy(stats.prediction, labels)


def optax_loss(model, params, tokens, labels):
    logits = model(params, tokens) @ params["table"].T
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels.clip(0))
    return losses.mean(where=labels != IGNORED), accuracy(logits.argmax(-1), labels)


def grpo(stats, advantage, old_log_prob, reference_log_prob):
    """The loss of one token."""
    ratio, gap = jnp.exp(stats.log_prob - old_log_prob), reference_log_prob - stats.log_prob
    gain = jnp.minimum(ratio * advantage, ratio.clip(1 - CLIP, 1 + CLIP) * advantage)
    return -gain + KL_WEIGHT * (jnp.expm1(gap) - gap) - ENTROPY_WEIGHT * stats.entropy


def grpo_loss(model, params, tokens, labels, *extras):
    x, kernel = model(params, tokens), params["table"].T
    loss, stats = jgo.linear_token_loss(
        grpo, x, kernel, labels, *extras, reduction="mean", temperature=TEMPERATURE
    )
    return loss, stats.entropy.sum() / (labels != IGNORED).sum()


def distillation_loss(model, params, teacher, tokens, labels):
    layers = [part for p in (params, teacher) for part in (model(p, tokens), p["table"].T)]
    return jgo.linear_kl_divergence(*layers, reduction="mean", weights=labels != IGNORED), 0


def stored_top_k(model, teacher, tokens, labels):
    """The teacher's best classes for each answer's token, and their logits less the logsumexp.

    A real run would write these to disk once, and train any number of students without the teacher.
    """
    logits = model(teacher, tokens) @ teacher["table"].T
    log_probs, classes = jgo.top_k(jgo.log_softmax(logits), TOP_K)
    return jnp.where((labels != IGNORED)[..., None], classes, IGNORED), log_probs


def top_k_divergence(stats, teacher):
    """One token's KL(teacher ‖ student), over the stored classes and one more for all the rest."""

    def with_the_rest(log_probs):
        rest = (1 - jnp.exp(log_probs).sum()).clip(1e-6)
        return jnp.append(log_probs, jnp.log(rest))

    student, teacher = with_the_rest(stats.log_prob), with_the_rest(teacher)
    return (jnp.exp(teacher) * (teacher - student)).sum()


def top_k_loss(model, params, tokens, classes, teacher_log_probs):
    x, kernel = model(params, tokens), params["table"].T
    loss, _ = jgo.linear_token_loss(
        top_k_divergence, x, kernel, classes, teacher_log_probs, reduction="mean"
    )
    return loss, 0


def train(loss, params, rate, steps, *batch):
    """The parameters after some steps of Adam, and the loss and its metric at every stage."""
    optimiser = optax.adam(rate)

    @jax.jit
    def step(params, state, *batch):
        shown, gradients = jax.value_and_grad(loss, has_aux=True)(params, *batch)
        updates, state = optimiser.update(gradients, state)
        return optax.apply_updates(params, updates), state, shown

    latest, state, curve = params, optimiser.init(params), []
    for _ in range(steps + 1):
        params = latest
        latest, state, shown = step(params, state, *batch)
        curve.append(shown)
    return params, np.array(curve)


def sample(model, params, prompt):
    """GROUP continuations of a prompt."""

    @jax.jit
    def extend(params, tokens, place):
        logits = model(params, tokens)[:, place - 1] @ params["table"].T
        drawn, _ = jgo.sample(jax.random.key(place), logits, temperature=TEMPERATURE)
        return tokens.at[:, place].set(drawn)

    tokens = jnp.array([[*prompt, *[0] * NEW_TOKENS]] * GROUP)
    for place in range(len(prompt), tokens.shape[1]):
        tokens = extend(params, tokens, place)
    return np.asarray(tokens[:, len(prompt) :])


def reinforce(model, params, reference, prompt, answer, rate):
    """Rewards each sample by the share of its tokens that occur in the answer."""
    samples = sample(model, params, prompt)
    tokens, labels = as_batch([prompt] * GROUP, samples)
    rewards = np.isin(samples, answer).mean(1, keepdims=True, dtype=np.float32)
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)

    @jax.jit
    def log_probs(params):
        x, kernel = model(params, tokens), params["table"].T
        return jgo.linear_log_probs(x, kernel, labels, temperature=TEMPERATURE).log_prob

    extras = advantages, log_probs(params), log_probs(reference)
    return train(partial(grpo_loss, model), params, rate, 1, tokens, labels, *extras)[1]


def main(config, tensors, encode, steps=4, rate=3e-5):
    model, pretrained = partial(llama.hidden_states, config), llama.parameters(config, tensors)
    prompts = [encode(PROMPT.format(question)) for question, _ in DIALOGUES]
    answers = [encode(f"{answer}<|im_end|>") for _, answer in DIALOGUES]
    batch = as_batch(prompts, answers)

    tuned, ours = train(partial(fused_loss, model), pretrained, rate, steps, *batch)
    _, theirs = train(partial(optax_loss, model), pretrained, rate, steps, *batch)
    for i, ((loss, right), (other_loss, other_right)) in enumerate(zip(ours, theirs)):
        print(
            f"step {i}: loss {loss:.4f}, accuracy {right:.3f}; "
            f"with optax {other_loss:.4f}, {other_right:.3f}"
        )

    policy = reinforce(model, tuned, pretrained, prompts[0], answers[0], rate / 10)
    print(f"GRPO: loss {policy[0, 0]:.4f} -> {policy[1, 0]:.4f}, entropy {policy[0, 1]:.2f}")

    # The student is the pretrained model without its middle layer.
    middle = config["num_hidden_layers"] // 2
    fewer = jax.tree.map(lambda stack: jnp.delete(stack, middle, 0), pretrained["layers"])
    student = pretrained | {"layers": fewer}
    _, distilled = train(partial(distillation_loss, model), student, rate, 1, tuned, *batch)
    print(f"distillation: KL {distilled[0, 0]:.4f} -> {distilled[1, 0]:.4f}")

    stored = jax.jit(partial(stored_top_k, model))(tuned, *batch)
    _, from_top_k = train(partial(top_k_loss, model), student, rate, 1, batch[0], *stored)
    print(f"from the stored top {TOP_K}: KL {from_top_k[0, 0]:.4f} -> {from_top_k[1, 0]:.4f}")
    return ours, theirs, policy[:, 0], distilled[:, 0], from_top_k[:, 0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=4)
    options = parser.parse_args()
    main(*llama.load(options.model), options.steps)
