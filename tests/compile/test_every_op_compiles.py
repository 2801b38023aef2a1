"""Every op's program for GPUs that are not there, as jax-triton and XLA make it."""

import re
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxgpuops as jgo
from benchmarks import digests, offline, store
from jaxgpuops._checks import compiling
from jaxgpuops._checks.comparing import with_gradients
from jaxgpuops._core import toolchain
from jaxgpuops._triton import ptx
from tests.cases import CASES, over
from tests.support import needs_compiler, needs_gpu, needs_triton, some, x64_if


def off_by_one(function, args):
    """A function whose arguments and results all lie one element into larger arrays."""

    def into_larger(result):
        return jnp.ones(result.size + 1, result.dtype).at[1:].set(result.ravel())

    def shifted(*larger):
        results = function(*[big[1:].reshape(a.shape) for big, a in zip(larger, args)])
        return jax.tree.map(into_larger, results)

    return shifted, [np.append(a.ravel()[:1], a) for a in args]


def assert_pointers_are_aligned(program):
    """XLA aligns whole buffers. It passes a part of one only from inside a fusion."""
    text = program.as_text()
    fused = set(re.findall(r"kind=k\w+, calls=(%[\w.-]+)", text))
    bodies = re.findall(r"^(?:ENTRY )?(%[\w.-]+) (.*?)^}", text, re.MULTILINE | re.DOTALL)
    launching = {name for name, body in bodies if "triton_kernel_call" in body}
    assert launching and not launching & fused


@needs_compiler
@over([case for case in CASES if case.name != "reshape"])
def test_the_h100_program(case):
    shifted, larger = off_by_one(with_gradients(case.function), case.arguments())
    assert_pointers_are_aligned(offline.compile_for_h100s(shifted, larger))
    name = digests.name_of_test(case.name, "float32")
    stored = store.read(digests.TODAY).get(name)
    assert digests.row(name) == stored, "run python -m benchmarks.digests"


def _by_offsets(op, segments):
    data, offsets = np.ones((2 * segments, 32), np.float32), 2 * np.arange(segments + 1, dtype="i")
    more = [np.arange(len(data), dtype="i")] * (op is jgo.embedding_bag)
    return lambda *args: op(*args[:-1], offsets=args[-1]), [data, *more, offsets]


# XLA fuses a slice whose size is a multiple of 256 bytes.
_floats = np.linspace(-2, 2, 1025, dtype=np.float32)
SLICED = {
    "gelu of a slice": (lambda x: jgo.gelu(x[1:]), [_floats]),
    "gelu into a slice": (lambda x, y: x.at[1:].set(jgo.gelu(y)), [_floats, _floats[1:]]),
    "a slice in a loop": (
        lambda x: jax.lax.map(
            lambda i: jgo.softmax(jax.lax.dynamic_slice_in_dim(x, i, 64)), jnp.arange(3)
        ),
        [_floats],
    ),
    **{
        f"{op.__name__}, {segments} offsets": _by_offsets(op, segments)
        for op in (jgo.segment_sum, jgo.embedding_bag)
        for segments in (64, 256, 4096)
    },
}


@needs_compiler
@pytest.mark.parametrize("name", SLICED)
def test_a_slice_is_not_fused_into_a_launch(name):
    assert_pointers_are_aligned(offline.compile_for_h100s(*SLICED[name]))


@needs_compiler
def test_without_its_barriers_a_launch_is_misaligned(monkeypatch):
    monkeypatch.setattr(jax.lax, "optimization_barrier", lambda values: values)
    program = offline.compile_for_h100s(lambda x: jgo.silu(x[1:]), [_floats])
    with pytest.raises(AssertionError):
        assert_pointers_are_aligned(program)


@needs_gpu
@pytest.mark.parametrize("name", SLICED)
def test_slices_on_a_gpu(name):
    from jaxgpuops._checks import properties

    properties.gradients(*SLICED[name], "triton")


OTHER_ARCHITECTURES = [number for number in toolchain.PTX_VERSIONS if number != 90]


@needs_compiler
@over(some(CASES, 2))
def test_kernels_assemble_in_other_dtypes_for_other_gpus(case):
    turn = CASES.index(case)
    dtype = jnp.dtype(["float64", "float16", "bfloat16", "float32"][turn // 2 % 4])
    architecture = OTHER_ARCHITECTURES[turn % len(OTHER_ARCHITECTURES)]
    both, args = with_gradients(case.function), case.arguments(dtype)
    with x64_if(dtype):
        for record in compiling.launches(both, *args, architecture=architecture):
            assert compiling.compile_kernel(record, architecture).shared_bytes <= 99 * 1024


@needs_compiler
@pytest.mark.parametrize("architecture", [80, 103, 110, 121])
@pytest.mark.parametrize("where", ["jit", "shard_map", "automatic mesh"])
def test_the_architecture_is_that_of_the_program_s_devices(architecture, where):
    mesh = jax.sharding.Mesh(np.array(offline.absent_gpus(architecture)), ("x",))
    x = jax.ShapeDtypeStruct((8, 16), np.float32, sharding=jax.NamedSharding(mesh, jax.P("x")))
    if where == "automatic mesh":  # the kernels are made while XLA compiles
        planned = []
        op = jgo.extend.define_op(
            f"test_sm_{architecture}",
            lambda x: jnp.sin(x),
            axes="x: ... -> y: ...",
            forward=lambda x: planned.append(jgo.extend.architecture()) or jnp.sin(x),
        )
        jax.jit(op).lower(x)
        assert set(planned) == {architecture}
        return
    split = jax.shard_map(
        jgo.softmax, mesh=mesh.abstract_mesh, in_specs=jax.P("x"), out_specs=jax.P("x")
    )
    lowered = (
        offline.lower_for_gpu(jgo.softmax, [x], architecture)
        if where == "jit"
        else jax.jit(split).lower(x)
    )
    [code] = digests.kernels(lowered)
    assert re.search(rf"\.target sm_{architecture}a?\n", code)


@needs_compiler
@pytest.mark.parametrize("architecture", [70, 130])
def test_an_architecture_that_is_not_served(architecture):
    with pytest.warns(UserWarning, match=f"jnp reference code .* sm_{architecture}"):
        lowered = offline.lower_for_gpu(jgo.silu, [_floats], architecture)
    assert not digests.kernels(lowered)
    with pytest.raises(RuntimeError, match=f"silu: .*sm_{architecture}"):
        offline.lower_for_gpu(partial(jgo.silu, implementation="triton"), [_floats], architecture)


_PACKED = r"(add|sub|min|max)\.[su]16x2"
_adaptive = with_gradients(partial(jgo.adaptive_max_pool, output_shape=(3, 9)))
_image = np.ones((4, 11, 7, 8), np.float32)


@needs_compiler
def test_no_packed_16_bit_integer_arithmetic_reaches_the_gpu():
    """ptxas 12.9 and 13.0 turn this kernel's windows into empty ones."""
    _, backward = digests.kernels(offline.lower_for_gpu(_adaptive, [_image]))
    assert not re.search(_PACKED, backward)


@needs_triton
def test_that_arithmetic_is_there_without_the_rewrite(monkeypatch):
    _, backward = compiling.launches(_adaptive, _image)
    assert not re.search(_PACKED, compiling.compile_kernel(backward, 90).ptx)
    monkeypatch.setattr(ptx, "_PACKED", re.compile(r"(?!)()()()()()"))
    assert re.search(_PACKED, compiling.compile_kernel(backward, 90).ptx)


def fused_with_a_shuffle(code):
    """The terms of multiply-adds that come from another lane, as one word or as two."""
    shuffled = re.findall(r"(?:shfl\.sync\.bfly\.b32|or\.b64)\s+(%\w+)", code)
    return set(shuffled) & set(re.findall(r"fma\.rn.*, (%\w+);", code))


@needs_triton
@pytest.mark.parametrize(
    "norm, shape, dtype",
    [
        (partial(jgo.group_norm, num_groups=32), (2, 24, 24, 320), "bfloat16"),
        (jgo.rms_norm, (3, 7), "float64"),
    ],
    ids=["group_norm", "rms_norm"],
)
def test_the_lanes_of_a_reduction_get_equal_sums(norm, shape, dtype, monkeypatch):
    """In these kernels each lane holds one product of a sum."""
    x = jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))
    with x64_if(x.dtype):
        [record] = compiling.launches(norm, x)
    assert not fused_with_a_shuffle(compiling.compile_kernel(record, 90).ptx)
    monkeypatch.setattr(ptx, "_with_equal_sums", lambda code: code)
    assert fused_with_a_shuffle(compiling.compile_kernel(record, 90).ptx)


@needs_compiler
def test_a_digest_follows_the_code_and_not_its_line_numbers():
    [code] = digests.kernels(offline.lower_for_gpu(jgo.tanh, [_floats]))
    moved = re.sub(r"(\.loc\s+\d+ )\d+", r"\g<1>999", code)
    assert moved != code and digests.instructions(moved) == digests.instructions(code)
    assert digests.instructions(code.replace("mul.", "add.", 1)) != digests.instructions(code)
