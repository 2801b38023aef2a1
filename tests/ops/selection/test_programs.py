"""What selection compiles to: its memory, its sorts and loops, and what devices exchange."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P

import jaxgpuops as jgo
from benchmarks import hlo, offline, static
from jaxgpuops._checks import compiling
from jaxgpuops.tables import Collection, Feature, Table
from tests.support import needs_compiler, needs_triton, some

pytestmark = pytest.mark.no_device

f32, bf16 = (
    lambda *shape, dtype=dtype: jax.ShapeDtypeStruct(shape, dtype)
    for dtype in (np.float32, jnp.bfloat16)
)
KEY = np.uint32([0, 1])
NEAREST = partial(jgo.nearest, k=20)
# Each is a function, its arguments, and the most temporary bytes.
PROGRAMS = {
    "nearest in clouds": (NEAREST, [f32(32, 4096, 3)] * 2, 3e8),
    "sample": (partial(jgo.sample, KEY, top_p=0.9), [bf16(256, 151_936)], 1e7),
    "top_k of one long row": (partial(jgo.top_k, k=100), [f32(1, 10**8)], 1e7),
    "farthest_points": (partial(jgo.farthest_points, count=1024), [f32(32, 4096, 3)], 1e7),
    "top_k of a vocabulary": (partial(jgo.top_k, k=1000), [f32(256, 151_936)], 3e7),
    "nearest of many": (NEAREST, [bf16(4096, 96), bf16(3_000_000, 96)], 3e8),
    "nearest of one": (NEAREST, [f32(1, 1024), f32(1_000_000, 1024)], 1e7),
    "segment_top_k": (
        lambda x, n: jgo.segment_top_k(x, 8, lengths=n),
        [f32(2**24), f32(2**16, dtype=np.int32)],
        1e8,
    ),
}


def loop_trips(program):
    return [i.trips for i in hlo.everywhere(hlo.entry(program)) if i.opcode == "while"]


@needs_compiler
@pytest.mark.parametrize("name", some(list(PROGRAMS), 8))
def test_no_sort_no_loop_and_little_memory(name):
    function, args, most = PROGRAMS[name]
    program = offline.compile_for_h100s(function, args)
    assert hlo.sorts(program) == 0
    # Two chunks of queries; and the chunks of the search that runs only if the products cancel.
    assert sorted(loop_trips(program)) == [2, 256] * (name == "nearest of many")
    assert program.memory_analysis().temp_size_in_bytes <= most


@pytest.mark.parametrize("name", ["sample", "top_k of one long row"])
@needs_triton
def test_no_sort_is_asked_for(name):
    """This needs no compiler, and so is quick enough for every selection of tests."""
    function, args, _ = PROGRAMS[name]
    with jgo.use_implementation("interpret"):
        text = jax.jit(function).lower(*args).as_text()
    assert "callback" in text and not re.search(r"hlo\.(sort|top_k)", text)


@needs_compiler
def test_a_sort_would_be_seen():
    assert hlo.sorts(offline.compile_for_h100s(jnp.argsort, [f32(8, 64)])) > 0


@pytest.mark.parametrize("width", some([3, 96], 2))
def test_a_cpu_never_holds_all_the_scores(width):
    with jax.default_device(jax.devices("cpu")[0]):
        program = jax.jit(NEAREST).lower(f32(4096, width), f32(10**6, width)).compile()
    assert program.memory_analysis().temp_size_in_bytes <= 1e8  # of 16 GB


@needs_triton
@pytest.mark.parametrize("architecture", some([89, 80, 90, 100], 4))
def test_wide_products_fit_shared_memory_and_registers(architecture):
    for make, width in some([(bf16, 96), (f32, 1024), (bf16, 1024), (f32, 96)], 4):
        args = make(4096, width), make(10**5, width)
        records = compiling.launches(NEAREST, *args, architecture=architecture)
        [record] = [record for record in records if record.kernel.__name__ == "wide_maxima"]
        assert compiling.compile_kernel(record, architecture).spilled_bytes == 0


COLLECTION = Collection({"t": Table(768_000, 8)}, {"f": Feature("t")})


def in_a_collection(rows, queries):
    [key] = jax.eval_shape(COLLECTION.init, jax.random.key(0))["buffers"]
    return COLLECTION.nearest({"step": 0, "buffers": {key: {"rows": rows}}}, "t", queries, 4)


SPLIT = {
    "collection": (in_a_collection, [f32(768_000, 8), f32(8, 8)], [P("x"), P()]),
    "top_k": (partial(jgo.top_k, k=4), [f32(8, 2**17)], [P(None, "x")]),
    "nearest": (partial(jgo.nearest, k=4), [f32(8, 16), f32(2**17, 16)], [P(), P("x")]),
    "sample, top_k": (partial(jgo.sample, KEY, top_k=4), [f32(8, 2**17)], [P(None, "x")]),
    "sample, top_p": (partial(jgo.sample, KEY, top_p=0.9), [bf16(8, 2**17)], [P(None, "x")]),
}


@needs_compiler
@pytest.mark.parametrize("name", some(list(SPLIT), 5, 1))
def test_eight_h100s_exchange_only_candidates(name):
    program = offline.compile_for_h100s(*SPLIT[name])
    assert 0 < sum(size for _, size in static.collectives(program)) < 20_000  # of 2 MB or more
