"""What the kernels and the programs around them compile to. None of this needs a GPU."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.sharding import AxisType

import jaxgpuops as jgo
from benchmarks import offline, programs, static
from benchmarks.workloads import workloads
from jaxgpuops._checks import compiling
from tests.support import needs_compiler, needs_triton, some

TUNED = [
    w
    for w in workloads(small=False)
    if w.group not in ("other shapes", "recommenders", "training steps", "whole steps")
    and "reshape" not in w.name
    and w.group != "scans"  # their own tests count what they compile to
]

over_workloads = partial(pytest.mark.parametrize, "workload", ids=lambda w: w.name)
bf16, i32 = (
    lambda *shape, dtype=dtype: jax.ShapeDtypeStruct(shape, dtype)
    for dtype in (jnp.bfloat16, np.int32)
)


@needs_triton
@pytest.mark.parametrize(
    "workload, architecture",
    [
        pytest.param(w, architecture, id=f"sm_{architecture}-{w.name}")
        for i, w in some(list(enumerate(TUNED)), 2)
        for architecture in some(compiling.ARCHITECTURES, 3, i)
    ],
)
def test_kernels_on_the_benchmark_s_shapes(workload, architecture):
    records = compiling.launches(
        programs.both_passes(workload, workload.ours),
        *programs.types(workload),
        architecture=architecture,
    )
    # The fill of the empty segments takes the rows only to come after them, and moves little.
    records = [record for record in records if record.kernel.__name__ != "segment_fill_empty"]
    sizes = [max(a.size for a in record.arrays.values()) for record in records]
    # The launches that fill the GPU. The small ones that finish a reduction reuse their kernels.
    main = [r for r, size in zip(records, sizes) if r.grid[0] > 132 and 16 * size >= max(sizes)]
    assert main or "farthest_points" in workload.name  # which has one program for each cloud
    for record in main[:3]:
        kernel = compiling.compile_kernel(record, architecture)
        # For sm_100, ptxas spills a few words of a lone warp to fit one more on a scheduler.
        is_a_trade = architecture == 100 and record.warps == 1 and kernel.registers <= 168
        assert kernel.spilled_bytes <= (16 if is_a_trade else 0)
        if kernel.name == "unpool_settle":  # it scatters the indices that lie outside their boxes
            continue
        if kernel.name.startswith("product_"):  # a thread's registers hold many rows of one column
            continue
        if kernel.name.startswith(("ctc_", "transducer_")):  # rows of an odd number of states
            continue
        if workload.group == "selection":  # most of its kernels gather a few candidates
            continue
        largest = max(reversed(record.arrays), key=lambda name: record.arrays[name].size)
        # Rows of 49, 3 or 4 elements are not aligned.
        if not re.search(r"7, 7\] NCHW|, 3\] into|edge_softmax", workload.name):
            assert kernel.widest("st" if re.match("out|dx", largest) else "ld") == 16
            assert kernel.widest("ld") == 16 or not {"x", "values", "a"} & record.arrays.keys()


@needs_compiler
@over_workloads(
    [w for w in TUNED if w.rereads and not re.search("segment|unpool|normal|top_k|sample", w.name)][
        ::3
    ]
)
def test_the_h100_program_moves_the_least_bytes(workload):
    program = offline.compile_for_h100s(
        programs.both_passes(workload, workload.ours), programs.types(workload)
    )
    kernels, least = static.kernels(program), programs.least_bytes(workload)
    assert sum(size for name, size in kernels if name == "triton") >= 0.95 * least
    assert sum(size for _, size in kernels) <= 1.1 * least
    assert program.memory_analysis().temp_size_in_bytes <= 0.05 * least


HEAD = [bf16(32768, 2560), bf16(2560, 128_256), i32(32768)]
head_loss = partial(jgo.linear_cross_entropy, reduction="mean")


@pytest.mark.slow
@needs_compiler
def test_a_tied_table_is_not_copied():
    loss = jax.value_and_grad(lambda x, table, y: head_loss(x, table.T, y), (0, 1))
    tied = offline.compile_for_h100s(loss, [HEAD[0], bf16(128_256, 2560), HEAD[2]])
    untied = offline.compile_for_h100s(jax.value_and_grad(head_loss, (0, 1)), HEAD)
    assert tied.memory_analysis().temp_size_in_bytes <= 2.6e9
    moved = [sum(size for _, size in static.kernels(program)) for program in (tied, untied)]
    assert moved[0] <= 1.01 * moved[1]


def test_the_head_saves_memory_on_a_cpu_too():
    x, kernel = (jax.ShapeDtypeStruct(a.shape, np.float32) for a in HEAD[:2])
    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(jax.value_and_grad(head_loss, (0, 1))).lower(x, kernel, HEAD[2]).compile()
    assert program.memory_analysis().temp_size_in_bytes < 0.5 * 32768 * 128_256 * 4


@pytest.mark.slow
@needs_compiler
def test_a_bag_never_holds_its_gathered_rows():
    def loss(table, indices, weights):
        return jgo.embedding_bag(table, indices, weights=weights).astype(np.float32).var()

    args = [bf16(2**20, 128), i32(65536, 32), bf16(65536, 32)]
    program = offline.compile_for_h100s(jax.grad(loss, (0, 2)), args)
    assert program.memory_analysis().temp_size_in_bytes < 0.25 * 65536 * 32 * 128 * 2


@needs_triton
def test_a_gradient_that_nobody_asks_for_costs_nothing():
    def kernels(argnums):
        total = lambda x, w: jgo.segment_sum(x, np.arange(64), weights=w).sum()  # noqa: E731
        return compiling.launches(jax.grad(total, argnums), bf16(64, 8), bf16(64))

    assert [len(kernels(argnums)) for argnums in (0, 1, (0, 1))] == [1, 1, 2]
    [record] = compiling.launches(
        jax.grad(lambda x, b: jgo.gelu(x, bias=b).sum()), bf16(64, 8), bf16(8)
    )
    assert "out1" not in record.arrays


def test_max_pool_saves_one_byte_per_output():
    pool = partial(jgo.max_pool, window_shape=(3, 3), strides=2, padding="SAME")
    y, pullback = jax.vjp(pool, jnp.ones((2, 8, 8, 4)))
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(pullback)) == y.size


@needs_triton
def test_code_does_not_grow_with_a_window_or_a_row():
    def size(function, *shape):
        records = compiling.launches(function, bf16(*shape))
        return max(len(compiling.compile_kernel(record, 90).ptx) for record in records)

    small, large = (
        size(partial(jgo.max_pool, window_shape=(k, k)), 4, 512, 512, 8) for k in (8, 400)
    )
    assert large < 2 * small
    assert size(jgo.softmax, 4, 2**20) < 2 * size(jgo.softmax, 4, 2**16)


def collectives(program):
    """Each collective's name, and the most elements in one of its results."""
    found = re.findall(
        r"= (.*?) (all-[\w-]+?|collective-permute|reduce-scatter)(?:-start)?(?<!-done)\(",
        program.as_text(),
    )
    return [
        (
            name,
            max(
                int(np.prod([int(n) for n in shape.split(",") if n]))
                for shape in re.findall(r"\[([\d,]*)\]", types)
            ),
        )
        for types, name in found
    ]


def graded(function, *argnums):
    return jax.value_and_grad(
        lambda *args: jnp.square(function(*args).astype(np.float32)).sum(), argnums
    )


LOGITS, TABLE, BAGS = bf16(8192, 128_256), bf16(2**24, 128), i32(8192, 32)
# A function, its arguments, their splits, and the most elements that a collective may carry.
ON_EIGHT = {
    "pool": (
        graded(partial(jgo.max_pool, window_shape=(2, 2)), 0),
        [bf16(256, 112, 112, 64)],
        [P("x")],
        1,
    ),
    "bias": (
        graded(lambda x, b: jgo.gelu(x, bias=b), 0, 1),
        [bf16(8192, 4096), bf16(4096)],
        [P("x"), P()],
        4096,
    ),
    "softmax classes": (graded(jgo.softmax, 0), [LOGITS], [P(None, "x")], 3 * 8192),
    "loss rows": (graded(jgo.cross_entropy, 0), [LOGITS, i32(8192)], [P("x"), P("x")], 1),
    "loss classes": (
        jax.value_and_grad(partial(jgo.cross_entropy, reduction="mean")),
        [LOGITS, i32(8192)],
        [P(None, "x"), P()],
        4 * 8192,
    ),
    "head classes": (
        jax.value_and_grad(head_loss, (0, 1)),
        HEAD,
        [P(), P(None, "x"), P()],
        32768 * 2560,
    ),
    "bag rows": (graded(jgo.embedding_bag, 0), [TABLE, BAGS], [P("x"), P()], 8192 * 128),
    "bag columns": (graded(jgo.embedding_bag, 0), [TABLE, BAGS], [P(None, "x"), P()], 1),
    "lookup rows": (graded(jgo.embedding_lookup, 0), [TABLE, BAGS], [P("x"), P()], 8192 * 32 * 128),
}


@needs_compiler
@pytest.mark.parametrize("table", [P("x"), P(None, "x")], ids=["rows", "columns"])
def test_a_small_table_is_gathered_and_not_its_large_result(table):
    args = [bf16(4096, 1024), i32(65536)]
    program = offline.compile_for_h100s(graded(jgo.embedding_lookup, 0), args, [table, P("x")])
    assert max(elements for _, elements in collectives(program)) <= 65536 * 1024 // 8
    assert program.memory_analysis().temp_size_in_bytes < 65536 * 1024


@needs_compiler
@pytest.mark.parametrize(
    "name, axis_type",
    [
        (name, axis_type)
        for i, name in enumerate(ON_EIGHT)
        for axis_type in some([AxisType.Auto, AxisType.Explicit], 2, i)
    ],
    ids=str,
)
def test_eight_h100s(name, axis_type):
    function, args, specs, most = ON_EIGHT[name]
    program = offline.compile_for_h100s(function, args, specs, axis_type)
    assert "triton_kernel_call" in program.as_text()
    assert all(kind == "all-reduce" and size <= most for kind, size in collectives(program))
    split = next(i for i, spec in enumerate(specs) if "x" in spec)
    memory, share = program.memory_analysis(), programs.nbytes(args[split]) / 8
    assert memory.output_size_in_bytes <= 1.01 * share + programs.nbytes(args[:split]) + 2**16
    assert memory.temp_size_in_bytes <= max(4 * share, 1e9)
