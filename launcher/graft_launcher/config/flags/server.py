"""The HTTP server: where it listens, who may call it, and what a request may ask for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from graft_launcher.config.flags.declaration import Section, Switch

server = Section.SERVER.flag
limits = Section.LIMITS.flag
cors = Section.CORS.flag


@dataclass(frozen=True, repr=False)
class ServerFlags:
    hostname: Annotated[
        str,
        server(
            "The address to listen on, or a name for it. Containers set HOSTNAME for themselves, so there "
            "only an address or localhost counts."
        ),
    ] = "0.0.0.0"
    port: Annotated[
        int, server("The port to listen on; 0 takes a free one.", "--port", "-p", min=0, max=65535)
    ] = 3000
    api_key: Annotated[
        list[str] | None,
        server(
            "Callers must send one of these as a bearer token, except to health checks. API_KEY is safer."
        ),
    ] = None
    tenants: Annotated[
        Path | None, server("A JSON file of tenants' keys, adapters and limits, read again when it changes.")
    ] = None
    step_timeout_s: Annotated[
        float, server("A step that takes longer counts as stalled, and the shards are restarted.", min=0.1)
    ] = 120
    recovery_timeout_s: Annotated[
        float, server("How long requests are held, and /health stays 200, while shards restart.", min=0)
    ] = 600
    validation_workers: Annotated[int, server("Threads that tokenize requests.", min=1)] = 2
    watermark_gamma: Annotated[
        float, server("The fraction of the vocabulary on a watermark's green list.", min=0, max=1)
    ] = 0.5
    watermark_delta: Annotated[
        float, server("The bias that a watermark adds to the green list's logits.", min=0)
    ] = 2.0
    env: Annotated[
        bool, server("Print what a bug report needs. Exits unless a model is named too.", "--env", "-e")
    ] = False
    version: Annotated[bool, server("Print the version and exit.", "--version", "-V")] = False


@dataclass(frozen=True, repr=False)
class LimitFlags:
    max_input_length: Annotated[
        int | None,
        limits(
            "The longest prompt, in tokens. Default: one less than --max-total-tokens; for an encoder, "
            "its context length.",
            min=1,
        ),
    ] = None
    max_total_tokens: Annotated[
        int | None,
        limits(
            "The longest prompt plus output, in tokens. Default: the lesser of 4096 and the model's "
            "context length.",
            min=2,
        ),
    ] = None
    full_context: Annotated[
        bool, limits("Make the model's whole context the default of --max-total-tokens.", "--full-context")
    ] = False
    max_concurrent_requests: Annotated[int, limits("Requests beyond this many get status 429.", min=1)] = 1024
    max_requests_per_adapter: Annotated[
        int | None,
        limits("An adapter's requests beyond this many get status 429. The base model counts as one.", min=1),
    ] = None
    max_queue_time_s: Annotated[
        float | None,
        limits("A request that has waited this long for its first token gets status 429.", min=0.001),
    ] = None
    client_timeout_s: Annotated[
        float,
        limits("A connection that is idle, or too slow to send or to read, is closed after this.", min=0.1),
    ] = 60
    max_best_of: Annotated[int, limits("The largest best_of in a request.", min=1)] = 2
    max_stop_sequences: Annotated[int, limits("The most stop sequences in a request.", min=0)] = 64


@dataclass(frozen=True, repr=False)
class CorsFlags:
    cors_allow_origin: Annotated[list[str] | None, cors("An allowed origin. Default: any.")] = None
    cors_allow_method: Annotated[list[str] | None, cors("An allowed method. Default: GET and POST.")] = None
    cors_allow_header: Annotated[
        list[str] | None, cors("An allowed request header. Default: content-type.")
    ] = None
    cors_expose_header: Annotated[list[str] | None, cors("A response header that scripts may read.")] = None
    cors_allow_credentials: Annotated[
        Switch | None, cors("Allow requests with credentials. Default: false.")
    ] = None
