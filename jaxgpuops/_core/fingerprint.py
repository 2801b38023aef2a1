"""A digest of a pass, for the key of JAX's persistent compilation cache.

Under an automatic mesh, a pass is traced for one device's share only while XLA compiles. The
program that the cache hashes holds nothing but a placeholder, so the placeholder gets this digest.
"""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax

from jaxgpuops._core import opaque, toolchain, traced
from jaxgpuops._core.call import Call
from jaxgpuops._core.table import Target


@functools.cache
def _package() -> bytes:
    """Hashes our source and the toolchain's versions, to cover code that runs only when split."""
    root = Path(__file__).parent.parent
    files = sorted({*root.rglob("*.py"), *(root / "_kernels").rglob("*.py")})
    versions = repr([toolchain.version(name) for name in ("jax", "jax-triton", "triton")])
    return hashlib.sha256(b"".join([versions.encode(), *map(Path.read_bytes, files)])).digest()


def _source(function: Callable[..., Any]) -> str:
    """Returns the text of the file or notebook cell that defines a pass, which may be a user's."""
    while isinstance(function, functools.partial):
        function = function.func
    try:
        return "".join(inspect.findsource(inspect.unwrap(function))[0])
    except (OSError, TypeError):  # made by `exec`, or not a plain function
        return repr(getattr(getattr(function, "__code__", None), "co_code", function))


def _unprinted(jaxpr: Any) -> Iterator[bytes]:
    """Yields what a jaxpr's text leaves out: its arrays' contents, and its kernels' code."""
    literals = [v.val for eqn in jaxpr.eqns for v in eqn.invars if hasattr(v, "val")]
    for array in (*getattr(jaxpr, "consts", ()), *literals):
        yield traced.array_bytes(array)
    for equation in jaxpr.eqns:
        for parameter in jax.tree.leaves(equation.params):
            if isinstance(parameter, opaque.Code):
                parameter = jax.make_jaxpr(parameter.function)(*[v.aval for v in equation.invars])
                yield _without_addresses(str(parameter))
            if hasattr(parameter, "eqns"):
                yield from _unprinted(parameter)
            elif hasattr(parameter, "described"):
                yield _without_addresses(parameter.described())


def _without_addresses(text: str) -> bytes:
    return re.sub(r" at 0x[0-9a-f]+", "", text).encode()


def of_pass(call: Call, target: Target, jaxpr: Any) -> str:
    """Hashes a pass's settings, its functions' source, and its jaxpr for the unsplit arrays."""
    what = (call, call.options, call.signature, call.operands, call.wanted)
    settings = (*what, call.tuning, call.config, target)
    digest = hashlib.sha256(_package())
    for text in (str(jaxpr), repr(settings), *map(_source, call.functions(target))):
        digest.update(_without_addresses(text))
    for part in _unprinted(jaxpr):
        digest.update(part)
    return digest.hexdigest()
