"""The timings through each interface: which programs run, and what the report makes of them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import campaign, interfaces, store
from benchmarks.harness import recipes
from benchmarks.random_cases import cases_of
from benchmarks.report import cells, stored
from benchmarks.workloads import Floats, Ids, Workload

pytestmark = pytest.mark.no_device


@pytest.mark.parametrize(
    "interface, floats",
    [("eager", None), ("jit", 15 + 3 + 15), ("grad", 2 * 33), ("vmap", 4 * 15 + 3 + 4 * 15)],
)
def test_every_contender_goes_through_the_interface(interface, floats, monkeypatch):
    seen = set()

    def scaled(name):
        def function(x, scale, ids):
            seen.add((name, *[type(a).__name__ for a in (x, scale, ids)]))
            return x[ids] * scale

        return function

    inputs = Floats((5, 3), np.float32), Floats((3,), np.float32), Ids((5,), np.int32([0] * 5).copy)
    plain = {name: scaled(name) for name in ("jax", "left out")}
    monkeypatch.setattr(recipes, "build", lambda _: Workload("", "", scaled("ours"), plain, inputs))
    monkeypatch.setattr(jax, "clear_caches", lambda: None)  # other tests share them
    interfaces._prepared.cache_clear()
    row = interfaces.measure(["planted"], interface, {interface: ["jax"]}, for_cpu=True)
    assert list(row["times"]) == ["ours", "jax"]
    kinds = {tuple(kinds) for name, *kinds in seen if name == "jax"}
    assert (kinds == {(type(jnp.ones(1)).__name__,) * 3}) == (interface == "eager")
    ids = 20 if interface == "vmap" else 5
    assert row.get("array_bytes") == (floats and 4 * (floats + ids))


def test_every_op_has_both_sizes_and_meets_the_winner_of_its_random_case(tmp_path):
    times = {n: {"seconds": s} for n, s in {"ours": 1, "jax": 3, "jax, checkpoint": 2}.items()}
    store.write(tmp_path / "cpu-shapes.jsonl", dict(name="", group="gelu", times=times))
    argv = ["--only", "interfaces", "--resume-from", str(tmp_path), "--output", str(tmp_path)]
    tasks = campaign.Campaign(campaign._arguments(argv), {"kind": "cpu", "memory": 1e9}, 0).tasks
    for start in ("eager, small", "jit, large", "vmap, large"):
        ops = sorted(task.group for task in tasks if task.name.startswith(start))
        assert ops == sorted({case.op for case in cases_of(0)})
    gelu = {t.name.partition(":")[0]: t.job for t in tasks if t.group == "gelu"}
    assert {
        name: job["baselines"] for name, job in gelu.items() if job["baselines"] != ["jax"]
    } == {"grad, large": ["jax", "jax, checkpoint"]}
    for name, elements in {"jit, small": 2**12, "jit, large": 2**20}.items():
        size = np.prod(recipes.build(gelu[name]["recipe"]).inputs[0].shape)
        assert elements / 2 < size < 2 * elements
    assert not [t for t in tasks if t.group == "tables.sgd" and t.name.startswith("grad")]


def test_the_table_has_the_median_and_names_the_worst_op():
    def row(op, ours, temporary=0, **more):
        seconds = {"ours": ours, "jax": 4, "custom_vjp": 2}
        times = {n: dict(seconds=s, temporary_bytes=0) for n, s in seconds.items()}
        times["ours"]["temporary_bytes"] = temporary
        found = dict(name=f"grad, large: {op}", group=op, times=times, array_bytes=1)
        return stored.with_library(found | more)

    rows = [row("a", 1, 3), row("b", 8), row("c", 2), row("d", 99, failure="crashed")]
    assert cells.interfaces(rows).splitlines()[2] == (
        "| grad, large | 4 | 1 | 2.00x, worst 0.50x `b` | 1.00x, worst 0.25x `b` "
        "| 1.00x, worst 0.25x `a` |"
    )
