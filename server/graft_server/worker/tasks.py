"""What a request wants of the model, and how that adds up over its chunks. All kinds share a step."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from torch import Tensor

from graft_server.adapters.loaded import LoadedAdapter
from graft_server.models.interface import Model
from graft_server.pooling.accumulator import PoolingAccumulator
from graft_server.pooling.pooler import Heads, Pooler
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

    def __init__(self, request: RequestState, model: Model, pooler: Pooler) -> None:
        super().__init__(request)
        self._model, self._pooler = model, pooler

    def add(self, start: int, end: int) -> None:
        """Takes in these tokens of the batch."""

    @abstractmethod
    def output(self, end: int) -> Tensor:
        """The prompt's last token lies just before `end` in the batch."""

    def collect(
        self, row: StepRow, end: int, result: RowResult, logits_requests: list[LogitsRequest]
    ) -> None:
        self.add(end - len(row.tokens), end)
        if len(self.request.tokens) == self.request.prompt_length:
            result.values = values = self.output(end).tolist()
            result.failure = None if math.isfinite(sum(values)) else NOT_FINITE


class PoolAllTokens(PoolingTask):
    def __init__(self, request: RequestState, model: Model, pooler: Pooler, instruction_length: int) -> None:
        super().__init__(request, model, pooler)
        # A prompt that cannot come in chunks needs no tiles.
        tile_tokens = POOLING_TILE if model.cache_groups else request.prompt_length
        self._accumulator = PoolingAccumulator(pooler, request.prompt_length, tile_tokens, instruction_length)

    def add(self, start: int, end: int) -> None:
        self._accumulator.add(self._model.hidden_states(start, end))

    def output(self, end: int) -> Tensor:
        return self._accumulator.output()


class PoolLastToken(PoolingTask):
    """Nothing adds up, so earlier tokens may come from the prefix cache."""

    def output(self, end: int) -> Tensor:
        if self._pooler.reads_logits:
            assert self._model.logits_head
            (last,) = self._model.logits_head.compute_logits([end - 1], [self.request.adapter])
        else:
            last = self._model.hidden_states(end - 1, end)
        # A copy is aligned alike in any batch, on which a matmul's bits may depend.
        return self._pooler.project(last[0].clone())


@dataclass(frozen=True)
class TaskDefaults:
    """The base model's settings. An adapter may have its own."""

    heads: Heads = field(default_factory=Heads)
    suppressed_tokens: Sequence[int] = ()


def new_task(new: NewRequest, adapter: LoadedAdapter | None, model: Model, defaults: TaskDefaults) -> Task:
    tables: list[list[int]] = [[] for _ in model.cache_groups]
    tokens = list(new.cached_tokens)
    request = RequestState(
        adapter, new.adapter_start, new.prompt_length, tokens, tables, new.state_slot, new.second_segment
    )
    heads = (adapter and adapter.heads) or defaults.heads
    if new.task == "generate" and heads.generates:
        own = adapter.suppressed_tokens if adapter else None
        return Generate(
            request, _suppressing(new.sampling, defaults.suppressed_tokens if own is None else own)
        )
    if not (pooler := heads.poolers.get(new.task)):
        raise ValueError(f"this model does not serve the task {new.task}")
    if pooler.reads_last_token_only:
        return PoolLastToken(request, model, pooler)
    return PoolAllTokens(request, model, pooler, new.instruction_length)


def _suppressing(params: SamplingParams, tokens: Sequence[int]) -> SamplingParams:
    if not tokens:
        return params
    return replace(params, logit_bias={**params.logit_bias, **dict.fromkeys(tokens, SUPPRESSED)})
