"""Quantized checkpoints, and plain twins of them that transformers can run."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from graft_server.models.config import read_config
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import WeightName, WeightSlice

FIXTURES = Path(__file__).parents[2] / "server/tests/quantized"


def digest(matrix):
    # Adding zero makes the two zeros one.
    return hashlib.sha256((matrix.float() + 0.0).contiguous().numpy()).hexdigest()[:16]


def probe(matrix):
    """A weighted sum, for where the last bit may differ."""
    return float(matrix.double().flatten() @ torch.arange(matrix.numel()).double().cos())


def library_facts(fixture):
    """The shape, digest and probe of each quantized parameter."""
    return json.loads((fixture / "dequantized.json").read_text())


def dequantized(model, shapes, quantize=""):
    """These parameters as Graft reads them."""
    checkpoint = Checkpoint(model, read_config(model, quantize).quantization)

    def read(name, shape, expert):
        weight_name = WeightName(name, tuple(shape), expert=expert)
        return checkpoint.matrix(
            WeightSlice((weight_name,), range(shape[-2]), range(shape[-1]), quantizable=True)
        )

    return {
        name: torch.stack([read(name, shape, each) for each in range(shape[0])])
        if len(shape) == 3
        else read(name, shape, None)
        for name, shape in shapes.items()
    }


def write_twin(folder, model, quantize=""):
    """The model with its quantized matrices widened."""
    config, tensors = json.loads((model / "config.json").read_text()), load_file(model / "model.safetensors")
    if config.pop("quantization_config", None):
        shapes = {name: each["shape"] for name, each in library_facts(model).items()}
    else:
        shapes = {name: each.shape for name, each in tensors.items() if name.endswith("_proj.weight")}
    tensors = {name: each for name, each in tensors.items() if name.endswith((".weight", ".bias"))}
    for name, matrix in dequantized(model, shapes, quantize).items():
        tensors[name] = (matrix.T if config["model_type"] == "gpt2" else matrix).contiguous()
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder
