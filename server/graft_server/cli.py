"""The shard's commands: `python -m graft_server`. They import torch only if they need it."""

import gc
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from graft_common.logs import configure_logging

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def serve(
    context: typer.Context,
    uds_path: Annotated[Path | None, typer.Option(help="The Unix socket to listen on.")] = None,
    rank: Annotated[int, typer.Option(help="Which shard this is, and so which GPU it takes.")] = 0,
    device: Annotated[str, typer.Option(help="auto, cpu or cuda.")] = "auto",
    follow_stdin: Annotated[
        bool, typer.Option(help="Listen only after a line on standard input, and exit when that closes.")
    ] = False,
    json_output: Annotated[bool, typer.Option("--json-output", help="Write logs as JSON lines.")] = False,
    otlp_endpoint: Annotated[str | None, typer.Option(help="Where to send spans.")] = None,
    weight_cache: Annotated[Path | None, typer.Option(help="Where quantized weights are kept.")] = None,
    weight_cache_bytes: Annotated[int, typer.Option(help="How much of them.")] = 0,
) -> None:
    """Run one shard. `graft` starts these itself, and tells each what to load."""
    if context.args or not uds_path:
        sys.exit("A shard takes --uds-path and no model flags. To serve a model, run: graft --model-id ID")
    configure_logging(json_output)
    # Ctrl-C reaches the whole process group, but the launcher drains the router first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    # Collecting while torch is imported finds nothing, and adds a tenth to the start.
    gc.disable()
    from graft_server.service.servicer import start_server
    from graft_server.weights.weight_cache import WeightCacheSettings

    gc.freeze()
    gc.enable()

    cache = WeightCacheSettings(weight_cache, weight_cache_bytes) if weight_cache else None
    # A spare waits here, with its imports done and no device open.
    if follow_stdin and not sys.stdin.buffer.readline():
        os._exit(0)
    server = start_server(uds_path, rank, device, otlp_endpoint, cache)
    if follow_stdin:
        sys.stdin.buffer.read()
        # A shard holds nothing worth saving, and an orderly exit would wait for a stuck step.
        os._exit(0)
    server.wait_for_termination()


@app.command()
def env() -> None:
    """Print the devices, their features and the kernels that would be chosen."""
    from graft_server.collect_env import describe_environment

    print("\n".join(describe_environment()))


def main() -> None:
    app(prog_name="graft-server")
