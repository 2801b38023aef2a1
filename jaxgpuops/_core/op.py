"""`define_op` makes an `Op` from a jnp reference and kernels. Calling it binds its forward pass."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core import axes as axes_lib
from jaxgpuops._core import (
    batching,  # noqa: F401 (it registers the primitive's rule)
    derivatives,  # noqa: F401 (it registers the primitive's rules)
    jax_private,
    meshes,
    primitive,
    settings,
    table,
)
from jaxgpuops._core.call import Call, Slot, leaves_by_key
from jaxgpuops._core.config import Config
from jaxgpuops._core.definition import Definition, Saved


@dataclasses.dataclass(frozen=True, eq=False)
class Op(Definition):
    """What `define_op` returns.

    Call it with its arrays, by name or in the order of its terms, and with static options by
    name. It returns its result, or a dict of them if it has several. With `outputs=n` or a tuple
    of names, it returns a list of its first n outputs or of the named ones.
    """

    def __call__(
        self,
        *args: Any,
        implementation: str | None = None,
        outputs: int | tuple[str, ...] | None = None,
        **named: Any,
    ) -> Any:
        arrays = {name: value for name, value in named.items() if _holds_an_array(value)}
        options = tuple(sorted((k, v) for k, v in named.items() if k not in arrays))
        with jax.disable_jit(False):
            return _apply(self, implementation, outputs, options, args, arrays)


def define_op(
    name: str,
    reference: Callable[..., Any],
    *,
    axes: str | Callable[..., str],
    forward: table.Source | None = None,
    backward: table.Source | None = None,
    reference_backward: Callable[..., Any] | None = None,
    cpu: table.Source | None = None,
    cpu_backward: table.Source | None = None,
    saves: Saved | Callable[..., Saved] | None = None,
    results: Sequence[str] = (),
    linear_in: Sequence[str] = (),
    vmap: Callable[..., Any] | None = None,
    backward_in_ops: Callable[..., Any] | None = None,
) -> Op:
    """Makes an op that works under every JAX transform and sharding, and lists it in the table.

    The functions get the arrays under the names that `axes` gives them, and return a dict by
    name, or just an array for the first output. An argument may be None, or a pytree.

    The passes may also declare `wanted`, the names of the values that they must return;
    `mesh_axes`, which maps each capitalised label that is split to the mesh axis names for its
    collectives; and `uneven`, which gives the whole length of such a label if it does not divide,
    so that the last devices' parts end in padding of any content.
    `zeros` names the arguments that are known to be 0, so that a pass need not have them in memory.
    `vmapped` has the number of `examples` that vmap runs the pass on at once, and the names of the
    `arguments` that differ between them.

    Args:
      name: The op's name in the table. Any name is allowed, even one that is already in use.
      reference: `reference(**arrays, **options)` in jnp. It returns the results, and any values
        to save for the backward pass.
      axes: The arrays' names and which of their axes can be split, such as
        `"x: ... _, scale: _ -> y: ... _"`: `...` stands for batch axes, a name for an axis that
        can be split (an output without it is the sum over the parts), and `_` for an axis that
        the op needs whole. Or a function of the op's arguments that returns such a string.
      forward: Like `reference`, but calls `launch`. `"module:function"` defers the import.
      backward: `backward(cotangent, outputs, **arrays, **options)` returns the arguments'
        gradients, and calls `launch`. If omitted, the reference's gradient is used.
      reference_backward: Like `backward`, in jnp. If omitted, JAX derives it from `reference`.
      cpu: Like `reference`, and the default on a CPU: jnp code that is faster or smaller there.
        JAX never differentiates it, so it may use loops and bit masks.
      cpu_backward: Like `backward`, beside `cpu`. If omitted, the reference's gradient is used.
      saves: A `Saved`, or a function of the op's arguments that returns one, and may declare
        `wanted`. By default the backward pass gets every argument and output.
      results: The outputs that a call returns; by default, the first. With several, `cotangent`
        is a dict, with None for a result that is not used. Any other output has the reference's
        gradient.
      linear_in: Each argument that the op is linear in while the others stay fixed, or `"x, y"`
        for a sum of terms. Derivatives of every order then stay on the kernels. `saves` must
        hold whatever else the forward pass reads, and saved outputs must not depend on these.
      vmap: `vmap(mapped, **arrays, **options, implementation)` computes many examples in one
        call, or returns None. `mapped` names the arguments that have the examples as a first
        axis. It is for mapped axes that cannot join the `...` axes. It returns the results; or if
        it declares `wanted`, those outputs.
      backward_in_ops: Like `backward`, but on whole arrays, and written with jnp and other ops. It
        gets `implementation`, and passes that on to them. Forward mode and higher derivatives then
        come from this function and run on those ops' kernels, instead of on the reference.
    """
    if isinstance(axes, str):
        axes_lib.Axes.parse(axes)  # so that a mistake shows where the op is defined
    entries = {table.REFERENCE: table.Entry(reference, reference_backward)}
    if forward is not None:
        entries[table.TRITON] = table.Entry(forward, backward)
    if cpu is not None:
        entries[table.CPU] = table.Entry(cpu, cpu_backward)
    groups = tuple(tuple(part.strip() for part in group.split(",")) for group in linear_in)
    backends = table.Backends(name, entries)
    table.enter(backends)
    return Op(backends, axes, tuple(results), saves, groups, vmap, backward_in_ops)


def define_op_over(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    reference: Any,
    kernels: Any,
    cpu: Any = None,
    **options: Any,
) -> Op:
    """`define_op` for passes that are written once, over an engine for each backend.

    Each pass gets `reference`, `kernels` or `cpu` as its first argument. The options are
    `define_op`'s.
    """
    if cpu is not None:
        options["cpu"] = functools.partial(forward, cpu)
        options["cpu_backward"] = functools.partial(backward, cpu)
    return define_op(
        name,
        functools.partial(forward, reference),
        forward=functools.partial(forward, kernels),
        backward=functools.partial(backward, kernels),
        reference_backward=functools.partial(backward, reference),
        **options,
    )


def _holds_an_array(value: Any) -> bool:
    return any(isinstance(leaf, jax.Array | np.ndarray) for leaf in jax.tree.leaves(value))


def _forward_pass(
    op: Op, implementation: str | None, options: dict[str, Any], args: Any, named: dict[str, Any]
) -> tuple[Call, list[jax.Array]]:
    """Checks the arguments against the signature, and returns the forward `Call` and operands."""
    text = op.axes if isinstance(op.axes, str) else op.axes(*args, **named, **options)
    signature = axes_lib.Axes.parse(text)
    side = signature.arguments
    arguments = dict(zip(side.names, args)) | named
    # Under the name of a term, a Python number is an array too.
    arguments |= {name: options.pop(name) for name in side.names if name in options}
    found = leaves_by_key(arguments)
    leaves = {k: found[k] for name in side.names for k in found if axes_lib.argument_of(k) == name}
    terms = {key: side.term(key) for key in found}
    if len(args) > len(side.names) or not all(
        term is not None and axes_lib.fits(term, jnp.ndim(found[key]))
        for key, term in terms.items()
    ):
        shapes = ", ".join(f"{key}: {jnp.shape(leaf)}" for key, leaf in found.items())
        raise ValueError(f"{op.name}: arguments of shapes {shapes} do not match axes={text!r}.")
    call = Call(
        op=op,
        direction="forward",
        implementation=op.backends.select(implementation),
        options=tuple(options.items()),
        tuning=settings.current_tuning(),
        config=Config.current(),
        signature=signature,
        structure=jax.tree.structure(arguments),
        operands=tuple(Slot("argument", key) for key in leaves),
        wanted=(),
    )
    return call, meshes.vary_together([jnp.asarray(leaf) for leaf in leaves.values()])


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3), inline=True)
def _apply(
    op: Op,
    implementation: str | None,
    outputs: int | tuple[str, ...] | None,
    options: tuple[tuple[str, Any], ...],
    args: tuple[Any, ...],
    named: dict[str, Any],
) -> Any:
    call, arrays = _forward_pass(op, implementation, dict(options), args, named)
    names = call.signature.outputs.names
    wanted = names[:outputs] if isinstance(outputs, int) else outputs or call.results
    if not set(wanted) <= set(names):
        raise ValueError(f"{op.name}: there are no outputs {wanted}. Pass some of {names}.")
    call = call.but(wanted=wanted)
    if call.implementation == table.REFERENCE:
        types = primitive.output_types(*map(jax.typeof, arrays), call=call)
        values = meshes.left_to_xla(call.reference, types)(*arrays)
    else:
        values = list(primitive.bind(call, *arrays).values())
        if any(array.weak_type for array in arrays):  # the reference says which results are weak
            types = jax.eval_shape(
                meshes.left_to_xla(call.reference, list(map(jax.typeof, values))), *arrays
            )
            values = [jax_private.weak(v) if t.weak_type else v for v, t in zip(values, types)]
    if len(values) == 1 and not isinstance(outputs, tuple):
        return values[0]
    return dict(zip(wanted, values)) if outputs is None else list(values)
