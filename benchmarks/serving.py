"""Start time, memory, and throughput beside this machine's limit."""

import statistics
import tempfile
from dataclasses import replace
from pathlib import Path

import typer
from huggingface_hub import hf_hub_download

from benchmarks.machine import measure_machine
from benchmarks.server import serve
from benchmarks.workloads import MODEL, write_adapters
from graft_launcher.bench.workloads import WORKLOADS
from graft_server.models.config import read_config


def main(model_id: str = MODEL, kernels: str = "auto", dtype: str = "bfloat16", runs: int = 3) -> None:
    spec = read_config(Path(hf_hub_download(model_id, "config.json")).parent).spec
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(model_id, Path(folder), max(each.adapters for each in WORKLOADS.values()))
        machine = measure_machine()
        print(
            f"Machine: {machine.bytes_per_second / 1e9:.0f} GB/s, {machine.flop_per_second / 1e9:.0f} GFLOP/s"
        )
        with serve(
            model_id, "--kernels", kernels, "--dtype", dtype, "--adapter-cache", f"{folder}/cache"
        ) as server:
            print("| Workload | Tokens a second | float32 limit | Share |\n|-|-|-|-|")
            for name, workload in WORKLOADS.items():
                asked = [
                    adapters[i % workload.adapters] if workload.adapters else None
                    for i in range(workload.requests)
                ]
                # Loads the adapters.
                server.tokens_per_second(replace(workload, prompt_tokens=4, new_tokens=2), asked)
                rate = statistics.median(server.tokens_per_second(workload, asked) for _ in range(runs))
                limit = machine.limit(spec, workload)
                print(f"| `{name}` | {rate:.0f} | {limit:.0f} | {rate / limit:.0%} |")
            print(f"\nResident in all processes: {server.resident_mebibytes()} MiB")


if __name__ == "__main__":
    typer.run(main)
