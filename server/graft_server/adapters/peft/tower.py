"""Reads what an adapter does to a vision tower beyond its linear layers."""

import re

from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.adapters.peft.tensors import WRAPPERS, Module
from graft_server.weights.layout import ModelLayout, TowerLayout

SAVED_COPY = re.compile(r"(?<=\.)modules_to_save\.[^.]+\.")


def take_tower_parameters(tensors: dict[str, Tensor], tower: TowerLayout) -> dict[str, Tensor]:
    """Takes them out of `tensors`. They come with modules_to_save, or with trained biases."""
    taken = {}
    for key in list(tensors):
        if parameter := tower.parameters.get(SAVED_COPY.sub("", WRAPPERS.sub("", key))):
            tensor = tensors.pop(key)
            if tensor.shape != parameter.shape:
                raise RefusalError(
                    f"{key} has shape {list(tensor.shape)}, but this model needs {list(parameter.shape)}. "
                    "Check that the adapter was trained on this model."
                )
            taken[parameter.name] = tensor.float().clone()
    return taken


def image_refusal(modules: dict[str, Module], layout: ModelLayout) -> str:
    """For LoRA on a table or a bare parameter, or a module that the tower lacks. It still serves text."""
    for name in modules if layout.tower.names else ():
        if re.search(layout.tower.names, weight := f"{name}.weight") and weight not in layout.placements:
            return (
                f"The adapter takes no images, since it changes {name}, which is no linear layer of this "
                "model's vision tower. Train it without that module, or list the module in modules_to_save."
            )
    return ""


def flattened(module: Module) -> Module:
    """A convolution over patches is served as a linear layer."""
    return {
        role: tensor.flatten(0 if role == "magnitude" else 1) if tensor.dim() > 2 else tensor
        for role, tensor in module.items()
    }
