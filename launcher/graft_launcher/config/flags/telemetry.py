"""Logs, traces and metrics."""

from dataclasses import dataclass
from typing import Annotated, Literal

from graft_launcher.config.flags.declaration import Section

telemetry = Section.TELEMETRY.flag


@dataclass(frozen=True, repr=False)
class TelemetryFlags:
    json_output: Annotated[bool, telemetry("Write logs as JSON lines.", "--json-output")] = False
    log_prompts: Annotated[
        bool,
        telemetry(
            "Add the prompt, the output and any error message to a request's log line.", "--log-prompts"
        ),
    ] = False
    otlp_endpoint: Annotated[
        str | None,
        telemetry("Send traces to this collector, by OTLP over gRPC: HOST:4317, or https://HOST:4317."),
    ] = None
    adapter_metrics: Annotated[
        int, telemetry("How many adapters get their own series in /metrics, labelled by id.", min=0)
    ] = 0
    gateway_adapters: Annotated[
        Literal["public", "all"],
        telemetry("What vllm:lora_requests_info lists: the adapters in /v1/models, or callers' own too."),
    ] = "public"
