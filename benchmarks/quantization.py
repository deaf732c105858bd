"""Each packed layout beside 16-bit weights: its perplexity, its memory, and the speed of one stream."""

import math
import statistics
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Annotated

import torch
import typer
from huggingface_hub import snapshot_download
from transformers import AutoTokenizer

from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.models.config import read_config
from graft_server.platforms.device import select_device
from graft_server.worker.plan import Plan
from graft_server.worker.shard import Shard
from graft_server.worker.step import NewRequest, Step, StepRow

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The first is the baseline. Every other value of --quantize has one of these layouts.
FORMATS = (
    "",
    "eetq",
    "fp8",
    "fp8-kv",
    "hqq-4bit",
    "hqq-3bit",
    "hqq-2bit",
    "bitsandbytes-nf4",
    "bitsandbytes-fp4",
)
WINDOW_TOKENS = 512
PROMPT_TOKENS, NEW_TOKENS = 48, 8
BLOCKS = range(WINDOW_TOKENS // BLOCK_SIZE)

Checkpoints = Annotated[
    list[Path] | None,
    typer.Option("--checkpoint", help="Quantized copies of the model, in place of --quantize."),
]

app = typer.Typer(add_completion=False)


@app.command()
def perplexity(
    model_id: str = MODEL, text: Path | None = None, windows: int = 4, checkpoints: Checkpoints = None
) -> None:
    """On windows spread evenly over a text: by default, the language reference that comes with Python."""
    folder = _folder(model_id)
    words = text.read_text() if text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(folder).encode(words, verbose=False)
    starts = [(len(tokens) - WINDOW_TOKENS) * index // windows for index in range(windows)]
    print("| `--quantize` | Perplexity |\n|-|-|")
    for name, source in _sources(folder, checkpoints).items():
        shard, logprobs = _load(*source), []
        for window in (tokens[start : start + WINDOW_TOKENS] for start in starts):
            row = StepRow(0, 0, window[:-1], list(BLOCKS), prompt_logprob_targets=window[1:])
            (result,) = shard.runner.run(Step([row], [NewRequest(0, prompt_length=len(window))]))
            logprobs += [output.logprob for output in result.outputs]
        print(f"| {name or 'none'} | {math.exp(-statistics.fmean(logprobs)):.2f} |", flush=True)


@app.command()
def speed(model_id: str = MODEL, rounds: int = 15, checkpoints: Checkpoints = None) -> None:
    """The formats take turns, and each ratio is the median over rounds, so a busy moment favours none."""
    folder = _folder(model_id)
    shards = {name: _load(*source) for name, source in _sources(folder, checkpoints).items()}
    turns = [{name: _seconds(shard) for name, shard in shards.items()} for _ in range(rounds)]
    plain_layers = 2 * shards[""].spec.projection_parameters
    unquantized = shards[""].weight_bytes - plain_layers
    print("| `--quantize` | Layers, MiB | Share | Tokens a second | Prompt | Decoding | Layers alone |")
    print("|-|-|-|-|-|-|-|")
    for name, shard in shards.items():
        layers = shard.weight_bytes - unquantized
        rate = 1 / statistics.median(turn[name][1] for turn in turns)
        ratios = (statistics.median(turn[""][part] / turn[name][part] for turn in turns) for part in range(3))
        cells = [name or "none", f"{layers / 2**20:.0f}", f"{layers / plain_layers:.1%}", f"{rate:.1f}"]
        print(f"| {' | '.join([*cells, *(f'{ratio:.2f}' for ratio in ratios)])} |")


def _seconds(shard: Shard) -> tuple[float, float, float]:
    """For the prompt, for a token that is sampled, and for one that stops short of the head."""

    def timed(row: StepRow, *added: NewRequest) -> float:
        start = time.perf_counter()
        shard.runner.run(Step([row], added))
        # A step that samples nothing would otherwise not wait for a GPU.
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return time.perf_counter() - start

    prompt = timed(StepRow(0, 0, list(range(PROMPT_TOKENS)), list(BLOCKS)), NewRequest(0))
    positions = range(PROMPT_TOKENS, PROMPT_TOKENS + 2 * NEW_TOKENS)
    steps = [timed(StepRow(0, position, [position], samples=position % 2 == 0)) for position in positions]
    return prompt, statistics.fmean(steps[::2]), statistics.fmean(steps[1::2])


def _sources(folder: Path, checkpoints: list[Path] | None) -> dict[str, tuple[Path, str]]:
    """By name, a folder and its --quantize."""
    if checkpoints:
        return {"": (folder, "")} | {each.name: (each, "") for each in checkpoints}
    return {name: (folder, name) for name in FORMATS}


def _folder(model_id: str) -> Path:
    if Path(model_id).is_dir():
        return Path(model_id)
    return Path(
        snapshot_download(model_id, allow_patterns=["*.json", "model*.safetensors"], ignore_patterns="*/*")
    )


def _load(folder: Path, quantize: str) -> Shard:
    heads = (0, read_config(folder).spec.num_heads)
    plan = Plan(
        "", "", "bfloat16", "auto", heads, len(BLOCKS), WINDOW_TOKENS, WINDOW_TOKENS, quantize=quantize
    )
    return Shard(plan, folder, select_device(0))


if __name__ == "__main__":
    app()
