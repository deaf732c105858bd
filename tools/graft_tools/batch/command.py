"""`graft batch`: the command line and the progress bar."""

import asyncio
import secrets
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

import httpx2
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from graft_common.errors import RefusalError
from graft_tools.batch.lines import Line, read_lines
from graft_tools.batch.own_server import own_server
from graft_tools.batch.results import Results, open_results
from graft_tools.batch.sender import send_all

app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
def batch(
    context: typer.Context,
    requests: Annotated[Path, typer.Argument(exists=True, dir_okay=False, metavar="IN.jsonl")],
    output: Annotated[Path, typer.Argument(dir_okay=False, metavar="OUT.jsonl")],
    url: Annotated[str, typer.Option(help="A running server.")] = "http://127.0.0.1:3000",
    model_id: Annotated[
        str | None, typer.Option(help="Start a server for this batch, with any further flags of `graft`.")
    ] = None,
    api_key: Annotated[str | None, typer.Option(envvar="API_KEY", help="The running server's key.")] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=1024, help="Requests at once.")] = 64,
) -> None:
    """Run a file of requests in OpenAI's batch format, and write a line for each as it ends.

    Run the same command again to go on after a kill, or to retry the lines that failed.
    """
    if context.args and not model_id:
        raise typer.BadParameter(f"{context.args[0].partition('=')[0]} is no flag of this command")
    if model_id:
        api_key = secrets.token_urlsafe()
    try:
        lines = read_lines(requests)
        with open_results(output, {line.id for line in lines}) as results:
            if to_do := [line for line in lines if line.id not in results.done]:
                with (
                    own_server(model_id, context.args, api_key or "") if model_id else nullcontext(url) as at
                ):
                    _run(at, api_key, to_do, concurrency, results)
    except (RefusalError, OSError, httpx2.InvalidURL) as error:
        sys.exit(str(error))
    answered = len(lines) - results.failures
    print(f"{answered} of {len(lines)} lines have an answer in {output}, and {results.failures} an error.")


def _run(url: str, api_key: str | None, lines: list[Line], concurrency: int, results: Results) -> None:
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=Console(stderr=True)) as progress:
        task = progress.add_task(
            "Requests", total=len(results.done) + len(lines), completed=len(results.done)
        )

        def record(result: dict[str, Any]) -> None:
            results.add(result)
            progress.advance(task)

        asyncio.run(send_all(url, api_key, lines, concurrency, record))
