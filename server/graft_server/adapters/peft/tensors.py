"""Reads an adapter's tensors, and sorts them by the module that they belong to."""

import math
import re
from pathlib import Path
from typing import Literal, TypeAlias, cast

import torch
from safetensors import safe_open
from torch import Tensor

from graft_common.errors import RefusalError, first_line
from graft_common.files import refuse_lfs_pointer

MAX_TENSORS = 200_000
# Small tensors are copied sooner than mapped, but a copy of a large file would take its memory twice.
MAX_COPIED_BYTES = 32 * 2**20

Role: TypeAlias = Literal["a", "b", "b_bias", "magnitude", "tokens", "weight", "bias"]
Module: TypeAlias = dict[Role, Tensor]

# Some trainers leave the adapter's own name, such as "default", in the keys.
ROLES: dict[Role, str] = {
    "a": r"lora_A(?:\.[^.]+)?\.weight|lora_embedding_A(?:\.[^.]+)?",
    "b": r"lora_B(?:\.[^.]+)?\.weight|lora_embedding_B(?:\.[^.]+)?",
    "b_bias": r"lora_B(?:\.[^.]+)?\.bias",
    "magnitude": r"lora_magnitude_vector(?:\.[^.]+)?(?:\.weight)?",
    "tokens": r"token_adapter\.trainable_tokens_delta(?:\.[^.]+)?",
    "weight": r"(?:token_adapter\.)?(?:base_layer\.|modules_to_save\.[^.]+\.)?weight",
    "bias": r"(?:base_layer\.|modules_to_save\.[^.]+\.)?bias",
}
KEY = re.compile(
    r"(?P<module>.+?)\.(?:" + "|".join(f"(?P<{role}>{tail})" for role, tail in ROLES.items()) + ")"
)
# What PEFT, torch.compile and DistributedDataParallel put before a module's name.
WRAPPERS = re.compile(r"^(?:base_model\.model\.|_orig_mod\.|module\.)+|(?<=\.)_orig_mod\.")
# What PEFT saves and never reads in inference.
SPARE = re.compile(
    r"\.(original_module|modules_to_save)\.(weight|bias)$|\.lora_(velora_embed|monteclora_sampler)"
    # With bias="all", further copies of the biases inside a saved module, such as RoBERTa's classifier.
    r"|\.(original_module|modules_to_save\.\w+)\.\w+\.bias$"
)


def by_module(tensors: dict[str, Tensor]) -> dict[str, Module]:
    modules: dict[str, Module] = {}
    for key, tensor in tensors.items():
        found = KEY.fullmatch(WRAPPERS.sub("", key))
        if not found:
            raise RefusalError(
                f"The tensor {key} is neither LoRA nor a saved weight or bias, so it cannot be served."
            )
        role = cast(Role, found.lastgroup)
        module = modules.setdefault(found["module"], {})
        if role in module:
            raise RefusalError(f"The file holds {key} under two names. Save one adapter at a time.")
        module[role] = tensor
    if not modules:
        raise RefusalError("The adapter's file holds no tensors, so it would change nothing. Save it again.")
    return modules


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """The folder holds one file of weights, under whatever name its trainer gave it."""
    files = [
        file for suffix in ("safetensors", "bin", "pt") for file in sorted(folder.glob(f"adapter*.{suffix}"))
    ]
    if not files:
        raise RefusalError(
            "The adapter has no adapter_model.safetensors. Save it with PEFT's save_pretrained."
        )
    return read_tensor_file(files[0])


def read_tensor_file(file: Path) -> dict[str, Tensor]:
    pickled = file.suffix != ".safetensors"
    refuse_lfs_pointer(file)
    try:
        tensors = (
            torch.load(file, map_location="cpu", weights_only=True) if pickled else _read_safetensors(file)
        )
    except RefusalError:
        raise
    except Exception as error:  # A damaged pickle can raise nearly anything.
        cause = "it is cut off, or holds more than tensors" if pickled else first_line(error)
        raise RefusalError(f"{file.name} cannot be read ({cause}). Save or upload it again.") from error
    if not isinstance(tensors, dict) or not all(
        isinstance(key, str) and isinstance(tensor, Tensor) for key, tensor in tensors.items()
    ):
        raise RefusalError(f"{file.name} holds more than named tensors. Save the adapter with PEFT.")
    _check_count(len(tensors))
    if pickled and sum(each.numel() for each in tensors.values()) > 4 * file.stat().st_size:
        raise RefusalError(f"{file.name} describes far more numbers than it holds. Save it as safetensors.")
    used = {key: tensor for key, tensor in tensors.items() if not SPARE.search(key)}
    return {key: _usable(key, tensor.detach() if pickled else tensor) for key, tensor in used.items()}


def _read_safetensors(file: Path) -> dict[str, Tensor]:
    is_small = file.stat().st_size <= MAX_COPIED_BYTES
    with safe_open(file, "pt", backend="pread" if is_small else "mmap") as tensors:
        keys = tensors.offset_keys()
        _check_count(len(keys))
        # One by one, so that a step can take the GIL in between.
        return {key: tensors.get_tensor(key) for key in keys}


def _check_count(count: int) -> None:
    if count > MAX_TENSORS:
        raise RefusalError(f"The adapter has {count} tensors, and at most {MAX_TENSORS} are served.")


def _usable(key: str, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point() or not tensor.numel() or tensor.layout != torch.strided:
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
