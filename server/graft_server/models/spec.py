"""All that distinguishes one model from another."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from graft_server.kernels.interface import Activation

Task: TypeAlias = Literal["generate", "embed", "classify"]


@dataclass(frozen=True)
class ExpertNames:
    """Each has a name on disk and another in transformers' memory, and adapters use either."""

    router: tuple[str, ...]
    # Parameters that stack all experts, with gate rows before up rows.
    stacked_gate_up: tuple[str, ...]
    stacked_down: tuple[str, ...]
    # The modules of one `{expert}`, where files hold experts apart.
    gate: tuple[str, ...] = ()
    up: tuple[str, ...] = ()
    down: tuple[str, ...] = ()


@dataclass(frozen=True)
class Names:
    """Module names. The defaults are Llama's; those from `layer` on are relative to it."""

    # A checkpoint may use any of these before the names of the model's body.
    roots: tuple[str, ...] = ("model.",)
    head: str = "lm_head"
    embedding: str = "embed_tokens"
    position_embedding: str | None = None
    token_type_embedding: str | None = None
    # After a decoder's last layer, or before an encoder's first.
    outer_norm: str = "norm"
    # Matches tensors that have no effect on the result.
    unused: str = r"rotary_emb\.inv_freq$"
    # What PEFT adapts when an adapter names no targets.
    default_targets: tuple[str, ...] = ("q_proj", "v_proj")

    layer: str = "layers.{layer}"
    attention_norm: str = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    attention_output: str = "self_attn.o_proj"
    mlp_norm: str = "post_attention_layernorm"
    gate: str | None = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    experts: ExpertNames | None = None

    def in_body(self, name: str) -> list[str]:
        return [root + name for root in self.roots]

    def in_layer(self, layer: int, *names: str) -> list[str]:
        return [full for name in names for full in self.in_body(f"{self.layer.format(layer=layer)}.{name}")]


@dataclass(frozen=True)
class Spec:
    names: Names
    layers: int
    hidden_size: int
    inner_size: int
    heads: int
    kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    activation: Activation
    norm_epsilon: float
    task: Task = "generate"
    layer_norm: bool = False
    attention_bias: bool = False
    mlp_bias: bool = False
    # The inverse root of the head size if None.
    attention_scale: float | None = None
    # For each layer; empty if all see the whole sequence.
    windows: tuple[int | None, ...] = ()
    tied_head: bool = False
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    experts: int = 0
    experts_per_token: int = 0
    # The row of the position embedding that the first token takes.
    first_position: int = 0
    token_types: int = 0
    labels: tuple[str, ...] = ()

    @property
    def parameters(self) -> int:
        """Of the matrices, which are all but a thousandth."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        mlp = (3 if self.names.gate else 2) * self.inner_size * max(1, self.experts) + self.experts
        tables = 2 if self.task == "generate" and not self.tied_head else 1
        return self.hidden_size * (self.layers * (attention + mlp) + tables * self.vocab_size)

    @property
    def adapter_parameters(self) -> int:
        """Of an adapter of rank 1 on every projection of every layer."""
        attention = 4 * self.hidden_size + 2 * (self.heads + self.kv_heads) * self.head_size
        mlp = (3 if self.names.gate else 2) * (self.hidden_size + self.inner_size) * max(1, self.experts)
        return self.layers * (attention + mlp)
