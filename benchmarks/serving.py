"""Starts Graft on this machine, and prints its start time, throughput and memory as Markdown."""

import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import typer
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from benchmarks.machine import measure_machine
from benchmarks.workloads import WORKLOADS, Workload, write_adapters
from graft_server.models.config import read_config
from lorax import Client


@contextmanager
def graft(*flags: str) -> Iterator[tuple[str, psutil.Process]]:
    command = [sys.executable, "-m", "graft_launcher", "--hostname", "127.0.0.1", "--port", "0", *flags]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as launcher:
        try:
            ready = re.search(r"http://\S+", launcher.stdout.readline() if launcher.stdout else "")
            if not ready:
                sys.exit("Graft did not start.")
            yield ready[0], psutil.Process(launcher.pid)
        finally:
            launcher.terminate()


def tokens_per_second(url: str, workload: Workload, words: list[str], adapters: list[Path]) -> float:
    def ask(index: int) -> None:
        # A prompt of its own, so that the prefix cache does not help.
        prompt = "".join(random.choices(words, k=workload.prompt_tokens))
        adapter = str(adapters[index % workload.adapters]) if workload.adapters else None
        client = Client(url, timeout=600)
        details = client.generate(
            prompt, adapter, "local", max_new_tokens=workload.new_tokens, ignore_eos_token=True
        ).details
        if not details or details.generated_tokens != workload.new_tokens:
            sys.exit(f"A request did not get its {workload.new_tokens} tokens.")

    start = time.perf_counter()
    with ThreadPoolExecutor(workload.clients) as clients:
        list(clients.map(ask, range(workload.requests)))
    return workload.requests * workload.counted_tokens / (time.perf_counter() - start)


def main(
    model_id: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    kernels: str = "auto",
    dtype: str = "bfloat16",
    runs: int = 3,
) -> None:
    spec = read_config(Path(hf_hub_download(model_id, "config.json")).parent).spec
    tokenizer = AutoTokenizer.from_pretrained(model_id)
    pieces = (tokenizer.convert_tokens_to_string([piece]) for piece in tokenizer.get_vocab())
    words = [piece for piece in pieces if re.fullmatch(" [a-z]{4,}", piece)]
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(model_id, Path(folder), max(each.adapters for each in WORKLOADS))
        machine = measure_machine()
        print(
            f"Machine: {machine.bytes_per_second / 1e9:.0f} GB/s, {machine.flop_per_second / 1e9:.0f} GFLOP/s"
        )
        flags = (
            "--model-id",
            model_id,
            "--kernels",
            kernels,
            "--dtype",
            dtype,
            "--adapter-cache",
            f"{folder}/cache",
        )
        start = time.perf_counter()
        with graft(*flags) as (url, launcher):
            print(f"Ready after {time.perf_counter() - start:.1f} s\n")
            print("| Workload | Tokens a second | float32 limit | Share |\n|-|-|-|-|")
            for workload in WORKLOADS:
                # Loads the adapters.
                tokens_per_second(url, replace(workload, prompt_tokens=4, new_tokens=2), words, adapters)
                rate = statistics.median(
                    tokens_per_second(url, workload, words, adapters) for _ in range(runs)
                )
                limit = machine.limit(spec, workload)
                print(f"| `{workload.name}` | {rate:.0f} | {limit:.0f} | {rate / limit:.0%} |")
            resident = sum(each.memory_info().rss for each in (launcher, *launcher.children(recursive=True)))
            print(f"\nResident in all processes: {resident / 2**20:.0f} MiB")


if __name__ == "__main__":
    typer.run(main)
