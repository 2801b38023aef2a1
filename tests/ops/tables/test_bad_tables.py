"""A collection's errors name the feature or the table, and give the remedy."""

import dataclasses

import jax
import numpy as np
import optax
import pytest

import jaxgpuops as jgo
from jaxgpuops import QuantizedRows
from jaxgpuops.tables import Bags, Collection, Feature, Table

TABLES, FEATURES = {"item": Table(9, 3)}, {name: Feature("item") for name in ("a", "b", "c")}
GOOD = Collection(TABLES, FEATURES, jgo.tables.adagrad(0.1), stripes=4)
IDS, ROWS = np.zeros((2, 4), np.int32), np.zeros((2, 3), np.float32)
BATCH, GRADIENTS = dict.fromkeys(FEATURES, IDS), dict.fromkeys(FEATURES, ROWS)


def state():
    return GOOD.from_arrays({"item": np.zeros((9, 3))})


def look_up(**changes):
    return lambda: GOOD.lookup(state(), BATCH | changes)


def update(gradients=GRADIENTS, **changes):
    return lambda: dataclasses.replace(GOOD, **changes).update(state(), BATCH, gradients)


def migrate(tables, **options):
    features = {"f": Feature(next(iter(tables)))}
    return lambda: Collection(tables, features, GOOD.optimizer).migrate(state(), GOOD, **options)


def reread(collection):
    return Collection.from_json(collection.to_json())


SCHEDULED = dataclasses.replace(GOOD, optimizer=jgo.tables.adagrad(lambda step: 0.1))
TWO = Collection({"x": Table(2, 3), "y": Table(2, 3)}, {"f": Feature("x")})
KEY = jax.random.key(0)


def initialised(init):
    return Collection({"item": Table(9, 3, init=init)}, FEATURES)


CALLS = {
    "table 'item': optimizer is a .*not fused": lambda: Collection(
        {"item": Table(9, 3, optimizer=optax.sgd(0.1))}, FEATURES
    ),
    "table 'item' has trainable='no'": lambda: Collection(
        {"item": Table(9, 3, trainable="no")}, FEATURES
    ),
    "table 'item' has an init that is a ndarray.*from_arrays": lambda: initialised(ROWS),
    "table 'item': what init returned has shape .2, 3.": lambda: initialised(lambda *_: ROWS).init(
        KEY
    ),
    "adagrad: initial_accumulator=-1": lambda: jgo.tables.adagrad(0.1, initial_accumulator=-1),
    "skip=1. Pass one boolean": lambda: GOOD.update(state(), BATCH, GRADIENTS, skip=1),
    "skip=array.*Pass one boolean": lambda: GOOD.update(state(), BATCH, GRADIENTS, skip=IDS[0] > 0),
    "max_norm=0. Pass one number above 0": lambda: GOOD.update(
        state(), BATCH, GRADIENTS, max_norm=0
    ),
    "lookup: dtype=int32. Pass float32": lambda: GOOD.lookup(state(), BATCH, dtype="int32"),
    "to_arrays: names='a' is unknown.*'item'": lambda: GOOD.to_arrays(state(), ["a"]),
    "abstract_state: bits=2 is unknown": lambda: GOOD.abstract_state(bits=2),
    "'item' is .9, 3., and would become .8, 3.": migrate({"item": Table(8, 3)}),
    "'item' is .9, 3., and would become .9, 4.": migrate({"item": Table(9, 4)}),
    "rows of 'item' would be dropped. Pass renamed": migrate({"film": Table(9, 3)}, key=KEY),
    "renamed has .'film'., but the old": migrate(TABLES, renamed={"film": "item"}),
    "tables .'item'. have new rows, and key=None": migrate({"item": Table(10, 3)}),
    "both 'x' and 'y' would become 'x'": lambda: TWO.migrate({}, TWO, renamed={"y": "x"}),
    "old_collection is a str.*from_json": lambda: GOOD.migrate(state(), GOOD.to_json()),
    "migrate: state has the moments .*but sgd keeps": lambda: GOOD.migrate(
        state(), dataclasses.replace(GOOD, optimizer=None)
    ),
    "migrate: tables .'item'. are quantised": lambda: GOOD.migrate(GOOD.quantize(state()), GOOD),
    "'item' is adagrad's, and cannot be read as adam's.*migrate": lambda: Collection.from_json(
        GOOD.to_json(), jgo.tables.adam(0.1)
    ),
    "'item' is adagrad's, and cannot be read as sgd's": lambda: Collection.from_json(
        GOOD.to_json(), {"item": jgo.tables.sgd(0.1)}
    ),
    "the text is no description.*to_json": lambda: Collection.from_json('{"format": 1}'),
    "description has format 2.*Upgrade": lambda: Collection.from_json('{"format": 2}'),
    "was a schedule.*from_json again": lambda: reread(SCHEDULED).update(state(), BATCH, GRADIENTS),
    "had its own init": lambda: reread(initialised(jax.nn.initializers.zeros)).init(KEY),
    "feature 'f': table='user' is unknown.*'item'": lambda: Collection(
        TABLES, {"f": Feature("user")}
    ),
    "feature 'f': combiner='max'.*'sqrtn'": lambda: Collection(
        TABLES, {"f": Feature("item", "max")}
    ),
    "feature 'f': ignore_index=0.5": lambda: Collection(TABLES, {"f": Feature("item", None, 0.5)}),
    "table 'item' has rows=1000000.0. Pass an integer": lambda: Collection(
        {"item": Table(1e6, 3)}, FEATURES
    ),
    "table 'item' has dtype int8.*quantize": lambda: Collection(
        {"item": Table(9, 3, "int8")}, FEATURES
    ),
    "tables maps 'item' to .9, 3..*Table": lambda: Collection({"item": (9, 3)}, FEATURES),
    "optimizer is a .*optax are not fused": lambda: Collection(TABLES, FEATURES, optax.sgd(0.1)),
    "rowwise_adam: b2=1. Pass": lambda: jgo.tables.rowwise_adam(0.1, b2=1),
    "sgd: learning_rate=-0.1.*schedule": lambda: jgo.tables.sgd(-0.1),
    "table 'item': the array has shape .2, 3.. Pass shape .9, 3.": lambda: GOOD.from_arrays(
        {"item": ROWS}
    ),
    "batch has .'d'., but there is no such feature": look_up(d=IDS),
    "batch lacks .'b', 'c'.": lambda: GOOD.lookup(state(), {"a": IDS}),
    "feature 'b': indices has dtype float32. Cast": look_up(b=ROWS),
    "feature 'b': weights has shape .2, 3.": look_up(b=Bags(IDS, weights=ROWS)),
    "feature 'b': got both lengths and offsets": look_up(b=Bags(IDS[0], [2, 2], [0, 2, 4])),
    "feature 'c': the ids have shape .2, 4..*flat": look_up(c=Bags(IDS, [2, 2])),
    "feature 'c': the gradient has shape .3, 2.": update(GRADIENTS | {"c": ROWS.T}),
    "gradients lacks .'a', 'b', 'c'.": update({}),
    "optimizer=None. Give": update(optimizer=None),
    "tables .'item'., but rowwise_adagrad keeps": update(optimizer=jgo.tables.rowwise_adagrad(0.1)),
    "no buffer .* for tables .'item'.": update(tables={"item": Table(10, 3)}),
    "state has format 2.*Upgrade": lambda: GOOD.to_arrays({"step": 0, "buffers": {"v2_x": {}}}),
    "state is not a collection's": lambda: GOOD.lookup(ROWS, BATCH),
    "tables .'item'. are quantised": lambda: GOOD.update(GOOD.quantize(state()), BATCH, GRADIENTS),
    "tables .'item'. have the odd width 3": lambda: GOOD.quantize(state(), 4),
    "quantize: bits=2 is unknown": lambda: QuantizedRows.quantize(ROWS, 2),
    "quantize: table has shape .2, 3..*even": lambda: QuantizedRows.quantize(ROWS, 4),
    "from_bytes: data is float32. Pass a uint8": lambda: QuantizedRows.from_bytes(ROWS, 8),
    "from_bytes: data has shape .2, 4..*8 bytes": lambda: QuantizedRows.from_bytes(
        np.uint8(IDS), 8
    ),
}


@pytest.mark.parametrize("message", CALLS)
def test_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        CALLS[message]()


def test_a_mesh_that_does_not_divide_the_stripes():
    mesh = jax.sharding.AbstractMesh((5,), ("x",), (jax.sharding.AxisType.Auto,))
    with jax.sharding.use_abstract_mesh(mesh), pytest.raises(ValueError, match="5 devices cannot"):
        jax.eval_shape(GOOD.init, jax.random.key(0))
