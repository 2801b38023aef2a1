"""Times PyTorch, Liger and Cut Cross-Entropy, in a process and environment of their own.

`python -m benchmarks.campaign --peers PYTHON` calls `row` there for each workload that has peers.
"""

import functools
import itertools
import sys
from collections.abc import Callable
from importlib import import_module, metadata
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks import data, timing

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}
type Problem = tuple[Callable[[], list[Any]], dict[str, Callable[..., Any]]]


def floats(dtype: str, *shape: int, scale: float = 1.0) -> torch.Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPES[dtype]).mul_(scale).requires_grad_()


def ids(values: Any) -> torch.Tensor:
    return torch.tensor(values, device=DEVICE, dtype=torch.int64)


def pool(kind: str, shape: list[int], k: int, s: int, pad: int, first: bool, dtype: str) -> Problem:
    def inputs() -> list[Any]:
        x = floats(dtype, *shape)
        return [x if first else x.detach().movedim(-1, 1).requires_grad_()]

    function = getattr(F, f"{kind}_pool{len(shape) - 2}d")
    return inputs, {"torch": lambda x: function(x, k, s, pad)}


def _liger() -> Any:
    return import_module("liger_kernel.transformers.functional")


def cross_entropy(rows: int, classes: int, dtype: str) -> Problem:
    labels = ids(data.table_ids(rows, classes, "uniform"))
    return lambda: [floats(dtype, rows, classes), labels], {
        "torch": F.cross_entropy,
        "torch.compile": torch.compile(lambda x, y: F.cross_entropy(x.float(), y), dynamic=False),
        "liger": lambda x, y: _liger().liger_cross_entropy(x, y),
    }


def _layer(rows: int, hidden: int, classes: int, dtype: str) -> list[Any]:
    return [floats(dtype, rows, hidden), floats(dtype, classes, hidden, scale=hidden**-0.5)]


def linear_cross_entropy(rows: int, hidden: int, classes: int, dtype: str) -> Problem:
    labels = ids(data.table_ids(rows, classes, "uniform"))
    return lambda: [*_layer(rows, hidden, classes, dtype), labels], {
        "torch": lambda x, w, y: F.cross_entropy(x @ w.T, y),
        "liger": lambda x, w, y: _liger().liger_fused_linear_cross_entropy(x, w, y),
        "cut cross-entropy": lambda *a: import_module("cut_cross_entropy").linear_cross_entropy(*a),
    }


def head(kind: str, shape: list[int], dtype: str) -> Problem:
    """Liger's nearest function. Its metrics lack the entropy, and its GRPO the entropy bonus."""
    rows, hidden, classes = shape
    every = data.table_ids(rows, classes, "uniform")
    labels = ids(data.half_ignored(rows, classes) if kind == "half ignored" else every)
    layer = functools.partial(_layer, rows, hidden, classes, dtype)

    def fused(x: Any, w: Any, **options: Any) -> Any:
        found = _liger().liger_fused_linear_cross_entropy(x, w, labels, **options)
        return getattr(found, "loss", found)

    if kind == "distillation":
        teacher = [array.detach() for array in layer()]
        return layer, {
            "liger": lambda x, w: _liger().liger_fused_linear_jsd(x, w, *teacher, jsd_beta=0.0)
        }
    if kind == "grpo":
        tokens = labels.reshape(8, -1)
        mask, advantages = torch.ones_like(tokens), floats("f32", 8).detach()

        @functools.cache
        def loss() -> Any:
            module = import_module("liger_kernel.chunked_loss")
            return module.LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False)

        return layer, {
            "liger": lambda x, w: loss()(x.view(8, -1, hidden), w, tokens, mask, advantages)[0]
        }
    options = {"metrics": dict(return_token_accuracy=True), "log_probs": dict(reduction="none")}
    return layer, {"liger": functools.partial(fused, **options.get(kind, {}))}


def _transcripts(size: list[Any]) -> list[torch.Tensor]:
    return [ids(values).int() for values in data.transcripts(*size)]


def ctc_loss(size: list[Any], dtype: str) -> Problem:
    """The logits are time-major, and the lengths on the host, as PyTorch wants them."""
    examples, frames, _, classes, _ = size
    labels, *lengths = _transcripts(size)
    lengths = [each.tolist() for each in lengths]
    # PyTorch takes cuDNN's kernel for int32 labels that are joined on the host, and else its own.
    joined = torch.cat([row[:count] for row, count in zip(labels.cpu(), lengths[1])])

    def loss(targets: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
        log_probs = F.log_softmax(x, -1, dtype=torch.float32)
        return F.ctc_loss(log_probs, targets, *lengths, reduction="none")

    return lambda: [floats(dtype, frames, examples, classes)], {
        "torch": functools.partial(loss, labels.long()),
        "torch with cuDNN": functools.partial(loss, joined),
    }


def ctc_align(size: list[Any], dtype: str) -> Problem:
    """torchaudio aligns one example at a time."""
    examples, frames, _, classes, _ = size
    labels, *lengths = _transcripts(size)
    ends = list(zip(*[each.tolist() for each in lengths]))

    def align(x: torch.Tensor) -> torch.Tensor:
        function = import_module("torchaudio.functional").forced_align
        each = zip(F.log_softmax(x, -1, dtype=torch.float32), labels, ends)
        return torch.stack([function(p[None, :t], y[None, :u])[1].sum() for p, y, (t, u) in each])

    return lambda: [floats(dtype, examples, frames, classes).detach()], {"torchaudio": align}


def _rnnt_loss(logits: torch.Tensor, transcripts: list[torch.Tensor]) -> torch.Tensor:
    function = import_module("torchaudio.functional").rnnt_loss
    return function(logits, *transcripts, blank=0, reduction="none")


def transducer_loss(size: list[Any], dtype: str) -> Problem:
    (examples, frames, labels, classes, _), transcripts = size, _transcripts(size)
    return lambda: [floats(dtype, examples, frames, labels + 1, classes)], {
        "torchaudio": lambda logits: _rnnt_loss(logits, transcripts)
    }


def linear_transducer_loss(size: list[Any], hidden: int, dtype: str) -> Problem:
    """torchaudio takes no bfloat16, so it gets float16."""
    (examples, frames, labels, classes, _), transcripts = size, _transcripts(size)
    dtype = "f16" if dtype == "bf16" else dtype

    def inputs() -> list[Any]:
        rows = [floats(dtype, examples, n, hidden, scale=0.5) for n in (frames, labels + 1)]
        kernel = floats(dtype, classes, hidden, scale=hidden**-0.5)
        return [*rows, kernel, floats(dtype, classes, scale=0.1)]

    def loss(encoded: Any, predicted: Any, kernel: Any, bias: Any) -> torch.Tensor:
        joined = torch.tanh(encoded[:, :, None] + predicted[:, None])
        return _rnnt_loss(F.linear(joined, kernel, bias), transcripts)

    return inputs, {"torchaudio": loss}


def _torch_and_compiled(function: Callable[..., Any]) -> dict[str, Callable[..., Any]]:
    return {"torch": function, "torch.compile": torch.compile(function, dynamic=False)}


def rms_norm(shape: list[int], dtype: str) -> Problem:
    """As in the other norms, the parameters have the input's dtype, which PyTorch requires."""
    contenders = _torch_and_compiled(lambda x, w: F.rms_norm(x, w.shape, w, 1e-6))
    contenders["liger"] = lambda x, w: _liger().liger_rms_norm(x, w, 1e-6)
    return lambda: [floats(dtype, *shape), floats(dtype, shape[-1])], contenders


def rms_norm_with_residual(shape: list[int], dtype: str) -> Problem:
    def inputs() -> list[Any]:
        return [floats(dtype, *shape), floats(dtype, *shape).detach(), floats(dtype, shape[-1])]

    contenders = _torch_and_compiled(lambda x, r, w: (F.rms_norm(s := x + r, w.shape, w, 1e-6), s))
    contenders["liger"] = lambda x, r, w: _liger().liger_fused_add_rms_norm(x, r, w, 1e-6)
    return inputs, contenders


def layer_norm(shape: list[int], dtype: str) -> Problem:
    contenders = _torch_and_compiled(lambda x, w, b: F.layer_norm(x, w.shape, w, b, 1e-6))
    contenders["liger"] = lambda x, w, b: _liger().liger_layer_norm(x, w, b, 1e-6)
    return lambda: [floats(dtype, *size) for size in (shape, shape[-1:], shape[-1:])], contenders


def group_norm(shape: list[int], groups: int, dtype: str) -> Problem:
    """With SiLU, and the channels first, as both libraries' kernels want them."""
    batch, *spatial, channels = shape
    sizes = [batch, channels, *spatial], [channels], [channels]
    contenders = _torch_and_compiled(lambda x, w, b: F.silu(F.group_norm(x, groups, w, b, 1e-6)))
    contenders["liger"] = lambda *arrays: F.silu(
        _liger().liger_group_norm(*arrays, channels, groups, 1e-6)
    )
    return lambda: [floats(dtype, *size) for size in sizes], contenders


def bag(table: int, width: int, count: int, dtype: str, skew: str) -> Problem:
    indices = ids(data.table_ids(32 * count, table, skew))
    offsets = ids([0, *data.lengths(32 * count, count, "uniform").cumsum()[:-1]])
    weights = floats(dtype, 32 * count).detach()
    return lambda: [floats(dtype, table, width)], {
        "torch": lambda t: F.embedding_bag(
            indices, t, offsets, mode="sum", per_sample_weights=weights
        )
    }


def lookup(table: int, width: int, count: int, dtype: str) -> Problem:
    indices = ids(data.table_ids(count, table))
    return lambda: [floats(dtype, table, width)], {"torch": lambda t: F.embedding(indices, t)}


def synchronize() -> None:
    if DEVICE == "cuda":
        torch.cuda.synchronize()


def time(inputs: Callable[[], list[Any]], function: Callable[..., Any]) -> dict[str, float]:
    sets = [inputs()]
    sets += [inputs() for _ in range(timing.copies_for(sum(a.nbytes for a in sets[0])) - 1)]
    result = function(*sets[0])
    results = result if isinstance(result, tuple) else (result,)
    cotangent = [torch.randn_like(each) if each.ndim else None for each in results]
    del result, results
    rotation = itertools.cycle(sets)

    def run(calls: int) -> None:
        for args in itertools.islice(rotation, calls):
            results = function(*args)
            if moving := [a for a in args if a.requires_grad]:
                torch.autograd.grad(results, moving, cotangent)
            del results
        synchronize()

    return timing.measure(run)


def row(description: dict[str, Any], on_gpu: bool) -> dict[str, Any]:
    """Times each peer of the workload that a `Workload.peer` describes."""
    if on_gpu != (DEVICE == "cuda"):
        raise RuntimeError(f"this PyTorch runs on {DEVICE}, and JAX does not")
    peers = ("torch", "torchaudio", "triton", "liger_kernel", "cut_cross_entropy")
    versions = {
        d.name: d.version for d in metadata.distributions() if d.name.replace("-", "_") in peers
    }
    found: dict[str, Any] = {"versions": versions, "times": {}, "failures": {}}
    inputs, contenders = globals()[description.pop("op")](**description)
    for peer, function in contenders.items():
        try:
            found["times"][peer] = time(inputs, function)
        except Exception as error:
            found["failures"][peer] = type(error).__name__
            print(peer, repr(error)[:300], file=sys.stderr)
    return found if found["times"] else found | {"skipped": "none of its peers ran"}
