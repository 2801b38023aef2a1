"""What the benchmark runs: each op beside the baselines of the same thing."""

from importlib import import_module

from benchmarks.workloads.inputs import Floats, Ids
from benchmarks.workloads.scales import FULL, SMALL, Scale
from benchmarks.workloads.spec import DETERMINISTIC, Workload, library_call

__all__ = ["DETERMINISTIC", "Floats", "Ids", "Workload", "at_scale", "library_call", "workloads"]

# The modules that have a function `workloads(scale)`, in the order of the report's rows.
_FAMILIES = (
    "resnet",
    "transformer",
    "dlrm",
    "conformer",
    "mamba",
    "pools",
    "losses",
    "heads",
    "fine_tuning",
    "lattices",
    "softmaxes",
    "norms",
    "diffusion",
    "activations",
    "scans",
    "segments",
    "tables",
    "recommenders",
    "updates",
    "graphs",
    "messages",
    "selection",
    "primitives",
    "untuned",
    "steps",
)


def at_scale(scale: Scale) -> list[Workload]:
    families = [import_module(f"{__name__}.{name}") for name in _FAMILIES]
    return [workload for family in families for workload in family.workloads(scale)]


def workloads(small: bool) -> list[Workload]:
    """Every workload: at full size, or with batches 64 times smaller and in float32, for a CPU."""
    return at_scale(SMALL if small else FULL)
