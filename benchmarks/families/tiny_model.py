"""Writes a family's tiny model and an adapter for it, with weights under which a wrong layer shows."""

import json
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from benchmarks.families.tiny_config import tiny_config

MAX_PARAMETERS = 50_000_000
# PEFT refuses these in Mamba's families.
MAMBA_FAMILIES = ("falcon_h1", "mamba", "mamba2", "falcon_mamba", "nemotron_h")


def write_model(folder: Path, family: str, **overrides: Any) -> Path:
    with torch.device("meta"):
        parameters = _build(family, overrides).num_parameters()
    if parameters > MAX_PARAMETERS:
        raise ValueError(f"it still has {parameters:,} parameters")
    torch.manual_seed(0)
    model = _build(family, overrides)
    randomize(model)
    model.save_pretrained(folder)
    return folder


def _build(family: str, overrides: dict[str, Any]) -> Any:
    config = tiny_config(family, **overrides)
    return AutoModelForCausalLM.from_config(config, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def randomize(model: Any) -> None:
    """transformers starts with small matrices and even norms, under which most mistakes would not show."""
    unsaved = getattr(model, "_keys_to_ignore_on_save", None) or ()
    for name, parameter in model.named_parameters():
        if name in unsaved or not parameter.is_floating_point():
            continue
        is_matrix = parameter.dim() > 1 and not name.endswith("A_log") and "norm" not in name
        parameter += torch.randn_like(parameter) * (0.12 if is_matrix else 0.2)


def load_model(folder: Path) -> Any:
    plain = {"attn_implementation": "eager", "experts_implementation": "eager", "use_kernels": False}
    # Some causal classes take only the text's config, which the automatic class does not look up.
    kind = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    return kind.from_pretrained(folder, dtype=torch.float32, **plain).eval()


def write_adapter(folder: Path, model: Any, **options: Any) -> Any:
    """By default it has LoRA on every linear layer, on routers and on stacked experts.

    Returns PEFT's model as it was saved, since PEFT cannot load all that it saves for mixtures of experts.
    """
    torch.manual_seed(1)
    adapted = get_peft_model(model, LoraConfig(r=4, lora_alpha=8, **options or _every_projection(model)))
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter), alpha=0.05)
    adapted.save_pretrained(str(folder))
    return adapted.eval()


def _every_projection(model: Any) -> dict[str, Any]:
    modules: list[str] = []
    parameters: list[str] = []
    for name, module in model.named_modules():
        kind = type(module).__name__
        if type(module) in (nn.Linear, Conv1D) or kind == "FalconLinear":
            is_refused = name.endswith("out_proj") and model.config.model_type in MAMBA_FAMILIES
            modules += [] if is_refused or module is model.get_output_embeddings() else [name]
        elif hasattr(module, "has_gate"):
            parameters += [
                f"{name}.{each}" for each, _ in module.named_parameters() if each.endswith("_proj")
            ]
        elif (
            kind.lower().endswith("topkrouter")
            and not list(module.children())
            and not isinstance(module, nn.Linear)
        ):
            parameters += [f"{name}.weight"] if hasattr(module, "weight") else []
    return {"target_modules": modules, "target_parameters": parameters}
