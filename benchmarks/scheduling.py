"""Work that the scheduler saves, and how it keeps streams going."""

import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import requests
import typer

from benchmarks.server import Server, serve
from benchmarks.workloads import MODEL, write_adapters
from graft_tools.bench.workloads import Workload
from lorax import Client

PASSAGE = (
    "The harbour office opens at seven on weekdays and at nine on Saturdays. Visiting boats must report "
    "their length, draught and last port before they take a berth on the eastern pontoon. Water is free, "
    "but electricity is metered and paid for on leaving. Fuel is sold only at high tide, because the "
    "channel to the pump has silted up since the winter storms. Dogs must be kept on a lead, and children"
    " under twelve must wear a life jacket anywhere beyond the gate. In fog, call the duty officer on "
    "channel fourteen and wait outside the breakwater until you are told that the ferry has passed."
)
COPYING = f"Repeat this text word for word.\n\n{PASSAGE}"
INVENTING = "Write a long story about a lighthouse keeper."

app = typer.Typer()


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def answer(server: Server, question: str, adapter: Path | None, seed: int | None, tokens: int) -> str:
    prompt = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    reply = Client(server.url, timeout=600).generate(
        prompt,
        str(adapter) if adapter else None,
        "local",
        do_sample=seed is not None,
        seed=seed,
        max_new_tokens=tokens,
        ignore_eos_token=True,
    )
    return reply.generated_text


@app.command()
def speculation(tokens: int = 8, runs: int = 3) -> None:
    """Two servers take turns, one with --speculative-tokens and one without."""
    with (
        tempfile.TemporaryDirectory() as folder,
        serve(MODEL, "--adapter-cache", f"{folder}/cache") as plain,
        serve(MODEL, "--adapter-cache", f"{folder}/cache", "--speculative-tokens", tokens) as guessing,
        ThreadPoolExecutor(16) as clients,
    ):
        (adapter,) = write_adapters(MODEL, Path(folder), 1)

        def compare(name: str, question: str, own: Path | None, seeds: list[int | None], length: int) -> None:
            rates: dict[Server, list[float]] = {plain: [], guessing: []}
            texts = set()
            for server in rates:
                answer(server, question, own, None, 1)
            for server in [plain, guessing] * runs:
                start = time.perf_counter()
                replies = [clients.submit(answer, server, question, own, seed, length) for seed in seeds]
                texts.add(tuple(reply.result() for reply in replies))
                rates[server].append(len(seeds) * length / (time.perf_counter() - start))
            if len(texts) > 1:
                sys.exit(f"The answers differ in: {name}")
            without, with_guesses = map(statistics.median, rates.values())
            print(f"| {name} | {without:.0f} | {with_guesses:.0f} | {with_guesses / without:.2f} |")

        print("| Task | Tokens a second without | With | Ratio |\n|-|-|-|-|")
        compare("Copying a paragraph, greedy", COPYING, None, [None], 120)
        compare("The same with an adapter", COPYING, adapter, [None], 120)
        compare("A story, sampled", INVENTING, None, [1], 120)
        compare("16 stories at once", INVENTING, None, list(range(16)), 64)


@app.command()
def sharing(runs: int = 5) -> None:
    """The first token of a 1,000-token prompt: new, repeated, and for four copies."""
    with serve(MODEL) as server:

        def first_token(salt: str, copies: int = 1) -> float:
            body = {"prompt": list(range(1000, 2000)), "max_tokens": 1, "n": copies, "cache_salt": salt}
            url = f"{server.url}/v1/completions"
            return seconds(
                lambda: requests.post(url, json=body | {"model": MODEL}, timeout=600).raise_for_status()
            )

        rounds = [
            (first_token(f"{n}"), first_token(f"{n}"), first_token(f"{n} copies", 4)) for n in range(runs)
        ]
        new, repeated, copies = (1000 * statistics.median(times) for times in zip(*rounds, strict=True))
        print(f"New {new:.0f} ms, repeated {repeated:.0f} ms ({new / repeated:.0f} times sooner)")
        print(f"New with n = 4: {copies:.0f} ms")


@app.command()
def gaps(bound: float | None = None) -> None:
    """The gaps between a stream's tokens while a 4,000-token prompt is read."""
    with serve(MODEL, *(["--max-token-gap-s", bound] if bound else [])) as server:
        times = server.token_times(lambda: server.generate(None, 4000, 1), lead=5)[4:]
    between = [1000 * (later - earlier) for earlier, later in pairwise(times)]
    print(f"Median gap {statistics.median(between):.0f} ms, longest {max(between):.0f} ms")
    print(f"The prompt took {times[-1] - times[0]:.1f} s")


@app.command()
def stages() -> None:
    """Whether a pipeline's stages overlap. Each has one thread, so only that can make two faster than one."""
    os.environ["OMP_NUM_THREADS"] = "1"
    load = Workload(requests=16, clients=16, adapters=0, prompt_tokens=64, new_tokens=64)
    for count in (1, 2):
        with serve(MODEL, "--num-shard", count, "--pipeline-stages", count) as server:
            print(f"{count}: {server.tokens_per_second(load, [None] * load.requests):.0f} tokens a second")


if __name__ == "__main__":
    app()
