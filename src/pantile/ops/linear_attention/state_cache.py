"""States that are addressed by slot and updated in place, for serving."""

from __future__ import annotations

from typing import Any, NamedTuple

import pantile as pt


@pt.bundle("s h k v!?, b?")
class StateCache(NamedTuple):
    """With no `slots`, each sequence has the slot of its own number."""

    state_cache: Any = None
    slots: Any = None

    def slot(self, b: pt.Tile) -> pt.Tile:
        """One outside the cache reads zeros and writes nothing."""
        if self.slots is None:
            return b
        slot: pt.Tile = self.slots[b]
        valid = (slot >= -1) & (slot < pt.size("s"))
        pt.check(valid, "gated_delta_rule: slots must be slots of state_cache, or -1 for padding", got=slot)
        return slot


@pt.kernel("StateCache, b h k v! ->")
def copy_states(cache: StateCache, states: pt.Tensor, *, into_cache: bool) -> None:
    (b, h), (k, v) = pt.index("b h"), pt.tile("k v")
    if into_cache:
        cache.state_cache[cache.slot(b), h, k, v] = states[b, h, k, v]
    else:
        states[b, h, k, v] = cache.state_cache[cache.slot(b), h, k, v]
