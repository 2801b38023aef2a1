"""Sends the rows of long sequences, and their gradients, only to the devices that need them.

Each use of a sequence concerns two devices: the one that has its example, and its owner, which
holds its row. One all-to-all serves all pairs of devices. Its shape must be static, but how many
uses a pair shares depends on the ids. So the program has that exchange in several capacities, and
runs the least that fits. The largest fits any ids, so no use is ever dropped.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxgpuops._engines.segments.indexing import scatter, take
from jaxgpuops._engines.segments.jobs import DROPPED
from jaxgpuops._ops.tables.batches import Group
from jaxgpuops._ops.tables.placement import Placement


def is_routed(group: Group, place: Placement) -> bool:
    """Returns whether a group is of long sequences, whose examples are split over the devices."""
    return group.members[0].is_long_sequence and place.spec_for(group.batch) != jax.P()


def _capacities(uses: int, devices: int) -> list[int]:
    """Returns the capacities for one pair of devices, if each device has `uses` uses.

    They are 1.25, 2, 4, 8 and so on times an even share, up to all the uses.
    """
    factors = [1.25, *(2**power for power in range(1, devices.bit_length() + 1))]
    return sorted({min(math.ceil(factor * uses / devices), uses) for factor in factors})


def _ranks(flags: jax.Array) -> jax.Array:
    """Numbers the true `flags` along the last axis from 0, and gives the others DROPPED."""
    return jnp.where(flags, jnp.cumsum(flags, -1, jnp.int32) - 1, DROPPED)


class _Side(NamedTuple):
    """Says where one side of the exchange has each of some uses."""

    peers: jax.Array  # the device on the other side
    ranks: jax.Array  # among the uses that are shared with that device, or DROPPED

    def places(self, capacity: Any) -> jax.Array:
        """Returns each use's row in the exchanged array, which has `capacity` for each peer."""
        return jnp.where(self.ranks >= 0, self.peers * capacity + self.ranks, DROPPED)

    def uses(self, capacity: int, devices: int) -> jax.Array:
        """Inverts `places`: returns each row's use, or DROPPED for a row that is left over."""
        numbers = lax.iota(jnp.int32, len(self.ranks))
        return scatter("set", DROPPED, numbers, self.places(capacity), devices * capacity)


class Route(NamedTuple):
    """One device's view of the exchange for a group of sequences."""

    place: Placement
    owned: _Side  # of all the devices' uses, those whose rows this device holds
    own: _Side  # the uses of this device's examples
    load: jax.Array  # the most uses that any pair of devices shares

    @classmethod
    def of(cls, place: Placement, rows: jax.Array, held: int) -> "Route":
        """Plans the exchange from all the uses' `rows`, if each device holds `held` rows."""
        devices, device = place.devices, place.first_row(1)
        # An id outside its table has no owner. Each device in turn makes the NaN for one.
        owners = jnp.where(rows >= 0, rows // held, lax.iota(jnp.int32, len(rows)) % devices)
        owners = jnp.where(rows == DROPPED, DROPPED, owners).reshape(devices, -1)
        senders = lax.broadcasted_iota(jnp.int32, owners.shape, 0)
        owned = _Side(senders.ravel(), _ranks(owners == device).ravel())
        mine = lax.dynamic_index_in_dim(owners, device)
        own = _Side(mine[0], _ranks(mine == senders).max(0))
        return cls(place, owned, own, lax.pmax(own.ranks.max() + 1, place.axes))

    def _exchanged(self, rows: jax.Array) -> jax.Array:
        return lax.all_to_all(rows, self.place.axes, 0, 0, tiled=True)

    def _with_least_capacity(self, function: Callable[[int], Any]) -> Any:
        capacities = _capacities(len(self.own.ranks), self.place.devices)
        choice = (self.load > jnp.int32(capacities)).sum()
        return lax.switch(choice, [functools.partial(function, size) for size in capacities])

    def fetched(self, rows_of: Callable[[jax.Array], jax.Array]) -> jax.Array:
        """Returns a row for each of this device's uses, which the owners make with `rows_of(uses)`.

        An ignored use gets zeros.
        """

        def exchange(capacity: int) -> jax.Array:
            received = self._exchanged(rows_of(self.owned.uses(capacity, self.place.devices)))
            return take(received, self.own.places(capacity))

        return self._with_least_capacity(exchange)

    def delivered(self, gradients: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Sends the gradient of each of this device's uses to its owner.

        It returns what arrived, padded to a row for each use of any device, and each use's row in
        that, which is DROPPED unless this device is its owner.
        """

        def exchange(capacity: int) -> tuple[jax.Array, jax.Array]:
            received = self._exchanged(take(gradients, self.own.uses(capacity, self.place.devices)))
            padding = len(self.owned.ranks) - len(received)
            return jnp.pad(received, ((0, padding), (0, 0))), self.owned.places(capacity)

        return self._with_least_capacity(exchange)
