"""All that distinguishes one model from another."""

import math
from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from graft_server.kernels.interface import Activation, ClampedSwiglu
from graft_server.spec.classifiers import (
    DECODER_SEQUENCE_CLASSIFIER,
    DECODER_TOKEN_CLASSIFIER,
    ClassifierConfig,
    ClassifierSpec,
)
from graft_server.spec.mixers import AttentionSpec, LatentAttentionSpec, MixerSpec, ScanSpec, ShortConvSpec
from graft_server.spec.names import ExpertNames, ModuleNames
from graft_server.spec.vision import VisionSpec

TaskName: TypeAlias = Literal["generate", "embed", "classify", "token_embed", "token_classify"]


def architecture_task(name: str) -> TaskName | None:
    """What one of transformers' classes is for. A body without a head embeds."""
    endings: dict[TaskName, tuple[str, ...]] = {
        "generate": ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration"),
        "classify": ("ForSequenceClassification",),
        "token_classify": ("ForTokenClassification",),
        "embed": ("ForMaskedLM", "ForPreTraining", *["Model"] * ("For" not in name)),
    }
    return next((task for task in endings if name.endswith(endings[task])), None)


@dataclass(frozen=True)
class ModelSpec:
    names: ModuleNames
    num_layers: int
    hidden_size: int
    intermediate_size: int
    num_heads: int
    num_kv_heads: int
    head_size: int
    vocab_size: int
    max_positions: int
    activation: Activation
    norm_epsilon: float
    # What the checkpoint was made for. Only one that generates has an LM head.
    task: TaskName = "generate"
    # An encoder's tokens see each other both ways, so it keeps no cache.
    is_encoder: bool = False
    # The heads that the checkpoint or an adapter may have.
    sequence_classifier: ClassifierSpec | None = DECODER_SEQUENCE_CLASSIFIER
    token_classifier: ClassifierSpec | None = DECODER_TOKEN_CLASSIFIER
    classifier_config: ClassifierConfig = field(default_factory=ClassifierConfig)
    # Whether norms come after the mixer and the MLP, as in BERT.
    post_norm: bool = False
    # Layers whose mixer takes its input without a norm.
    unnormed_layers: tuple[int, ...] = ()
    # For each layer, where None is no mixer; empty if all have attention with the heads above.
    mixers: tuple[MixerSpec | None, ...] = ()
    layer_norm: bool = False
    norm_bias: bool = False
    # Added to every norm's weight.
    norm_offset: float = 0
    # Whether the norms of queries and keys have weights for each head.
    norm_per_head: bool = False
    # Whether those norms take all heads as one vector.
    norm_across_heads: bool = False
    # Whether each head's value is normalised too, with no weight.
    value_norm: bool = False
    # Whether the MLP runs beside the attention, on the same input.
    parallel_mlp: bool = False
    # For each layer, where zero is no MLP; empty if all have `intermediate_size`.
    intermediate_sizes: tuple[int, ...] = ()
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    # For each layer; empty if all take the inverse root of the head size.
    attention_scales: tuple[float, ...] = ()
    # The beta and the period by which queries grow with their position.
    query_scaling: tuple[float, int] | None = None
    # For each layer; empty if all see the whole sequence.
    sliding_windows: tuple[int | None, ...] = ()
    # The share of a head's features that RoPE rotates, and whether it pairs neighbours rather than halves.
    partial_rotary_factor: float = 1
    rope_interleaved: bool = False
    # Layers with no positional encoding, although others have RoPE.
    nope_layers: tuple[int, ...] = ()
    # Whether torchtune is known to pair neighbours instead. For Qwen it does not.
    torchtune_interleaves: bool = False
    attn_logit_softcapping: float | None = None
    final_logit_softcapping: float | None = None
    tie_word_embeddings: bool = False
    embedding_scale: float = 1
    residual_scale: float = 1
    logit_scale: float = 1
    num_experts: int = 0
    num_experts_per_tok: int = 0
    moe_intermediate_size: int = 0
    shared_expert_intermediate_size: int = 0
    # Whether the weights of a token's experts add up to one.
    norm_topk_prob: bool = True
    # As in `RoutingConfig`.
    sigmoid_routing: bool = False
    n_group: int = 1
    topk_group: int = 1
    routed_scaling_factor: float = 1
    # The experts' own width, if it is not the model's.
    moe_latent_size: int = 0
    # Of the router and the experts.
    expert_bias: bool = False
    # The experts' activation, if it is not the model's.
    clamped_swiglu: ClampedSwiglu | None = None
    # Whether a layer with experts has its plain MLP too, each between norms of its own, as in Gemma 4.
    mlp_beside_experts: bool = False
    # Layers that have no experts although others have.
    mlp_only_layers: tuple[int, ...] = ()
    # The rows of a second embedding that feeds every layer, and its width for each.
    per_layer_vocab_size: int = 0
    per_layer_input_size: int = 0
    # The row of the position embedding that the first token takes.
    first_position: int = 0
    type_vocab_size: int = 0
    # Rows of the embedding beyond the vocabulary, for tokens that are never generated.
    input_only_tokens: int = 0
    # None if it takes no images.
    vision: VisionSpec | None = None

    @property
    def embedding_rows(self) -> int:
        return self.vocab_size + self.input_only_tokens

    def classifier(self, task: TaskName | None) -> ClassifierSpec | None:
        if task == "classify":
            return self.sequence_classifier
        return self.token_classifier if task == "token_classify" else None

    def mixer(self, layer: int) -> MixerSpec | None:
        if self.mixers:
            return self.mixers[layer]
        return AttentionSpec(self.num_heads, self.num_kv_heads, self.head_size)

    @property
    def kv_shapes(self) -> dict[int, tuple[int, int]]:
        """The KV heads and the head size of each layer that has a cache of its own."""
        return {
            layer: mixer.kv_shape
            for layer, mixer in enumerate(map(self.mixer, range(self.num_layers)))
            if isinstance(mixer, LatentAttentionSpec)
            or (isinstance(mixer, AttentionSpec) and mixer.kv_layer is None)
        }

    @property
    def state_sizes(self) -> dict[int, int]:
        """How many floats each recurrent layer keeps for a request."""
        return {
            layer: mixer.state_size
            for layer, mixer in enumerate(self.mixers)
            if isinstance(mixer, ScanSpec | ShortConvSpec)
        }

    def expert_names(self, layer: int) -> ExpertNames | None:
        return None if layer in self.mlp_only_layers else self.names.experts

    def mlp_size(self, layer: int) -> int:
        """The inner size of a layer's plain MLP, or zero."""
        if self.expert_names(layer) and not self.mlp_beside_experts:
            return 0
        return self.intermediate_sizes[layer] if self.intermediate_sizes else self.intermediate_size

    @property
    def projections(self) -> Counter[tuple[int, int]]:
        """How many matrices of each [outputs, inputs] the layers have, apart from the smallest."""
        hidden, shapes = self.hidden_size, self.expert_projections
        for layer in range(self.num_layers):
            if mixer := self.mixer(layer):
                shapes.update(mixer.projections(hidden))
            shapes.update(self._mlp_shapes(self.mlp_size(layer), hidden))
            if self.expert_names(layer):
                shapes.update(self._mlp_shapes(self.shared_expert_intermediate_size, hidden))
            if self.vision and layer in self.vision.cross_attention_layers:
                shapes.update([(hidden, hidden)] * 2 + self._mlp_shapes(self.intermediate_size, hidden))
        return shapes

    @property
    def expert_projections(self) -> Counter[tuple[int, int]]:
        experts = self.num_experts * sum(bool(self.expert_names(layer)) for layer in range(self.num_layers))
        return Counter(
            self._mlp_shapes(self.moe_intermediate_size, self.moe_latent_size or self.hidden_size) * experts
        )

    def _mlp_shapes(self, inner: int, width: int) -> list[tuple[int, int]]:
        return [*[(inner, width)] * (2 if self.names.gate else 1), (width, inner)] if inner else []

    @property
    def parameters(self) -> int:
        """Of the matrices, which are all but a thousandth."""
        tables = 2 if self.task == "generate" and not self.tie_word_embeddings else 1
        positions = self.max_positions if self.names.position_embedding else 0
        rows = (
            tables * self.vocab_size
            + positions
            + self.num_experts * (self.num_layers - len(self.mlp_only_layers))
        )
        per_layer = (
            self.num_layers * self.per_layer_input_size * (self.per_layer_vocab_size + 3 * self.hidden_size)
        )
        return self.hidden_size * rows + per_layer + self.projection_parameters

    @property
    def projection_parameters(self) -> int:
        return sum(math.prod(shape) * count for shape, count in self.projections.items())

    @property
    def adapter_parameters(self) -> int:
        """Of an adapter of rank 1 on every projection of every layer."""
        return sum(sum(shape) * count for shape, count in self.projections.items())
