"""The benchmark's contenders, its stopwatch, its count of bytes, and what it reports."""

import importlib.util
import re
import shutil
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from benchmarks import (
    digests,
    listing,
    offline,
    plot,
    programs,
    ratios,
    report,
    static,
    store,
    symptoms,
)
from benchmarks.draws import draws
from benchmarks.workloads import Floats, activations, at_scale, softmaxes, workloads
from benchmarks.workloads.scales import TINY
from benchmarks.workloads.spec import WHOLE_STEPS
from jaxgpuops._checks import compiling
from tests.support import needs_compiler, needs_devices, some

HAS_TOKAMAX = importlib.util.find_spec("tokamax") is not None
QUICK_COMPILE = {"xla_backend_optimization_level": 0}


def tiny_inputs(workload):
    """In float32 whatever the workload's dtype, so that errors are small and nothing ties."""
    rng = np.random.default_rng(0)

    def make(spec):
        if not isinstance(spec, Floats):
            return spec.make()
        if spec.scale is None:
            return np.float32(rng.uniform(0.05, 0.95, spec.shape))
        return np.float32(spec.scale * rng.standard_normal(spec.shape))

    return [make(spec) for spec in programs.specs(workload)]


def run_quickly(function, arrays):
    return jax.device_get(jax.jit(function).lower(*arrays).compile(QUICK_COMPILE)(*arrays))


def what_it_runs(workload):
    """The same for workloads that differ only in dtype, skew or size, odd sides apart."""
    name = re.sub(
        r"b?f(16|32)|\[.*?\]|into \d+|, (uniform|zipf|one hot id|power law)", "", workload.name
    )
    return name, len(workload.stock), *[[n % 2 for n in i.shape] for i in workload.inputs[:1]]


DISTINCT = {repr(what_it_runs(workload)): workload for workload in at_scale(TINY)}.values()


def assert_every_contender_is_right(workload):
    arrays = tiny_inputs(workload)
    contenders = {"ours": workload.ours} | {
        name: function
        for name, function in workload.stock.items()
        if HAS_TOKAMAX or name not in workload.optional
    }

    def all_of_them(*arrays):
        return {name: programs.both_passes(workload, f)(*arrays) for name, f in contenders.items()}

    with jax.default_device(jax.devices("cpu")[0]):
        results = run_quickly(all_of_them, arrays)
        with jax.enable_x64():
            wide = [a.astype(np.float64) if a.dtype == np.float32 else a for a in arrays]
            expected = run_quickly(programs.both_passes(workload, workload.right_answer), wide)
    for name, found in results.items():
        for i, (got, want) in enumerate(zip(found, expected, strict=True)):
            if workload.updates:  # a small step would hide behind the table's own values
                got, want = got - wide[i], want - wide[i]
            size = np.abs(want[np.isfinite(want)]).max()
            allowed = 1e-3 if workload.updates else 1e-5
            np.testing.assert_allclose(got, want, rtol=0, atol=allowed * size, err_msg=name)


@pytest.mark.parametrize("workload", DISTINCT, ids=lambda w: w.name)
def test_every_contender_gives_the_right_value_and_gradients(workload):
    assert_every_contender_is_right(workload)


@pytest.mark.parametrize("draw", some(draws(0), 12), ids=lambda d: f"{d.number} {d.op}")
def test_every_contender_of_a_draw_is_right(draw):
    assert_every_contender_is_right(draw.workload(times=1e-4, has_halves=False))


def ops_called_by(make_workloads, monkeypatch):
    """The public functions that the workloads of ours call, and all those that there are."""
    called, public = set(), set()

    def watched(function, name, *args, **options):
        called.add(name)
        return function(*args, **options)

    for module in (jgo, jgo.graph, jgo.primitives, jgo.sparse, jgo.tables):
        for name in set(module.__all__) - {"swish", "use_implementation"}:
            function, label = getattr(module, name), f"{module.__name__}.{name}"
            if callable(function) and name.islower():
                public.add(label)
                monkeypatch.setattr(module, name, partial(watched, function, label))
    jax.clear_caches()  # or a workload that another test has traced would call nothing
    for workload in make_workloads():
        if workload.group != WHOLE_STEPS:
            programs.result_types(workload)
    return called, public


@pytest.mark.parametrize(
    "make_workloads",
    [lambda: at_scale(TINY), lambda: [draw.workload() for draw in draws(0)]],
    ids=["a row", "a draw"],
)
def test_every_op_has(make_workloads, monkeypatch):
    called, public = ops_called_by(make_workloads, monkeypatch)
    assert len(public) > 70 and public - called == set()


def test_a_seed_repeats_its_draws_and_another_does_not():
    def names(seed, times=1):
        return [draw.workload(times).name.partition(" ")[2] for draw in draws(seed)[:20]]

    assert names(3) == names(3)
    assert not set(names(3)) & {*names(4), *names(3, times=10)}


@needs_compiler
def test_the_static_ranking_finds_an_idle_gpu():
    gelu = activations.activation("", "gelu", (2**24,), "f32")
    row = static.in_detail(gelu)
    assert (row["launches"], row["bytes"]) == (2, row["least_bytes"])
    row["compile_seconds"] = 0  # which depends on the machine
    idle = row | {"name": "idle", "kernels": [row["kernels"][0] | {"programs": 4}]}
    twice = row | {"name": "twice", "bytes": 2 * row["bytes"]}
    assert symptoms.ranked([row | {"name": "fine"}, twice, idle]) == [
        (33, "idle", "pointwise runs 4 programs"),
        (2, "twice", "2.0 times the least bytes"),
    ]


@needs_compiler
def test_the_static_ranking_finds_a_kernel_that_instructions_bound():
    def figures(shape):
        row = static.in_detail(softmaxes.rows_op("", "softmax", shape, "bf16"))
        return row, [kernel["instructions_per_byte"] for kernel in row["kernels"]]

    with jgo.extend.tuning({"rows.lanes": 32}):
        row, spread_out = figures((2**20, 21))
    assert "instructions a byte" in symptoms.ranked([row | {"name": ""}])[0][2]
    assert 1 < max(figures((2**20, 21))[1]) < symptoms.INSTRUCTIONS_PER_BYTE < min(spread_out)
    assert figures((64, 2**18))[1] == [None, None]  # these wait in a loop


@needs_compiler
def test_launches_with_arrays_of_the_same_sizes_are_told_apart():
    [draw] = [draw for draw in draws(1) if draw.op == "graph.edge_softmax"]
    workload = draw.workload()
    program = programs.lower(workload, workload.ours, offline.absent_gpus()[0]).compile()
    both = programs.both_passes(workload, workload.ours)
    launched = static.kernels(program, compiling.launches(both, *programs.types(workload)))
    assert all(size > 0 for _, size in launched)


def f32(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


ROW_BYTES = 4 * 256
TABLE, ROWS, IDS = f32(65536, 256), f32(1024, 256), jax.ShapeDtypeStruct((1024,), np.int32)


def rows_moved(function, *args, donated=()):
    """The bytes that the program for an H100 moves, in rows of the table."""
    device = jax.sharding.SingleDeviceSharding(offline.absent_gpus()[0])
    program = jax.jit(function, donate_argnums=donated, out_shardings=device).lower(*args).compile()
    launched = static.kernels(program, compiling.launches(function, *args))
    return sum(size for _, size in launched) / ROW_BYTES


def repeat(times, step, x):
    return jax.lax.fori_loop(0, times, lambda _, x: step(x), x)


def write_at(table, rows, ids):
    return jax.lax.dynamic_update_slice(table, rows, (ids[0], 0))


def step_on_distinct_rows(table, rows, ids):
    return jgo.sparse.sgd(table, jgo.sparse.select(table, ids), rows, 0.1)


@needs_compiler
@pytest.mark.parametrize(
    "function, donated, rows",
    [
        pytest.param(lambda t, r, i: jnp.sin(t), (), 2 * 65536, id="pointwise"),
        pytest.param(lambda t, r, i: t[i] * 2, (), 2 * 1024, id="gather"),
        pytest.param(lambda t, r, i: t[i] + t.max(), (), 65536 + 2 * 1024, id="gather and maximum"),
        pytest.param(lambda t, r, i: t[5:1029] + r, (), 3 * 1024, id="slice"),
        pytest.param(write_at, (0,), 2 * 1024, id="slice update"),
        pytest.param(lambda t, r, i: t.at[i].add(r), (0,), 3 * 1024, id="scatter"),
        pytest.param(lambda t, r, i: t.at[i].add(r), (), 2 * 65536 + 3 * 1024, id="copy, scatter"),
        pytest.param(lambda t, r, i: repeat(7, jnp.sin, r), (1,), 14 * 1024, id="loop"),
        pytest.param(
            lambda t, r, i: repeat(3, partial(repeat, 5, jnp.sin), r), (1,), 30 * 1024, id="loops"
        ),
        pytest.param(lambda t, r, i: jgo.embedding_lookup(t, i), (), 2 * 1024, id="our lookup"),
        pytest.param(
            lambda t, r, i: jgo.embedding_bag(t, i.reshape(2, -1)), (), 1024, id="our bags"
        ),
        pytest.param(step_on_distinct_rows, (0,), 3 * 1024, id="our sparse step"),
    ],
)
def test_static_mode_counts_the_bytes_that_are_touched(function, donated, rows):
    # Ids, and the pieces of segments, come on top.
    assert rows <= rows_moved(function, TABLE, ROWS, IDS, donated=donated) <= rows + 400


@needs_compiler
def test_static_mode_says_when_it_cannot_count_a_loop():
    known = offline.compile_for_h100s(partial(repeat, 7, jnp.sin), [ROWS])
    unknown = offline.compile_for_h100s(lambda x, n: repeat(n[0], jnp.sin, x), [ROWS, IDS])
    assert (static.unknown_loops(known), static.unknown_loops(unknown)) == (0, 1)


@pytest.mark.parametrize(
    "devices",
    [
        pytest.param(jax.devices, id="cpu", marks=needs_devices),
        pytest.param(lambda: offline.absent_gpus()[:4], id="h100", marks=needs_compiler),
    ],
)
def test_collectives_are_counted_with_their_bytes_and_loops(devices):
    mesh = jax.sharding.Mesh(np.array(devices()), ("x",))

    @partial(jax.shard_map, mesh=mesh, in_specs=jax.P("x"), out_specs=jax.P("x"), check_vma=False)
    def exchange(x):
        x = repeat(3, lambda x: jnp.sin(jax.lax.psum(x, "x")), x)
        everything = jnp.sin(jax.lax.all_gather(x, "x", tiled=True))
        return jax.lax.psum_scatter(everything, "x", tiled=True)

    x = jax.ShapeDtypeStruct((32, 256), np.float32, sharding=jax.NamedSharding(mesh, jax.P("x")))
    assert static.collectives(jax.jit(exchange).lower(x).compile()) == [
        *[("all-reduce", 8 * ROW_BYTES)] * 3,
        ("all-gather", 32 * ROW_BYTES),
        ("reduce-scatter", 32 * ROW_BYTES),
    ]


@pytest.fixture
def store_row(tmp_path, monkeypatch):
    """Makes one row the only result of a device. Ours takes 1 s, and stock 7 s or more."""
    shutil.copytree(store.RESULTS, tmp_path, dirs_exist_ok=True)
    monkeypatch.setattr(store, "RESULTS", tmp_path)
    monkeypatch.setattr(digests, "TODAY", tmp_path / "no digests")
    for gpu in store.GPUS:
        (tmp_path / f"{gpu}.jsonl").write_text("")

    def write(device, prefix, without=(), failures=None):
        workload = next(w for w in workloads(device == "cpu") if w.name.startswith(prefix))
        times = {
            name: {"seconds": 7.0 + i, "spread": 0, "temporary_bytes": 1e9 * (20 - i)}
            for i, name in enumerate(workload.stock)
            if name not in without
        }
        times["ours"] = {"seconds": 1.0, "spread": 0, "temporary_bytes": 1e9}
        row = dict(name=workload.name, group=workload.group, versions={}, commit="")
        row |= dict(device=device if device == "cpu" else device.upper(), array_bytes=1e9)
        row |= dict(copy_bytes_per_second=100, least_bytes=93, failures=failures or {}, times=times)
        (tmp_path / f"{device}.jsonl").unlink()
        store.write(tmp_path / f"{device}.jsonl", row)
        return workload.name

    return write


def line(text, start):
    """The other cells of the first line of a table that begins with a given cell."""
    found = next(line for line in text.splitlines() if line.startswith(f"| {start} |"))
    return [cell.strip() for cell in found.split("|")[2:-1]]


@pytest.mark.parametrize("is_complete", [True, False])
def test_a_row_shows_a_ratio_only_against_all_of_its_contenders(store_row, is_complete):
    without = [] if is_complete else ["custom_vjp"]
    gpu, cpu = (store_row(device, "max_pool", without) for device in ("h100", "cpu"))
    page, summary = listing.page(), report.page()
    ratio, winner = ("7.00x", "flax") if is_complete else ("not measured", "")
    assert line(page, gpu)[1:4] == line(page, cpu)[1:4] == [ratio, winner, "93%"]
    assert ("torch" in line(page, gpu)[4]) == is_complete
    assert line(summary, "`max_pool`") == [ratio + " (1 of 5 rows)" * is_complete, "93%"]
    missed, met, unknown = summary.split("## Targets")[1:]
    for target in ("`max_pool`: 3x stock", "CPU, `max_pool`: 3x stock"):
        assert target not in missed and (f"- {target}" in unknown) != is_complete
        assert not is_complete or line(met, target) == [ratio, "1; 3 not measured"]
    assert line(met, "`max_pool`: 85% of copy")[0] == "93%"
    speed, share = plot.figure(ratios.gpu_rows()).axes
    assert [text.get_text() for text in speed.texts] == [f"{ratio} {winner}".strip()]
    assert (speed.patches[0].get_width() > 0) == is_complete
    assert share.patches[0].get_width() == pytest.approx(93)


@pytest.mark.parametrize(
    "name, why, is_excused",
    [
        ("tokamax", "ModuleNotFoundError: tokamax", True),
        ("optax", "JaxRuntimeError: RESOURCE_EXHAUSTED: out of memory", True),
        ("optax", "TypeError: a fault in the spelling", False),
    ],
)
def test_which_failures_leave_a_row_its_ratio(store_row, name, why, is_excused):
    head = store_row("h100", "linear_cross_entropy", [name], {name: why})
    assert ratios.each(ratios.over_stock, [ratios.rows("h100")[head]]) == [7.0] * is_excused


def test_a_head_s_memory_stands_beside_the_fastest_and_the_leanest_stock(store_row):
    head = store_row("h100", "linear_cross_entropy")
    _, fastest, leanest = line(listing.page().partition("### Temporary memory")[2], head)
    assert fastest.endswith("(optax upcast)") and leanest.endswith("(tokamax chunked)")


def test_a_row_from_another_gpu_is_marked_and_gives_way_to_one_from_an_h100(store_row):
    label = next(iter(report.STEPS))
    store_row("h200", "ResNet")
    assert line(report.headline(), f"{label} ‡") == [
        "7.00x",
        "1000.0 ms, 1.0 GB",
        "7000.0 ms, 20.0 GB",
    ]
    store_row("h100", "ResNet")
    assert "‡" not in report.headline() and line(report.headline(), label)[0] == "7.00x"


def test_a_slow_draw_is_named_and_misses_its_target(store_row):
    store_row("h100", "ResNet")
    for file in store.RESULTS.glob("*-shapes.jsonl"):
        file.unlink()
    for name, seconds in [("0.0 fast", 0.5), ("0.1 slow", 4)]:
        times = {n: dict(seconds=s, temporary_bytes=0) for n, s in [("ours", seconds), ("jnp", 1)]}
        row = dict(name=name, group="", device="H100", times=times, error=0, least_bytes=None)
        store.write(store.RESULTS / "h100-shapes.jsonl", row | dict(array_bytes=1))
    page = report.page()
    assert line(page, "GPU") == ["2", "2", "0", "0.25x to 2.00x, median 1.12x"]
    assert line(page, "0.1 slow") == ["0.25x stock in 4,000,000 µs"] and "0.0 fast" not in page
    assert line(page.split("## Targets")[1], "Random shapes: 1x stock")[1] == "1 of 2"


def test_every_target_and_headline_selects_a_workload():
    patterns = [(t.pattern, t.source == "cpu") for t in report.TARGETS]
    for pattern, small in patterns + [(p, False) for p in (report.STEPS | report.OPS).values()]:
        rows = {w.name: vars(w) for w in ratios.todays_workloads(small)}
        assert ratios.matching(rows, pattern), pattern
