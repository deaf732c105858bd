"""Runs steps. All that it holds, the router can rebuild from tokens."""

import math
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from graft_server.adapters.loaded import LoadedAdapter
from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import Adapter, Kernels
from graft_server.kernels.transfer import download
from graft_server.models.decoder import Decoder
from graft_server.models.encoder import Encoder
from graft_server.pooling.pooler import Pooler
from graft_server.sampling.params import SamplingParams, Watermark
from graft_server.sampling.sampler import Sampler, SamplingPosition, TokenOutput
from graft_server.spec.cache_groups import cache_groups
from graft_server.worker.step import LAST_SAMPLED, NO_ADAPTER, RowResult, Step, StepRow

NOT_FINITE = (
    "The model's output for this request is not finite. Check the adapter's weights and alpha; "
    "if the server runs in float16, use --dtype bfloat16."
)
# Finite, so that a grammar which leaves only such a token still has a distribution to sample from.
SUPPRESSED = -1e4


@dataclass(slots=True)
class RequestState:
    adapter: LoadedAdapter | None
    adapter_start: int
    params: SamplingParams
    prompt_length: int
    tokens: list[int]
    # One for each cache group.
    block_tables: list[list[int]]
    # Negative while it is still on the device: see `ForwardBatch.token_ids`.
    last_sampled: int = 0

    def advance(self, row: StepRow, batch: ForwardBatch[Adapter]) -> None:
        """Takes the row's tokens and blocks. They make two rows where the adapter starts among them."""
        start, tables = row.start, self.block_tables
        tokens = [self.last_sampled if token == LAST_SAMPLED else token for token in row.tokens]
        self.tokens[start:] = tokens
        if row.new_blocks:
            for group, table in enumerate(tables):
                table += row.new_blocks[group :: len(tables)]
        if (plain := self.adapter_start - start) > 0:
            batch.add_row(tokens[:plain], start, tables, None, self.prompt_length)
            tokens, start = tokens[plain:], start + plain
        if tokens:
            batch.add_row(
                tokens, start, tables, self.adapter.packed if self.adapter else None, self.prompt_length
            )

    def learn_sampled(self, token: int) -> None:
        self.last_sampled = token
        if self.tokens[-1] < 0:
            self.tokens[-1] = token


class LogitsRequest(NamedTuple):
    """A position that needs logits."""

    # Its token's index in the batch.
    token_index: int
    adapter: LoadedAdapter | None
    position: SamplingPosition
    request: RequestState
    result: RowResult


class AsyncStepOutput:
    """A step that the device may still be running."""

    def __init__(self, results: list[RowResult]) -> None:
        self._results = results
        self._unread: list[tuple[list[RowResult], Callable[[], list[TokenOutput]]]] = []
        self._reading = threading.Lock()

    def expect(self, owners: list[RowResult], outputs: Callable[[], list[TokenOutput]]) -> None:
        self._unread.append((owners, outputs))

    def results(self) -> list[RowResult]:
        """Waits for them. Any thread may ask, any number of times."""
        with self._reading:
            for owners, outputs in self._unread:
                for result, output in zip(owners, outputs(), strict=True):
                    result.outputs.append(output)
                    if math.isnan(output.logprob):
                        result.failure = NOT_FINITE
            self._unread.clear()
        return self._results


class ModelRunner:
    def __init__(
        self,
        model: Decoder | Encoder,
        kernels: Kernels,
        watermark: Watermark,
        pooler: Pooler | None = None,
        suppressed_tokens: Sequence[int] = (),
    ) -> None:
        """The last two are the base model's. An adapter may have its own."""
        self._model = model
        self._num_cache_groups = len(cache_groups(model.spec))
        self._pooler = pooler
        self._suppressed_tokens = suppressed_tokens
        self._kernels = kernels
        self._sampler = Sampler(kernels, watermark)
        self._requests: dict[int, RequestState] = {}
        self._on_host: dict[int, LoadedAdapter] = {}
        self._installed: dict[int, LoadedAdapter] = {}
        # The last step, and the requests that have yet to learn their tokens from it.
        self._last = AsyncStepOutput([])
        self._awaiting_tokens: list[tuple[RequestState, RowResult]] = []

    def add_adapter(self, handle: int, adapter: LoadedAdapter) -> None:
        """Keeps an adapter for a later step to install. Called off the step thread."""
        self._on_host[handle] = adapter

    def reset(self) -> None:
        self._requests.clear()
        self._installed.clear()
        self._awaiting_tokens = []

    def run(self, step: Step) -> list[RowResult]:
        return self.start(step).results()

    @torch.no_grad()
    def start(self, step: Step) -> AsyncStepOutput:
        """An async back end allows this while the step before is still running."""
        self._apply_changes(step)
        if not step.rows:
            return AsyncStepOutput([])
        if isinstance(self._model, Encoder):
            return AsyncStepOutput(self._encode(self._model, step.rows))
        return self._decode(self._model, step.rows)

    def _apply_changes(self, step: Step) -> None:
        for dropped in step.dropped_requests:
            if request := self._requests.pop(dropped, None):
                # It may linger in `_awaiting_tokens`, and the next adapter may need this one's memory.
                request.adapter = None
        for handle in step.evicted_adapters:
            self._on_host.pop(handle, None)
        for handle in (*step.evicted_adapters, *step.offloaded_adapters):
            self._installed.pop(handle, None)
        for handle in step.installed_adapters:
            on_host = self._on_host[handle]
            self._installed[handle] = replace(on_host, packed=self._kernels.upload_adapter(on_host.packed))
        for new in step.added_requests:
            adapter = None if new.adapter == NO_ADAPTER else self._installed[new.adapter]
            params = self._with_suppression(new.sampling, adapter)
            self._requests[new.id] = RequestState(
                adapter,
                new.adapter_start,
                params,
                new.prompt_length,
                list(new.cached_tokens),
                [[] for _ in range(self._num_cache_groups)],
            )

    def _with_suppression(self, params: SamplingParams, adapter: LoadedAdapter | None) -> SamplingParams:
        own = adapter and adapter.suppressed_tokens
        if not (tokens := self._suppressed_tokens if own is None else own):
            return params
        return replace(params, logit_bias={**params.logit_bias, **dict.fromkeys(tokens, SUPPRESSED)})

    def _encode(self, model: Encoder, rows: Sequence[StepRow]) -> list[RowResult]:
        adapters = [self._requests[row.request].adapter for row in rows]
        batch: ForwardBatch[Adapter] = ForwardBatch()
        for row in rows:
            self._requests[row.request].advance(row, batch)
        outputs = model.encode(batch)
        if self._pooler:
            poolers = [(each and each.pooler) or self._pooler for each in adapters]
            outputs = [pool(states) for pool, states in zip(poolers, outputs, strict=True)]
        return [
            RowResult(values=each.flatten().tolist(), failure=None if each.isfinite().all() else NOT_FINITE)
            for each in outputs
        ]

    def _decode(self, model: Decoder, rows: Sequence[StepRow]) -> AsyncStepOutput:
        results = [RowResult() for _ in rows]
        batch: ForwardBatch[Adapter] = ForwardBatch()
        logits_requests: list[LogitsRequest] = []
        batch_end = 0
        for row, result in zip(rows, results, strict=True):
            request = self._requests[row.request]
            request.advance(row, batch)
            batch_end += len(row.tokens)
            targets = [*row.prompt_logprob_targets, *[None] * (row.samples + row.num_draft_tokens)]
            for from_end, target in enumerate(targets, -len(targets)):
                adapter = request.adapter if len(request.tokens) + from_end >= request.adapter_start else None
                # Each is sampled just as in a step of its own, so draft tokens change no result.
                before = (
                    request.tokens[: from_end + 1]
                    if row.num_draft_tokens and from_end < -1
                    else request.tokens
                )
                position = SamplingPosition(
                    request.params, before, request.prompt_length, target, row.token_bitmask
                )
                logits_requests.append(
                    LogitsRequest(batch_end + from_end, adapter, position, request, result)
                )
        model.forward(batch)
        if not model.has_head:
            return AsyncStepOutput(results)
        # Penalties need the last step's tokens. By now the device has this step to go on with.
        self._learn_tokens()
        self._last = started = AsyncStepOutput(results)
        self._sample(model, logits_requests, started)
        if not logits_requests:
            # The router times steps, and blames crashes, by their replies: one must not come early.
            started.expect([], download(torch.empty(0, device=self._kernels.device)))
        if not self._kernels.is_async:
            self._learn_tokens()
        return started

    def _sample(self, model: Decoder, logits_requests: list[LogitsRequest], started: AsyncStepOutput) -> None:
        first = 0
        assert model.logits_head
        for logits in model.logits_head.compute_logits(
            [each.token_index for each in logits_requests], [each.adapter for each in logits_requests]
        ):
            run = logits_requests[first : first + len(logits)]
            outputs = self._sampler.start(logits, [each.position for each in run], first)
            started.expect([each.result for each in run], outputs)
            first += len(run)
        for index, each in enumerate(logits_requests):
            if each.position.target is None:
                each.request.last_sampled = ~index
                self._awaiting_tokens.append((each.request, each.result))

    def _learn_tokens(self) -> None:
        if self._awaiting_tokens:
            self._last.results()
        for request, result in self._awaiting_tokens:
            request.learn_sampled(result.outputs[-1].token)
        self._awaiting_tokens = []
