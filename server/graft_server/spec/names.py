"""What a family calls its modules."""

from dataclasses import dataclass


@dataclass(frozen=True)
class MlpNames:
    gate: str | None
    up: str
    down: str

    @staticmethod
    def under(module: str) -> "MlpNames":
        return MlpNames(f"{module}.gate_proj", f"{module}.up_proj", f"{module}.down_proj")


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
    # Whether the stacked parameters are [experts, inputs, outputs], unless they are quantized.
    transposed: bool = False
    # A dense MLP beside the experts, and the projection that weighs it.
    shared: MlpNames | None = None
    shared_gate: str | None = None
    # Parameters with a number for each expert: one added for the choice, and one that scales its weight.
    choice_bias: str | None = None
    expert_scale: str | None = None
    # The projections into and out of the experts, if those are narrower than the model.
    latent: tuple[str, str] | None = None


@dataclass(frozen=True)
class ModuleNames:
    """Module names. The defaults are Llama's; those from `layer` on are relative to it.

    Projections that have one name are fused in one module, in the order in which they stand here.
    """

    # A checkpoint may use any of these before the names of the model's body.
    roots: tuple[str, ...] = ("model.",)
    head: str = "lm_head"
    embedding: str = "embed_tokens"
    position_embedding: str | None = None
    token_type_embedding: str | None = None
    # Before the first layer, and after the last unless norms come after each part.
    embedding_norm: str | None = None
    final_norm: str = "norm"
    # Matches tensors that have no effect on the result.
    unused: str = r"rotary_emb\.inv_freq$"
    # What PEFT adapts when an adapter names no targets.
    default_targets: tuple[str, ...] = ("q_proj", "v_proj")
    # Whether the layers' matrices are stored as [inputs, outputs].
    transposed: bool = False

    layer: str = "layers.{layer}"
    # These norms are those of any mixer.
    attention_norm: str | None = "input_layernorm"
    query: str = "self_attn.q_proj"
    key: str = "self_attn.k_proj"
    value: str = "self_attn.v_proj"
    query_norm: str | None = None
    key_norm: str | None = None
    attention_output: str = "self_attn.o_proj"
    attention_sinks: str | None = None
    attention_output_norm: str | None = None
    mlp_norm: str | None = "post_attention_layernorm"
    gate: str | None = "mlp.gate_proj"
    up: str = "mlp.up_proj"
    down: str = "mlp.down_proj"
    mlp_output_norm: str | None = None
    experts: ExpertNames | None = None
    # A parameter that multiplies the residual at the layer's end.
    layer_scalar: str | None = None

    @property
    def mlp(self) -> MlpNames:
        return MlpNames(self.gate, self.up, self.down)

    def in_body(self, name: str) -> list[str]:
        return [root + name for root in self.roots]

    def in_layer(self, layer: int, *names: str) -> list[str]:
        return [full for name in names for full in self.in_body(f"{self.layer.format(layer=layer)}.{name}")]
