"""Runs steps. All that it holds, the router can rebuild from tokens."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from graft_server.kernels.interface import Adapter, Row
from graft_server.models.decoder import LOGIT_TILE, Decoder
from graft_server.models.encoder import Encoder
from graft_server.sampling.sampler import Position, Sampler
from graft_server.sampling.settings import Sampling
from graft_server.step import LAST_SAMPLED, NO_ADAPTER, RowResult, Step, StepRow

NOT_FINITE = (
    "The model's output for this request is not finite. Check the adapter's weights and alpha; "
    "if the server runs in float16, use --dtype bfloat16."
)


@dataclass(slots=True)
class Request:
    adapter: Adapter | None
    sampling: Sampling
    prompt_length: int
    tokens: list[int]
    blocks: list[int] = field(default_factory=list)
    last_sampled: int = 0


class Runner:
    def __init__(self, model: Decoder | Encoder, sampler: Sampler) -> None:
        self._model = model
        self._sampler = sampler
        self._requests: dict[int, Request] = {}
        self._prepared: dict[int, Adapter] = {}
        self._installed: dict[int, Adapter] = {}

    def offer_adapter(self, handle: int, adapter: Adapter) -> None:
        """Keeps an adapter for a later step to install. Called off the step thread."""
        self._prepared[handle] = adapter

    def forget(self) -> None:
        self._requests.clear()
        self._installed.clear()

    @torch.no_grad()
    def run(self, step: Step) -> list[RowResult]:
        self._apply_changes(step)
        if not step.rows:
            return []
        if isinstance(self._model, Encoder):
            return self._encode(self._model, step.rows)
        return self._decode(self._model, step.rows)

    def _apply_changes(self, step: Step) -> None:
        for dropped in step.dropped_requests:
            self._requests.pop(dropped, None)
        for handle in step.evicted_adapters:
            self._prepared.pop(handle, None)
            self._installed.pop(handle, None)
        for handle in step.installed_adapters:
            self._installed[handle] = self._prepared.pop(handle)
        for new in step.added_requests:
            adapter = None if new.adapter == NO_ADAPTER else self._installed[new.adapter]
            self._requests[new.id] = Request(
                adapter, new.sampling, new.prompt_length, list(new.cached_tokens)
            )

    def _encode(self, model: Encoder, rows: Sequence[StepRow]) -> list[RowResult]:
        outputs = model.encode([(row.tokens, self._requests[row.request].adapter) for row in rows])
        return [
            RowResult(values=each.flatten().tolist(), failure=None if each.isfinite().all() else NOT_FINITE)
            for each in outputs
        ]

    def _decode(self, model: Decoder, rows: Sequence[StepRow]) -> list[RowResult]:
        results = [RowResult() for _ in rows]
        batch: list[Row] = []
        # Each position that needs logits, with its token's place in the batch.
        wanted: list[tuple[int, Position, Request, RowResult]] = []
        end = 0
        for row, result in zip(rows, results, strict=True):
            request = self._requests[row.request]
            tokens = [request.last_sampled if token == LAST_SAMPLED else token for token in row.tokens]
            request.tokens[row.start :] = tokens
            request.blocks += row.new_blocks
            batch.append(Row(tokens, row.start, request.blocks, request.adapter))
            end += len(tokens)
            targets = [*row.score_targets, *[None] * row.samples]
            for place, target in enumerate(targets, end - len(targets)):
                position = Position(
                    request.sampling, request.tokens, request.prompt_length, target, row.allowed
                )
                wanted.append((place, position, request, result))

        model.forward(batch)
        for first in range(0, len(wanted), LOGIT_TILE):
            places, positions, requests, owners = zip(*wanted[first : first + LOGIT_TILE], strict=True)
            logits = model.logits(places, [request.adapter for request in requests])
            for outcome, position, request, result in zip(
                self._sampler(logits, positions), positions, requests, owners, strict=True
            ):
                result.outcomes.append(outcome)
                if math.isnan(outcome.logprob):
                    result.failure = NOT_FINITE
                if position.target is None:
                    request.last_sampled = outcome.token
        return results
