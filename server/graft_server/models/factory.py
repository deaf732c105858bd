"""Builds the model that a config describes."""

from pathlib import Path

import torch

from graft_server.distributed.parallel_state import ParallelState
from graft_server.models.config import ModelConfig
from graft_server.models.decoder import Decoder
from graft_server.models.encoder import Encoder
from graft_server.models.interface import Model
from graft_server.models.transformers_impl.files import ConvertedFiles
from graft_server.models.transformers_impl.model import TransformersModel
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.weight_cache import WeightCache, WeightCacheSettings


def open_checkpoint(
    folder: Path, config: ModelConfig, weight_cache: WeightCacheSettings | None = None
) -> Checkpoint:
    if config.survey:
        return Checkpoint(folder, config.quantization, ConvertedFiles(folder, config.survey.anatomy))
    cache = WeightCache(weight_cache, folder) if weight_cache and config.quantization.quantizer else None
    return Checkpoint(folder, config.quantization, cache=cache)


def new_model(config: ModelConfig, parallel: ParallelState, dtype: torch.dtype = torch.float32) -> Model:
    """Its layout only: it has no weights until it is loaded."""
    if config.survey:
        return TransformersModel(config.spec, config.survey, parallel, dtype)
    return (Encoder if config.spec.is_encoder else Decoder)(config.spec, config.ropes, parallel)
