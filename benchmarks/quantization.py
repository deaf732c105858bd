"""Each packed layout beside 16-bit weights: its quality, its memory, and the speed of one stream."""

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
from graft_server.kernels.quantized import GROUP_UNIT, INTEGER_KINDS
from graft_server.models.config import read_config
from graft_server.platforms.device import select_device
from graft_server.weights.quantization.unpacked import run_bytes
from graft_server.worker.plan import Plan
from graft_server.worker.shard import Shard
from graft_server.worker.step import NewRequest, Step, StepRow

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The first is the baseline. Every other value of --quantize has one of these layouts.
FORMATS = (
    "",
    "q8",
    "q4",
    "eetq",
    "fp8",
    "fp8-kv",
    "hqq-4bit",
    "hqq-3bit",
    "hqq-2bit",
    "bitsandbytes-nf4",
    "bitsandbytes-fp4",
)
# For each weight of the tables, which q8 and q4 quantize too.
Q8_BYTES = run_bytes("q8", GROUP_UNIT) / GROUP_UNIT
WINDOW_TOKENS, UNSCORED = 512, 256
PROMPT_TOKENS, NEW_TOKENS = 48, 8
BLOCKS = range(WINDOW_TOKENS // BLOCK_SIZE)

Checkpoints = Annotated[
    list[Path] | None,
    typer.Option("--checkpoint", help="Quantized copies of the model, in place of --quantize."),
]
Formats = Annotated[list[str] | None, typer.Option("--quantize", help="These in place of all.")]

app = typer.Typer(add_completion=False)


@app.command()
def perplexity(
    model_id: str = MODEL,
    text: Annotated[Path | None, typer.Option(help="Default: Python's language reference.")] = None,
    windows: int = 4,
    checkpoints: Checkpoints = None,
    formats: Formats = None,
) -> None:
    """On the second halves of a text's first windows, as in llama-perplexity."""
    folder = _folder(model_id)
    words = text.read_text() if text else "\n".join(topics.values())
    tokens = AutoTokenizer.from_pretrained(folder).encode(words, verbose=False)
    texts = torch.tensor(tokens[: windows * WINDOW_TOKENS]).view(windows, WINDOW_TOKENS)
    print("| `--quantize` | Perplexity | KL divergence |\n|-|-|-|")
    baseline = None
    for name, source in _sources(folder, checkpoints, formats).items():
        shard = _load(*source)
        logprobs = torch.cat([_distributions(shard, window[:-1].tolist()) for window in texts])
        baseline = logprobs if baseline is None else baseline
        perplexity = math.exp(-logprobs.gather(1, texts[:, UNSCORED + 1 :].reshape(-1, 1)).mean())
        divergence = torch.nn.functional.kl_div(logprobs, baseline, reduction="batchmean", log_target=True)
        print(f"| {name or 'none'} | {perplexity:.2f} | {divergence:.4f} |", flush=True)


def _distributions(shard: Shard, tokens: list[int]) -> torch.Tensor:
    """The logprobs of what follows each token that is scored."""
    shard.runner.run(Step([StepRow(0, 0, tokens, list(BLOCKS))], [NewRequest(0)]))
    assert shard.model.logits_head
    scored = range(UNSCORED, len(tokens))
    tiles = shard.model.logits_head.compute_logits(scored, [None] * len(scored))
    return torch.cat([logits.log_softmax(1) for logits in tiles])


@app.command()
def speed(
    model_id: str = MODEL, rounds: int = 15, checkpoints: Checkpoints = None, formats: Formats = None
) -> None:
    """The formats take turns, and each ratio is the median over rounds, so a busy moment favours none."""
    folder = _folder(model_id)
    shards = {name: _load(*source) for name, source in _sources(folder, checkpoints, formats).items()}
    turns = [{name: _seconds(shard) for name, shard in shards.items()} for _ in range(rounds)]
    plain_layers = 2 * shards[""].spec.projection_parameters
    unquantized = shards[""].weight_bytes - plain_layers
    print("| `--quantize` | Layers, MiB | Share | Tokens a second | Prompt | Decoding | Layers alone |")
    print("|-|-|-|-|-|-|-|")
    for name, shard in shards.items():
        layers = shard.weight_bytes - (unquantized * Q8_BYTES / 2 if name in INTEGER_KINDS else unquantized)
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


def _sources(
    folder: Path, checkpoints: list[Path] | None, formats: list[str] | None
) -> dict[str, tuple[Path, str]]:
    """By name, a folder and its --quantize."""
    if checkpoints:
        return {"": (folder, "")} | {each.name: (each, "") for each in checkpoints}
    return {name: (folder, name) for name in (["", *formats] if formats else FORMATS)}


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
