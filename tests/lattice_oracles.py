"""The sequence losses in two ways that share nothing with the package's.

For tiny examples there is the definition: a list of every path. There the labels and lengths are
NumPy arrays, and the logits may be traced. For one long example there are the textbook recursions,
in float64 NumPy and with the blank as class 0.
"""

import collections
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


def log_softmax(logits):
    logits = np.asarray(logits, np.float64)
    return logits - np.logaddexp.reduce(logits, -1, keepdims=True)


def _trellis(log_probs, labels, combine):
    """Yields each frame's forward variables, for the labels with a blank around each."""
    nodes = np.insert(labels, np.arange(len(labels) + 1), 0)
    skip = np.where((nodes != 0) & (nodes != np.roll(nodes, 2)), 0, -np.inf)
    entering = np.where(np.arange(len(nodes)) < 2, 0, -np.inf)
    for frame in log_probs:
        alpha = entering + frame[nodes]
        yield alpha
        before = np.concatenate([[-np.inf] * 2, alpha])
        entering = combine(combine(alpha, before[1:-1]), before[:-2] + skip)


def long_ctc(logits, labels):
    """Returns the loss and its gradient."""
    log_probs, nodes = log_softmax(logits), np.insert(labels, np.arange(len(labels) + 1), 0)
    alpha = np.array(list(_trellis(log_probs, labels, np.logaddexp)))
    beta = np.array(list(_trellis(log_probs[::-1], labels[::-1], np.logaddexp)))[::-1, ::-1]
    total, gradient = np.logaddexp.reduce(alpha[-1, -2:]), np.exp(log_probs)
    np.subtract.at(gradient.T, nodes, np.exp(alpha + beta - log_probs[:, nodes] - total).T)
    return -total, gradient


def long_viterbi(logits, labels):
    """Returns the log-probability of the best path."""
    [last] = collections.deque(_trellis(log_softmax(logits), labels, np.maximum), maxlen=1)
    return last[-2:].max()


def path_log_prob(logits, tokens):
    return log_softmax(logits)[np.arange(len(tokens)), tokens].sum()


def long_transducer(logits, labels):
    """Returns the loss and its gradient."""
    log_probs, states = log_softmax(logits), np.arange(len(labels))
    blanks, emitted = log_probs[..., 0], log_probs[:, states, labels]
    sums = np.pad(emitted.cumsum(1), [(0, 0), (1, 0)])  # of a frame's labels, up to each state
    alpha, beta = np.full((2, len(logits) + 1, len(labels) + 1), -np.inf)
    alpha[0, 0] = beta[-1, -1] = 0
    for t in range(len(logits)):
        alpha[t] = np.logaddexp.accumulate(alpha[t] - sums[t]) + sums[t]
        alpha[t + 1] = alpha[t] + blanks[t]
    for t in reversed(range(len(logits))):
        beta[t] = np.logaddexp.accumulate((beta[t + 1] + blanks[t] + sums[t])[::-1])[::-1] - sums[t]
    before = alpha[:-1] - beta[0, 0]
    gradient = np.exp(log_probs + (before + beta[:-1])[..., None])
    gradient[..., 0] -= np.exp(before + blanks + beta[1:])
    gradient[:, states, labels] -= np.exp(before[:, :-1] + emitted + beta[:-1, 1:])
    return -beta[0, 0], gradient
