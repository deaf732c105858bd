"""Chats about pictures: Graft, transformers with PEFT, or llama.cpp, and the gaps that a picture causes."""

import base64
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import requests
import torch
import typer
from peft import LoraConfig, PeftModel, get_peft_model
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.image_utils import load_image

from benchmarks.server import Server, serve
from benchmarks.workloads import RANK, randomize_adapter

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
CLIENTS = 8
NEW_TOKENS = 64
QUESTION = {"type": "text", "text": "Describe this picture."}
DECODER_MODULES = r".*text_model.*_proj"

Tower = Annotated[
    bool, typer.Option(help="Whether the adapters are on the vision tower and the projector too.")
]
app = typer.Typer(add_completion=False)


def picture(seed: int) -> bytes:
    """A JPEG of 1024 by 768 pixels, which the model's processor cuts into 13 tiles."""
    blotches, file = np.random.default_rng(seed).integers(256, size=(24, 32, 3), dtype=np.uint8), io.BytesIO()
    Image.fromarray(blotches).resize((1024, 768)).save(file, "JPEG")
    return file.getvalue()


def chat(url: str, seed: int | None, new_tokens: int, **fields: object) -> int:
    """Returns the prompt's length. Without a seed there is no picture."""
    content: list[dict[str, Any]] = [QUESTION]
    if seed is not None:
        data = base64.b64encode(picture(seed)).decode()
        content.insert(0, {"type": "image_url", "image_url": {"url": f"data:image/jpeg;base64,{data}"}})
    body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "ignore_eos": True}
    response = requests.post(
        f"{url}/v1/chat/completions", json=body | {"max_tokens": new_tokens} | fields, timeout=3600
    )
    if not response.ok or response.json()["usage"]["completion_tokens"] != new_tokens:
        sys.exit(f"A request failed: {response.text}")
    return int(response.json()["usage"]["prompt_tokens"])


def report(seconds: float, prompt_tokens: int) -> None:
    rate = 60 * CLIENTS / seconds
    print(
        f"{rate:.2f} requests a minute: {CLIENTS} with {prompt_tokens} prompt tokens each in {seconds:.1f} s"
    )


def measure_server(url: str, adapter_fields: Callable[[int], dict[str, object]]) -> None:
    for index in range(CLIENTS):  # Loads the adapters.
        chat(url, None, 2, **adapter_fields(index))
    with ThreadPoolExecutor(CLIENTS) as clients:
        start = time.perf_counter()
        lengths = list(
            clients.map(lambda it: chat(url, it, NEW_TOKENS, **adapter_fields(it)), range(CLIENTS))
        )
    report(time.perf_counter() - start, lengths[0])


@app.command()
def adapters(folder: Path, tower: Tower = True) -> list[Path]:
    """Writes a random adapter for each client."""
    base = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.bfloat16)
    config = LoraConfig(r=RANK, target_modules="all-linear" if tower else DECODER_MODULES)
    model = get_peft_model(base, config, autocast_adapter_dtype=False)
    # PEFT would take a bare number for that of a layer.
    folders = [folder / f"client{index}" for index in range(CLIENTS)]
    for each in folders:
        randomize_adapter(model)
        model.save_pretrained(str(each))
    return folders


@app.command()
def graft(tower: Tower = True) -> None:
    """Starts Graft and measures it."""
    with tempfile.TemporaryDirectory() as folder:
        written = adapters(Path(folder), tower)
        with serve(MODEL, "--dtype", "bfloat16", "--adapter-cache", f"{folder}/cache") as server:
            measure_server(server.url, lambda index: {"model": str(written[index])})


@app.command()
def llamacpp(url: str) -> None:
    """Measures a running llama-server that has the adapters of `adapters --no-tower`."""
    measure_server(url, lambda index: {"lora": [{"id": index, "scale": 1}]})


@app.command()
def peft(tower: Tower = True, batched: bool = False) -> None:
    """No server. A batch with several adapters cannot have them on the tower, whose rows are tiles."""
    with tempfile.TemporaryDirectory() as folder:
        first, *others = folders = adapters(Path(folder), tower)
        base = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.bfloat16)
        # Left alone, PEFT would widen the adapters to float32, which is slower.
        model: Any = PeftModel.from_pretrained(base, first, first.name, autocast_adapter_dtype=False).eval()
        for each in others:
            model.load_adapter(each, each.name, autocast_adapter_dtype=False)
    processor = AutoProcessor.from_pretrained(MODEL)
    messages = [{"role": "user", "content": [{"type": "image"}, QUESTION]}]
    prompt = processor.apply_chat_template(messages, add_generation_prompt=True)
    model.generate(torch.tensor([[1000, 1001]]), max_new_tokens=2)

    start = time.perf_counter()
    for rows in [list(range(CLIENTS))] if batched else [[index] for index in range(CLIENTS)]:
        images = [[load_image(Image.open(io.BytesIO(picture(row))))] for row in rows]
        inputs = processor(text=[prompt] * len(rows), images=images, return_tensors="pt")
        if batched:
            inputs["adapter_names"] = [folders[row].name for row in rows]
        else:
            model.set_adapter(folders[rows[0]].name, inference_mode=True)
        model.generate(**inputs, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, do_sample=False)
    report(time.perf_counter() - start, inputs["input_ids"].shape[1])


def report_gaps(name: str, server: Server, work: Callable[[], object]) -> None:
    times = server.token_times(work, lead=20)[19:]
    between = [1000 * (later - earlier) for earlier, later in pairwise(times)]
    print(f"| {name} | {statistics.median(between):.0f} | {max(between):.0f} | {times[-1] - times[0]:.1f} |")


@app.command()
def gaps(runs: int = 3) -> None:
    """The gaps between a stream's tokens while a long prompt is read, and while a picture is."""
    with tempfile.TemporaryDirectory() as folder:
        adapter = adapters(Path(folder))[0]
        with serve(MODEL, "--dtype", "bfloat16", "--adapter-cache", f"{folder}/cache") as server:
            chat(server.url, None, 2, model=str(adapter))
            seeds = iter(range(runs))
            print("| Meanwhile | Median gap, ms | Longest gap, ms | Seconds |\n|-|-|-|-|")
            for _ in range(runs):
                report_gaps("4,000 tokens", server, lambda: server.generate(adapter, 4000, 1))
                report_gaps("A picture", server, lambda: chat(server.url, next(seeds), 1, model=str(adapter)))


if __name__ == "__main__":
    app()
