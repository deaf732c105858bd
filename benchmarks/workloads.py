"""The model that Graft is measured with, and adapters for it."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch
import typer
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from graft_tools.bench.workloads import WORKLOADS, Workload

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16
# The last is for larger models.
NAMED = WORKLOADS | {"eight": Workload(requests=8, clients=8, adapters=8, prompt_tokens=128, new_tokens=64)}
MOST_ADAPTERS = max(each.adapters for each in NAMED.values())


def shortened(workload: Workload) -> Workload:
    """One request for each client, each with an adapter of its own if there are any."""
    return replace(workload, requests=workload.clients, adapters=min(workload.adapters, workload.clients))


def randomize_adapter(model: torch.nn.Module) -> None:
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.02)


def write_adapters(model_id: str, folder: Path, count: int, rank: int = RANK) -> list[Path]:
    """Random 16-bit adapters on every projection but experts: they cost as much to serve as trained ones."""
    base = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.bfloat16)
    model = get_peft_model(
        base, LoraConfig(r=rank, target_modules="all-linear"), autocast_adapter_dtype=False
    )
    randomize_adapter(model)
    folders = [folder / str(index) for index in range(count)]
    model.save_pretrained(str(folders[0]))
    weights = (folders[0] / "adapter_model.safetensors").read_bytes()
    for index, each in enumerate(folders[1:]):
        each.mkdir()
        shutil.copy(folders[0] / "adapter_config.json", each)
        # The file ends with a weight, and a tiny one of its own makes this another adapter.
        (each / "adapter_model.safetensors").write_bytes(weights[:-2] + index.to_bytes(2, "little"))
    return folders


def main(folder: Path, model_id: str = MODEL) -> None:
    """Writes the adapters, for another server to load."""
    write_adapters(model_id, folder, MOST_ADAPTERS)


if __name__ == "__main__":
    typer.run(main)
