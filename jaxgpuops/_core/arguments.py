"""What the public functions share: compilation, dtype rules and argument checks.

`@public` jits a function and prepares its arguments. The checks take `op`, the public function's
name, and often `name`, the argument's, for their error messages.
"""

import difflib
import functools
import inspect
import itertools
import math
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxgpuops._core import jax_private

FLOATS = tuple(map(jnp.dtype, (jnp.float32, jnp.bfloat16, jnp.float16, jnp.float64)))
_SYMBOLIC_SIZE = 1024  # what a symbolic size counts as when an algorithm is chosen by size
_INT32 = np.iinfo(np.int32)
# The names under which the public functions take ids.
_ID_ARGUMENTS = frozenset(("indices", "labels", "location", "rows"))


def _is_variable(value: Any) -> bool:
    """Whether a value stands for an array, as a variable of Keras or of Flax NNX does."""
    if not hasattr(type(value), "__jax_array__"):
        return False
    return not (isinstance(value, jax.Array) or jax.export.is_symbolic_dim(value))


def _has_variables(tree: Any) -> bool:
    return any(map(_is_variable, jax.tree.leaves(tree, is_leaf=_is_variable)))


def read_variables(tree: Any) -> Any:
    """Returns `tree` with each variable's present value in its place.

    That must happen outside jit, which refuses a Keras variable, and whose cache would not see
    that a static one has changed. `public` does it, so only code that runs before that needs to.
    """
    if not _has_variables(tree):
        return tree
    return jax.tree.map(
        lambda leaf: leaf.__jax_array__() if _is_variable(leaf) else leaf,
        tree,
        is_leaf=_is_variable,
    )


def _is_frozen(value: Any) -> bool:
    """Whether a static argument is hashable as it is."""
    # Every eager call gets here, and a tuple of types is faster than a union.
    if value is None or isinstance(value, (str, int, float)):
        return True
    if isinstance(value, tuple):
        return all(map(_is_frozen, value))
    return not (isinstance(value, (list, np.ndarray, jax.Array)) or _is_variable(value))


def frozen(op: str, name: str, value: Any) -> Any:
    """Returns a static argument in hashable form: lists and arrays become tuples or numbers."""
    if _is_variable(value):
        value = read_variables(value)
    if isinstance(value, jax.core.Tracer):
        raise TypeError(
            f"{op}: {name}={value} is traced, but it must be known at compile time. "
            "Pass a Python value, or list it in jit's static_argnames."
        )
    if isinstance(value, np.ndarray | jax.Array):
        value = value.tolist()
    return tuple(frozen(op, name, v) for v in value) if isinstance(value, list | tuple) else value


def _would_wrap(ids: Any) -> bool:
    """Whether JAX, with x64 off, would turn these ids into other numbers."""
    if not isinstance(ids, (np.ndarray, np.integer, int)) or jax.config.jax_enable_x64:
        return False
    ids = np.asarray(ids)
    is_wide = ids.dtype.kind in "iu" and ids.itemsize == 8 and ids.size > 0
    return is_wide and not _INT32.min <= int(ids.min()) <= int(ids.max()) <= _INT32.max


def _narrow_ids(arguments: dict[str, Any]) -> None:
    """Casts 64-bit ids to int32 in `arguments`, keeping which are out of range or ignored."""
    ignored = arguments.get("ignore_index")
    if ignored is not None and not _INT32.min < ignored < _INT32.max:
        arguments["ignore_index"] = int(_INT32.min)

    def narrowed(ids: Any) -> Any:
        if not isinstance(ids, np.ndarray | np.integer | int):
            return ids
        clipped = np.clip(ids, _INT32.min + 1, _INT32.max).astype(np.int32)
        if ignored is None:
            return clipped
        return np.where(ids == ignored, np.int32(arguments["ignore_index"]), clipped)

    for name in arguments.keys() & _ID_ARGUMENTS:
        if any(map(_would_wrap, jax.tree.leaves(arguments[name]))):
            arguments[name] = jax.tree.map(narrowed, arguments[name])


def _check_ignore_index(op: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral | None):
        raise TypeError(
            f"{op}: ignore_index={value!r} is not valid. Pass one integer, or None. To ignore "
            "several ids, map them to one with jnp.where first."
        )


def _explain_refusal(op: str, known: Sequence[str], static: Collection[str], given: Any) -> None:
    """Raises an error that names the argument, if one of `given` is why `jax.jit` has refused."""
    for name, value in given.items():
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1)
            remedy = f"Did you mean {nearest[0]}?" if nearest else f"Pass some of {list(known)}."
            raise TypeError(f"{op}: there is no argument {name!r}. {remedy}") from None
        for leaf in () if name in static else jax.tree.leaves(read_variables(value)):
            if isinstance(leaf, numbers.Number | np.generic | np.ndarray | jax.Array):
                continue
            remedy = "Pass an array or a number."
            if isinstance(leaf, str):
                remedy = f"Pass an array, and options by name: {sorted({*static} & {*known})}."
            elif callable(leaf) and not isinstance(leaf, type):
                remedy = "Pass an array or a number; for a schedule, its value `schedule(step)`."
            raise TypeError(f"{op}: {name} is a {type(leaf).__name__}. {remedy}") from None


def public[F: Callable[..., Any]](*static: str) -> Callable[[F], F]:
    """Jits a public function, so that an eager call runs its checks once for each signature.

    `static` names the static arguments, besides `implementation`. The wrapper also makes those
    hashable, reads a framework's variables, and keeps 64-bit NumPy ids from wrapping around.
    """

    def decorate(function: F) -> F:
        takes_implementation = "implementation" in inspect.signature(function).parameters
        static_names = frozenset((*static, *["implementation"] * takes_implementation))
        compiled = jax.jit(function, static_argnames=static_names)
        signature = inspect.signature(function)
        in_order = tuple(signature.parameters)

        def needs_preparing(name: str, value: Any) -> bool:
            if name == "ignore_index":
                return value is not None and type(value) is not int
            if name in static_names:
                return not _is_frozen(value)
            if value is None or isinstance(value, jax.Array):
                return False
            if _has_variables(value):
                return True
            return name in _ID_ARGUMENTS and any(map(_would_wrap, jax.tree.leaves(value)))

        def prepared(op: str, bound: inspect.BoundArguments) -> Any:
            for name, value in bound.arguments.items():
                is_static = name in static_names
                bound.arguments[name] = (
                    frozen(op, name, value) if is_static else read_variables(value)
                )
            _check_ignore_index(op, bound.arguments.get("ignore_index"))
            ids = [bound.arguments.get(name) for name in _ID_ARGUMENTS]
            if any(map(_would_wrap, jax.tree.leaves(ids))):
                _narrow_ids(bound.arguments)
            return compiled(*bound.args, **bound.kwargs)

        @functools.wraps(function)
        def call(*args: Any, **named: Any) -> Any:
            if jax.config.jax_disable_jit:  # `debug_nans` would stop at the NaN kept for bad values
                with jax.disable_jit(False):
                    return call(*args, **named)
            given = dict(zip(in_order, args), **named)
            op = given.get("op", function.__name__)  # for a helper that ops share
            try:
                if any(itertools.starmap(needs_preparing, given.items())):
                    return prepared(op, signature.bind(*args, **named))
                return compiled(*args, **named)
            except TypeError:
                _explain_refusal(op, in_order, static_names, given)
                raise

        return call  # type: ignore[return-value]

    return decorate


def wide(dtype: DTypeLike) -> np.dtype:
    """Returns the dtype to compute in: float32 for half precision, and otherwise `dtype` itself."""
    dtype = jnp.dtype(dtype)
    return jnp.dtype(jnp.float32) if dtype in FLOATS[1:3] else dtype


def widen(x: jax.Array) -> jax.Array:
    """Casts half precision to float32, and leaves other dtypes as they are."""
    return x.astype(wide(x.dtype))


def is_float(dtype: DTypeLike) -> bool:
    """Whether `dtype` is a floating-point type, bfloat16 included."""
    return bool(jnp.issubdtype(dtype, jnp.floating))


def nominal_size(shape: Sequence[Any]) -> int:
    """Returns the number of elements in `shape`. A symbolic size counts as `_SYMBOLIC_SIZE`."""
    return math.prod(_SYMBOLIC_SIZE if jax.export.is_symbolic_dim(n) else n for n in shape)


def nominal_bytes(shape: Sequence[Any], dtype: Any) -> int:
    """Returns the bytes of an array of this shape and dtype, counted as in `nominal_size`."""
    return nominal_size(shape) * jnp.dtype(dtype).itemsize


def lowest(dtype: DTypeLike) -> Any:
    """Returns the identity of a maximum: -inf, or the dtype's smallest integer."""
    return -np.inf if is_float(dtype) else int(jnp.iinfo(dtype).min)


def invalid_value(dtype: DTypeLike) -> Any:
    """Returns the result for a bad id at run time: NaN, or the integer farthest from 0."""
    if is_float(dtype):
        return np.nan
    return int(jnp.iinfo(dtype).min or jnp.iinfo(dtype).max)


def promoted(op: str, *values: ArrayLike, integers: bool = False) -> np.dtype:
    """The result's dtype by jnp's rules. Integers become floats unless `integers` is set."""
    dtype = jnp.result_type(*values)
    if jnp.issubdtype(dtype, jnp.integer) or dtype == jnp.bool_:
        if not integers:
            return jnp.dtype(jnp.float64 if dtype.itemsize == 8 else jnp.float32)
        if jnp.issubdtype(dtype, jnp.bool_) or jnp.iinfo(dtype).bits >= 8:
            return dtype
    if dtype not in FLOATS:
        raise TypeError(
            f"{op}: dtype {dtype} is not supported. "
            "Cast the input to float32, bfloat16, float16 or float64."
        )
    return dtype


def weak_like(result: jax.Array, *values: ArrayLike | None) -> jax.Array:
    """Gives `result` a weak type if all the values that decide its dtype have one, as jnp does."""
    given = [jax.typeof(value) for value in values if value is not None]
    numeric = [type_ for type_ in given if type_.dtype != jnp.bool_]
    deciding = [type_ for type_ in numeric if is_float(type_.dtype)] or numeric
    is_weak = deciding and all(type_.weak_type for type_ in deciding)
    return jax_private.weak(result) if is_weak else result


def as_real(op: str, value: ArrayLike, integers: bool = False) -> jax.Array:
    """Returns `value` as a float array. With `integers`, integers stay and bools become int32."""
    array = jnp.asarray(value)
    dtype = promoted(op, array, integers=integers)
    return array.astype(jnp.int32 if dtype == jnp.bool_ else dtype)


def as_bias(op: str, bias: ArrayLike) -> jax.Array:
    """Returns a bias as an array. A boolean one is refused, since it is surely meant as a mask."""
    array = jnp.asarray(bias)
    if array.dtype == jnp.bool_:
        raise TypeError(
            f"{op}: bias has dtype bool, and would be added as 0 and 1. To mask with it, pass "
            "jnp.where(mask, 0, -jnp.inf)."
        )
    return array


def ready_for(op: str, array: jax.Array, other: jax.Array) -> jax.Array:
    """Casts `array` to its common dtype with `other`, unless a kernel's widening does as much."""
    dtype = promoted(op, array, other, integers=True)
    return array if wide(array.dtype) == wide(dtype) else array.astype(dtype)


def as_ids(op: str, name: str, value: ArrayLike) -> jax.Array:
    """Returns `value` as integer ids. Raises TypeError for another dtype, unless it is empty."""
    if isinstance(value, tuple) and any(getattr(part, "ndim", 0) for part in value):
        raise TypeError(
            f"{op}: {name} is a tuple of {len(value)} arrays. Pass one array of ids, and any "
            "lengths or offsets by name."
        )
    ids = jnp.asarray(value)
    if ids.size == 0:
        return ids.astype(jnp.int32)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"{op}: {name} has dtype {ids.dtype}. Cast it to an integer dtype.")
    return ids


def equals(ids: jax.Array, value: int | None) -> jax.Array:
    """`ids == value`, where a value that the dtype cannot hold does not wrap around."""
    limits = jnp.iinfo(ids.dtype)
    if value is None or not limits.min <= value <= limits.max:
        return jnp.zeros_like(ids, bool)
    return ids == np.array(value, ids.dtype)


def within(ids: jax.Array, count: int) -> jax.Array:
    """`0 <= ids < count`, for any integer dtype."""
    if jax.export.is_symbolic_dim(count):
        narrow = ids.astype(jnp.int32)
        return within(ids, _INT32.max) & (narrow < jnp.asarray(count, jnp.int32))
    if count == 0:
        return jnp.zeros_like(ids, bool)
    return (ids >= 0) & (ids <= np.array(min(count - 1, jnp.iinfo(ids.dtype).max), ids.dtype))


def is_integer(value: Any, least: int, most: int) -> bool:
    """Whether a value is an integer, and no bool, from `least` to `most`."""
    is_whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    return is_whole and least <= int(value) <= most


def one_of(op: str, name: str, value: Any, choices: Collection[Any]) -> None:
    """Raises ValueError unless `value` is one of `choices`."""
    if value not in choices:
        raise ValueError(f"{op}: {name}={value!r} is unknown. Pass one of {list(choices)}.")


def as_axis(op: str, axis: Any, rank: int) -> int:
    """Returns `axis` counted from 0. Raises ValueError if there is no such axis at this rank."""
    if not isinstance(axis, numbers.Integral) or not -rank <= int(axis) < rank:
        remedy = f"Pass an integer from {-rank} to {rank - 1}." if rank else "Give it an axis."
        raise ValueError(f"{op}: axis={axis!r} does not fit an input of rank {rank}. {remedy}")
    return int(axis) % rank


def as_axes(op: str, axis: Any, rank: int) -> tuple[int, ...]:
    """Returns sorted axes counted from 0, given one axis, a tuple of them, or None for all."""
    given = range(rank) if axis is None else axis if isinstance(axis, tuple) else (axis,)
    found = sorted(as_axis(op, one, rank) for one in given)
    if len(set(found)) != len(found):
        raise ValueError(f"{op}: axis={axis!r} names an axis twice. Name each one once.")
    return tuple(found)


def same_shape(op: str, name: str, array: jax.Array, shape: tuple[int, ...], why: str) -> None:
    """Raises ValueError unless `array` has `shape`. The message gives `why` as the reason."""
    if array.shape != shape:
        raise ValueError(f"{op}: {name} has shape {array.shape}. Pass shape {shape}: {why}.")


def broadcastable(op: str, name: str, array: jax.Array, shape: tuple[int, ...]) -> None:
    """Raises ValueError unless `array` can be broadcast to `shape`."""
    sizes = zip(array.shape[::-1], shape[::-1])
    if array.ndim > len(shape) or any(n not in (1, full) for n, full in sizes):
        raise ValueError(f"{op}: {name} has shape {array.shape}. Pass one that fits {shape}.")
