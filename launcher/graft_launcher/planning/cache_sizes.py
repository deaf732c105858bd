"""Divides the spare memory between state slots and KV blocks."""

import math
from collections.abc import Sequence

from graft_common.errors import LaunchError
from graft_launcher.config.flags.server import LimitFlags
from graft_launcher.config.plan_flags import PlanFlags
from graft_launcher.planning.budget import DeviceBudget, DeviceDefaults

# One for the request, and one for a snapshot of its prompt.
SLOTS_PER_REQUEST = 2
# Blocks of no layers still cost the router some 60 bytes each.
MAX_EMPTY_BLOCKS = 2**20


class CacheSizer:
    """Every device gets the same number of slots and of blocks, so the tightest decides each."""

    def __init__(
        self,
        flags: PlanFlags,
        budgets: Sequence[DeviceBudget],
        defaults: DeviceDefaults,
        max_total_tokens: int,
        block_size: int,
    ) -> None:
        self._batching = flags.batching
        self._budgets = budgets
        self._defaults = defaults
        self._block_size = block_size
        self._one_sequence = math.ceil(max_total_tokens / block_size)
        self._requests = max(flags.limits.max_concurrent_requests, LimitFlags.max_concurrent_requests)
        # A very small model could afford millions of blocks, which would only cost the router bookkeeping.
        self._wanted_blocks = self._one_sequence * self._requests
        if tokens := flags.batching.max_batch_total_tokens:
            if tokens < max_total_tokens:
                raise LaunchError(
                    f"--max-batch-total-tokens {tokens} cannot hold one request of "
                    f"{max_total_tokens} tokens: raise it, or lower --max-total-tokens."
                )
            self._wanted_blocks = math.ceil(tokens / block_size)

    def state_slots(self) -> int:
        """At least one if the model keeps a state, even where that does not fit."""
        affordable = [self._affordable_slots(each) for each in self._budgets if each.state_bytes_per_slot]
        if not affordable:
            return 0
        return self._batching.state_slots or max(1, min(SLOTS_PER_REQUEST * self._requests, *affordable))

    def kv_blocks(self, state_slots: int) -> int:
        """At least those of one sequence, even where that does not fit."""
        affordable = [
            self._affordable_blocks(each, state_slots) for each in self._budgets if each.kv_bytes_per_token
        ]
        return max(self._one_sequence, min(self._wanted_blocks, *affordable or [MAX_EMPTY_BLOCKS]))

    def _cache_bytes(self, budget: DeviceBudget) -> float:
        if self._batching.memory_wiggle_room is None:
            return min(budget.spare_bytes * self._defaults.cache_share, self._defaults.max_cache_bytes)
        return budget.spare_bytes * self._batching.memory_wiggle_room

    def _affordable_slots(self, budget: DeviceBudget) -> int:
        """Half of the cache's memory, and whatever the blocks have no use for."""
        cache_bytes, block_bytes = self._cache_bytes(budget), budget.kv_bytes_per_token * self._block_size
        share = max(cache_bytes / 2, cache_bytes - self._wanted_blocks * block_bytes)
        beside_one_sequence = budget.spare_bytes - self._one_sequence * block_bytes
        # On a GPU the slots are fixed before a step is measured, and it may need more than was thought.
        return int(min(share, beside_one_sequence * self._defaults.cache_share) / budget.state_bytes_per_slot)

    def _affordable_blocks(self, budget: DeviceBudget, state_slots: int) -> int:
        room = budget.spare_bytes if self._batching.max_batch_total_tokens else self._cache_bytes(budget)
        room -= state_slots * budget.state_bytes_per_slot
        return int(room // (budget.kv_bytes_per_token * self._block_size))
