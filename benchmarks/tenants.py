"""A quiet tenant's time to first token, alone and while another tenant floods the server."""

import hashlib
import json
import random
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import typer

from benchmarks.server import serve
from benchmarks.workloads import MODEL
from graft_tools.bench.apis import Target
from graft_tools.bench.load import run_load
from graft_tools.bench.workloads import WORKLOADS, plan_requests

NAMES = ("quiet", "flood")


def first_token_ms(target: Target) -> float:
    # At a random moment of the running step.
    time.sleep(random.uniform(0.2, 0.4))
    requests = plan_requests(replace(WORKLOADS["base"], requests=1, new_tokens=1), [])
    return float(run_load(target, requests, 1, "quiet").summary()["first_token_ms"]["p50"])


def measure(target: Target, clients: int, requests: int) -> str:
    alone = [first_token_ms(target) for _ in range(9)]
    flood = plan_requests(replace(WORKLOADS["base"], requests=requests), [])
    with ThreadPoolExecutor(1) as pool:
        flooding, beside = pool.submit(run_load, target, flood, clients, "flood"), []
        time.sleep(1)
        while not flooding.done():
            waited = first_token_ms(target)
            # The flood's last requests leave the server half idle.
            beside.append((time.perf_counter(), waited))
    seconds = flooding.result().summary()["seconds"]
    during = [waited for at, waited in beside if at < time.perf_counter() - seconds / 5] or [beside[0][1]]
    usual, flooded = statistics.median(alone), statistics.median(during)
    rate = requests * WORKLOADS["base"].new_tokens / seconds
    return f"{usual:.0f} ms | {flooded:.0f} ms | {flooded / usual:.1f} | {max(during):.0f} ms | {rate:.0f}"


def main(clients: int = 128, requests: int = 192) -> None:
    """With tenants, and with two API keys in their place."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "tenants.json")
        hashes = {name: f"sha256:{hashlib.sha256(name.encode()).hexdigest()}" for name in NAMES}
        file.write_text(json.dumps({name: {"keys": [each]} for name, each in hashes.items()}))
        for flags in (["--tenants", str(file)], [f"--api-key={name}" for name in NAMES]):
            with serve(MODEL, *flags) as server:
                row = measure(Target(server.url), clients, requests)
            print("| | Alone | In the flood | Ratio | Longest | The flood's tokens a second |")
            print(f"| {flags[0].partition('=')[0]} | {row} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
