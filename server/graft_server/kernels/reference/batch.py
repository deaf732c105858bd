"""A step's description as plain tensors."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.kernels.reference.adapter import ReferenceAdapter


class ReferenceBatch:
    def __init__(self, batch: ForwardBatch[ReferenceAdapter], device: torch.device) -> None:
        self.num_tokens, self.query_lens = len(batch.token_ids), batch.query_lens

        def for_each_token(of_rows: Sequence[int]) -> Tensor:
            return torch.tensor(of_rows).repeat_interleave(torch.tensor(self.query_lens)).to(device)

        self.token_ids = torch.tensor(batch.token_ids, device=device)
        self.positions = torch.tensor(batch.positions, device=device)
        self.prompt_lens = for_each_token(batch.prompt_lens)
        indices = for_each_token(batch.adapter_indices)
        self.adapter_masks = [(adapter, indices == index) for adapter, index in batch.adapters.items()]
        self._batch, self._device = batch, device
        self._slots: dict[int, list[Tensor]] = {}

    def sequences(self, states: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each one's tokens and its row of a layer's states, which is zeroed at the sequence's start."""
        for first, length, start, slot in self._batch.sequences:
            tokens = torch.arange(first, first + length, device=self._device)
            yield tokens, states[slot] if start else states[slot].zero_()

    def slots(self, group: int) -> list[Tensor]:
        """For each row, where all of its sequence's tokens are in this cache group."""
        if group not in self._slots:
            rows = zip(self._batch.block_tables, self._batch.seq_lens, strict=True)
            self._slots[group] = [_slots(tables[group])[:length].to(self._device) for tables, length in rows]
        return self._slots[group]


def _slots(block_table: Sequence[int]) -> Tensor:
    blocks = torch.tensor(block_table, dtype=torch.long)
    return (blocks[:, None] * BLOCK_SIZE + torch.arange(BLOCK_SIZE)).flatten()
