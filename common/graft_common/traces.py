"""Sends the store's and the shards' spans to --otlp-endpoint. Import it only if that is set."""

import logging
import os
import signal
import socket
import threading
from collections.abc import Sequence
from importlib.metadata import version

import grpc
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.propagate import set_global_textmap
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult
from opentelemetry.sdk.trace.sampling import ALWAYS_OFF, ParentBased
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

logger = logging.getLogger(__name__)

# How long the last spans may hold up a stop.
FLUSH_SECONDS = 1


def start_tracing(endpoint: str, service: str, attributes: dict[str, int]) -> TracerProvider:
    """Call it on the main thread. It does not wait for the collector, which may come later or never."""
    # The library would log each retry of each batch.
    logging.getLogger("opentelemetry").setLevel(logging.CRITICAL)
    # The router speaks this format, and has decided what is sampled, whatever the environment says.
    set_global_textmap(TraceContextTextMapPropagator())
    names = {
        "service.name": os.environ.get("OTEL_SERVICE_NAME") or service,
        "service.version": version("graft"),
        "host.name": socket.gethostname(),
    }
    resource = Resource.create({**names, **attributes})
    provider = TracerProvider(ParentBased(root=ALWAYS_OFF), resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(_WatchedExporter(endpoint, service)))
    signal.signal(signal.SIGTERM, lambda *_: _flush_and_end(provider))
    return provider


def is_traced(call: grpc.HandlerCallDetails) -> bool:
    return any(name == "traceparent" for name, _ in call.invocation_metadata or ())


def _flush_and_end(provider: TracerProvider) -> None:
    # The library's own time limit does not cut an export short.
    flushing = threading.Thread(target=provider.force_flush, daemon=True)
    flushing.start()
    flushing.join(FLUSH_SECONDS)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.raise_signal(signal.SIGTERM)


class _WatchedExporter(SpanExporter):
    """Logs when exports begin to fail, and not again until one has worked."""

    def __init__(self, endpoint: str, service: str) -> None:
        self._exporter = OTLPSpanExporter(endpoint, insecure=endpoint.startswith("http:"))
        self._service = service
        self._is_failing = False

    def export(self, spans: Sequence[ReadableSpan]) -> SpanExportResult:
        result = self._exporter.export(spans)
        failed = result is SpanExportResult.FAILURE
        if failed and not self._is_failing:
            logger.warning("The spans of %s are dropped until --otlp-endpoint answers.", self._service)
        self._is_failing = failed
        return result
