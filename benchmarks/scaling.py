"""What Graft costs beside its kernels, and what ten times as much of something costs."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

import typer

from benchmarks.server import Server, serve
from benchmarks.workloads import MODEL, write_adapters
from graft_tools.bench.workloads import WORKLOADS, Workload

app = typer.Typer(add_completion=False)


@app.command()
def overhead() -> None:
    """The share of a stream's step that is not the model's kernels: router, gRPC, Python and sampling."""
    with tempfile.TemporaryDirectory() as folder:
        notes, (adapter,) = Path(folder, "clock"), write_adapters(MODEL, Path(folder), 1)
        os.environ["KERNEL_CLOCK_FILE"] = str(notes)
        os.environ["PYTHONPATH"] = str(Path(__file__).with_name("kernel_clock"))
        with serve(MODEL, "--adapter-cache", f"{folder}/cache") as server:
            server.generate(adapter, 32, 256)
            print_overhead("A whole answer", notes)
            server.tokens_per_second(replace(WORKLOADS["single"], new_tokens=256), [adapter])
            print_overhead("Streamed to a client on the same cores", notes)


def print_overhead(name: str, notes: Path, steps: int = 220) -> None:
    # A step is two programs: the layers, and the head.
    spans = [list(map(float, line.split())) for line in notes.read_text().splitlines()[-2 * steps - 1 :]]
    step = (spans[-1][0] - spans[0][0]) / steps
    outside = step - sum(end - start for start, end in spans[:-1]) / steps
    print(f"{name}: {outside * 1e3:.2f} of a step's {step * 1e3:.2f} ms ({outside / step:.1%})")


def compare(server: Server, name: str, sizes: tuple[int, int], work: Callable[[int], object]) -> None:
    """Memory is counted from before the smaller size, since the larger may reuse what that one took."""
    work(1)
    before, cells = server.resident_mebibytes(), []
    for size in sizes:
        start = time.perf_counter()
        work(size)
        cells.append(f"{time.perf_counter() - start:.2f} s, {server.resident_mebibytes() - before} MiB")
    print(f"| {name}: {sizes[0]:,} and {sizes[1]:,} | {' | '.join(cells)} |", flush=True)


def send(server: Server, clients: int) -> None:
    server.tokens_per_second(Workload(clients, clients, 0, 32, 32), [None] * clients)


def load(server: Server, adapters: Iterator[Path], count: int) -> None:
    for each in islice(adapters, count):
        server.generate(each, 1, 1)


@app.command()
def tenfold() -> None:
    """The time and the added memory of ten times the clients, and of ten times the context."""
    print("| | The smaller | The larger |\n|-|-|-|")
    with serve(MODEL) as server:
        compare(server, "Clients", (8, 80), partial(send, server))
    with serve(MODEL) as server:
        compare(server, "Prompt tokens", (400, 4000), lambda tokens: server.generate(None, tokens, 1))
        gaps = [server.per_token_ms(tokens) for tokens in (400, 4000)]
        print(f"| A token after such a prompt | {gaps[0]:.1f} ms | {gaps[1]:.1f} ms |")


@app.command()
def idle(count: int = 300, runs: int = 5) -> None:
    """Loads some adapters and then ten times as many, and takes turns with a server that has only one."""
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(MODEL, Path(folder), 1 + count // 10 + count)
        os.sync()
        flags = ("--adapter-cache", f"{folder}/cache", "--adapter-memory-fraction", 0.3)
        with serve(MODEL, *flags) as full, serve(MODEL, *flags) as empty:
            compare(full, "Adapters loaded", (count // 10, count), partial(load, full, iter(adapters)))
            os.sync()
            turns = [
                [server.tokens_per_second(WORKLOADS["single"], adapters[:1]) for server in (empty, full)]
                for _ in range(runs)
            ]
    alone, beside = (statistics.median(rates) for rates in zip(*turns, strict=True))
    print(f"One stream: {alone:.1f} tokens a second with one adapter, {beside:.1f} with {len(adapters)}")


if __name__ == "__main__":
    app()
