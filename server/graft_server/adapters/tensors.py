"""Reads an adapter's tensors, and sorts them by the module that they belong to."""

import math
import re
from pathlib import Path
from typing import Literal, TypeAlias

import torch
from safetensors.torch import load_file
from torch import Tensor

from graft_server.errors import RefusalError, first_line

Role: TypeAlias = Literal["a", "b", "b_bias", "magnitude", "weight", "bias"]
Module: TypeAlias = dict[Role, Tensor]

# Some trainers leave the adapter's own name, such as "default", in the keys.
ROLES: dict[Role, str] = {
    "a": r"lora_A(?:\.[^.]+)?\.weight|lora_embedding_A",
    "b": r"lora_B(?:\.[^.]+)?\.weight|lora_embedding_B",
    "b_bias": r"lora_B(?:\.[^.]+)?\.bias",
    "magnitude": r"lora_magnitude_vector(?:\.[^.]+)?(?:\.weight)?",
    "weight": r"(?:base_layer\.|modules_to_save\.[^.]+\.)?weight",
    "bias": r"(?:base_layer\.|modules_to_save\.[^.]+\.)?bias",
}
KEY = re.compile(
    r"(?P<module>.+?)\.(?:" + "|".join(f"(?P<{role}>{tail})" for role, tail in ROLES.items()) + ")"
)
# What PEFT, torch.compile and DistributedDataParallel put before a module's name.
WRAPPERS = re.compile(r"^(?:base_model\.model\.|_orig_mod\.|module\.)+|(?<=\.)_orig_mod\.")
# Copies that PEFT saves and never reads.
SPARE = re.compile(r"\.(original_module|modules_to_save)\.(weight|bias)$")


def read_modules(folder: Path) -> dict[str, Module]:
    modules: dict[str, Module] = {}
    for key, tensor in _read_file(folder).items():
        if SPARE.search(key):
            continue
        found = KEY.fullmatch(WRAPPERS.sub("", key))
        if not found:
            raise RefusalError(f"The tensor {key} is no part of a LoRA adapter as PEFT saves it.")
        role = next(role for role in ROLES if found[role])
        module = modules.setdefault(found["module"], {})
        if role in module:
            raise RefusalError(f"The file holds {key} under two names. Save one adapter at a time.")
        module[role] = _usable(key, tensor)
    if not modules:
        raise RefusalError("The adapter's file holds no tensors, so it would change nothing. Save it again.")
    return modules


def _read_file(folder: Path) -> dict[str, Tensor]:
    file = folder / "adapter_model.safetensors"
    try:
        if file.exists():
            return load_file(file)
        file = file.with_suffix(".bin")
        tensors = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = first_line(error) if file.suffix != ".bin" else "it is cut off, or holds more than tensors"
        raise RefusalError(f"{file.name} cannot be read ({cause}). Save or upload it again.") from error
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in tensors.items()
    ):
        raise RefusalError(f"{file.name} holds more than named tensors. Save the adapter with PEFT.")
    return {key: tensor.detach() for key, tensor in tensors.items()}


def _usable(key: str, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() or not tensor.numel():
        raise RefusalError(
            f"The tensor {key} is {tensor.dtype} {list(tensor.shape)}, where weights should be."
        )
    if tensor.dtype not in (torch.float16, torch.bfloat16):
        tensor = tensor.float()
    if not all(map(math.isfinite, tensor.aminmax())):
        raise RefusalError(
            f"The tensor {key} holds NaN or infinity: training diverged. Use an earlier checkpoint."
        )
    return tensor
