"""The sequence losses by their definition: a list of every path, for examples that are tiny.

Labels and lengths are NumPy arrays, and the logits may be traced.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np


def collapsed(path, blank):
    """The labels that a CTC path spells."""
    return [int(token) for token, _ in itertools.groupby(path) if token != blank]


@functools.cache
def ctc_paths(labels, frames, blank):
    """Returns [paths, frames]: every sequence of classes that spells `labels`."""
    every = itertools.product(sorted({blank, *labels}), repeat=frames)
    paths = [path for path in every if collapsed(path, blank) == list(labels)]
    return np.array(paths, int).reshape(len(paths), frames)


@functools.cache
def transducer_paths(labels, frames, blank):
    """Returns [paths, arcs, 3]: the frame, the state and the class of each arc of every path."""
    count, paths = len(labels), []
    for of_labels in itertools.combinations(range(frames + count - 1), count):  # a blank is last
        frame, state, arcs = 0, 0, []
        for step in range(frames + count):
            is_label = step in of_labels
            arcs.append((frame, state, labels[state] if is_label else blank))
            frame, state = frame + (not is_label), state + is_label
        paths.append(arcs)
    return np.array(paths, int).reshape(len(paths), frames + count, 3)


def _examples(logits, labels, logit_lengths, label_lengths):
    """Yields each example's logits, its labels as a tuple, and its number of frames."""
    for i, own in enumerate(np.asarray(labels).tolist()):
        frames = logits.shape[1] if logit_lengths is None else int(logit_lengths[i])
        yield logits[i], tuple(own if label_lengths is None else own[: label_lengths[i]]), frames


def _ctc_scores(logits, labels, frames, blank):
    paths = ctc_paths(labels, frames, blank)
    return paths, jax.nn.log_softmax(logits[:frames])[np.arange(frames), paths].sum(-1)


def ctc_loss(logits, labels, logit_lengths=None, label_lengths=None, blank=0):
    examples = _examples(logits, labels, logit_lengths, label_lengths)
    return -jnp.stack([jax.nn.logsumexp(_ctc_scores(*example, blank)[1]) for example in examples])


def ctc_align(logits, labels, logit_lengths=None, label_lengths=None, blank=0):
    """Returns `(tokens, log_prob)`. Every example must have a path."""
    tokens, log_probs = [], []
    for example in _examples(logits, labels, logit_lengths, label_lengths):
        paths, scores = _ctc_scores(*example, blank)
        padded = np.pad(paths, [(0, 0), (0, logits.shape[1] - paths.shape[1])], constant_values=-1)
        tokens.append(jnp.asarray(padded, jnp.int32)[scores.argmax()])
        log_probs.append(scores[scores.argmax()])
    return jnp.stack(tokens), jnp.stack(log_probs)


def transducer_loss(logits, labels, logit_lengths=None, label_lengths=None, blank=0):
    losses = []
    for cells, own, frames in _examples(logits, labels, logit_lengths, label_lengths):
        log_probs = jax.nn.log_softmax(cells[:frames, : len(own) + 1])
        arcs = np.moveaxis(transducer_paths(own, frames, blank), -1, 0)
        losses.append(-jax.nn.logsumexp(log_probs[tuple(arcs)].sum(-1)))
    return jnp.stack(losses)


def joint_logits(encoded, predicted, kernel, bias=0, activation=jnp.tanh):
    return activation(encoded[:, :, None] + predicted[:, None]) @ kernel + bias
