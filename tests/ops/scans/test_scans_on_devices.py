"""The scans on meshes, and their programs for an H100."""

import re
from functools import partial

import jax
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgpuops as jgo
from benchmarks import offline, programs, static
from benchmarks.workloads import scans
from benchmarks.workloads.scales import FULL
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import assert_close, with_gradients
from tests import scan_oracles as oracles
from tests.ops.scans import test_selective_scan as selective
from tests.ops.scans.test_recurrence import normal, ours
from tests.support import SELECTION, needs_compiler, needs_devices, needs_triton, right_answer, some

# The interpreter's host callback cannot be split under an automatic mesh.
over_meshes = pytest.mark.parametrize(
    "axis_type, implementation",
    some(
        [pytest.param(AxisType.Explicit, "interpret", marks=needs_triton), (AxisType.Auto, None)], 2
    ),
)


def exchanged(function, oracle, args, specs, mesh, implementation, transform=with_gradients):
    """Checks the results on a mesh. Returns the elements of each array that devices exchange."""
    placed = [jax.device_put(a, jax.NamedSharding(mesh, spec)) for a, spec in zip(args, specs)]
    with jax.set_mesh(mesh), jgo.use_implementation(implementation):
        program = jax.jit(transform(function)).lower(*placed).compile()
        found = program(*placed)
    assert_close(found, right_answer(oracle, *args, transform=transform), slack=10)
    collectives = re.findall(
        r" = (.*?) (?:all-\w+|all-to-all|collective-permute)\(", program.as_text()
    )
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(collectives))
    return [int(np.prod([int(n) for n in shape.split(",") if n])) for shape in shapes]


def row(axis_type):
    return jax.make_mesh((4,), ("x",), (axis_type,))


@needs_devices
@over_meshes
@pytest.mark.parametrize("gates, reverse", some([((3,), True), ((40, 3), False)], 2))
def test_a_split_sequence_exchanges_only_states(gates, reverse, axis_type, implementation):
    args = 1 - 0.1 * normal(*gates) ** 2, normal(40, 3, seed=1), normal(3), normal(40, 3) > 1.8
    specs = P("x") if len(gates) > 1 else P(), P("x"), P(), P("x")
    functions = (partial(f, reverse=reverse) for f in (ours, oracles.recurrence))
    sizes = exchanged(*functions, args, specs, row(axis_type), implementation)
    assert sizes and max(sizes) <= 4 * 3


@needs_devices
@pytest.mark.parametrize("length", some([4, 8, 7], 3))
def test_a_split_sequence_is_differentiated_twice(length):
    def twice(function):
        return with_gradients(lambda *args: with_gradients(function)(*args)[1])

    args = normal(length, 2), normal(length, 2, seed=1), normal(2)
    specs = [P("x") if length % 4 == 0 else P()] * 2 + [P()]
    exchanged(ours, oracles.recurrence, args, specs, row(AxisType.Explicit), None, twice)


@needs_devices
@over_meshes
def test_sorted_rows_stay_split_in_a_cumulative_sum(axis_type, implementation):
    ids, options = np.repeat(np.int32([0, 1, 2]), [3, 27, 10]), dict(exclusive=True)
    function = partial(jgo.segment_cumsum, num_segments=3, indices_are_sorted=True, **options)
    oracle, args = partial(oracles.cumsum, count=3, **options), (normal(40, 2), ids)
    sizes = exchanged(function, oracle, args, [P("x")] * 2, row(axis_type), implementation)
    assert sizes and max(sizes) <= 4 * 2


@needs_devices
def test_batch_and_channels_of_a_recurrence_exchange_nothing():
    mesh = jax.make_mesh((2, 2), ("x", "y"), (AxisType.Auto,) * 2)
    functions = (partial(f, axis=1) for f in (ours, oracles.recurrence))
    args = normal(2, 5, 4), normal(2, 5, 4, seed=1)
    assert exchanged(*functions, args, [P("x", None, "y")] * 2, mesh, None) == []


@needs_devices
@over_meshes
def test_batch_and_channels_of_a_selective_scan_stay_split(axis_type, implementation):
    """Devices add up only the gradients of what they share: A and D, and B and C."""
    mesh = jax.make_mesh((2, 2), ("x", "y"), (axis_type,) * 2)
    specs = *[P("x", None, "y")] * 2, P("y"), P("x"), P("x"), P("y"), P("x", "y"), P("x")
    args = list(selective.inputs(2, 2, 6, 4).values())
    sizes = exchanged(selective.ours, oracles.selective, args, specs, mesh, implementation)
    assert sorted(sizes) == [3, 2 * 4, 2 * 4, 3 * 4]


def launches_and_loops(program):
    launches = [name for name, _ in static.kernels(program) if name == "triton"]
    return len(launches), program.as_text().count(" while(")


def both_passes(workload):
    return programs.both_passes(workload, workload.ours), programs.types(workload)


over_recurrences = pytest.mark.parametrize(
    "workload", scans.workloads(FULL)[:2], ids=lambda workload: workload.name
)


@needs_triton
@over_recurrences
def test_a_recurrence_moves_each_array_once_in_two_launches_that_fill_the_gpu(workload):
    function, types = both_passes(workload)
    records = compiling.launches(function, *types)
    assert [record.grid[0] > 132 for record in records] == [True, True]
    moved = sum(programs.nbytes(record.arrays) for record in records)
    assert 1 <= moved / programs.least_bytes(workload) < 1.01


SELECTIVE = scans.selective((4, 2048, 4096), 16, "bf16")


@needs_triton
def test_the_selective_scan_takes_two_launches_that_move_little():
    function, types = both_passes(SELECTIVE)
    records = compiling.launches(function, *types)
    assert len(records) == 2
    assert sum(programs.nbytes(record.arrays) for record in records) < 1e9
    written = sum(programs.nbytes(r.arrays[name]) for r in records for name in r.outputs)
    assert written - programs.nbytes(programs.output_types(SELECTIVE)) < 0.25e9


if SELECTION == "all":  # the kernels take long to compile

    @needs_compiler
    @over_recurrences
    def test_a_recurrence_s_program_has_no_loop_and_no_copy(workload):
        program = offline.compile_for_h100s(*both_passes(workload))
        assert launches_and_loops(program) == (2, 0)
        moved = sum(size for _, size in static.kernels(program))
        assert moved < 1.02 * programs.least_bytes(workload)

    @needs_compiler
    def test_the_selective_scan_s_program_has_no_loop_and_little_memory():
        program = offline.compile_for_h100s(*both_passes(SELECTIVE))
        assert launches_and_loops(program) == (2, 0)
        assert program.memory_analysis().temp_size_in_bytes < 0.4e9

    @needs_triton
    @pytest.mark.parametrize("workload", scans.workloads(FULL)[:4], ids=lambda w: w.name)
    def test_the_kernels_do_not_spill(workload):
        function, types = both_passes(workload)
        for record in compiling.launches(function, *types):
            assert compiling.compile_kernel(record, 90).spilled_bytes == 0
