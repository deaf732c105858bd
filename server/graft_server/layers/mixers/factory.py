"""Builds the mixer that a layer's spec describes."""

from typing import TypeAlias

from graft_server.distributed.parallel_state import ParallelState
from graft_server.layers.mixers.attention import Attention
from graft_server.layers.mixers.gated_delta_net import GatedDeltaNet
from graft_server.layers.mixers.latent_attention import LatentAttention
from graft_server.layers.mixers.mamba2 import Mamba2
from graft_server.layers.mixers.short_conv import ShortConv
from graft_server.spec.mixers import (
    AttentionSpec,
    GatedDeltaNetSpec,
    LatentAttentionSpec,
    Mamba2Spec,
    ShortConvSpec,
)
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout

PagedMixer: TypeAlias = Attention | LatentAttention
RecurrentMixer: TypeAlias = GatedDeltaNet | Mamba2 | ShortConv


def new_mixer(
    spec: ModelSpec, layer: int, parallel: ParallelState, layout: ModelLayout
) -> PagedMixer | RecurrentMixer | None:
    match mixer := spec.mixer(layer):
        case AttentionSpec():
            return Attention(spec, mixer, layer, parallel, layout)
        case LatentAttentionSpec():
            return LatentAttention(spec, mixer, layer, parallel, layout)
        case GatedDeltaNetSpec():
            return GatedDeltaNet(spec, mixer, layer, parallel, layout)
        case Mamba2Spec():
            return Mamba2(spec, mixer, layer, parallel, layout)
        case ShortConvSpec():
            return ShortConv(spec, mixer, layer, parallel, layout)
        case None:
            return None
