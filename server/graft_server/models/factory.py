"""Builds the model that a config describes."""

from graft_server.distributed.parallel_state import ParallelState
from graft_server.models.config import ModelConfig
from graft_server.models.decoder import Decoder
from graft_server.models.encoder import Encoder
from graft_server.models.interface import Model


def new_model(config: ModelConfig, parallel: ParallelState) -> Model:
    """Its layout only: it has no weights until it is loaded."""
    if config.spec.task == "generate":
        return Decoder(config.spec, config.ropes, parallel)
    return Encoder(config.spec, parallel)
