"""Reads Medusa heads, as LoRAX and Medusa's own trainer save them."""

import re
from pathlib import Path
from typing import Any

from torch import Tensor

from graft_common.errors import RefusalError
from graft_common.files import read_object
from graft_server.adapters.changes import AdapterChanges
from graft_server.adapters.peft.tensors import read_tensor_file
from graft_server.kernels.interface import Kernels
from graft_server.layers.medusa import AdapterLinear, Medusa
from graft_server.spec.model import ModelSpec

WEIGHTS = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
# Of the heads, and of each one's layers. Every request of a step waits while they run.
MAX_COUNT = 16


def is_medusa_alone(folder: Path) -> bool:
    return bool(_weights_file(folder)) and not (folder / "adapter_config.json").exists()


def load_medusa(folder: Path, spec: ModelSpec, changes: AdapterChanges, kernels: Kernels) -> Medusa | None:
    """None if the folder has no heads, or they cannot be of use. It adds to the warnings of `changes`."""
    if not (file := _weights_file(folder)):
        return None
    if spec.task != "generate" or not changes.keeps_lm_head:
        raise RefusalError(
            "Medusa heads guess the next tokens, and this model or adapter does not generate. "
            f"Remove {file.name}, or serve it on the model that it was trained for."
        )
    config = read_object(folder / "config.json")
    heads, layers = (_count(config, name) for name in ("medusa_num_heads", "medusa_num_layers"))
    if str(config.get("version") or 1) not in ("1", "2", "1.0", "2.0"):
        raise RefusalError(f"Medusa's version {config['version']!r:.80} is not served; 1 and 2 are.")
    tensors = {key.removeprefix("medusa_head."): each for key, each in read_tensor_file(file).items()}

    def take(key: str, *shape: int) -> Tensor:
        if key not in tensors:
            raise RefusalError(
                f"{file.name} lacks {key}. Check medusa_num_heads and medusa_num_layers in config.json."
            )
        if tensors[key].shape != shape:
            raise RefusalError(
                f"Medusa's {key} has shape {list(tensors[key].shape)}, but this model needs {list(shape)}. "
                "Check that the heads were trained on this model."
            )
        return tensors.pop(key)

    def block(name: str) -> AdapterLinear:
        size = spec.hidden_size
        return AdapterLinear.pack(kernels, take(f"{name}.weight", size, size), take(f"{name}.bias", size))

    blocks = [[block(f"{head}.{layer}.linear") for layer in range(layers)] for head in range(heads)]
    # As in LoRAX, the tensors tell the version, which many configs leave out.
    names = [f"{head}.{layers}.weight" for head in range(heads)] if f"0.{layers}.weight" in tensors else []
    outputs = [
        AdapterLinear.pack(kernels, take(name, changes.vocab_size, spec.hidden_size)) for name in names
    ]
    for key in tensors:
        if not (found := re.match(r"([0-9]{1,9})\.", key)) or int(found[1]) < heads:
            raise RefusalError(
                f"{file.name} has {key}, which its config does not account for. Check medusa_num_layers."
            )
    if tensors:
        changes.warnings.append(f"{file.name} has more than the {heads} heads that its config lets it use.")
    if spec.state_sizes:
        changes.warnings.append("Its Medusa heads are not used: this model's state cannot take back a draft.")
        return None
    return Medusa(blocks, outputs)


def _weights_file(folder: Path) -> Path | None:
    return next(filter(Path.exists, (folder / name for name in WEIGHTS)), None)


def _count(config: dict[str, Any], name: str) -> int:
    value = config.get(name)
    if type(value) is not int or not 1 <= value <= MAX_COUNT:
        raise RefusalError(
            f"Medusa heads need a config.json whose {name} is a number from 1 to {MAX_COUNT}, and it is "
            f"{'missing' if value is None else repr(value):.80}."
        )
    return value
