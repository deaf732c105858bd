"""The requests of a step in which each samples one token. What stays the same serves the next such step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import Adapter
from graft_server.layers.logits import LogitsHead
from graft_server.worker.step import LAST_SAMPLED, StepRow
from graft_server.worker.tasks import Generate, Task


class DecodeBatch:
    """It does what `RequestState.advance` and `Generate.collect` do, with far less Python for each row."""

    def __init__(self, request_ids: list[int], tasks: Sequence[Generate], head: LogitsHead) -> None:
        self.request_ids = request_ids
        self.requests = requests = [task.request for task in tasks]
        self.positions = [task.next_position for task in tasks]
        adapters = [request.adapter for request in requests]
        self._head, self._tiles = head, head.prepare(range(len(tasks)), adapters)
        self._batch = ForwardBatch.one_token_each([each.packed if each else None for each in adapters])
        self._batch.prompt_lens = [request.prompt_length for request in requests]
        self._batch.block_tables = [request.block_tables for request in requests]
        self._batch.state_slots = [request.state_slot for request in requests]

    @staticmethod
    def of(tasks: Mapping[int, Task], rows: Sequence[StepRow], head: LogitsHead) -> "DecodeBatch | None":
        """None if an adapter has yet to start, or images have a part in the step."""
        generating = [
            task
            for row in rows
            if isinstance(task := tasks[row.request], Generate) and task.request.decodes_as_text(row.start)
        ]
        return (
            DecodeBatch([row.request for row in rows], generating, head)
            if len(generating) == len(rows)
            else None
        )

    def compute_logits(self) -> Iterator[Tensor]:
        return self._head.run(self._tiles)

    def advance(self, rows: Sequence[StepRow]) -> ForwardBatch[Adapter]:
        token_ids = []
        for request, position, row in zip(self.requests, self.positions, rows, strict=True):
            (token,) = row.tokens
            if token == LAST_SAMPLED:
                token = request.last_sampled
            token_ids.append(token)
            if len(request.tokens) > row.start:
                del request.tokens[row.start :]
            request.tokens.append(token)
            if row.new_blocks:
                request.add_blocks(row.new_blocks)
            position.token_bitmask = row.token_bitmask
        starts = [row.start for row in rows]
        return replace(
            self._batch, token_ids=token_ids, positions=starts, seq_lens=[each + 1 for each in starts]
        )
