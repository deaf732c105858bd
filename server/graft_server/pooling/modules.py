"""The poolers that sentence-transformers' modules make."""

from pathlib import Path

import torch
from torch import Tensor, nn

from graft_common.errors import RefusalError
from graft_server.pooling.config import Module, PoolingConfig
from graft_server.pooling.pooler import Layer, Pooler
from graft_server.weights.files import TensorFiles

ACTIVATIONS = ("Identity", "Tanh", "ReLU", "GELU", "SiLU", "Sigmoid", "LeakyReLU", "ELU", "Mish", "Softplus")


def load_pooler(config: PoolingConfig, folder: Path, hidden_size: int) -> Pooler:
    """From a Pooling module and those after it."""
    pooling, *modules = (each for each in config.modules if each.kind != "Dropout")
    width, nbytes = hidden_size * len(config.pooling_modes), 0
    layers: list[Layer] = []
    for module in modules:
        if module.kind == "Normalize":
            layers.append(_normalize)
            continue
        layer = _load_layer(module, folder, width)
        layers.append(layer)
        width = len(layer(torch.zeros(width)))
        nbytes += sum(each.nbytes for each in layer.parameters())
    normalizes = layers[-1:] == [_normalize]
    if config.truncate_dim and config.truncate_dim < width:
        width, normalizes = config.truncate_dim, False
        layers.append(lambda vector: vector[:width])
    include_prompt = bool(pooling.settings.get("include_prompt", True))
    return Pooler(config.pooling_modes, width, layers, nbytes, include_prompt, normalizes)


def load_logit_score(module: Module, vocab_size: int) -> Pooler:
    """The logit of one token as the next, less that of another if there is one."""
    true, false = module.settings.get("true_token_id"), module.settings.get("false_token_id")
    for name, token in (("true_token_id", true), ("false_token_id", 0 if false is None else false)):
        if type(token) is not int or not 0 <= token < vocab_size:
            raise RefusalError(
                f"In {module.path}, {name} is {token!r:.80}, where a token's id below {vocab_size} is needed."
            )
    if (name := module.settings.get("module_input_name", "causal_logits")) != "causal_logits":
        raise RefusalError(f"LogitScore has the module_input_name {name}; only causal_logits is served.")

    def score(logits: Tensor) -> Tensor:
        return (logits[true] - (0 if false is None else logits[false]))[None]

    return Pooler(("lasttoken",), 1, [score], reads_logits=True)


def _normalize(vector: Tensor) -> Tensor:
    return nn.functional.normalize(vector, dim=0)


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
