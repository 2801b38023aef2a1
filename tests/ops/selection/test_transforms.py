"""Selection as a model uses it: on a 2-D mesh, under vmap, differentiated twice, and misused."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgpuops as jgo
from jaxgpuops._checks import properties
from jaxgpuops._checks.comparing import assert_close, with_gradients
from jaxgpuops.tables import Collection, Feature, Table
from tests import selection_oracles as oracles
from tests.ops.selection.support import call
from tests.support import needs_devices, on_both_backends, on_kernels, run, some

rng = np.random.default_rng(0)
TIED, KEY = rng.integers(-3, 3, (4, 22)).astype(np.float32), np.uint32([0, 1])
POINTS = rng.integers(-2, 3, (2, 14, 3)).astype(np.float32)
BOTH = P("data", "model")
# Each is a function, its arguments, and how they are split.
SPLIT = {
    "sample, top_p": (partial(jgo.sample, KEY, top_p=0.7), [TIED], [BOTH]),
    "nearest": (
        lambda q, p, mask: jgo.nearest(q, p, 9, mask=mask),
        [POINTS[:, :3], POINTS, POINTS[..., 0] > -1],
        [P("data"), BOTH, BOTH],
    ),
    "segment_top_k": (
        lambda x, ids: jgo.segment_top_k(x, 3, ids, 3),
        [np.float32([1, 5, 5, 0, 5, -np.inf, 2, 5]), np.int32([0, 0, 1, 0, 0, 2, 1, 0])],
        [P(("data", "model"))] * 2,
    ),
    "top_k": (partial(jgo.top_k, k=13), [TIED], [BOTH]),
    "sample, top_k": (partial(jgo.sample, KEY, top_k=5, min_p=0.2), [TIED], [BOTH]),
}
WAYS = [(None, AxisType.Auto), (None, AxisType.Explicit), ("interpret", AxisType.Explicit)]


def mesh_of(axis_type):
    return jax.make_mesh((2, 2), ("data", "model"), (axis_type,) * 2)


@needs_devices
@pytest.mark.parametrize(
    "name, implementation, axis_type",
    some([(name, *way) for name in SPLIT for way in WAYS], 9, 3),
)
def test_a_split_over_devices_changes_no_result(name, implementation, axis_type):
    function, args, specs = SPLIT[name]
    expected = run(function, *args, implementation="xla")
    with jax.set_mesh(mesh_of(axis_type)):
        found = run(function, *map(jax.device_put, args, specs), implementation=implementation)
    assert_close(found, expected)


@needs_devices
@pytest.mark.parametrize("name", some(["top_k", "sample, top_p", "nearest"], 3))
def test_an_axis_that_the_devices_do_not_divide(name):
    function, args, _ = SPLIT[name]
    mesh = jax.make_mesh((4,), ("x",), (AxisType.Auto,))

    def split(*arrays):
        along = jax.NamedSharding(mesh, P(None, "x"))
        return function(*[jax.lax.with_sharding_constraint(a, along) for a in arrays])

    assert_close(run(split, *args), run(function, *args, implementation="xla"))


TABLES = {"before": Table(7, 12), "items": Table(41, 12), "last": Table(5, 12)}
COLLECTION = Collection(TABLES, {"f": Feature("items")}, stripes=12)
ROWS = {name: np.float32(rng.integers(-1, 2, (t.rows, 12))) for name, t in TABLES.items()}
QUERIES = np.float32(rng.integers(-1, 2, (4, 12)))


@on_both_backends
def test_a_collection_finds_a_table_s_own_ids(implementation):
    state = COLLECTION.from_arrays(ROWS)

    def search(state, queries):
        return COLLECTION.nearest(state, "items", queries, 6)

    found = call(search, state, QUERIES, implementation=implementation)
    assert_close(found, oracles.nearest(QUERIES, ROWS["items"], 6, "dot"))


@needs_devices
@pytest.mark.parametrize("implementation, axis_type", some(WAYS, 3))
@pytest.mark.parametrize("table, bits", some([("items", None), ("last", 8)], 2))
def test_a_collection_on_a_mesh(table, bits, implementation, axis_type):
    """Ties between devices go to the lower id, and the table "last" has too few rows."""
    with jax.set_mesh(mesh_of(axis_type)), jgo.use_implementation(implementation):
        state = COLLECTION.from_arrays(ROWS)
        state = COLLECTION.quantize(state, bits) if bits else state
        rows = np.asarray(COLLECTION.to_arrays(state)[table])
        search = partial(COLLECTION.nearest, state, table, k=6, metric="l2")
        found = jax.jit(with_gradients(search))(jax.device_put(QUERIES, P("data")))
    assert_close(found[0], oracles.nearest(QUERIES, rows, 6))
    assert_close(found, run(lambda q: jgo.nearest(q, rows, 6), QUERIES, implementation="xla"))


@on_kernels
def test_codes_that_the_examples_of_a_vmap_share_get_one_gradient(implementation):
    """A vector quantiser's loss, and a Hessian-vector product of it."""
    inputs, codes = rng.standard_normal((3, 1, 2), np.float32), np.float32(POINTS[0, :5, :2])

    def curvature(least, codes):
        def loss(codes):
            return jnp.sin(jax.vmap(least, (0, None))(inputs, codes)).sum()

        return jax.jvp(jax.grad(loss), (codes,), (jnp.cos(codes),))

    def by_jnp(x, codes):
        return jax.lax.top_k(-jnp.square(x[:, None] - codes).sum(-1), 1)[0] * -1

    ours = partial(curvature, lambda x, codes: jgo.nearest(x, codes, 1)[0])
    assert_close(
        call(ours, codes, implementation=implementation), jax.jit(partial(curvature, by_jnp))(codes)
    )


def test_the_hessian_of_a_log_probability_is_that_of_the_kept_classes():
    logits = np.float32([0.3, -np.inf, 2, 1, -1])
    hessian = jax.jit(jax.hessian(lambda x: jgo.sample(KEY, x, temperature=2, top_k=3)[1]))(logits)
    p = np.exp(oracles.log_probs(logits, 2, top_k=3))
    assert_close(hessian, (np.outer(p, p) - np.diag(p)) / 4)


@on_kernels
@pytest.mark.parametrize("check", some(["forward_mode", "vmap", "second_derivatives"], 3))
def test_segment_top_k_under_transforms(check, implementation):
    function, args, _ = SPLIT["segment_top_k"]
    getattr(properties, check)(function, args, implementation)


@pytest.mark.parametrize(
    "name, values", dict(temperature=[1, -1.0], top_k=[2, 0], min_p=[0, np.nan]).items()
)
def test_a_traced_setting_out_of_range_spoils_its_own_row(name, values):
    token, log_prob = jgo.sample(KEY, TIED[:2, :4], **{name: jnp.array(values)})
    assert token[0] >= 0 and np.isfinite(log_prob[0])
    assert token[1] == -1 and np.isnan(log_prob[1])


def test_empty_inputs_give_empty_slots():
    def search(none):
        return [
            jgo.top_k(none[:, 0], 2),
            jgo.segment_top_k(none[:, 0], 2, lengths=np.int32([0])),
            jgo.nearest(np.ones((1, 3), np.float32), none, 2, metric="dot"),
        ], jgo.farthest_points(none, 2)

    (pairs, chosen), [gradient] = run(search, np.zeros((0, 3), np.float32))
    assert chosen.tolist() == [-1, -1] and gradient.shape == (0, 3)
    for scores, indices in pairs:
        assert scores.ravel().tolist() == [-np.inf] * 2 and indices.ravel().tolist() == [-1, -1]


CLOUD = POINTS[0]
REFUSED = {
    "top_k: k=0. Pass an integer from 1": lambda: jgo.top_k(TIED, 0),
    "top_k: k=2.0. Pass an integer": lambda: jgo.top_k(TIED, 2.0),
    "top_k: k=True. Pass an integer": lambda: jgo.top_k(TIED, True),
    "top_k: k=.* is traced.* static_argnames": lambda: jax.jit(jgo.top_k)(TIED, 2),
    "top_k: axis=2 does not fit": lambda: jgo.top_k(TIED, 2, axis=2),
    "segment_top_k: k=-1": lambda: jgo.segment_top_k(TIED[0], -1, lengths=np.int32([3])),
    "segment_top_k: data has shape .4, 22.": lambda: jgo.segment_top_k(TIED, 1, np.arange(4)),
    "nearest: queries has shape .3,.*query.None": lambda: jgo.nearest(CLOUD[0], CLOUD, 1),
    "nearest: metric='cos' .*'dot'": lambda: jgo.nearest(CLOUD, CLOUD, 1, metric="cos"),
    "nearest: mask has dtype float32": lambda: jgo.nearest(CLOUD, CLOUD, 1, mask=CLOUD[:, 0]),
    "nearest: mask has shape .3,.*14": lambda: jgo.nearest(CLOUD, CLOUD, 1, mask=CLOUD[0] > 0),
    "nearest: the batch axes .* broadcast": lambda: jgo.nearest(np.ones((3, 1, 3)), POINTS, 1),
    "farthest_points: count=0": lambda: jgo.farthest_points(CLOUD, 0),
    "farthest_points: start=14. .* 0 to 13": lambda: jgo.farthest_points(CLOUD, 2, start=14),
    "sample: temperature=-1 is out": lambda: jgo.sample(KEY, TIED, temperature=-1),
    "sample: top_k=0. Pass": lambda: jgo.sample(KEY, TIED, top_k=0),
    "sample: top_k has dtype float32": lambda: jgo.sample(KEY, TIED, top_k=jnp.ones(4)),
    "sample: top_p=0 is out .* above 0": lambda: jgo.sample(KEY, TIED, top_p=0),
    "sample: min_p=nan is out": lambda: jgo.sample(KEY, TIED, min_p=float("nan")),
    "sample: top_p has shape .3,.": lambda: jgo.sample(KEY, TIED, top_p=np.ones(3)),
    "sample: key is float32.* jax.random.key": lambda: jgo.sample(TIED, KEY),
    "Collection.nearest: table='f' .*'items'": lambda: COLLECTION.nearest({}, "f", QUERIES, 1),
    "Collection.nearest: queries .* 12": lambda: COLLECTION.nearest({}, "items", CLOUD, 1),
}


@pytest.mark.no_device
@pytest.mark.parametrize("message", REFUSED)
def test_refused(message):
    with pytest.raises((ValueError, TypeError), match=message):
        REFUSED[message]()
