"""Runs steps. All that it holds, the router can rebuild from tokens."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from graft_server.adapters.loaded import LoadedAdapter
from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import Adapter, Kernels
from graft_server.kernels.transfer import download
from graft_server.models.interface import Model
from graft_server.sampling.params import Watermark
from graft_server.sampling.sampler import Sampler
from graft_server.worker.async_output import AsyncStepOutput
from graft_server.worker.request_state import RequestState
from graft_server.worker.step import NO_ADAPTER, RowResult, Step, StepRow
from graft_server.worker.tasks import LogitsRequest, Task, TaskDefaults, new_task


class ModelRunner:
    def __init__(
        self,
        model: Model,
        kernels: Kernels,
        watermark: Watermark,
        defaults: TaskDefaults,
        may_overlap: bool = True,
    ) -> None:
        self._is_async = kernels.is_async and may_overlap
        self._model = model
        self._kernels = kernels
        self._sampler = Sampler(kernels, watermark)
        self._defaults = defaults
        # By request.
        self._tasks: dict[int, Task] = {}
        self._on_host: dict[int, LoadedAdapter] = {}
        self._installed: dict[int, LoadedAdapter] = {}
        # The last step, and the requests that have yet to learn their tokens from it.
        self._last = AsyncStepOutput([])
        self._awaiting_tokens: list[tuple[RequestState, RowResult]] = []

    def add_adapter(self, handle: int, adapter: LoadedAdapter) -> None:
        """Keeps an adapter for a later step to install. Called off the step thread."""
        self._on_host[handle] = adapter

    def reset(self) -> None:
        for task in self._tasks.values():
            self._model.drop_state(task.request.state_slot)
        self._tasks.clear()
        self._installed.clear()
        self._awaiting_tokens = []

    def run(self, step: Step) -> list[RowResult]:
        return self.start(step).results()

    @torch.no_grad()
    def start(self, step: Step) -> AsyncStepOutput:
        """An async back end allows this while the step before is still running."""
        self._apply_changes(step)
        for source, target in step.restored_states:
            self._model.copy_state(source, target)
        started = self._execute(step.rows) if step.rows else AsyncStepOutput([])
        for source, target in step.saved_states:
            self._model.copy_state(source, target)
        return started

    def _apply_changes(self, step: Step) -> None:
        for dropped in step.dropped_requests:
            if task := self._tasks.pop(dropped, None):
                # It may linger in `_awaiting_tokens`, and the next adapter may need this one's memory.
                task.request.adapter = None
                self._model.drop_state(task.request.state_slot)
        for handle in step.evicted_adapters:
            self._on_host.pop(handle, None)
        for handle in (*step.evicted_adapters, *step.offloaded_adapters):
            self._installed.pop(handle, None)
        for handle in step.installed_adapters:
            on_host = self._on_host[handle]
            self._installed[handle] = replace(on_host, packed=self._kernels.upload_adapter(on_host.packed))
        for new in step.added_requests:
            adapter = None if new.adapter == NO_ADAPTER else self._installed[new.adapter]
            self._tasks[new.id] = new_task(new, adapter, self._model, self._defaults)

    def _execute(self, rows: Sequence[StepRow]) -> AsyncStepOutput:
        tasks = [self._tasks[row.request] for row in rows]
        batch: ForwardBatch[Adapter] = ForwardBatch()
        for task, row in zip(tasks, rows, strict=True):
            task.request.advance(row, batch)
        self._model.forward(batch)
        results = [RowResult() for _ in rows]
        if not self._model.is_last_stage:
            return AsyncStepOutput(results)

        logits_requests: list[LogitsRequest] = []
        end = 0
        for task, row, result in zip(tasks, rows, results, strict=True):
            end += len(row.tokens)
            task.collect(row, end, result, logits_requests)
        # Penalties need the last step's tokens. By now the device has this step to go on with.
        self._learn_tokens()
        self._last = started = AsyncStepOutput(results)
        if logits_requests:
            self._sample(logits_requests, started)
        else:
            # The router times steps, and blames crashes, by their replies: one must not come early.
            started.expect([], download(torch.empty(0, device=self._kernels.device)))
        if not self._is_async:
            self._learn_tokens()
        return started

    def _sample(self, logits_requests: list[LogitsRequest], started: AsyncStepOutput) -> None:
        head, first = self._model.logits_head, 0
        assert head
        tokens = [each.token_index for each in logits_requests]
        for logits in head.compute_logits(tokens, [each.adapter for each in logits_requests]):
            run = logits_requests[first : first + logits.shape[0]]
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
