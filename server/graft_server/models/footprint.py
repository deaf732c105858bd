"""Upper bounds on the memory that a step takes on one rank, from the config alone."""

from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.layers.logits import LOGIT_TILE
from graft_server.spec.mixers import AttentionSpec, LatentAttentionSpec, MixerSpec, ScanSpec
from graft_server.spec.model import ModelSpec

FLOAT_BYTES = 4


def step_bytes_per_token(spec: ModelSpec) -> int:
    mixers = sum(map(_mixer_width, set(filter(None, map(spec.mixer, range(spec.num_layers))))))
    dense_size = sum(set(map(spec.mlp_size, range(spec.num_layers))))
    mlp = 3 * (dense_size + spec.shared_expert_intermediate_size) + 2 * spec.hidden_size + spec.num_experts
    mlp += 2 * spec.num_layers * spec.per_layer_input_size + 3 * spec.moe_latent_size
    mlp += spec.num_experts_per_tok * (3 * spec.moe_intermediate_size + spec.hidden_size)
    # At worst each token of an encoder's step is an input of its own, with a whole block.
    own_cache = 2 * BLOCK_SIZE * spec.num_kv_heads * spec.head_size if spec.is_encoder else 0
    # Twice over, for the back end's scratch memory and what the collectives gather.
    return FLOAT_BYTES * (2 * (3 * spec.hidden_size + mixers + mlp) + own_cache)


def step_fixed_bytes(spec: ModelSpec) -> int:
    """A tile of logits, the ranks' parts of it, and a copy for an adapter with a head of its own."""
    return 4 * FLOAT_BYTES * LOGIT_TILE * spec.vocab_size if spec.task == "generate" else 0


def _mixer_width(mixer: MixerSpec) -> int:
    """Its buffers side by side."""
    if isinstance(mixer, AttentionSpec):
        return (
            2 * (mixer.num_heads + mixer.num_kv_heads + 1) * mixer.head_size * (3 if mixer.output_gate else 1)
        )
    if isinstance(mixer, LatentAttentionSpec):
        return 4 * (mixer.num_heads + 1) * mixer.kv_shape[1]
    return 4 * mixer.conv_channels if isinstance(mixer, ScanSpec) else 5 * mixer.channels
