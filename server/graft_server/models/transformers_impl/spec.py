"""A surveyed model in the terms that adapters and the memory plan are written in."""

import math
from collections import Counter
from dataclasses import dataclass

from graft_server.models.transformers_impl.survey import Survey
from graft_server.pooling.classifier_config import read_pad_token
from graft_server.spec.classifiers import (
    DECODER_SEQUENCE_CLASSIFIER,
    DECODER_TOKEN_CLASSIFIER,
    ClassifierConfig,
)
from graft_server.spec.mixers import AttentionSpec
from graft_server.spec.model import ModelSpec
from graft_server.spec.names import ModuleNames

FLOAT_BYTES = 4
# The launcher counts weights and caches in the model's type, which has this many bytes at least.
HALF_BYTES = 2
# How many attention scores transformers' own attention computes at once, and how many copies it makes.
MAX_SCORES, SCORE_COPIES = 2**24, 4
# How many tensors as wide as the widest layer torch may hold at once.
LIVE_ACTIVATIONS = 8


@dataclass(frozen=True, kw_only=True)
class SurveyedSpec(ModelSpec):
    """Its layers are the calls of paged attention, or else one that stands for transformers' cache."""

    quantizable_shapes: tuple[tuple[tuple[int, int], int], ...]
    matrix_parameters: int
    state_floats: int
    step_bytes_per_token: int
    # Beyond the logits.
    extra_fixed_bytes: int

    @property
    def projections(self) -> Counter[tuple[int, int]]:
        return Counter(dict(self.quantizable_shapes))

    @property
    def parameters(self) -> int:
        return self.matrix_parameters

    @property
    def state_sizes(self) -> dict[int, int]:
        return {0: self.state_floats} if self.state_floats else {}


def surveyed_spec(survey: Survey) -> SurveyedSpec:
    anatomy, layers = survey.anatomy, survey.attention_layers
    model, matrices = anatomy.model, anatomy.matrices
    embedding, head = (model.get_submodule(name) for name in (anatomy.embedding, anatomy.head))
    vocab_size, hidden_size = head.weight.shape
    root, dot, name = anatomy.embedding.rpartition(".")
    mixers = [AttentionSpec(each.heads, each.kv_heads, each.head_size) for each in layers]
    if not layers:
        # Keys and values of 16 bits that are as large as the float32 cache.
        size = math.ceil(survey.cache_size.per_token / (2 * HALF_BYTES))
        mixers = [AttentionSpec(1, 1, max(1, size))]
    shapes = Counter(
        (len(part.rows), len(part.columns)) for each in matrices for part in each.slices if part.quantizable
    )
    tables = head.weight.numel() + (0 if anatomy.ties_head else embedding.weight.numel())
    widths = [{each.shape[side] for each in matrices} | {hidden_size} for side in (0, 1)]
    attention = sum({2 * (each.heads + each.kv_heads) * each.head_size for each in layers})
    floats = sum(map(sum, widths)) + attention + LIVE_ACTIVATIONS * max(map(max, widths))
    return SurveyedSpec(
        names=ModuleNames(roots=(root + dot,), embedding=name, head=anatomy.head),
        num_layers=len(mixers),
        hidden_size=hidden_size,
        intermediate_size=0,
        num_heads=_attention_heads(survey),
        num_kv_heads=mixers[0].num_kv_heads,
        head_size=mixers[0].head_size,
        vocab_size=vocab_size,
        max_positions=survey.context.max_positions,
        # transformers' code does what these two describe.
        activation="silu",
        norm_epsilon=0,
        mixers=tuple(mixers),
        sliding_windows=tuple(each.window for each in layers),
        sequence_classifier=DECODER_SEQUENCE_CLASSIFIER if survey.exposes_hidden_states else None,
        token_classifier=DECODER_TOKEN_CLASSIFIER if survey.exposes_hidden_states else None,
        classifier_config=ClassifierConfig(pad_token_id=read_pad_token(survey.source.config.to_dict())),
        head_bias=head.bias is not None,
        tie_word_embeddings=anatomy.ties_head,
        quantizable_shapes=tuple(shapes.items()),
        matrix_parameters=tables + survey.torch_parameters + sum(math.prod(each.shape) for each in matrices),
        state_floats=0 if layers else math.ceil(survey.cache_size.fixed / FLOAT_BYTES),
        step_bytes_per_token=FLOAT_BYTES * floats,
        extra_fixed_bytes=(FLOAT_BYTES - HALF_BYTES) * survey.torch_parameters
        + (0 if layers else FLOAT_BYTES * MAX_SCORES * SCORE_COPIES),
    )


def _attention_heads(survey: Survey) -> int:
    if survey.attention_layers:
        return max(each.heads for each in survey.attention_layers)
    config = survey.anatomy.model.config.get_text_config(decoder=True)
    layers = config.per_layer_config if config.is_heterogeneous else [config]
    stated = (getattr(each, "num_attention_heads", None) for each in layers)
    return max((each for each in stated if isinstance(each, int) and each > 0), default=1)
