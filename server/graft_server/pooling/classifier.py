"""transformers' heads for classifying, from a checkpoint's tensors or an adapter's."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TypeAlias

import torch
from torch import Tensor
from torch.nn import functional

from graft_common.errors import RefusalError
from graft_server.pooling.pooler import Classes, Layer, Pooler
from graft_server.spec.classifiers import ClassifierConfig, ClassifierPart, ClassifierSpec
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import matrix

# A part's "weight", and its "bias" if it has one.
Parameters: TypeAlias = Mapping[str, Tensor]

ACTIVATIONS: dict[str, Layer] = {
    "tanh": torch.tanh,
    "relu": torch.relu,
    "relu2": lambda x: torch.relu(x).square(),
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def read_part(checkpoint: Checkpoint, part: ClassifierPart, replaced: Parameters) -> dict[str, Tensor]:
    """In float32, from the checkpoint unless replaced."""

    def read(name: str) -> Tensor:
        if name in replaced:
            return replaced[name]
        if name == "weight" and len(part.shape) == 2:
            return checkpoint.matrix(matrix(part.modules, part.shape[0], part.shape[1]))
        return checkpoint.parameter(part.modules, name, part.shape[:1])

    return {name: read(name).to(torch.float32, copy=True) for name in ("weight", "bias")[: 1 + part.biased]}


def new_classifier(
    head: ClassifierSpec, parts: Mapping[str, Parameters], config: ClassifierConfig, norm_epsilon: float
) -> Pooler:
    layers: list[Layer] = []
    if dense := parts.get("dense"):
        layers += [partial(functional.linear, **dense), ACTIVATIONS[head.activation]]
    if norm := parts.get("norm"):
        layers.append(lambda x: functional.layer_norm(x, x.shape[-1:], eps=norm_epsilon, **norm))
    layers.append(partial(functional.linear, **parts["output"]))
    nbytes = sum(tensor.nbytes for part in parts.values() for tensor in part.values())
    if head.pooling != "lasttoken":
        config = replace(config, pad_token_id=None)
    if not head.pooling:
        config = replace(config, problem_type=None)
    modes = (head.pooling,) if head.pooling else ()
    return with_classes(Pooler(modes, len(parts["output"]["weight"]), layers, nbytes), config)


def with_classes(pooler: Pooler, config: ClassifierConfig) -> Pooler:
    """Where the config is silent, with the labels and activations that the two libraries choose."""
    labels = config.labels or tuple(f"LABEL_{index}" for index in range(pooler.width))
    if len(labels) != pooler.width:
        raise RefusalError(
            f"id2label in config.json names {len(labels)} classes, but the head has {pooler.width}. "
            "Correct it, or remove it."
        )
    is_single = pooler.width == 1
    activation = "sigmoid" if is_single or config.problem_type == "multi_label_classification" else "softmax"
    classes = Classes(
        labels,
        "identity" if config.problem_type == "regression" else activation,
        config.score_activation or ("sigmoid" if is_single else "identity"),
        config.pad_token_id,
    )
    return replace(pooler, classes=classes)
