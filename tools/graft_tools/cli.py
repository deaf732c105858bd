"""`graft-server`, also installed as `lorax-server`. Commands import torch only if they need it."""

import sys

import typer

from graft_server.cli import app as shard_commands
from graft_tools.check.command import check
from graft_tools.download_weights import download_weights

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(download_weights)
app.command()(check)
app.add_typer(shard_commands)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def quantize() -> None:
    """Refused: Graft serves GPTQ checkpoints, and does not write them."""
    sys.exit(
        "Graft does not write quantized checkpoints. To quantize at start, use `graft --quantize` with "
        "bitsandbytes-nf4, eetq or fp8. For GPTQ, serve what GPTQModel or llm-compressor writes."
    )


def main() -> None:
    app(prog_name="graft-server")
