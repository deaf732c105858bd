"""What it costs to have more adapters than memory, and to load a cold one."""

import os
import random
import statistics
import tempfile
import time
from itertools import pairwise
from pathlib import Path

import typer

from benchmarks.server import Server, serve
from benchmarks.workloads import MODEL, RANK, write_adapters
from graft_tools.bench.workloads import WORKLOADS

MIXED = WORKLOADS["mixed"]


def compare_traffic(server: Server, adapters: list[Path], requests: int, rounds: int) -> None:
    """Zipf traffic over all adapters, in turns with the same traffic folded onto 32 resident ones."""
    generator = random.Random(0)
    popularity = [1 / place for place in range(1, len(adapters) + 1)]
    print("| Round | 32 resident | Zipf over all | Ratio | Resident MiB |\n|-|-|-|-|-|")
    for adapter in reversed(adapters[:100]):
        server.generate(adapter, 1, 1)
    for turn in range(1, rounds + 1):
        drawn = generator.choices(range(len(adapters)), popularity, k=requests)
        for adapter in adapters[: MIXED.adapters]:
            server.generate(adapter, 1, 1)
        few = server.tokens_per_second(MIXED, [adapters[index % MIXED.adapters] for index in drawn])
        many = server.tokens_per_second(MIXED, [adapters[index] for index in drawn])
        print(f"| {turn} | {few:.0f} | {many:.0f} | {many / few:.0%} | {server.resident_mebibytes()} |")


def first_token_seconds(server: Server, adapter: Path) -> float:
    start = time.perf_counter()
    server.generate(adapter, 8, 1)
    return time.perf_counter() - start


def longest_gap(server: Server, adapter: Path | None) -> float:
    """Between the tokens of a stream, while another request asks for this adapter."""
    times = server.token_times(lambda: server.generate(adapter, 8, 1), lead=5)
    return max(later - earlier for earlier, later in pairwise(times))


def compare_cold(server: Server, adapters: list[Path]) -> None:
    half = len(adapters) // 2
    added = [
        first_token_seconds(server, each) - first_token_seconds(server, each) for each in adapters[:half]
    ]
    gap = statistics.median(longest_gap(server, each) for each in adapters[half:])
    size = (adapters[0] / "adapter_model.safetensors").stat().st_size
    print(f"| {size / 1e6:.0f} MB | {statistics.median(added) * 1e3:.0f} | {gap * 1e3:.0f} |")


def main(count: int = 2000, requests: int = 128, rounds: int = 3) -> None:
    """The adapters take 10 MB each in the temporary folder. With --count 0, it only loads cold ones."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        cold = [
            write_adapters(MODEL, folder / "small", 20),
            write_adapters(MODEL, folder / "large", 6, 51 * RANK),
        ]
        adapters = write_adapters(MODEL, folder / "many", count) if count else []
        os.sync()
        # A small KV cache is soon all in use, so that any growth after that is the adapters'.
        flags = (
            "--max-active-adapters",
            100,
            "--max-batch-total-tokens",
            8192,
            "--adapter-cache",
            folder / "cache",
        )
        with serve(MODEL, *flags) as server:
            if adapters:
                compare_traffic(server, adapters, requests, rounds)
            print("\n| Cold adapter | Added to its first token, ms | Longest gap in a stream, ms |\n|-|-|-|")
            print(f"| none | | {statistics.median(longest_gap(server, None) for _ in range(5)) * 1e3:.0f} |")
            for each in cold:
                compare_cold(server, each)


if __name__ == "__main__":
    typer.run(main)
