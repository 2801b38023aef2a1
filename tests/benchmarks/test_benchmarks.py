"""The benchmark's contenders and its count of bytes."""

import importlib.util
import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from benchmarks import (
    hlo,
    offline,
    programs,
    static,
    symptoms,
    traffic,
)
from benchmarks.random_cases import cases_of
from benchmarks.workloads import (
    activations,
    at_scale,
    graphs,
    library_call,
    neighbours,
    segments,
    softmaxes,
    workloads,
)
from benchmarks.workloads.scales import TINY
from benchmarks.workloads.spec import WHOLE_STEPS
from jaxgpuops._checks import compiling
from tests.contenders import assert_contenders_are_right
from tests.support import needs_compiler, needs_devices, some

HAS_TOKAMAX = importlib.util.find_spec("tokamax") is not None


def what_it_runs(workload):
    """The same for workloads that differ only in dtype, skew or size, odd sides apart."""
    name = re.sub(
        r"b?f(16|32)|\[.*?\]|into \d+|, (uniform|zipf|one hot id|power law)", "", workload.name
    )
    return name, len(workload.plain), *[[n % 2 for n in i.shape] for i in workload.inputs[:1]]


DISTINCT = list({repr(what_it_runs(workload)): workload for workload in at_scale(TINY)}.values())


def assert_every_contender_is_right(workload):
    contenders = {"ours": workload.ours} | {
        name: function
        for name, function in workload.plain.items()
        if HAS_TOKAMAX or name not in workload.optional
    }
    with jax.default_device(jax.devices("cpu")[0]):
        assert_contenders_are_right(workload, contenders)


@pytest.mark.parametrize("workload", some(list(DISTINCT), 2), ids=lambda w: w.name)
def test_every_contender_gives_the_right_value_and_gradients(workload):
    assert_every_contender_is_right(workload)


@pytest.mark.parametrize("case", some(cases_of(0), 12), ids=lambda d: f"{d.number} {d.op}")
def test_every_contender_of_a_random_case_is_right(case):
    assert_every_contender_is_right(case.workload(times=1e-4, has_halves=False))


def test_the_baselines_for_wide_segments_are_right():
    wide = segments.segments("", "max", (40, 520), 4, "f32")
    assert "custom_vjp, as if unsorted" in wide.plain
    assert_every_contender_is_right(wide)


def test_blocks_of_neighbours_hold_every_edge_once_at_any_degree():
    degrees = [0, 1, 8, 9, 0, 17, 1, 0]
    receivers = np.repeat(np.arange(8), degrees)
    senders = np.random.default_rng(0).integers(0, 8, len(receivers))
    graph = jgo.graph.Graph.from_edges(senders, receivers, 8)
    for blocks, ends in zip(
        jax.jit(partial(neighbours.both_directions, is_weighted=True))(graph),
        [(receivers, senders), (senders, receivers)],
    ):
        owners, others, edges = np.broadcast_arrays(*blocks)
        is_edge = others < 8
        assert sorted(zip(edges[is_edge], owners[is_edge], others[is_edge])) == list(
            zip(range(len(senders)), *ends)
        )


@pytest.mark.slow
@needs_compiler
def test_blocks_of_neighbours_scatter_far_less_for_second_derivatives_too():
    workload = graphs.forces_workload(graphs.Size(200, 20_000, 128))

    def scattered(variant):
        both = programs.both_passes(workload, workload.plain[variant])
        program = offline.compile_for_h100s(both, programs.types(workload))
        instructions = hlo.everywhere(hlo.entry(program))
        return sum(i.operands[-1].size for i in instructions if i.opcode == "scatter")

    assert 0 < scattered(neighbours.VARIANT) < scattered("jax.ops") / 4


LIBRARY_CALLS = {  # the first pattern that is found in a workload's name decides
    "ResNet|fine-tuning": "flax and optax",
    "ctc_loss|Conformer": "optax",
    "ctc_align|transducer": "whole",
    "adaptive_max_pool to 1": "jnp",
    "adaptive_max_pool": "argmax",
    "adaptive_avg_pool|embedding_lookup": "jnp",
    "_pool|_norm|CNN stem": "flax",
    "max_unpool 3/2": "two scatters",
    "max_unpool": "scatter",
    "with metrics|linear_(log|token|kl)": "whole",
    r"\bcross_entropy|linear_cross_entropy|language-model": "optax",
    "DLRM|adagrad|adam": "jnp.unique",
    "recommender": "dense",
    "^nearest": "whole",
    "segment_top_k|farthest_points|^sample|PointNet": "jnp",
    "-bit": "gather, decode",
    "segment_cumsum": "jax",
    "segment_(argmax|logmeanexp|prod|var|std)": "widened",
    "segment_|embedding_bag|nodes": "jax.ops",
    "": "jax",  # jax.nn, jnp, and optax's pointwise losses
}


def test_each_workload_s_library_call_is_what_a_user_would_replace():
    for workload in workloads(small=False):
        expected = next(v for key, v in LIBRARY_CALLS.items() if re.search(key, workload.name))
        assert library_call(workload.plain) == expected, workload.name


@pytest.mark.parametrize("seed", range(3))
def test_every_random_case_has_a_library_call(seed):
    cases = [case.workload(has_halves=False) for case in cases_of(seed)]
    assert [case.name for case in cases if not library_call(case.plain)] == []


def ops_called_by(make_workloads, monkeypatch):
    """The public functions that the workloads of ours call, and all those that there are."""
    called, public = set(), set()

    def watched(function, name, *args, **options):
        called.add(name)
        return function(*args, **options)

    for module in (jgo, jgo.graph, jgo.primitives, jgo.sparse, jgo.tables):
        for name in set(module.__all__) - {"swish", "tune", "use_implementation"}:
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
    [lambda: at_scale(TINY), lambda: [case.workload() for case in cases_of(0)]],
    ids=["a row", "a case"],
)
def test_every_op_has(make_workloads, monkeypatch):
    called, public = ops_called_by(make_workloads, monkeypatch)
    assert len(public) > 70 and public - called == set()


def test_a_seed_repeats_its_cases_and_another_does_not():
    def names(seed, times=1):
        return [case.workload(times).name.partition(" ")[2] for case in cases_of(seed)[:20]]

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


@pytest.mark.slow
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


@pytest.mark.slow
@needs_compiler
def test_launches_with_arrays_of_the_same_sizes_are_told_apart():
    [case] = [case for case in cases_of(1) if case.op == "graph.edge_softmax"]
    workload = case.workload()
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
    device = jax.sharding.make_single_device_sharding(offline.absent_gpus()[0])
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


def ids(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


@needs_compiler
@pytest.mark.parametrize(
    "function, args, rows",
    [
        # A walk reads the cotangent and writes each row of the result once.
        pytest.param(
            jax.grad(lambda t, i: jgo.embedding_bag(t, i).sum()),
            (TABLE, ids(8192, 8)),
            8192 + 65536,
            id="a bag's gradient",
        ),
        pytest.param(jgo.embedding_bag, (TABLE, ids(64, 256)), 16384 + 64, id="bags"),
        pytest.param(
            jax.vmap(jgo.embedding_lookup), (f32(4, 65536, 256), ids(4, 1024)), 2 * 4096, id="vmap"
        ),
    ],
)
def test_a_launch_counts_each_touched_row_once(function, args, rows):
    counts = [traffic.touched(launch) / ROW_BYTES for launch in compiling.launches(function, *args)]
    # Ids, and the pieces of segments, come on top.
    assert min(counts) > 0 and rows <= sum(counts) <= 1.3 * rows
    assert rows <= rows_moved(function, *args) <= 1.3 * rows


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
