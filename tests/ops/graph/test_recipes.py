"""The code for graphs in the manual, against the equations that it stands for."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from tests import graph_oracles as oracles
from tests.ops.graph.test_graphs import normal
from tests.support import ROOT, assert_right

SENDERS, RECEIVERS = np.random.default_rng(0).integers(0, 5, (2, 16))
GRAPH_ENDS = SENDERS, RECEIVERS, 5


def defined_by(page, word):
    """Runs those of a page's blocks of code that hold a word, and returns what they define."""
    scope = dict(jax=jax, jnp=jnp, jgo=jgo)
    for block in re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL):
        if word in block:
            exec(block, scope)
    return scope


def attend(scores, messages):
    weights = oracles.segments("softmax", scores, RECEIVERS, 5)
    return oracles.segments("sum", weights[..., None] * messages, RECEIVERS, 5)


def gat_conv(of_receivers, of_senders, of_edges, values):
    totals = of_receivers[RECEIVERS] + of_senders[SENDERS] + of_edges
    return attend(jax.nn.leaky_relu(totals, 0.2), values[SENDERS])


def transformer_conv(queries, keys, values, edges):
    scores = (queries[RECEIVERS] * (keys[SENDERS] + edges)).sum(-1) / np.sqrt(queries.shape[-1])
    return attend(scores, values[SENDERS] + edges)


@pytest.mark.parametrize(
    "oracle, shapes",
    [
        (gat_conv, [(5, 2), (5, 2), (16, 2), (5, 2, 3)]),
        (transformer_conv, [(5, 2, 3)] * 3 + [(16, 2, 3)]),
    ],
    ids=["GATConv", "TransformerConv"],
)
def test_edge_features(oracle, shapes):
    ours = defined_by("docs/migration.md", oracle.__name__)[oracle.__name__]
    graph = jgo.graph.Graph.from_edges(*GRAPH_ENDS)
    arrays = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert_right(lambda *arrays: ours(graph, *arrays), oracle, *arrays, slack=30)


def test_the_page_on_graphs():
    scope = defined_by("docs/graphs.md", "(3, 8)")
    counts = np.bincount(scope["receivers"][:4], scope["is_kept"][:4], 3)
    np.testing.assert_array_equal(scope["degrees"], counts)
    np.testing.assert_array_equal(scope["means"][:, 0], counts > 0)
