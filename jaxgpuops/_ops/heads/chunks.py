"""Runs one pass of any head: the matrix products around its loss, in a loop over chunks of rows.

For each chunk, `Work` computes `logits = x @ kernel + bias`, has a function of `losses.py` turn
them into losses and the logits' gradient, and multiplies that out to the gradients of `x`, `kernel`
and `bias`. So only one chunk's logits exist at a time. `kernel` is the linear layer's weight
matrix.
"""

import dataclasses
from collections.abc import Callable, Mapping, Set
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxgpuops._core import axes
from jaxgpuops._core.arguments import wide
from jaxgpuops._core.call import MeshAxes, Vmapped
from jaxgpuops._engines.chunks import loops, plans
from jaxgpuops._engines.rows import Backend
from jaxgpuops._engines.rows.shards import CLASSES, Columns, Uneven
from jaxgpuops._ops.heads.losses import Arrays, Chunk
from jaxgpuops._ops.heads.tokens import TokenStats

_PRODUCTS = {"logits": ("x", "kernel"), "teacher_logits": ("teacher_x", "teacher_kernel")}
_BIASES = {"logits": "bias", "teacher_logits": "teacher_bias"}
_OF_ROWS = ("unweighted", *TokenStats._fields)


def _finite(x: jax.Array) -> jax.Array:
    """`x` for the kernel's gradient, where a row without a cotangent must add 0, not 0 * NaN.

    A bad row that has one still shows, through the gradient of its logits.
    """
    return jnp.where(jnp.isfinite(x), x, 0)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _project(dot: Callable[..., jax.Array], x: jax.Array, kernel: jax.Array) -> jax.Array:
    return dot(x, kernel)


@partial(_project.defjvp, symbolic_zeros=True)
def _project_jvp(dot: Callable[..., jax.Array], primals: Any, tangents: Any) -> tuple[Any, Any]:
    (x, kernel), (dx, dkernel) = primals, tangents
    parts = [] if isinstance(dx, SymbolicZero) else [dot(dx, kernel)]
    parts += [] if isinstance(dkernel, SymbolicZero) else [dot(_finite(x), dkernel)]
    return _project(dot, x, kernel), sum(parts[1:], parts[0])


def held_dtype(array: jax.Array) -> Any:
    """Returns the dtype in which an array's gradient is held until the cotangent has scaled it.

    That is float32 for a float16 array, whose gradient could underflow before then.
    """
    return jnp.float32 if array.dtype == jnp.float16 else array.dtype


@dataclasses.dataclass(frozen=True)
class Work:
    """The static description of one pass of a head, whose `run` computes it."""

    backend: Backend
    of_logits: Callable[[Chunk], Arrays]
    terms: Mapping[str, str]  # the arguments' `axes` terms. Other arrays have one value per row.
    wanted: Set[str]  # arguments and "logits" for their gradients, and values for each row
    options: Mapping[str, Any]
    mesh_axes: MeshAxes
    uneven: Uneven
    vmapped: Vmapped

    def run(self, arrays: Arrays, weighs: bool) -> Arrays:
        """Returns the wanted values. `x`'s gradient is still to be summed over the split classes.

        `arrays["is_needed"]` marks the rows that have a weight or a cotangent. The others are left
        out, unless the pass `weighs` (their weights need a gradient), or JAX may differentiate it:
        JAX cannot reverse a loop of unknown length.
        """
        plan = self._plan(arrays)
        if self.backend.is_differentiated or not plan.skips:
            return self._run(plan, loops.over_every_row, True, arrays)
        return self._run(plan, loops.over_rows_that_count, weighs, arrays)

    def _class_axis(self, name: str) -> int | None:
        term = self.terms.get(name, "").split()
        return term.index(CLASSES) if CLASSES in term else None

    def _is_per_row(self, name: str) -> bool:
        return self.terms.get(name, axes.BATCH).startswith(axes.BATCH)

    def _classes(self, arrays: Arrays) -> int:
        return arrays["kernel"].shape[self._class_axis("kernel")]

    def _plan(self, arrays: Arrays) -> plans.Plan:
        x, products = arrays["x"], sum(name in arrays for name, _ in _PRODUCTS.values())
        dtype = jnp.result_type(self.options["logits_dtype"], arrays.get("bias", jnp.bool_))
        gradient = 0 if dtype == x.dtype else x.dtype.itemsize  # or else it replaces the logits
        held = dtype.itemsize + gradient // products
        rows = arrays["is_needed"].size
        shares_kernel = "kernel" not in {*self.vmapped.arguments, *self.wanted}
        sizes = rows, x.shape[-1], self._classes(arrays), held
        return plans.plan(self.backend.on_gpu, *sizes, self.vmapped.examples, shares_kernel)

    def kernel_gradient(self, arrays: Arrays, dlogits: jax.Array) -> jax.Array:
        """`x.T @ dlogits` over all the rows, as the kernel is stored, in float32 or wider."""
        x, classes = arrays["x"], dlogits.shape[-1]
        padded = loops.resized(dlogits.reshape(-1, classes), 1, self._plan(arrays).classes)
        dot = self._dot("rh,rc->K", "kernel", wide(x.dtype))
        total = dot(_finite(x).reshape(len(padded), x.shape[-1]), padded)
        return loops.resized(total, self._class_axis("kernel") or 0, classes)

    def _run(self, plan: plans.Plan, loop: Any, weighs: bool, arrays: Arrays) -> Arrays:
        shape, classes = arrays["is_needed"].shape, self._classes(arrays)
        rows = arrays["is_needed"].size
        columns, arrays = self._padded(plan, arrays | {"counts": _counts(arrays, weighs)})
        per_row = {
            name: array.reshape(rows, *array.shape[len(shape) :])
            for name, array in arrays.items()
            if self._is_per_row(name)
        }
        zeros = self._zeros(arrays | per_row)
        step = partial(self._step, columns, arrays, zeros)
        of_rows, sums = loop(step, plan, per_row, zeros)
        if "logits" in of_rows:
            of_rows["logits"] = loops.resized(of_rows["logits"], 1, classes)
        for name, total in sums.items():
            if (axis := self._class_axis(name)) is not None:
                sums[name] = loops.resized(total, axis, classes)
        return sums | {name: a.reshape((*shape, *a.shape[1:])) for name, a in of_rows.items()}

    def _padded(self, plan: plans.Plan, arrays: Arrays) -> tuple[Columns, Arrays]:
        """The arrays with the plan's number of classes, and which of those are real.

        The others are the caller's padding, that of an uneven split, and the plan's.
        """
        classes, real = self._classes(arrays), self.options["num_classes"]
        columns = Columns.of(classes, self.mesh_axes, {CLASSES: real} if real else self.uneven)
        for name, array in arrays.items():
            if (axis := self._class_axis(name)) is None:
                continue
            if columns.is_real is not None and self._needs_zeros_in_padding(name):
                is_real = lax.broadcast_in_dim(columns.is_real, array.shape, [axis])
                array = jnp.where(is_real, array, 0)
            arrays[name] = loops.resized(array, axis, plan.classes)
        if plan.classes == classes:
            return columns, arrays
        if "labels" in arrays:  # those of the next device would lie in this one's padding
            is_later = arrays["labels"] >= columns.first + classes
            arrays["labels"] = jnp.where(is_later, columns.first + plan.classes, arrays["labels"])
        is_real = jnp.ones(classes, bool) if columns.is_real is None else columns.is_real
        return columns._replace(is_real=loops.resized(is_real, 0, plan.classes)), arrays

    def _needs_zeros_in_padding(self, name: str) -> bool:
        """Whether NaN in an array's padded classes could reach a result. Clearing it takes a copy.

        The row formulas mask those classes. That leaves the product for the gradient of `x`, and
        any derivative that JAX takes of this pass.
        """
        return self.backend.is_differentiated or (name == "kernel" and "x" in self.wanted)

    def _zeros(self, arrays: Arrays) -> loops.Found:
        """Returns zeros for the wanted arrays: those with values for each row, and the sums."""
        of_rows, sums = {}, {}
        for name in sorted(self.wanted):
            if name in _OF_ROWS:
                dtype = jnp.int32 if name == "prediction" else wide(arrays["x"].dtype)
                like = arrays["labels" if name == "log_prob" else "counts"]
                of_rows[name] = jnp.zeros_like(like, dtype)
            elif name == "logits":
                shape = (arrays["counts"].shape[0], self._classes(arrays))
                of_rows[name] = jnp.zeros_like(arrays["x"], held_dtype(arrays["x"]), shape)
            elif self._is_per_row(name):
                of_rows[name] = jnp.zeros_like(arrays[name], held_dtype(arrays[name]))
            else:
                sums[name] = jnp.zeros_like(arrays[name], wide(arrays[name].dtype))
        return of_rows, sums

    def _dot(self, subscripts: str, kernel: str, dtype: Any) -> Callable[..., jax.Array]:
        """A product, in whose subscripts `K` stands for the axes of a kernel as it is stored."""
        explicit = subscripts.replace("K", "hc" if self._class_axis(kernel) else "ch")
        precision = self.options["precision"]
        return partial(jnp.einsum, explicit, precision=precision, preferred_element_type=dtype)

    def _step(self, columns: Columns, whole: Arrays, zeros: loops.Found, rows: Arrays) -> Any:
        """Computes one chunk: its rows' wanted values, and its terms of the wanted sums."""
        arrays, dtype = whole | rows, self.options["logits_dtype"]
        for name, (x, kernel) in _PRODUCTS.items():
            if x in arrays:
                dot = self._dot("rh,K->rc", kernel, jnp.promote_types(dtype, arrays[x].dtype))
                arrays[name] = _project(dot, arrays[x], arrays[kernel]).astype(dtype)
            if _BIASES[name] in arrays:
                arrays[name] += arrays[_BIASES[name]][None]
        wanted = self.wanted | ({"logits"} if self.wanted & {"x", "kernel", "bias"} else set())
        found = self.of_logits(Chunk(self.backend, columns, arrays, wanted, self.options))
        if (dlogits := found.get("logits")) is not None:
            summed, x, kernel = wide(dlogits.dtype), arrays["x"], arrays["kernel"]
            if "bias" in wanted:
                found["bias"] = dlogits.sum(0, dtype=summed)
            if "x" in wanted:
                found["x"] = self._dot("rc,K->rh", "kernel", summed)(dlogits, kernel)
            if "kernel" in wanted:
                found["kernel"] = self._dot("rh,rc->K", "kernel", summed)(_finite(x), dlogits)
            if "loss_scale" in found:
                for name in wanted & {"logits", "x", "kernel", "bias"}:
                    found[name] = found[name].astype(summed) / found["loss_scale"]

        def result(name: str, like: jax.Array) -> jax.Array:
            value = found[name] if name in found else jnp.zeros_like(arrays[name])
            return value.astype(like.dtype)

        return tuple({name: result(name, like) for name, like in part.items()} for part in zeros)


def _counts(arrays: Arrays, weighs: bool) -> jax.Array:
    """Returns which rows to compute: the needed ones, and with `weighs` those of weight 0 too.

    Such a row is still left out if it has no label or is not finite, as all its derivatives are 0.
    """
    if not weighs:
        return arrays["is_needed"]
    may_count: Any = True
    if "labels" in arrays:  # a row may have several
        may_count = (arrays["labels"] >= 0).any(range(arrays["x"].ndim - 1, arrays["labels"].ndim))
    for x, _ in _PRODUCTS.values():
        if x in arrays:
            may_count &= jnp.isfinite(arrays[x]).all(-1)
    return arrays["is_needed"] | may_count
