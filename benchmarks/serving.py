"""Throughput and latency of Graft, or of another server for comparison, saved as JSON."""

import json
import statistics
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

import typer
from huggingface_hub import hf_hub_download

from benchmarks.machine import measure_machine
from benchmarks.server import load_or_exit, serve
from benchmarks.workloads import MODEL, MOST_ADAPTERS, NAMED, shortened, write_adapters
from graft_server.models.config import read_config
from graft_tools.bench.apis import Api, Target
from graft_tools.bench.workloads import WORKLOADS, Workload, plan_requests

ADAPTER_COUNTS = (1, 4, 16)
RATES = (0.4, 0.8, 1.6, 2.4, 3.6)
ARRIVAL_SECONDS = 20
# Beyond this, a higher rate only shows a longer queue.
SATURATED_MS = 10_000

Workloads = Annotated[
    list[str] | None, typer.Option("--workload", help=f"Of {', '.join(NAMED)}. Default: the first four.")
]
Sweeps = Annotated[bool, typer.Option(help="Also vary the number of adapters, and the rate of requests.")]
Short = Annotated[bool, typer.Option(help="One request for each client, as a large model needs.")]
app = typer.Typer(add_completion=False)


@dataclass(frozen=True)
class Subject:
    target: Target
    adapters: Sequence[str]

    def load(self, workload: Workload, rate: float = 0) -> dict[str, Any]:
        requests = plan_requests(workload, self.adapters, rate=rate)
        return load_or_exit(self.target, requests, workload.clients)

    def throughput(self, workload: Workload, runs: int) -> float:
        # Loads the adapters.
        self.load(replace(workload, prompt_tokens=4, new_tokens=2))
        seconds: list[float] = [self.load(workload)["seconds"] for _ in range(runs)]
        return round(workload.requests * workload.counted_tokens / statistics.median(seconds), 1)

    def latencies(self) -> dict[str, Any]:
        found = {}
        for rate in RATES:
            summary = self.load(replace(WORKLOADS["mixed"], requests=round(rate * ARRIVAL_SECONDS)), rate)
            first, later = (summary[key]["p50"] for key in ("first_token_ms", "per_token_ms"))
            found[str(rate)] = {"first_token_ms": first, "per_token_ms": later}
            if first + later * WORKLOADS["mixed"].new_tokens > SATURATED_MS:
                break
        return found

    def measure(self, workloads: list[str] | None, runs: int, sweeps: bool, short: bool) -> dict[str, Any]:
        chosen = {name: shortened(NAMED[name]) if short else NAMED[name] for name in workloads or WORKLOADS}
        figures = {"workloads": {name: self.throughput(each, runs) for name, each in chosen.items()}}
        if sweeps:
            figures["adapters"] = {
                str(count): self.throughput(replace(WORKLOADS["mixed"], adapters=count), 1)
                for count in ADAPTER_COUNTS
            }
            figures["rates"] = self.latencies()
        return figures


def save(figures: dict[str, Any], model_id: str, file: Path) -> None:
    """Adds to the file, since a peer may need other settings, and so another start, for each workload."""
    print(json.dumps(figures))
    saved = json.loads(file.read_text()) if file.exists() else {"model": model_id}
    if saved["model"] != model_id:
        sys.exit(f"{file} has figures for {saved['model']}. Name another file.")
    for part, values in figures.items():
        saved[part] = saved.get(part, {}) | values
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps(saved, indent=1) + "\n")


@app.command()
def graft(
    file: Path,
    model_id: str = MODEL,
    kernels: str = "auto",
    dtype: str = "bfloat16",
    workloads: Workloads = None,
    runs: int = 3,
    sweeps: Sweeps = False,
    short: Short = False,
) -> None:
    """Starts Graft and measures it, beside this machine's limit."""
    files = (
        Path(model_id) if Path(model_id).is_dir() else Path(hf_hub_download(model_id, "config.json")).parent
    )
    spec = read_config(files).spec
    with tempfile.TemporaryDirectory() as folder:
        adapters = list(map(str, write_adapters(model_id, Path(folder), MOST_ADAPTERS)))
        machine = measure_machine(dtype == "bfloat16" and kernels in ("auto", "cpu-avx512bf16"))
        flags = ("--kernels", kernels, "--dtype", dtype, "--adapter-cache", f"{folder}/cache")
        with serve(model_id, *flags) as server:
            subject = Subject(Target(server.url, adapter_source="local"), adapters)
            figures = subject.measure(workloads, runs, sweeps, short)
            print(f"Resident in all processes: {server.resident_mebibytes()} MiB")
    figures["machine"] = {
        "GB_per_s": round(machine.bytes_per_second / 1e9),
        "GFLOP_per_s": round(machine.flop_per_second / 1e9),
    }
    # The limit is for attention and a plain MLP. How many experts a step reads depends on the text.
    if not spec.num_experts and not spec.mixers:
        figures["limits"] = {name: round(machine.limit(spec, NAMED[name])) for name in figures["workloads"]}
    save(figures, model_id, file)


@app.command()
def peer(
    file: Path,
    url: str,
    api: Api = "openai",
    model_id: str = MODEL,
    workloads: Workloads = None,
    runs: int = 3,
    sweeps: Sweeps = False,
    short: Short = False,
) -> None:
    """Measures a running server that has the adapters of `benchmarks.workloads`, named 0, 1 and so on."""
    subject = Subject(Target(url, api, model_id), [str(index) for index in range(MOST_ADAPTERS)])
    save(subject.measure(workloads, runs, sweeps, short), model_id, file)


if __name__ == "__main__":
    app()
