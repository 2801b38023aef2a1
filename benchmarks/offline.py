"""Lowers and compiles whole programs for GPUs that are not there."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import topologies

# An H100 SXM, in the text form of XLA's GpuTargetConfigProto.
_H100_FIGURES = dict(
    core_count=132,
    fpus_per_core=128,
    clock_rate_ghz=1.98,
    threads_per_warp=32,
    threads_per_block_limit=1024,
    threads_per_core_limit=2048,
    thread_dim_limit_x=1024,
    thread_dim_limit_y=1024,
    thread_dim_limit_z=64,
    block_dim_limit_x=2**31 - 1,
    block_dim_limit_y=65_535,
    block_dim_limit_z=65_535,
    registers_per_core_limit=65_536,
    registers_per_block_limit=65_536,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=227 * 1024,
    shared_memory_per_core=228 * 1024,
    l2_cache_size=50 * 2**20,
    device_memory_size=84_942_979_072,
    memory_bandwidth=3_352_320_000_000,
)


@functools.cache
def absent_gpus(architecture: int = 90) -> Sequence[Any]:
    """Eight H100s to compile for; or devices like them, but of another architecture."""
    jax.devices()  # loads the CUDA plugin
    major, minor = divmod(architecture, 10)
    features = "ACCELERATED_FEATURES" if major >= 9 else "NONE"
    capability = f"{{major: {major} minor: {minor} feature_extension: {features}}}"
    figures = _H100_FIGURES | {"cuda_compute_capability": capability}
    kind = "NVIDIA H100 80GB HBM3" if architecture == 90 else f"NVIDIA sm_{architecture}"
    description = (
        f'platform_name: "CUDA" device_description_str: "{kind}" '
        "dnn_version_info {major: 9 minor: 10} "
        f"gpu_device_info {{{' '.join(f'{name}: {value}' for name, value in figures.items())}}}"
    )
    return topologies.get_topology_desc(
        kind, "cuda", target_config=description, topology="1x1x8"
    ).devices


def lower_for_gpu(
    function: Callable[..., Any], args: Sequence[Any], architecture: int = 90
) -> jax.stages.Lowered:
    """A function's program for one GPU that need not be there, before XLA compiles it."""
    device = jax.sharding.make_single_device_sharding(absent_gpus(architecture)[0])
    types = [jax.ShapeDtypeStruct(a.shape, a.dtype) for a in args]
    return jax.jit(lambda *arrays: function(*arrays), out_shardings=device).lower(*types)


def compile_for_h100s(
    function: Callable[..., Any],
    args: Sequence[Any],
    specs: Sequence[jax.P] | None = None,
    axis_type: Any = jax.sharding.AxisType.Auto,
) -> Any:
    """XLA's compiled program for one H100; or with `specs`, for eight along the mesh axis "x"."""
    mesh = jax.sharding.Mesh(np.array(absent_gpus()[: 8 if specs else 1]), ("x",), (axis_type,))
    placed = [
        jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=jax.NamedSharding(mesh, spec))
        for a, spec in zip(args, specs or [jax.P()] * len(args))
    ]
    with jax.set_mesh(mesh):
        return jax.jit(function).lower(*placed).compile()
