"""What a request wants of the model, and how that adds up over its chunks. All kinds share a step."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from graft_server.adapters.loaded import LoadedAdapter
from graft_server.models.interface import Model
from graft_server.pooling.accumulator import PoolingAccumulator
from graft_server.pooling.pooler import Pooler
from graft_server.sampling.params import SamplingParams
from graft_server.sampling.position import SamplingPosition
from graft_server.worker.request_state import RequestState
from graft_server.worker.step import NOT_FINITE, NewRequest, RowResult, StepRow

# Finite, so that a grammar which leaves only such a token still has a distribution to sample from.
SUPPRESSED = -1e4
POOLING_TILE = 32


@dataclass(slots=True)
class LogitsRequest:
    """A position that needs logits."""

    # In the batch.
    token_index: int
    adapter: LoadedAdapter | None
    position: SamplingPosition
    request: RequestState
    result: RowResult


class Task(ABC):
    def __init__(self, request: RequestState) -> None:
        self.request = request

    @abstractmethod
    def collect(
        self, row: StepRow, end: int, result: RowResult, logits_requests: list[LogitsRequest]
    ) -> None:
        """After the pass in whose batch the row's tokens lie just before `end`.

        It fills in the result, or asks for logits, which all rows then get together.
        """


class Generate(Task):
    """Nothing adds up: each chunk reports its own positions."""

    def __init__(self, request: RequestState, params: SamplingParams) -> None:
        super().__init__(request)
        self._params = params
        # For every step in which it only decodes.
        self.next_position = SamplingPosition(params, request.tokens, request.prompt_length)

    def collect(
        self, row: StepRow, end: int, result: RowResult, logits_requests: list[LogitsRequest]
    ) -> None:
        request, tokens = self.request, self.request.tokens
        targets = [*row.prompt_logprob_targets, *[None] * (row.samples + row.num_draft_tokens)]
        for from_end, target in enumerate(targets, -len(targets)):
            adapter = request.adapter if len(tokens) + from_end >= request.adapter_start else None
            # Each is sampled just as in a step of its own, so draft tokens change no result.
            before = tokens[: from_end + 1] if row.num_draft_tokens and from_end < -1 else tokens
            position = SamplingPosition(
                self._params, before, request.prompt_length, target, row.token_bitmask
            )
            logits_requests.append(LogitsRequest(end + from_end, adapter, position, request, result))


class PoolingTask(Task):
    """Has one result, in the row that ends the prompt."""

    @abstractmethod
    def add(self, start: int, end: int) -> None:
        """Takes in these tokens of the batch."""

    @abstractmethod
    def total(self) -> Tensor: ...

    def collect(
        self, row: StepRow, end: int, result: RowResult, logits_requests: list[LogitsRequest]
    ) -> None:
        self.add(end - len(row.tokens), end)
        if len(self.request.tokens) == self.request.prompt_length:
            total = self.total()
            result.values = total.flatten().tolist()
            result.failure = None if total.isfinite().all() else NOT_FINITE


class Embed(PoolingTask):
    """Reduces the chunks' hidden states to one vector."""

    def __init__(self, request: RequestState, model: Model, pooler: Pooler) -> None:
        super().__init__(request)
        self._model = model
        # A prompt that cannot come in chunks needs no tiles.
        tile_tokens = POOLING_TILE if model.cache_groups else request.prompt_length
        self._accumulator = PoolingAccumulator(pooler, request.prompt_length, tile_tokens)

    def add(self, start: int, end: int) -> None:
        self._accumulator.add(self._model.hidden_states(start, end))

    def total(self) -> Tensor:
        return self._accumulator.embedding()


class ClassifyTokens(PoolingTask):
    """Joins the chunks' probabilities."""

    def __init__(self, request: RequestState, class_logits: Tensor) -> None:
        super().__init__(request)
        self._class_logits = class_logits
        self._chunks: list[Tensor] = []

    def add(self, start: int, end: int) -> None:
        self._chunks.append(self._class_logits[start:end].softmax(dim=-1))

    def total(self) -> Tensor:
        return torch.cat(self._chunks)


@dataclass(frozen=True)
class TaskDefaults:
    """The base model's settings. An adapter may have its own."""

    pooler: Pooler | None = None
    suppressed_tokens: Sequence[int] = ()


def new_task(new: NewRequest, adapter: LoadedAdapter | None, model: Model, defaults: TaskDefaults) -> Task:
    tables: list[list[int]] = [[] for _ in model.cache_groups]
    tokens = list(new.cached_tokens)
    request = RequestState(adapter, new.adapter_start, new.prompt_length, tokens, tables, new.state_slot)
    # An earlier stage of a pipeline has no heads, and never collects.
    if new.task == "generate" and (model.logits_head or not model.is_last_stage):
        own = adapter.suppressed_tokens if adapter else None
        return Generate(
            request, _suppressing(new.sampling, defaults.suppressed_tokens if own is None else own)
        )
    if new.task == "embed" and (pooler := (adapter and adapter.pooler) or defaults.pooler):
        return Embed(request, model, pooler)
    if new.task == "token_classify" and model.class_logits is not None:
        return ClassifyTokens(request, model.class_logits)
    raise ValueError(f"this model does not serve the task {new.task}")


def _suppressing(params: SamplingParams, tokens: Sequence[int]) -> SamplingParams:
    if not tokens:
        return params
    return replace(params, logit_bias={**params.logit_bias, **dict.fromkeys(tokens, SUPPRESSED)})
