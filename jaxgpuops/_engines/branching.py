"""A predicate for `lax.cond` that keeps a rare, slow branch from running under vmap."""

import jax


@jax.custom_batching.custom_vmap
def in_any_example(flags: jax.Array) -> jax.Array:
    """Returns `flags.any()`; under vmap one answer for all examples, so that one branch runs."""
    return flags.any()


@in_any_example.def_vmap
def _in_any_of_all(_size: int, _is_mapped: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return in_any_example(flags), False
