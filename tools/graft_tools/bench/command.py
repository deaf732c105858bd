"""The command line, the progress bar and the table."""

import json
import os
import sys
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table

from graft_common.logs import printable
from graft_tools.bench.apis import Api, Target
from graft_tools.bench.load import run_load
from graft_tools.bench.results import PERCENTILES
from graft_tools.bench.workloads import WORKLOADS, Request, Spread, Workload, new_prompt, plan_requests

Count = Annotated[int | None, typer.Option(min=1, help="In place of the workload's.")]
app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)


@app.command()
def bench(
    url: Annotated[str, typer.Argument(help="A running server, such as http://127.0.0.1:3000.")],
    workload: Annotated[
        Literal["mixed", "base", "single", "prefill"] | None,
        typer.Option(help="Default: mixed if adapters are given, else base."),
    ] = None,
    api: Annotated[
        Api, typer.Option(help="Graft speaks the first two; vLLM and SGLang the second.")
    ] = "lorax",
    model: Annotated[str, typer.Option(help="The base model's name, for the openai API.")] = "",
    adapter: Annotated[
        list[str] | None, typer.Option(help="An adapter's id; for llama.cpp, its number. Repeat the flag.")
    ] = None,
    adapters_in: Annotated[
        Path | None,
        typer.Option(exists=True, file_okay=False, help="A folder of local adapters, for Graft or LoRAX."),
    ] = None,
    adapter_source: Annotated[str | None, typer.Option(help="Default: the server's.")] = None,
    spread: Annotated[
        Spread, typer.Option(help="How requests choose among the adapters: round robin, or by Zipf's law.")
    ] = "uniform",
    rate: Annotated[
        float,
        typer.Option(min=0, help="Requests a second, at random times, in place of a number of clients."),
    ] = 0,
    requests: Count = None,
    clients: Count = None,
    prompt_tokens: Count = None,
    new_tokens: Count = None,
    warm_up: Annotated[
        bool, typer.Option(help="First ask once for each adapter, so that it is loaded.")
    ] = True,
    json_output: Annotated[bool, typer.Option("--json", help="Print JSON in place of the table.")] = False,
) -> None:
    """Benchmark a server, and report its throughput, time to first token and time per output token.

    A bearer token is taken from API_KEY. The exit status is 1 if any request failed.
    """
    adapters = list(adapter or ())
    if adapters_in:
        adapters += sorted(str(each.parent.resolve()) for each in adapters_in.glob("*/adapter_config.json"))
    name = workload or ("mixed" if adapters or adapters_in else "base")
    if WORKLOADS[name].adapters and not adapters:
        sys.exit(
            f"The {name} workload needs adapters: give --adapter, or --adapters-in with their parent folder."
        )
    if api == "llamacpp" and not all(each.isdecimal() for each in adapters):
        sys.exit("llama.cpp knows adapters by number: give --adapter 0 --adapter 1 and so on.")
    if rate and clients:
        sys.exit("--rate and --clients contradict each other: drop one.")
    _require_url(url)
    load = _resize(
        WORKLOADS[name],
        requests=requests,
        clients=clients,
        prompt_tokens=prompt_tokens,
        new_tokens=new_tokens,
    )
    if name == "mixed" or (load.adapters and spread == "zipf"):
        load = replace(load, adapters=len(adapters))
    target = Target(url, api, model, adapter_source or ("local" if adapters_in else None))
    planned = plan_requests(load, adapters, spread, rate)

    if warm_up:
        first = [Request(new_prompt(4), 2, each) for each in dict.fromkeys(each.adapter for each in planned)]
        _exit_on_failures(_run("Warming up", target, first, load.clients))
    summary = _run(name, target, planned, load.clients)
    settings = asdict(load) | {
        "workload": name,
        "adapters": len({each.adapter for each in planned} - {None}),
        "clients": None if rate else load.clients,
        "rate": rate or None,
        "spread": spread,
    }
    if json_output:
        print(json.dumps(settings | summary))
    else:
        _print_table(settings | summary)
    _exit_on_failures(summary)


def _require_url(url: str) -> None:
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.port != 0
    except ValueError:
        usable = False
    if not usable:
        sys.exit(f"{printable(url)} is no server's address. Give one such as http://127.0.0.1:3000.")


def _resize(load: Workload, **sizes: int | None) -> Workload:
    given = {field: value for field, value in sizes.items() if value}
    if "clients" in given and given.setdefault("requests", 2 * given["clients"]) < given["clients"]:
        sys.exit("Some clients would have no request. Raise --requests, or lower --clients.")
    load = replace(load, **given)
    return replace(load, clients=min(load.clients, load.requests))


def _run(title: str, target: Target, requests: list[Request], clients: int) -> dict[str, Any]:
    console = Console(stderr=True)
    with Progress(
        console=console, transient=True, refresh_per_second=2, disable=not console.is_terminal
    ) as bar:
        task = bar.add_task(title, total=len(requests))
        first_key = os.environ.get("API_KEY", "").strip().partition("\n")[0]
        return run_load(target, requests, clients, first_key, lambda: bar.advance(task)).summary()


def _print_table(summary: dict[str, Any]) -> None:
    pace = f"{summary['rate']} requests a second" if summary["rate"] else f"{summary['clients']} clients"
    print(f"{summary['workload']}: {pace}, {summary['adapters']} adapters")
    print(
        f"{summary['requests']} requests in {summary['seconds']:.1f} s: "
        f"{summary['output_tokens_per_s']} output and {summary['prompt_tokens_per_s']} prompt tokens a second"
    )
    table = Table("ms", *(f"p{share}" for share in PERCENTILES), box=None)
    labels = {
        "first_token_ms": "Time to first token",
        "per_token_ms": "Time per output token",
        "longest_gap_ms": "Longest inter-token latency",
    }
    for key, label in labels.items():
        if summary[key]:
            table.add_row(label, *map(str, summary[key].values()))
    Console().print(table)


def _exit_on_failures(summary: dict[str, Any]) -> None:
    if failures := summary["failures"]:
        sys.exit(
            "\n".join(f"{count} failed. {printable(cause)}" for cause, count in list(failures.items())[:5])
        )
