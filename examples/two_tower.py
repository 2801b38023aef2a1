"""Retrieves a flight's number from its route, hour and plane, with two towers on a collection.

The query tower is an MLP over embeddings, and the item tower is a table with a row for each flight
number. Training compares a query with the items of its batch. Evaluation searches all the items,
with `collection.nearest`, in float32 and in 8-bit rows. The data is that of `dlrm.py`.

python -m examples.two_tower
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpuops as jgo
from examples import dlrm
from jaxgpuops.tables import Collection, Feature, Table

WIDTH, HIDDEN, BATCH, HELD_OUT = 32, 128, 512, 4096
QUERY, ITEM = ("origin", "destination", "hour", "plane"), "flight"
RANKS = (1, 10, 100)


def query_tower(layers, pooled):
    x = jnp.concatenate([pooled[name] for name in QUERY], 1)
    return jgo.relu(x @ layers[0]) @ layers[1]


def train(collection, ids, counts, steps):
    optimiser = optax.adam(optax.cosine_decay_schedule(1e-2, steps))

    @jax.jit(donate_argnums=(0, 1, 2))
    def step(layers, moments, state, batch, log_counts):
        def loss(layers, pooled):
            # A popular item is a negative more often, which the bias makes up for.
            queries, items, own = query_tower(layers, pooled), pooled[ITEM], jnp.arange(BATCH)
            return jgo.linear_cross_entropy(
                queries, items.T, own, bias=-log_counts, reduction="mean"
            )

        by_layers, by_pooled = jax.grad(loss, (0, 1))(layers, collection.lookup(state, batch))
        updates, moments = optimiser.update(by_layers, moments)
        state = collection.update(state, batch, by_pooled)
        return optax.apply_updates(layers, updates), moments, state

    rng, shapes = np.random.default_rng(0), [(len(QUERY) * WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    layers = [jnp.float32(rng.normal(0, shape[0] ** -0.5, shape)) for shape in shapes]
    moments, state = optimiser.init(layers), collection.init(jax.random.key(0))
    for number in range(steps):
        batch = dlrm.pick(ids, (number * BATCH + np.arange(BATCH)) % len(ids[ITEM]))
        log_counts = np.log(counts[batch[ITEM][:, 0]], dtype=np.float32)
        layers, moments, state = step(layers, moments, state, batch, log_counts)
    return layers, state


def recalls(found, wanted):
    """For each rank, the share of the queries whose item is found within it."""
    return [float((found[:, :rank] == wanted).any(1).mean()) for rank in RANKS]


def main(steps=1500):
    (ids, _, _), sizes = dlrm.load()
    ids = {name: ids[name] for name in (*QUERY, ITEM)}
    held_out, seen = dlrm.pick(ids, slice(HELD_OUT)), dlrm.pick(ids, slice(HELD_OUT, None))
    tables = {name: dlrm.FEATURES[name][0] for name in ids}
    collection = Collection(
        tables={table: Table(sizes[table], WIDTH) for table in tables.values()},
        features={name: Feature(table) for name, table in tables.items()},
        optimizer=jgo.tables.rowwise_adagrad(0.2),
    )
    counts = np.bincount(seen[ITEM][:, 0], minlength=sizes[ITEM])
    layers, state = train(collection, seen, counts, steps)

    @jax.jit
    def retrieve(layers, state, batch):
        queries = query_tower(layers, collection.lookup(state, batch))
        return collection.nearest(state, ITEM, queries, max(RANKS))[1]

    found = {
        "most popular": np.argsort(-counts)[None],
        "float32 rows": retrieve(layers, state, held_out),
        "8-bit rows": retrieve(layers, collection.quantize(state), held_out),
    }
    scores = {name: recalls(np.asarray(best), held_out[ITEM]) for name, best in found.items()}
    print(f"Recall of {HELD_OUT:,} held-out flights, over all {sizes[ITEM]:,} flight numbers")
    for name, own in scores.items():
        print(f"{name:>12}:", ", ".join(f"{r:.1%} at {rank}" for rank, r in zip(RANKS, own)))
    return scores


if __name__ == "__main__":
    main()
