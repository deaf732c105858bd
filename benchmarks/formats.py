"""The workloads on a larger model, in bfloat16 and in the formats that multiply integers."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.server import serve
from benchmarks.serving import Subject, Workloads
from benchmarks.workloads import write_adapters
from graft_tools.bench.apis import Target
from graft_tools.bench.workloads import WORKLOADS

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
FORMATS = ("q8", "q4")


def main(
    model_id: str = MODEL,
    formats: Annotated[list[str] | None, typer.Option("--quantize", help="In place of q8 and q4.")] = None,
    workloads: Workloads = None,
    runs: int = 1,
) -> None:
    """Tokens a second, with each format's ratio to bfloat16."""
    rows: dict[str, dict[str, float]] = {}
    with tempfile.TemporaryDirectory() as folder:
        adapters = list(map(str, write_adapters(model_id, Path(folder), WORKLOADS["mixed"].clients)))
        flags = ("--dtype", "bfloat16", "--adapter-cache", f"{folder}/cache")
        for name in ("bfloat16", *(formats or FORMATS)):
            with serve(model_id, *flags, *(("--quantize", name) if rows else ())) as server:
                subject = Subject(Target(server.url, adapter_source="local"), adapters)
                rows[name] = subject.measure(workloads, runs, sweeps=False, short=True)["workloads"]
    plain = rows["bfloat16"]
    print(f"| Weights | {' | '.join(plain)} |\n|-|{'-|' * len(plain)}")
    for name, rates in rows.items():
        print(
            f"| {name} | {' | '.join(f'{rates[each]} ({rates[each] / plain[each]:.2f})' for each in plain)} |"
        )


if __name__ == "__main__":
    typer.run(main)
