"""Embedding against sentence-transformers, and what it costs to mix classifier adapters."""

import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
import typer
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model
from sentence_transformers import SentenceTransformer
from transformers import AutoModelForSequenceClassification

from benchmarks.server import serve
from benchmarks.workloads import MODEL, RANK, randomize_adapter
from lorax import Client

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
ADAPTERS = 8

app = typer.Typer()


def sentences(count: int) -> list[str]:
    """Of 5 to 25 words each, drawn from the embedder's model card."""
    card = Path(hf_hub_download(EMBEDDER, "README.md")).read_text(encoding="utf-8")
    words, generator = [word for word in card.split() if word.isalpha()], random.Random(0)
    return [" ".join(generator.choices(words, k=generator.randint(5, 25))) + "." for _ in range(count)]


def median_seconds(contenders: Mapping[str, Callable[[], object]], runs: int) -> dict[str, float]:
    """They take turns, after a round that is not counted."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(runs + 1):
        for name, run in contenders.items():
            start = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start)
    return {name: statistics.median(each[1:]) for name, each in seconds.items()}


def in_parallel(calls: Sequence[Callable[[], object]], clients: int) -> None:
    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda call: call(), calls))


@app.command()
def embeddings(count: int = 1000, runs: int = 5, dtype: str = "float32") -> None:
    """Both run in the same dtype. Graft's time includes the client, from texts to lists of floats."""
    texts = sentences(count)
    model = SentenceTransformer(EMBEDDER, device="cpu", model_kwargs={"dtype": getattr(torch, dtype)})
    with serve(EMBEDDER, "--dtype", dtype) as server:
        embed = Client(server.url).embed_batch
        served = np.array([each.embeddings for each in embed(texts[:50])])
        print(f"The largest difference is {abs(served - model.encode(texts[:50])).max():.1e}.\n")
        batches = [partial(embed, texts[first : first + 32]) for first in range(0, count, 32)]
        contenders: dict[str, Callable[[], object]] = {
            "sentence-transformers": partial(model.encode, texts),
            "Graft, one request": partial(embed, texts),
            "Graft, 4 clients with 32 in a request": partial(in_parallel, batches, 4),
        }
        seconds = median_seconds(contenders, runs)
    print("| | Sentences/s | Speedup |\n|-|-|-|")
    for name, each in seconds.items():
        print(f"| {name} | {count / each:.0f} | {seconds['sentence-transformers'] / each:.2f} |")


def write_classifiers(model_id: str, folder: Path) -> list[str]:
    """Random 16-bit adapters on every projection, each with four labels."""
    base = AutoModelForSequenceClassification.from_pretrained(model_id, dtype=torch.bfloat16, num_labels=4)
    config = LoraConfig(r=RANK, target_modules="all-linear", task_type="SEQ_CLS")
    model = get_peft_model(base, config, autocast_adapter_dtype=False)
    folders = [str(folder / str(index)) for index in range(ADAPTERS)]
    for each in folders:
        randomize_adapter(model)
        model.save_pretrained(each)
    return folders


@app.command()
def classifiers(model_id: str = MODEL, count: int = 256, clients: int = 16, runs: int = 3) -> None:
    """Each request has one sentence. The prefix cache is off, or later rounds would come from it."""
    texts = sentences(count)
    flags = ["--default-adapter-source", "local", "--prefix-caching", "false"]
    with tempfile.TemporaryDirectory() as folder, serve(model_id, *flags) as server:
        adapters, classify = write_classifiers(model_id, Path(folder)), Client(server.url).classify_texts

        def load(used: int) -> Callable[[], None]:
            calls = [partial(classify, text, adapter_id=adapters[at % used]) for at, text in enumerate(texts)]
            return partial(in_parallel, calls, clients)

        one, mixed = median_seconds({"one": load(1), "mixed": load(ADAPTERS)}, runs).values()
    print(f"| One adapter | {ADAPTERS} adapters | Kept |\n|-|-|-|")
    print(f"| {count / one:.0f} texts/s | {count / mixed:.0f} texts/s | {one / mixed:.0%} |")


if __name__ == "__main__":
    app()
