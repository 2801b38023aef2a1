"""Fits a small SchNet-like potential to the energies and forces of Morse clusters.

A force is a gradient of the model, so training differentiates the graph ops twice.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpuops as jgo

CLUSTERS, ATOMS, CUTOFF, WIDTH, BASIS, STEPS = 32, 8, 2.0, 16, 12, 300
optimiser = optax.adam(optax.cosine_decay_schedule(2e-2, STEPS))


def envelope(distances):
    return jnp.square(jnp.maximum(1 - jnp.square(distances / CUTOFF), 0))


def morse(positions):
    """The true energy of one cluster."""
    first, second = np.triu_indices(ATOMS, 1)
    distances = jnp.linalg.norm(positions[first] - positions[second], axis=-1)
    return (envelope(distances) * (jnp.square(1 - jnp.exp(2 * (1 - distances))) - 1)).sum()


def make_batch(seed):
    """Shaken cubes, as one graph of the pairs within the cutoff, padded to a fixed size."""
    corners = np.indices((2, 2, 2)).reshape(3, ATOMS).T
    rng = np.random.default_rng(seed)
    positions = np.float32(1.1 * corners + rng.normal(0, 0.12, (CLUSTERS, ATOMS, 3)))
    energies, slopes = jax.vmap(jax.value_and_grad(morse))(positions)
    distances = np.linalg.norm(positions[:, :, None] - positions[:, None], axis=-1)
    cluster, sender, receiver = np.nonzero((distances > 0) & (distances < CUTOFF))
    padding = (0, CLUSTERS * ATOMS * (ATOMS - 1) - len(cluster))
    ends = [
        np.pad(ATOMS * cluster + end, padding, constant_values=-1) for end in (sender, receiver)
    ]
    return {
        "graph": jgo.graph.Graph.from_edges(*ends, CLUSTERS * ATOMS),
        "clusters": jgo.Segments.from_lengths(np.full(CLUSTERS, ATOMS), CLUSTERS * ATOMS),
        "positions": positions.reshape(-1, 3),
        "energies": energies,
        "forces": -slopes.reshape(-1, 3),
    }


def predict_energies(params, batch, positions):
    graph = batch["graph"]
    offsets = jgo.graph.gather(graph, positions) - jgo.graph.gather(graph, positions, "receivers")
    # Padding has the offset 0, where a length has no gradient, so it gets another offset first.
    offsets = jnp.where(graph.is_edge[:, None], offsets, 1)
    distances = jnp.linalg.norm(offsets, axis=-1, keepdims=True)
    basis = envelope(distances) * jnp.exp(-20 * jnp.square(distances - np.linspace(0.4, 2, BASIS)))
    hidden = jnp.ones((graph.num_nodes, WIDTH))
    for filters, kernel in zip(params["filters"], params["kernels"]):
        hidden += jgo.silu(jgo.graph.aggregate(graph, hidden, weights=basis @ filters) @ kernel)
    return jgo.segment_sum((hidden - 1) @ params["readout"], batch["clusters"])


def errors(params, batch):
    """The mean squared errors of the energies and of the forces."""
    energies, pullback = jax.vjp(lambda at: predict_energies(params, batch, at), batch["positions"])
    [forces] = pullback(-jnp.ones_like(energies))
    return jnp.square(energies - batch["energies"]).mean(), jnp.square(
        forces - batch["forces"]
    ).mean()


@jax.jit
def step(params, state, batch):
    def loss(params):
        of_energies, of_forces = errors(params, batch)
        return 0.1 * of_energies + of_forces

    updates, state = optimiser.update(jax.grad(loss)(params), state)
    return optax.apply_updates(params, updates), state


def main():
    shapes = {"filters": (2, BASIS, WIDTH), "kernels": (2, WIDTH, WIDTH), "readout": (WIDTH,)}
    rng = np.random.default_rng(0)
    params = {name: 0.1 * rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    state, (held_out, *batches) = optimiser.init(params), map(make_batch, range(5))
    for i in range(1, STEPS + 1):
        params, state = step(params, state, batches[i % len(batches)])
        if i % 50 == 0:
            found = zip(jax.jit(errors)(params, held_out), ("energies", "forces"))
            energy, force = (float(jnp.sqrt(error / held_out[k].var())) for error, k in found)
            print(
                f"step {i}: held-out error over spread: energies {energy:.1%}, forces {force:.1%}"
            )
    return energy, force


if __name__ == "__main__":
    main()
