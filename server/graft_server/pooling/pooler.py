"""How an input's hidden states are pooled, and the modules that the pooled vector then goes through."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor, nn

from graft_common.errors import RefusalError
from graft_server.pooling.config import EmbeddingConfig, Module
from graft_server.weights.files import TensorFiles

ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish", "Softplus")

Layer = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Pooler:
    """The defaults are LoRAX's: the first token's state as it is."""

    modes: tuple[str, ...] = ("cls",)
    # Those of a prompt that is left out.
    skipped_tokens: int = 0
    layers: Sequence[Layer] = ()
    truncate_dim: int | None = None
    # Of the layers' weights.
    nbytes: int = 0

    def finish(self, pooled: Sequence[Tensor]) -> Tensor:
        """From a vector for each mode to the embedding."""
        vector = torch.cat(list(pooled)).cpu()
        for layer in self.layers:
            vector = layer(vector)
        return vector[: self.truncate_dim]


def load_pooler(config: EmbeddingConfig, folder: Path, hidden_size: int, prompt_tokens: int) -> Pooler:
    width, nbytes = hidden_size * len(config.pooling_modes), 0
    layers: list[Layer] = []
    for module in config.after_pooling:
        if module.kind == "Normalize":
            layers.append(lambda vector: nn.functional.normalize(vector, dim=0))
        elif module.kind != "Dropout":
            layer = _load_layer(module, folder, width)
            layers.append(layer)
            width = len(layer(torch.zeros(width)))
            nbytes += sum(each.nbytes for each in layer.parameters())
    skipped = 0 if config.include_prompt else prompt_tokens
    return Pooler(config.pooling_modes, skipped, layers, config.truncate_dim, nbytes)


class Dense(nn.Module):
    def __init__(self, module: Module, inputs: int) -> None:
        super().__init__()
        settings, outputs = module.settings, module.settings.get("out_features")
        if type(outputs) is not int or not 0 < outputs < 2**31:
            raise RefusalError("Its config.json needs out_features, a number from 1 up. Save it again.")
        activation = str(settings.get("activation_function", "torch.nn.Tanh"))
        if not activation.startswith("torch.nn.") or activation.rpartition(".")[2] not in ACTIVATIONS:
            raise RefusalError(
                f"The activation_function {activation} is not served. Of torch's, these are: "
                f"{', '.join(ACTIVATIONS)}."
            )
        self.linear = nn.Linear(inputs, outputs, bias=bool(settings.get("bias", True)))
        self.activation: Layer = getattr(nn, activation.rpartition(".")[2])()
        self.residual: Layer | None = None
        if settings.get("use_residual"):
            self.residual = nn.Identity() if inputs == outputs else nn.Linear(inputs, outputs, bias=False)

    def forward(self, vector: Tensor) -> Tensor:
        out = self.activation(self.linear(vector))
        return out if self.residual is None else out + self.residual(vector)


class LayerNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm: Layer = nn.LayerNorm(width)

    def forward(self, vector: Tensor) -> Tensor:
        return self.norm(vector)


def _load_layer(module: Module, folder: Path, inputs: int) -> nn.Module:
    """The layers' attributes are named as the tensors in their files."""
    try:
        # Without memory, until the files have shown that the stated sizes are real.
        with torch.device("meta"):
            layer = Dense(module, inputs) if module.kind == "Dense" else LayerNorm(inputs)
        files = TensorFiles(folder / module.path)
        weights = {
            name: files.floats(name, each.shape).to(torch.float32, copy=True)
            for name, each in layer.named_parameters()
        }
        files.require_all_read(harmless="^$")
    except RefusalError as error:
        raise RefusalError(f"In {module.path}: {error}") from error
    layer.load_state_dict(weights, assign=True)
    return layer.requires_grad_(False)
