"""Prints the tables. With --tiny it only shows that it runs, which it does under Triton's interpreter too."""

import argparse
import sys
import tempfile
from pathlib import Path

import torch
from transformers import AutoConfig

from benchmarks.gpu.card import Card, measure_card, seconds
from benchmarks.gpu.kernels import KernelJobs
from benchmarks.gpu.steps import Steps
from graft_server.kernels.interface import Kernels
from graft_server.kernels.selection.selector import choose_kernels
from graft_server.models.config import ModelConfig, read_config
from graft_server.platforms.device import device_name, select_device

TINY = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY |= {"vocab_size": 64, "num_hidden_layers": 1, "num_local_experts": 2}


def model_config(family: str, **changes: int) -> ModelConfig:
    """transformers' defaults are the shapes of Mistral-7B and Mixtral-8x7B."""
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(family, **changes).save_pretrained(folder)
        return read_config(Path(folder))


def print_kernels(
    card: Card, kernels: Kernels, config: ModelConfig, sizes: list[tuple[int, int, int]]
) -> None:
    print("\n| Kernel | Rows x tokens, context | Graft, µs | torch, µs | Graft's share |\n|-|-|-|-|-|")
    for rows, length, context in sizes:
        for job in KernelJobs(card, kernels, config.spec, rows, length, context):
            ours, torchs = seconds(job.ours, card.device), seconds(job.torchs, card.device)
            share = card.share(ours, job.moved_bytes, job.flop)
            times = f"{ours * 1e6:.0f} | {torchs * 1e6:.0f}"
            print(f"| {job.name} | {rows} x {length}, {context} | {times} | {share} |")


def print_steps(card: Card, title: str, steps: Steps, batches: list[int]) -> None:
    print(f"\n| {title} | ms | Share |\n|-|-|-|")
    results = {"prompt": steps.prompt()}
    for rows in batches:
        for adapters in (0, min(rows, 32)):
            results[f"decoding {rows} rows, {adapters} adapters"] = steps.decode(rows, adapters)
    for name, (elapsed, moved_bytes, flop) in results.items():
        print(f"| {name} | {elapsed * 1e3:.2f} | {card.share(elapsed, moved_bytes, flop)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument(
        "--context", type=int, default=1024, help="tokens of a prompt, and before each decoded one"
    )
    options, device = parser.parse_args(), select_device(0)
    if device.type != "cuda" and not options.tiny:
        sys.exit("This benchmark needs an NVIDIA GPU.")
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float16
    card, kernels = measure_card(device, dtype), choose_kernels("triton", device, dtype, 1).kernels
    limits = f"{card.bytes_per_second / 1e9:.0f} GB/s, {card.flop_per_second / 1e12:.0f} TFLOP/s"
    print(f"{device_name(device)}: {limits}")

    changes, batches, context, steps = (
        (TINY, [2], 8, 2) if options.tiny else ({}, [1, 32, 128], options.context, 64)
    )
    mixtral = model_config("mixtral", **{"num_hidden_layers": 4} | changes)
    sizes = [(rows, 1, context) for rows in batches]
    print_kernels(card, kernels, mixtral, sizes if options.tiny else [*sizes, (1, 4096, 4096)])
    for title, config in (("Mistral-7B", model_config("mistral", **changes)), ("4 Mixtral layers", mixtral)):
        kernels = choose_kernels("triton", device, dtype, 1).kernels
        print_steps(card, title, Steps(card, kernels, config, max(batches), context, steps), batches)


if __name__ == "__main__":
    main()
