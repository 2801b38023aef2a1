"""Retrieves a flight's number from its route, hour and plane, with two towers on a collection.

The query tower is an MLP over embeddings, and the item tower is a table with a row for each flight
number. Training compares a query with the items of its batch, and with random negatives that the
whole batch shares. The data is that of `dlrm.py`.

The run meets what a table meets in production. One batch has a bad id. Halfway, the item table
grows, and the flight numbers that appeared late in the year then join the catalogue one after
another. At the end a serialised export searches all the items, in 8-bit rows.

python -m examples.two_tower
"""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxgpuops as jgo
from examples import dlrm
from jaxgpuops.tables import Collection, Feature, Table

WIDTH, HIDDEN, BATCH, NEGATIVES, HELD_OUT = 32, 128, 512, 200, 4096
QUERY, ITEM = ("origin", "destination", "hour", "plane"), "flight"
RANKS = (1, 10, 100)
EARLY_SHARE = 0.97  # of the flights, whose numbers are in the catalogue from the start


def query_tower(layers, pooled):
    x = jnp.concatenate([pooled[name] for name in QUERY], 1)
    return jgo.relu(x @ layers[0]) @ layers[1]


@jax.jit(static_argnums=(0, 1), donate_argnums=2)
def step(collection, optimiser, model, batch, log_draws):
    """Returns the model after one step, and the loss."""

    def loss(layers, pooled):
        # A popular item is a negative more often, which the bias makes up for.
        items = jnp.concatenate([pooled[ITEM], pooled["negatives"]])
        queries, own = query_tower(layers, pooled), jnp.arange(BATCH)
        return jgo.linear_cross_entropy(queries, items.T, own, bias=-log_draws, reduction="mean")

    layers, moments, state = model
    value, gradients = jax.value_and_grad(loss, (0, 1))(layers, collection.lookup(state, batch))
    # The tables never take a NaN. With `skip`, a bad batch does not count as a step either.
    state = collection.update(state, batch, gradients[1], skip=~jnp.isfinite(value))
    updates, moments = optimiser.update(gradients[0], moments, layers)
    return (optax.apply_updates(layers, updates), moments, state), value


def draw(rng, flights, counts):
    """Returns a batch of the first `len(counts)` items, and the log of how often each is drawn.

    `flights` are sorted by item, and `counts` has the number of flights of each item.
    """
    batch = dlrm.pick(flights, rng.integers(0, counts.sum(), BATCH))
    batch["negatives"] = rng.integers(0, len(counts), NEGATIVES, np.int32)
    shares = counts[np.append(batch[ITEM], batch["negatives"])] / counts.sum()
    return batch, np.log(BATCH * shares + NEGATIVES / len(counts), dtype=np.float32)


def grow(collection, state, rows):
    """Returns a collection with a longer item table, and its state."""
    table = dataclasses.replace(collection.tables[ITEM], rows=rows)
    grown = dataclasses.replace(collection, tables={**collection.tables, ITEM: table})
    return grown, grown.migrate(state, collection, key=jax.random.key(1))


def retriever(collection):
    """Returns the function that finds the best items for a batch of queries."""
    serving = dataclasses.replace(collection, features={k: collection.features[k] for k in QUERY})

    @jax.jit
    def retrieve(layers, state, batch):
        queries = query_tower(layers, serving.lookup(state, batch))
        return serving.nearest(state, ITEM, queries, max(RANKS))[1]

    return retrieve


def serialised(collection, layers):
    """Returns the bytes of a retriever over 8-bit rows, for batches of any size."""
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 1"), np.int32)
    arguments = layers, collection.abstract_state(bits=8), dict.fromkeys(QUERY, ids)
    with jgo.use_implementation("xla"):  # a kernel needs concrete sizes
        return jax.export.export(retriever(collection))(*arguments).serialize()


def recalls(found, wanted):
    """For each rank, the share of the queries whose item is found within it."""
    return [float((found[:, :rank] == wanted).any(1).mean()) for rank in RANKS]


def main(steps=1500):
    (ids, _, _), sizes = dlrm.load()
    ids = {name: ids[name] for name in (*QUERY, ITEM)}
    held_out, seen = dlrm.pick(ids, slice(HELD_OUT)), dlrm.pick(ids, slice(HELD_OUT, None))
    seen = dlrm.pick(seen, np.argsort(seen[ITEM][:, 0], kind="stable"))
    counts = np.bincount(seen[ITEM][:, 0], minlength=sizes[ITEM])
    early = int(np.quantile(seen[ITEM], EARLY_SHARE))  # ids are numbered as they first appear
    tables = {name: dlrm.FEATURES[name][0] for name in ids} | {"negatives": ITEM}
    collection = Collection(
        tables={k: Table(early if k == ITEM else sizes[k], WIDTH) for k in tables.values()},
        features={name: Feature(table) for name, table in tables.items()},
        optimizer=jgo.tables.rowwise_adagrad(0.2),
    )
    rng, shapes = np.random.default_rng(0), [(len(QUERY) * WIDTH, HIDDEN), (HIDDEN, WIDTH)]
    layers = [jnp.float32(rng.normal(0, shape[0] ** -0.5, shape)) for shape in shapes]
    adam = optax.adam(optax.cosine_decay_schedule(1e-2, steps))
    optimiser = optax.apply_if_finite(adam, max_consecutive_errors=10)
    model = layers, optimiser.init(layers), collection.init(jax.random.key(0))

    poisoned, half, history = steps // 4, steps // 2, []
    for number in range(steps):
        if number == half:
            collection, state = grow(collection, model[2], sizes[ITEM])
            model = *model[:2], state
        catalogue = int(np.interp(number, [half, 0.8 * steps], [early, sizes[ITEM]]))
        batch, log_draws = draw(rng, seen, counts[:catalogue])
        if number == poisoned:
            batch[ITEM][0] = early  # one past the table's end
        model, value = step(collection, optimiser, model, batch, log_draws)
        history.append(value)
    layers, _, state = model

    history, window = np.array(history), min(10, steps // 10)
    losses = {
        "before the bad batch": history[poisoned - window : poisoned].mean(),
        "in the bad batch": history[poisoned],
        "after the bad batch": history[poisoned + 1 :][:window].mean(),
        "before growing": history[half - window : half].mean(),
        "after growing": history[half : half + window].mean(),
        "at the end": history[-window:].mean(),
    }
    print(f"The tables took {state['step']} of {steps} steps.")
    print(f"The item table grew from {early:,} to {sizes[ITEM]:,} rows. Loss over {window} steps:")
    for name, loss in losses.items():
        print(f"{name:>20}: {loss:.3f}")

    served = jax.export.deserialize(serialised(collection, layers))
    queries = {name: held_out[name] for name in QUERY}
    found = {
        "most popular": np.argsort(-counts)[None],
        "float32 rows": retriever(collection)(layers, state, queries),
        "8-bit export": served.call(layers, collection.quantize(state), queries),
    }
    scores = {name: recalls(np.asarray(best), held_out[ITEM]) for name, best in found.items()}
    print(f"Recall of {HELD_OUT:,} held-out flights, over all {sizes[ITEM]:,} flight numbers")
    for name, own in scores.items():
        print(f"{name:>20}:", ", ".join(f"{r:.1%} at {rank}" for rank, r in zip(RANKS, own)))
    return losses, scores


if __name__ == "__main__":
    main()
