"""Steps the optimisers on the rows that a batch uses, with one sort and one op for each buffer."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxgpuops._core.arguments import public, read_variables, wide
from jaxgpuops._engines.segments import rounding
from jaxgpuops._engines.segments.jobs import DROPPED
from jaxgpuops._ops.tables import batches, passes, routing, uses
from jaxgpuops._ops.tables.batches import Group, Packed, Results
from jaxgpuops._ops.tables.layout import Buffer
from jaxgpuops._ops.tables.optimizers import Optimizer
from jaxgpuops._ops.tables.placement import Placement
from jaxgpuops._ops.tables.schema import Schema, State, checked_state, trained_arrays
from jaxgpuops._ops.tables.specs import Bags

_OP = "Collection.update"


class _Numbers(NamedTuple):
    """The traced numbers of one buffer's step, which every device gets."""

    rates: jax.Array  # a row for each different optimiser
    seed: jax.Array
    max_norm: jax.Array | None
    skip: jax.Array | None


def _optimizers(schema: Schema) -> dict[str, Optimizer]:
    """Returns the optimiser of each table that is looked up and not frozen."""
    found = {}
    for name in dict.fromkeys(feature.table for feature in schema.features.values()):
        if not schema.tables[name].trainable:
            continue
        if (optimizer := schema.optimizer_of(name)) is None:
            raise ValueError(
                f"{_OP}: optimizer=None. Give the Collection or its table {name!r} one, such as "
                "sgd(0.1), or freeze the table with trainable=False."
            )
        found[name] = optimizer
    return found


def _distinct(optimizers: Sequence[Any]) -> list[Optimizer]:
    """Compares by equality alone, since a schedule need not be hashable."""
    return [own for i, own in enumerate(optimizers) if own and own not in optimizers[:i]]


def _on_a_device(
    schema: Schema,
    groups: Sequence[Group],
    place: Placement,
    rate_rows: tuple[int, ...],
    implementation: str | None,
    split: tuple[dict[str, jax.Array], list[jax.Array | None]],
    gathered: tuple[list[Packed], list[Results | None]],
    step: _Numbers,
) -> dict[str, jax.Array]:
    """Updates the rows that this device holds.

    Each group's gradients are either in `gathered`, or in `split` if they are to be routed.
    """
    (arrays, unsent), buffer = split, groups[0].buffer
    held, parts, gradients = len(arrays["rows"]), [], []
    for group, packed, whole, own in zip(groups, *gathered, unsent):
        parts.append(uses.uses_of(group, packed, implementation))
        if own is None:
            gradients += [a.reshape(-1, buffer.width) for a in jax.tree.leaves(whole)]
        else:
            route = routing.Route.of(place, parts[-1].rows, held)
            received, places = route.delivered(own.reshape(-1, buffer.width))
            parts[-1] = parts[-1]._replace(bags=places)
            gradients.append(received)
    listed, dtype = uses.joined(groups, parts), groups[0].common_dtype(gradients)

    # A use that is dropped costs no work, so skipping and freezing need no copy of the state.
    targets, is_frozen = listed.rows, [not schema.tables[k].trainable for k in buffer.starts]
    if any(is_frozen):
        targets = jnp.where(buffer.by_table(targets, is_frozen, bool), DROPPED, targets)
    if step.skip is not None:
        targets = jnp.where(step.skip, DROPPED, targets)
    updated = passes.UPDATE(
        buffer=arrays,
        targets=targets,
        bags=listed.bags,
        weights=listed.weights,
        gradients=jnp.concatenate([gradient.astype(dtype) for gradient in gradients]),
        rates=step.rates,
        seed=step.seed,
        first_row=place.first_row(held),
        max_norm=step.max_norm,
        moments=schema.moments_of(buffer),
        rate_rows=rate_rows,
        outputs=tuple(arrays),
        implementation=implementation,
    )
    return dict(zip(arrays, updated))


def _trained_groups(schema: Schema, buffer: Buffer, batch: Mapping[str, Bags]) -> list[Group]:
    """Leaves out a group whose tables are all frozen. The others are packed as in a lookup."""
    groups = batches.groups_of(_OP, buffer, schema.features, batch)
    return [g for g in groups if any(schema.tables[m.feature.table].trainable for m in g.members)]


@public("schema")
def _update(
    schema: Schema,
    state: State,
    batch: dict[str, Bags],
    gradients: dict[str, Any],
    scheduled: list[Any],
    skip: Any,
    max_norm: Any,
    *,
    implementation: str | None,
) -> State:
    optimizers, count, buffers = _optimizers(schema), checked_state(_OP, state)["step"], {}
    everyone = _distinct(list(optimizers.values()))
    if max_norm is not None:  # a traced limit that is not valid must not reach the state either
        skip = ~(max_norm > 0) if skip is None else skip | ~(max_norm > 0)
    for buffer in schema.buffers:
        if not (groups := _trained_groups(schema, buffer, batch)):
            continue
        moments, dtype = schema.moments_of(buffer), wide(buffer.dtype)
        arrays = trained_arrays(_OP, state, moments)
        place = Placement.of(_OP, schema.stripes, arrays["rows"])
        by_table = [optimizers.get(name) for name in buffer.starts]
        distinct = _distinct(by_table)
        rates = [own._rates(count, scheduled[everyone.index(own)], dtype) for own in distinct]
        step = _Numbers(
            jnp.stack(rates),
            rounding.seed_from(np.uint32(int(buffer.digest, 16)), count),
            None if max_norm is None else jnp.asarray(max_norm, dtype),
            skip,
        )
        rate_rows = tuple(distinct.index(own) if own else 0 for own in by_table)
        packed = [(g.pack_gradients(_OP, gradients), routing.is_routed(g, place)) for g in groups]
        after = place.on_each_device(
            functools.partial(_on_a_device, schema, groups, place, rate_rows, implementation),
            (arrays, [own.slotted if is_routed else None for own, is_routed in packed]),
            (
                [group.pack(batch) for group in groups],
                [None if is_routed else own for own, is_routed in packed],
            ),
            step,
            out=place.spec,
        )
        buffers[buffer.key] = {moments.keys.get(role, role): a for role, a in after.items()}
    count = count + 1 if skip is None else jnp.where(skip, count, count + 1)
    return {**state, "step": count, "buffers": {**state["buffers"], **buffers}}


def _check_options(skip: Any, max_norm: Any) -> None:
    if np.shape(skip) != () or getattr(skip, "dtype", type(skip)) not in (bool, np.dtype(bool)):
        raise TypeError(f"{_OP}: skip={skip!r}. Pass one boolean, such as ~jnp.isfinite(loss).")
    if max_norm is None:
        return
    is_number = isinstance(max_norm, numbers.Real | np.ndarray | jax.Array)
    is_scalar = is_number and np.shape(max_norm) == ()
    if not is_scalar or not (isinstance(max_norm, jax.core.Tracer) or float(max_norm) > 0):
        raise ValueError(f"{_OP}: max_norm={max_norm!r}. Pass one number above 0, or None.")


def update(
    schema: Schema,
    state: State,
    batch: Mapping[str, Any],
    gradients: Mapping[str, Any],
    skip: Any,
    max_norm: Any,
    implementation: str | None,
) -> State:
    """Checks the arguments, and returns the state after one step."""
    names, optimizers = list(schema.features), _optimizers(schema)
    bags = batches.checked(_OP, batch, names)
    frozen = [name for name in names if schema.features[name].table not in optimizers]
    batches.check_names(_OP, "gradients", gradients, "feature", names, optional=frozen)
    state, skip, max_norm = read_variables((state, skip, max_norm))
    _check_options(skip, max_norm)
    # A schedule runs here, since the jitted update would keep what it gave when it was traced.
    rates = [optimizer.learning_rate for optimizer in _distinct(list(optimizers.values()))]
    count = checked_state(_OP, state)["step"]
    return _update(
        schema,
        state,
        bags,
        {name: gradient for name, gradient in gradients.items() if name not in frozen},
        [rate(count) if callable(rate) else None for rate in rates],
        None if skip is False else skip,
        max_norm,
        implementation=implementation,
    )
