"""What the benchmark runs: each op beside the baselines of the same thing."""

from benchmarks.workloads import (
    activations,
    conformer,
    diffusion,
    dlrm,
    fine_tuning,
    graphs,
    heads,
    lattices,
    losses,
    mamba,
    messages,
    norms,
    pools,
    primitives,
    recommenders,
    resnet,
    scans,
    segments,
    selection,
    softmaxes,
    statistics,
    steps,
    tables,
    transformer,
    untuned,
    updates,
)
from benchmarks.workloads.scales import FULL, SMALL, Scale
from benchmarks.workloads.spec import DETERMINISTIC, Floats, Ids, Workload, library_call

__all__ = ["DETERMINISTIC", "Floats", "Ids", "Workload", "at_scale", "library_call", "workloads"]

_FAMILIES = (
    resnet,
    transformer,
    dlrm,
    conformer,
    mamba,
    pools,
    losses,
    heads,
    fine_tuning,
    lattices,
    softmaxes,
    norms,
    diffusion,
    activations,
    scans,
    segments,
    statistics,
    tables,
    recommenders,
    updates,
    graphs,
    messages,
    selection,
    primitives,
    untuned,
    steps,
)


def at_scale(scale: Scale) -> list[Workload]:
    return [workload for family in _FAMILIES for workload in family.workloads(scale)]


def workloads(small: bool) -> list[Workload]:
    """Every workload: at full size, or with batches 64 times smaller and in float32, for a CPU."""
    return at_scale(SMALL if small else FULL)
