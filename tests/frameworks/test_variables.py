"""Every op takes a variable of Keras or of NNX where it takes an array."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxgpuops as jgo
from jaxgpuops._checks.comparing import assert_close
from tests.frameworks.layers import normal

pytestmark = pytest.mark.no_device

X, P, W, IDS = normal(6, 4), normal(6, 4, seed=1), normal(6), np.int32([0, 0, 1, 1, 1, 2])


@pytest.fixture(params=["keras", "nnx"])
def variable(request):
    if request.param == "nnx":
        return lambda value: nnx.Param(jnp.asarray(value), tags=["unhashable"])
    keras = request.getfixturevalue("keras")
    return lambda value: keras.Variable(value, dtype=value.dtype.name)


def graph(v):
    return jgo.graph.Graph.from_edges(v(IDS[::-1]), v(IDS), 6)


def trained(v):
    tables = jgo.tables
    features = {"f": tables.Feature("t")}
    collection = tables.Collection({"t": tables.Table(6, 4)}, features, tables.sgd(0.1))
    batch = {"f": tables.Bags(v(IDS), v(np.int32([2, 4])), weights=v(W))}
    state = jax.tree.map(v, collection.from_arrays({"t": v(X)}))
    after = collection.update(state, batch, {"f": v(P[:2])}, max_norm=v(W[0] ** 2))
    return collection.lookup(state, batch), after


# One call for each way that arguments take into the package. `v` makes a variable, or nothing.
CALLS = {
    "rms_norm": lambda v: jgo.rms_norm(v(X), v(P[0]), bias=v(P[1]), residual=v(P)),
    "relu": lambda v: jgo.relu(v(X)),
    "embedding_bag": lambda v: jgo.embedding_bag(v(X), v(IDS), segment_ids=v(IDS), num_segments=3),
    "segment_sum": lambda v: jgo.segment_sum(v(X), lengths=v(np.int32([2, 4])), weights=v(W)),
    "quantize": lambda v: jgo.QuantizedRows.quantize(v(X)),
    "aggregate": lambda v: jgo.graph.aggregate(graph(v), v(X)),
    "sample": lambda v: jgo.sample(jax.random.key(0), v(X), temperature=v(W[0] ** 2)),
    "farthest_points": lambda v: jgo.farthest_points(v(X), 2),
    "cross_entropy": lambda v: jgo.linear_cross_entropy(
        v(X), v(P.T), v(IDS), reduction="sum", z_loss=v(W[0] ** 2)
    ),
    "token_loss": lambda v: jgo.linear_token_loss(
        lambda stats, w: w * stats.log_prob, v(X), v(P.T), v(IDS), v(W), reduction="sum"
    ),
    "kl_divergence": lambda v: jgo.linear_kl_divergence(
        v(X), v(P.T), v(P), v(X.T), reduction="sum", temperature=v(W[0] ** 2)
    ),
    "adagrad": lambda v: jgo.sparse.adagrad(
        v(X), v(W**2), rows := jgo.sparse.select(v(X), v(IDS)), rows.values, v(W[0])
    ),
    "collection": trained,
}


@pytest.mark.parametrize("name", CALLS)
def test_a_variable_stands_for_its_array(variable, name):
    """The variables hold tracers, as in a training step, so that NumPy cannot read them."""

    def program(make):
        return jax.make_jaxpr(lambda: CALLS[name](lambda value: make(jax.device_put(value))))()

    assert str(program(variable)) == str(program(lambda array: array))


def test_traced_ids_in_a_variable_need_their_count(variable):
    with pytest.raises(ValueError, match="Pass num_segments"):
        jax.eval_shape(lambda ids: jgo.segment_sum(X, variable(ids)), IDS)


def test_a_variable_is_read_at_each_call(variable):
    scale, epsilon = variable(P[0]), variable(np.float32(1))
    jgo.rms_norm(X, scale, epsilon=epsilon)
    for target, value in ((scale, P[1]), (epsilon, np.float32(4))):
        (target.set_value if isinstance(target, nnx.Variable) else target.assign)(jnp.array(value))
    expected = X / np.sqrt((X**2).mean(1, keepdims=True) + 4) * P[1]
    assert_close(jgo.rms_norm(X, scale, epsilon=epsilon), expected)


def test_an_error_names_the_bad_argument_and_not_the_variable(variable):
    with pytest.raises(TypeError, match="bias is a str"):
        jgo.rms_norm(X, variable(P[0]), "zeros")


def test_a_symbolic_keras_tensor_gets_kerass_remedy(keras):
    with pytest.raises(ValueError, match="KerasTensor cannot be used as input to a JAX function"):
        jgo.relu(keras.Input((4,)))
