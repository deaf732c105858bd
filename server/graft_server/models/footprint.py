"""Upper bounds on the memory that a step takes on one rank, from the config alone."""

from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.layers.logits import LOGIT_TILE
from graft_server.spec.model import ModelSpec

FLOAT_BYTES = 4


def step_bytes_per_token(spec: ModelSpec) -> int:
    attention = 2 * (spec.num_heads + spec.num_kv_heads + 1) * spec.head_size
    dense_size = spec.intermediate_size if spec.mlp_only_layers or not spec.num_experts else 0
    mlp = 3 * (dense_size + spec.shared_expert_intermediate_size) + 2 * spec.hidden_size + spec.num_experts
    mlp += spec.num_experts_per_tok * (3 * spec.moe_intermediate_size + spec.hidden_size)
    # At worst each token of an encoder's step is an input of its own, with a whole block.
    own_cache = 0 if spec.task == "generate" else 2 * BLOCK_SIZE * spec.num_kv_heads * spec.head_size
    # Twice over, for the back end's scratch memory and what the collectives gather.
    return FLOAT_BYTES * (2 * (3 * spec.hidden_size + attention + mlp) + own_cache)


def step_fixed_bytes(spec: ModelSpec) -> int:
    """A tile of logits, the ranks' parts of it, and a copy for an adapter with a head of its own."""
    return 4 * FLOAT_BYTES * LOGIT_TILE * spec.vocab_size if spec.task == "generate" else 0
