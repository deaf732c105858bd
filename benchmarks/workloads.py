"""The loads that Graft is measured under, and the adapters that they name."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANK = 16


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    clients: int
    adapters: int
    prompt_tokens: int
    new_tokens: int

    @property
    def counted_tokens(self) -> int:
        """Of one request: what it writes, or what it reads if it writes only one."""
        return self.prompt_tokens if self.new_tokens == 1 else self.new_tokens


WORKLOADS = (
    Workload("mixed", requests=32, clients=16, adapters=32, prompt_tokens=128, new_tokens=64),
    Workload("base", requests=32, clients=16, adapters=0, prompt_tokens=128, new_tokens=64),
    Workload("single", requests=2, clients=1, adapters=1, prompt_tokens=32, new_tokens=128),
    Workload("prefill", requests=4, clients=1, adapters=4, prompt_tokens=1024, new_tokens=1),
)


def write_adapters(model_id: str, folder: Path, count: int, rank: int = RANK) -> list[Path]:
    """Random 16-bit adapters on every projection: they cost as much to serve as trained ones."""
    base = AutoModelForCausalLM.from_pretrained(model_id, dtype=torch.bfloat16)
    model = get_peft_model(
        base, LoraConfig(r=rank, target_modules="all-linear"), autocast_adapter_dtype=False
    )
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data.normal_(std=0.02)
    folders = [folder / str(index) for index in range(count)]
    model.save_pretrained(str(folders[0]))
    weights = (folders[0] / "adapter_model.safetensors").read_bytes()
    for index, each in enumerate(folders[1:]):
        each.mkdir()
        shutil.copy(folders[0] / "adapter_config.json", each)
        # The file ends with a weight, and a tiny one of its own makes this another adapter.
        (each / "adapter_model.safetensors").write_bytes(weights[:-2] + index.to_bytes(2, "little"))
    return folders
