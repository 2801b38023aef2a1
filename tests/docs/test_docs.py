"""The docs' code runs, their generated parts are current, and the notebooks run."""

import doctest
import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import nbclient
import nbformat
import numpy as np
import optax
import pytest
from PIL import Image

import jaxgpuops as jgo
from benchmarks.report import picture
from docs import build
from jaxgpuops._checks.comparing import assert_close
from tests import graph_oracles, lattice_oracles, oracles, scan_oracles, selection_oracles
from tests.cases import norms
from tests.ops.embeddings.test_quantized_rows import packed_by_numpy
from tests.support import HAS_TRITON, NEEDS_TRITON, ROOT

MODULES = dict(jax=jax, jnp=jnp, jgo=jgo, jraph=jraph, nn=nn, optax=optax)


def test_docstring_examples():
    runner = doctest.DocTestRunner()
    for _, members in build.documented():
        for name, member in members.items():
            runner.run(
                doctest.DocTestParser().get_doctest(member.__doc__, dict(MODULES), name, None, 0)
            )
    assert runner.failures == 0 and runner.tries > 30


def test_generated_pages_are_current():
    for file, text in build.pages().items():
        assert (ROOT / "docs" / file).read_text() == text, f"{file}: run python -m docs.build"
    with Image.open(build.PICTURE) as image:
        assert image.info["Description"] == picture.description(), "run python -m docs.build"


def test_links_between_pages_lead_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]

    broken = []
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def test_the_guide_names_the_ops_that_no_gpu_has_timed():
    gpu_rows = (ROOT / "docs/rows.md").read_text().partition("\n## CPU")[0]
    rows = re.findall(r"^\| ([\w.]+)[^|]* \| (not measured)?", gpu_rows, re.MULTILINE)
    timed = {name for name, is_missing in rows if not is_missing}
    public = {
        f"{module.__name__}.{name}".removeprefix("jaxgpuops.")
        for module, members in build.documented()
        for name in members
    }
    untimed = ({name for name, _ in rows} - timed) & public
    section = (ROOT / "docs/choosing.md").read_text().partition("## What has never been timed")[2]
    assert set(re.findall(r"`(.*?)`", section)) == untimed


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/graphs.md",
        "docs/norms.md",
        "docs/scans.md",
        "docs/selection.md",
        "docs/tables.md",
        "docs/tuning.md",
        "docs/extending.md",
    ],
)
def test_code_blocks_run(page):
    exec(re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)[-1], {})


rng = np.random.default_rng(0)
x, ids, indices = (
    rng.standard_normal((6, 4), np.float32),
    np.int32([0, 0, 1, 1, 1, 2]),
    np.int32([5, 0, 5, 2, 1, 3]),
)
VALUES = dict(
    x=x,
    ids=ids,
    indices=indices,
    p=rng.random((6, 4), np.float32),
    w=rng.random(6, np.float32),
    image=rng.standard_normal((2, 4, 6, 4), np.float32),
    where=rng.integers(0, 6, (6, 4), np.int32),
    lengths=np.int32([2, 3, 1]),
    offsets=np.int32([0, 2, 5, 6]),
    frames=rng.standard_normal((2, 6, 4), np.float32),
    cells=rng.standard_normal((2, 6, 4, 4), np.float32),
    spoken=np.int32([[1, 3, 3], [2, 1, 0]]),
    counts=np.int32([3, 2]),
)
MIGRATIONS = re.findall(
    r"^\| `([^|]*?)` \| `([^|]*?)` \|[^|]*\|$",
    (ROOT / "docs/migration.md").read_text(),
    re.MULTILINE,
)


def by_definition(theirs):
    """What PyTorch's and Caffe2's docs say that a call gives."""
    image, p, w, where = (VALUES[name] for name in ("image", "p", "w", "where"))
    frames, cells, spoken, counts = map(VALUES.get, ("frames", "cells", "spoken", "counts"))
    if match := re.search(r"(Weighted)?(Sum|Mean|Max|LogSumExp|LogMeanExp)$", theirs):
        rows = x[indices] if theirs.startswith("Sparse") else x
        return oracles.segments(match[2].lower(), rows * w[:, None] if match[1] else rows, ids, 3)
    step = x / np.sqrt(w + (x**2).mean(1))[:, None] * np.isin(np.arange(6), indices)[:, None]
    answers = {
        "ctc_loss": lambda: (
            lattice_oracles.ctc_loss(frames, spoken, None, counts) / counts
        ).mean(),
        "rnnt_loss": lambda: lattice_oracles.transducer_loss(cells, spoken, None, counts).mean(),
        "forced_align": lambda: lattice_oracles.ctc_align(frames[:1], spoken[:1])[0],
        "NearestNeighbors": lambda: selection_oracles.nearest(p, x, 2),
        "knn(": lambda: selection_oracles.nearest(p, x, 2)[1],
        "fps(": lambda: selection_oracles.farthest_points(x, 3),
        'aggr="mean"': lambda: graph_oracles.aggregate("mean", x, w, indices, ids, 6),
        'aggr="std"': lambda: graph_oracles.aggregate("std", x, None, indices, ids, 6),
        "GATConv": lambda: graph_oracles.additive_attention(
            x[:, :2], p[:, :2], x.reshape(6, 2, 2), None, indices, ids
        ),
        "GATv2Conv": lambda: graph_oracles.gatv2_attention(
            x[:, None], p[:, None], x[:1], indices, ids
        ),
        "TransformerConv": lambda: graph_oracles.attention(
            x[:, None], p[:, None], x[:, None], None, indices, ids
        ),
        "Fused8Bit": lambda: oracles.segments("sum", packed_by_numpy(x, 8)[1][indices], ids, 3),
        "max_pool2d": lambda: oracles.pool(
            "max", image, [oracles.windows(n, 2, 2) for n in (6, 4)], True
        ),
        "adaptive": lambda: image.mean((2, 3), keepdims=True),
        "max_unpool1d": lambda: oracles.unpool(x.T[None], where.T[None], 8)[0].T,
        "with_logits": lambda: (p[0] * optax.sigmoid_binary_cross_entropy(x, p)).mean(),
        "cross_entropy": lambda: oracles.cross_entropy(x, ids, None, p[0], "mean"),
        "divisor_override": lambda: image.reshape(2, 4, 3, 2, 2, 2).sum((3, 5)) / 3,
        "group_norm": lambda: norms.group_norm(image, 2, p[0], p[1], "channels_first"),
        "rms_norm": lambda: norms.rms_norm(x, p[0], epsilon=1e-5),
        "glu": lambda: x[:, :2] * jax.nn.sigmoid(x[:, 2:]),
        "gelu": lambda: jax.nn.gelu(x, approximate=False),
        "padding_idx": lambda: oracles.bag(
            "mean", x, where.ravel(), np.arange(24) // 4, 6, None, 0
        ),
        "per_sample": lambda: oracles.bag("sum", x, indices, ids, 3, w),
        'mode="max"': lambda: oracles.bag("max", x, indices, ids, 3),
        "sparse=True": lambda: (
            [0, 1, 2, 3, 5, 6],
            np.vstack([x[[0, 1, 2, 3, 5]], 0 * x[0]]),
            [4, 0, 4, 2, 1, 3],
        ),
        "Adagrad": lambda: (x - 0.1 * step, w + (x**2).mean(1) * np.isin(np.arange(6), indices)),
    }
    answers |= scan_oracles.of_other_libraries(x, p, w)
    return next(answer for key, answer in answers.items() if key in theirs)()


@pytest.mark.parametrize("theirs, ours", MIGRATIONS, ids=[theirs for theirs, _ in MIGRATIONS])
def test_migration_table(theirs, ours):
    scope = MODULES | VALUES | {"rows": jgo.sparse.select(x, indices)}
    scope["graph"] = jgo.graph.Graph.from_edges(indices, ids, 6)
    expected = eval(theirs, scope) if theirs.split(".")[0] in MODULES else by_definition(theirs)
    expected = [np.asarray(part) for part in expected] if isinstance(expected, tuple) else expected
    assert_close(eval(ours, scope), expected)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, monkeypatch):
    if "own_op" in path.stem and not HAS_TRITON:
        pytest.skip(NEEDS_TRITON)
    notebook = nbformat.read(path, 4)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    nbclient.execute(notebook, cwd=path.parent, timeout=300)
    assert "image/png" in json.dumps(notebook.cells)
