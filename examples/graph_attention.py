"""Trains graph attention on Zachary's karate club (1977, from NetworkX) with four labels."""

import hashlib

import jax
import networkx as nx
import numpy as np
import optax

import jaxgpuops as jgo

HEADS, WIDTH = 4, 8
graph = nx.karate_club_graph()
NODES = len(graph)
# Edges in both directions and self-loops, sorted by their target.
targets, sources = np.nonzero(nx.to_numpy_array(graph) + np.eye(NODES))
clubs = np.array([graph.nodes[node]["club"] == "Officer" for node in graph], np.int32)
known = np.where(np.isin(np.arange(NODES), [0, 1, 32, 33]), clubs, -100)
optimiser = optax.adamw(1e-2, weight_decay=0.1)


def attend(features, attention):
    """Each node takes a mean of its neighbours' [heads, width] features, weighted by attention."""
    sent, received = (jgo.embedding_lookup(features, ends) for ends in (sources, targets))
    scores = (jgo.leaky_relu(sent + received, 0.2) * attention).sum(-1)
    weights = jgo.segment_softmax(scores, targets, NODES, indices_are_sorted=True)
    return jgo.segment_sum(weights[..., None] * sent, targets, NODES, indices_are_sorted=True)


def predict(params):
    hidden = jgo.elu(attend(params["nodes"], params["first"])).reshape(NODES, -1)
    return attend((hidden @ params["kernel"])[:, None], params["second"])[:, 0]


@jax.jit
def step(params, state):
    loss, gradients = jax.value_and_grad(
        lambda p: jgo.cross_entropy(predict(p), known, reduction="mean")
    )(params)
    updates, state = optimiser.update(gradients, state, params)
    return optax.apply_updates(params, updates), state, loss


def main():
    shapes = {
        "nodes": (NODES, HEADS, WIDTH),
        "first": (HEADS, WIDTH),
        "kernel": (HEADS * WIDTH, 2),
        "second": (1, 2),
    }
    rng = np.random.default_rng(0)
    params = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    state = optimiser.init(params)
    for i in range(1, 61):
        params, state, loss = step(params, state)
        if i % 10 == 0:
            logits = np.asarray(jax.jit(predict)(params))
            accuracy = np.mean((logits.argmax(1) == clubs)[known < 0])
            print(f"step {i}: loss {loss:.4f}, accuracy on the other members {accuracy:.1%}")
    digest = hashlib.sha256(logits).hexdigest()[:16]
    print(f"The logits' bits, the same on every run on this device: {digest}")
    return accuracy, digest


if __name__ == "__main__":
    main()
