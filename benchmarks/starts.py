"""How long a start takes with the weight cache, and how long a stream pauses when its shard dies."""

import tempfile
import time
from itertools import islice, pairwise

import psutil
import typer

from benchmarks import formats
from benchmarks.server import Server, serve
from benchmarks.workloads import MODEL
from lorax import Client

app = typer.Typer(add_completion=False)


@app.command()
def cached(model_id: str = formats.MODEL, quantize: str = "q4", starts: int = 4) -> None:
    """The first start fills an empty weight cache."""
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(starts):
            with serve(model_id, "--quantize", quantize, "--weight-cache", folder):
                pass


@app.command()
def crash(model_id: str = MODEL, runs: int = 3) -> None:
    """With spare shards, and without."""
    for spares in ("true", "false"):
        with serve(model_id, "--spare-shards", spares) as server:
            pauses = ", ".join(f"{pause_seconds(server):.1f}" for _ in range(runs))
        print(f"--spare-shards {spares}: pauses of {pauses} s")


def pause_seconds(server: Server) -> float:
    server.wait_until_idle()
    stream = Client(server.url, timeout=600).generate_stream(
        "Once", max_new_tokens=120, ignore_eos_token=True
    )
    times = [time.perf_counter() for _ in islice(stream, 100)]
    min(server.shard_processes(), key=psutil.Process.create_time).kill()
    times += [time.perf_counter() for _ in stream]
    return max(later - earlier for earlier, later in pairwise(times))


if __name__ == "__main__":
    app()
