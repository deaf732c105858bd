"""What a shard knows of a request, whatever its task."""

from collections.abc import Sequence
from dataclasses import dataclass

from graft_server.adapters.loaded import LoadedAdapter
from graft_server.kernels.batch import ForwardBatch, ImageBatch
from graft_server.kernels.interface import Adapter
from graft_server.multimodal.request_images import RequestImages
from graft_server.worker.step import LAST_SAMPLED, StepRow


@dataclass(slots=True)
class RequestState:
    adapter: LoadedAdapter | None
    adapter_start: int
    prompt_length: int
    tokens: list[int]
    # One for each cache group.
    block_tables: list[list[int]]
    state_slot: int
    # The first position whose token type is 1, or zero.
    second_segment: int = 0
    # Negative while it is still on the device: see `ForwardBatch.token_ids`.
    last_sampled: int = 0
    images: RequestImages | None = None

    def advance(self, row: StepRow, batch: ForwardBatch[Adapter]) -> None:
        """Takes the row's tokens and blocks. They make two rows where the adapter starts among them."""
        start, tables = row.start, self.block_tables
        tokens = [self.last_sampled if token == LAST_SAMPLED else token for token in row.tokens]
        self.tokens[start:] = tokens
        if row.new_blocks:
            self.add_blocks(row.new_blocks)
        if self.second_segment:
            first = len(batch.token_ids)
            batch.second_segment_tokens += range(
                first + max(0, self.second_segment - start), first + len(tokens)
            )
        if (plain := self.adapter_start - start) > 0:
            batch.add_row(tokens[:plain], start, tables, None, self.prompt_length, self.state_slot)
            tokens, start = tokens[plain:], start + plain
        if tokens:
            adapter = self.adapter.packed if self.adapter else None
            batch.add_row(tokens, start, tables, adapter, self.prompt_length, self.state_slot)
        if self.images:
            batch.images = batch.images or ImageBatch()
            self.images.add_row(self.tokens, row.start, tables, batch.token_ids, batch.images)

    def decodes_as_text(self, start: int) -> bool:
        """Whether a token at this position needs nothing but its id, its blocks and the adapter."""
        images = self.images
        return start >= self.adapter_start and not (images and (images.needed or images.affects_decode))

    def add_blocks(self, blocks: Sequence[int]) -> None:
        for group, table in enumerate(self.block_tables):
            table += blocks[group :: len(self.block_tables)]

    def learn_sampled(self, token: int) -> None:
        self.last_sampled = token
        if self.tokens[-1] < 0:
            self.tokens[-1] = token
