"""The shard's spans. Import it only with --otlp-endpoint: without that, nothing stands in a step's way."""

import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import grpc
from grpc_interceptor import ServerInterceptor
from opentelemetry.instrumentation.grpc import server_interceptor
from opentelemetry.propagate import extract
from opentelemetry.trace import Span, SpanKind, StatusCode, Tracer

from graft_common.traces import is_traced, start_tracing
from graft_proto import shard_pb2 as pb


def tracing_interceptors(endpoint: str, rank: int) -> list[Any]:
    provider = start_tracing(endpoint, "graft-shard", {"graft.rank": rank})
    calls = server_interceptor(provider, is_traced)  # type: ignore[no-untyped-call]
    return [calls, StepSpans(provider.get_tracer("graft"))]


class StepSpans(ServerInterceptor):
    """All requests share the stream of steps, so the library's one span for it would be of no use."""

    def __init__(self, tracer: Tracer) -> None:
        self._tracer = tracer

    def intercept(
        self,
        method: Callable[[Any, grpc.ServicerContext], Any],
        request_or_iterator: Any,
        context: grpc.ServicerContext,
        method_name: str,
    ) -> Any:
        if not method_name.endswith("/Run"):
            return method(request_or_iterator, context)
        return self._follow(request_or_iterator, lambda steps: method(steps, context))

    def _follow(
        self, steps: Iterator[pb.Step], run: Callable[[Iterator[pb.Step]], Iterator[pb.StepReply]]
    ) -> Iterator[pb.StepReply]:
        # Steps may be read on another thread, ahead of their replies.
        unanswered: deque[tuple[pb.Step, int]] = deque()

        def stamped() -> Iterator[pb.Step]:
            for step in steps:
                unanswered.append((step, time.time_ns()))
                yield step

        spans: dict[int, _RequestSpan] = {}
        ended = 0
        try:
            for reply in run(stamped()):
                step, arrived = unanswered.popleft()
                began, ended = max(arrived, ended), time.time_ns()
                self._note(spans, step, reply, began, ended)
                yield reply
        finally:
            for request_span in spans.values():
                request_span.span.set_status(StatusCode.ERROR, "the stream of steps ended")
                request_span.end()

    def _note(
        self, spans: dict[int, "_RequestSpan"], step: pb.Step, reply: pb.StepReply, began: int, ended: int
    ) -> None:
        for request in step.dropped_requests:
            if request_span := spans.pop(request, None):
                request_span.end()
        for new in step.added_requests:
            if new.traceparent:
                parent = extract({"traceparent": new.traceparent})
                span = self._tracer.start_span("steps", parent, SpanKind.SERVER, start_time=began)
                span.set_attribute("graft.cached_tokens", len(new.cached_tokens))
                spans[new.id] = _RequestSpan(span, last_ns=ended)
        for request, tokens in zip(step.requests, step.lengths, strict=True):
            if request_span := spans.get(request):
                request_span.add_step(tokens, len(step.requests), began, ended)
        for failure in reply.failures:
            if request_span := spans.get(step.requests[failure.row]):
                request_span.span.set_status(StatusCode.ERROR, failure.message)


@dataclass
class _RequestSpan:
    """A sequence's time on this shard. One that is preempted has several."""

    span: Span
    last_ns: int
    steps: int = 0
    tokens: int = 0
    largest_batch: int = 0
    busy_ns: int = 0

    def add_step(self, tokens: int, batch: int, began: int, ended: int) -> None:
        self.steps += 1
        self.tokens += tokens
        self.largest_batch = max(self.largest_batch, batch)
        self.busy_ns += ended - began
        self.last_ns = ended

    def end(self) -> None:
        self.span.set_attributes(
            {
                "graft.steps": self.steps,
                "graft.computed_tokens": self.tokens,
                "graft.largest_batch": self.largest_batch,
                "graft.busy_seconds": self.busy_ns / 1e9,
            }
        )
        self.span.end(self.last_ns)
