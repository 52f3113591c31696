"""The KV cache. Each shard has a pool of slots, and a slot holds one token's key and value at one block."""

from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from cale_bench.engine.model import Model, Shard

Indices = NDArray[np.integer]


def get_slot_bytes(model: Model) -> int:
    return 2 * model.kv_heads * model.head_dim * model.dtype.itemsize


class KVPool:
    """The slots of one shard, which are freed by mark and sweep.

    Sequences share keys and values by referencing the same slots. A slot is free if no sequence references
    it. `reserve_bytes` is the part of `budget_bytes` that running jobs may grow into. Admission counts the
    reserve as free only for a row that runs alone.
    """

    def __init__(self, shard: Shard, budget_bytes: int, reserve_bytes: int = 0) -> None:
        model = shard.model
        self.shard = shard
        self.model = model
        self.slot_bytes = get_slot_bytes(model)
        self.slot_budget = max(1, budget_bytes // self.slot_bytes)
        self.reserve_slot_count = reserve_bytes // self.slot_bytes
        self.kv_buffer = torch.empty(
            self.slot_budget, 2, model.kv_heads, model.head_dim, dtype=model.dtype, device=shard.device
        )
        # No slot from this index on was ever allocated, so a sweep need not scan all of a large pool.
        self._high_water_mark = 0
        self.free_unreferenced_slots([])

    def free_unreferenced_slots(self, referenced_slots: Iterable[Indices]) -> None:
        """Free all slots except `referenced_slots`.

        Freed slots keep their contents until `allocate_slots`, so `retain_slots` can still recover them.
        """
        self._is_retained = np.zeros(self._high_water_mark, dtype=bool)
        for slots in referenced_slots:
            self._is_retained[slots] = True
        self.free_slot_count = self.slot_budget - int(np.count_nonzero(self._is_retained))
        self.reclaimable_slot_count = 0  # an upper bound on the slots that the next sweep would free
        self._free_slots: Indices | None = None  # built by the first allocation after this sweep

    def retain_slots(self, slots: Indices) -> Indices:
        """Mark `slots` as referenced, and return those that were free."""
        if self._free_slots is not None:
            # Slots were allocated after the last sweep, so nothing references a freed slot.
            return slots[:0].flatten()
        recovered_slots: Indices = slots[~self._is_retained[slots]]
        self._is_retained[recovered_slots] = True
        self.free_slot_count -= len(recovered_slots)
        return recovered_slots

    def release_slots(self, slots: Indices) -> None:
        """Free the `slots` that `retain_slots` returned."""
        self._is_retained[slots] = False
        self.free_slot_count += len(slots)

    def allocate_slots(self, count: int) -> Indices:
        """Return `count` free slots. The lowest indices are used first, so that a CPU touches few pages."""
        if self._free_slots is None:
            self._free_slots = np.flatnonzero(~self._is_retained)
        slots = self._free_slots[:count]
        self._free_slots = self._free_slots[count:]
        self.free_slot_count -= count
        missing_count = count - len(slots)
        if missing_count:
            unused_slots = np.arange(self._high_water_mark, self._high_water_mark + missing_count)
            slots = np.concatenate([slots, unused_slots])
            self._high_water_mark += missing_count
        if self._high_water_mark > len(self.kv_buffer):
            self._grow_buffer()
        return slots

    def _grow_buffer(self) -> None:
        """Enlarge `kv_buffer` for a single job that exceeds the budget, since a job cannot be split."""
        capacity, *slot_shape = self.kv_buffer.shape
        extra_slot_count = max(self._high_water_mark - capacity, capacity // 4)
        self.kv_buffer = torch.cat([self.kv_buffer, self.kv_buffer.new_empty(extra_slot_count, *slot_shape)])
