"""Runs steps. All that it holds, the router can rebuild from tokens."""

import time
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from graft_server.adapters.loaded import LoadedAdapter
from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import Adapter, Kernels
from graft_server.kernels.transfer import download
from graft_server.models.interface import Model
from graft_server.multimodal.encoder import ImageEncoder
from graft_server.sampling.params import Watermark
from graft_server.sampling.position import SamplingPosition, TokenOutput
from graft_server.sampling.sampler import Sampler
from graft_server.worker.async_output import AsyncStepOutput
from graft_server.worker.decode_batch import DecodeBatch
from graft_server.worker.proposals import propose_drafts
from graft_server.worker.request_state import RequestState
from graft_server.worker.step import NO_ADAPTER, EncodingResult, RowResult, Step, StepRow
from graft_server.worker.tasks import LogitsRequest, Task, TaskDefaults, new_task

UNSCORED_TOKEN = (
    "The prompt has a token without a logit, such as this model's image token, so it cannot be scored. "
    "Leave out the request for prompt logprobs."
)


class ModelRunner:
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        watermark: Watermark,
        defaults: TaskDefaults,
        may_overlap: bool = True,
        image_encoder: ImageEncoder | None = None,
    ) -> None:
        self._image_encoder = image_encoder
        self._is_async = kernels.is_async and may_overlap
        self._model = model
        self._kernels = kernels
        self._sampler = Sampler(kernels, watermark)
        self._defaults = defaults
        # By request.
        self._tasks: dict[int, Task] = {}
        self._on_host: dict[int, LoadedAdapter] = {}
        self._installed: dict[int, LoadedAdapter] = {}
        self._decoding: DecodeBatch | None = None
        # The last step, and for each of its rows the request that has yet to learn its token, if any.
        self._last = AsyncStepOutput([])
        self._awaiting_tokens: Sequence[RequestState | None] = []

    def add_adapter(self, handle: int, adapter: LoadedAdapter) -> None:
        """Keeps an adapter for a later step to install. Called off the step thread."""
        self._on_host[handle] = adapter

    def reset(self) -> None:
        for task in self._tasks.values():
            self._release(task.request)
        self._tasks.clear()
        self._installed.clear()
        self._decoding, self._awaiting_tokens = None, []

    def run(self, step: Step) -> list[RowResult]:
        return self.start(step).results()

    @torch.no_grad()
    def start(self, step: Step) -> AsyncStepOutput:
        """An async back end allows this while the step before is still running."""
        self._apply_changes(step)
        for source, target in step.restored_states:
            self._model.copy_state(source, target)
        started = self._execute(step.rows) if step.rows else AsyncStepOutput([])
        if step.proposals and self._model.is_last_stage:
            propose_drafts(step, started.results(), self._tasks, self._installed, self._model, self._kernels)
        for source, target in step.saved_states:
            self._model.copy_state(source, target)
        if step.encoding_requests:
            started.encoding = self._encode_images(step)
        return started

    def _encode_images(self, step: Step) -> EncodingResult:
        assert self._image_encoder
        start = time.monotonic()
        requests = {each: self._tasks[each].request.images for each in step.encoding_requests}
        self._image_encoder.encode([*filter(None, requests.values())], step.encoding_s, waits=not step.rows)
        encoded = {each: own.failure for each, own in requests.items() if own and not own.unencoded}
        return EncodingResult(encoded, time.monotonic() - start)

    def _release(self, request: RequestState) -> None:
        # It may linger in `_awaiting_tokens`, and the next adapter may need this one's memory.
        request.adapter = None
        self._model.drop_state(request.state_slot)
        if request.images and self._image_encoder:
            self._image_encoder.drop(request.images)

    def _apply_changes(self, step: Step) -> None:
        if step.dropped_requests or step.added_requests:
            self._decoding = None
        for dropped in step.dropped_requests:
            if task := self._tasks.pop(dropped, None):
                self._release(task.request)
        for handle in step.evicted_adapters:
            self._on_host.pop(handle, None)
        for handle in (*step.evicted_adapters, *step.offloaded_adapters):
            self._installed.pop(handle, None)
        for handle in step.installed_adapters:
            self._installed[handle] = self._on_host[handle].uploaded(self._kernels)
        for new in step.added_requests:
            adapter = None if new.adapter == NO_ADAPTER else self._installed[new.adapter]
            self._tasks[new.id] = task = new_task(new, adapter, self._model, self._defaults)
            if new.images:
                assert self._image_encoder
                task.request.images = self._image_encoder.add(new.images, len(new.cached_tokens), adapter)

    def _execute(self, rows: Sequence[StepRow]) -> AsyncStepOutput:
        head, decoding = self._model.logits_head, self._decoding
        ids = [row.request for row in rows if row.samples and len(row.tokens) == 1]
        if not head or len(ids) < len(rows):
            decoding = None
        elif not decoding or decoding.request_ids != ids:
            decoding = DecodeBatch.of(self._tasks, rows, head)
        self._decoding = decoding
        started = self._decode(decoding, rows) if decoding else self._run_any_rows(rows)
        if not self._is_async:
            # The next step reuses the buffers that they are read from.
            started.results()
            self._learn_tokens()
        return started

    def _decode(self, decoding: DecodeBatch, rows: Sequence[StepRow]) -> AsyncStepOutput:
        self._model.forward(decoding.advance(rows))
        started = self._follow_last_step([])
        for _, outputs in self._sample(decoding.compute_logits(), decoding.positions):
            started.expect(None, outputs)
        for index, request in enumerate(decoding.requests):
            request.last_sampled = ~index
        self._awaiting_tokens = decoding.requests
        return started

    def _run_any_rows(self, rows: Sequence[StepRow]) -> AsyncStepOutput:
        tasks = [self._tasks[row.request] for row in rows]
        batch: ForwardBatch[Adapter] = ForwardBatch()
        for task, row in zip(tasks, rows, strict=True):
            if task.request.images and self._image_encoder:
                self._image_encoder.finish(task.request.images)
            task.request.advance(row, batch)
        self._model.forward(batch)
        results = [RowResult() for _ in rows]
        if not self._model.is_last_stage:
            return AsyncStepOutput(results)

        wanted: list[LogitsRequest] = []
        end = 0
        for task, row, result in zip(tasks, rows, results, strict=True):
            end += len(row.tokens)
            if task.request.images:
                result.failure = task.request.images.failure or None
            if row.prompt_logprob_targets:
                self._check_targets(task.request, row, result)
            task.collect(row, end, result, wanted)
        started = self._follow_last_step(results)
        if not wanted:
            # The router times steps, and blames crashes, by their replies: one must not come early.
            started.expect([], download(torch.empty(0, device=self._kernels.device)))
            return started
        assert self._model.logits_head
        tokens, adapters = [each.token_index for each in wanted], [each.adapter for each in wanted]
        logits = self._model.logits_head.compute_logits(tokens, adapters)
        for run, outputs in self._sample(logits, [each.position for each in wanted]):
            started.expect([wanted[index].result for index in run], outputs)
        for index, each in enumerate(wanted):
            if each.position.target is None:
                each.request.last_sampled = ~index
        self._awaiting_tokens = [
            task.request if row.samples or row.num_draft_tokens else None
            for task, row in zip(tasks, rows, strict=True)
        ]
        return started

    def _check_targets(self, request: RequestState, row: StepRow, result: RowResult) -> None:
        vocab_size = request.adapter.vocab_size if request.adapter else self._model.spec.vocab_size
        if max(row.prompt_logprob_targets) >= vocab_size:
            result.failure = UNSCORED_TOKEN
            row.prompt_logprob_targets = [0] * len(row.prompt_logprob_targets)

    def _follow_last_step(self, results: list[RowResult]) -> AsyncStepOutput:
        """Penalties need the last step's tokens. By now the device has this step to go on with."""
        self._learn_tokens()
        self._last = AsyncStepOutput(results)
        return self._last

    def _sample(
        self, runs_of_logits: Iterator[Tensor], positions: list[SamplingPosition]
    ) -> Iterator[tuple[range, Callable[[], list[TokenOutput]]]]:
        run = range(0)
        for logits in runs_of_logits:
            run = range(run.stop, run.stop + logits.shape[0])
            yield run, self._sampler.start(logits, positions[run.start : run.stop], run.start)

    def _learn_tokens(self) -> None:
        if any(self._awaiting_tokens):
            for request, result in zip(self._awaiting_tokens, self._last.results(), strict=True):
                if request:
                    request.learn_sampled(result.outputs[-1].token)
        self._awaiting_tokens = []
