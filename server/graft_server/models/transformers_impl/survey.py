"""Learns what serving a model takes from a few passes over blank weights, before any are downloaded."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from graft_common.errors import RefusalError, first_line
from graft_server.models.transformers_impl.anatomy import Anatomy
from graft_server.models.transformers_impl.attention_survey import (
    TOKENS,
    AttentionLayer,
    UnpageableError,
    survey_attention,
)
from graft_server.models.transformers_impl.context_length import ContextLength, read_context_length
from graft_server.models.transformers_impl.logit_transform import measure_logit_transform
from graft_server.models.transformers_impl.network import Network
from graft_server.models.transformers_impl.packed_weight import PackedWeight
from graft_server.models.transformers_impl.source import ModelSource
from graft_server.models.transformers_impl.weights import BlankWeights

# A second length, to tell the part of a cache that grows from the part that does not.
MORE_TOKENS = 23


@dataclass(frozen=True)
class CacheSize:
    """Of transformers' own cache object for one request, in bytes."""

    fixed: int = 0
    per_token: int = 0


@dataclass(frozen=True)
class Survey:
    source: ModelSource = field(repr=False)
    # Its model has the blank weights.
    anatomy: Anatomy = field(repr=False)
    context: ContextLength
    cache_size: CacheSize
    # Empty if paged attention does not fit, and then the reason is given.
    attention_layers: tuple[AttentionLayer, ...]
    unpageable_because: str
    # Whether, with its own cache, its linear layers see each token just once.
    reads_tokens_once: bool
    read_directly: tuple[str, ...]
    # Whether an adapter may change the embedding, and add tokens.
    adapts_embedding: bool
    # Of the tensors that stay with torch, in float32.
    torch_parameters: int
    # Whether its head takes the body's last_hidden_state as it is. Embeddings and classifiers need that.
    exposes_hidden_states: bool


def survey(source: ModelSource) -> Survey:
    try:
        return _survey(source)
    except RefusalError:
        raise
    except Exception as error:  # It is transformers' code that runs, or the model's own.
        raise RefusalError(
            f"{source.model_class.__name__} cannot be served: {first_line(error)} ({type(error).__name__}). "
            "Check that transformers runs this config on text alone."
        ) from error


def _survey(source: ModelSource) -> Survey:
    anatomy = Anatomy(source.build())
    model, context = anatomy.model, read_context_length(anatomy.model)
    embedding, head = (model.get_submodule(name) for name in (anatomy.embedding, anatomy.head))
    weights = BlankWeights(embedding.embedding_dim)
    network = Network(anatomy, weights)
    transform = measure_logit_transform(network, len(head.weight))
    cache, cache_size, reads_tokens_once = _survey_cache(network, weights)
    layers, reason = _survey_paging(network, weights, cache, context.max_positions)
    adapts_embedding = (
        transform.offsets is None
        and embedding.weight.shape == head.weight.shape
        and _only_scales(embedding)
        and _takes_added_tokens(network, len(head.weight))
    )
    kept = [each for each in model.parameters() if not isinstance(each, PackedWeight)]
    kept += [model.get_submodule(name).weight for name in network.read_directly]
    return Survey(
        source,
        anatomy,
        context,
        cache_size,
        layers,
        reason,
        reads_tokens_once,
        tuple(sorted(network.read_directly)),
        adapts_embedding,
        sum(each.numel() for each in kept),
        _exposes_hidden_states(network),
    )


def _survey_cache(network: Network, weights: BlankWeights) -> tuple[Any, CacheSize, bool]:
    try:
        longer = _tensor_bytes(network.run(list(range(MORE_TOKENS)), use_cache=True).cache, set())
        cache = network.run(list(range(TOKENS)), use_cache=True).cache
        shorter = _tensor_bytes(cache, set())
        weights.row_counts.clear()
        # Some models decode with other code than they prefill with.
        network.run([0], use_cache=True, cache=cache)
    except Exception:  # Its cache may be broken, and it can be served without one.
        return None, CacheSize(), False
    per_token = max(0, math.ceil((longer - shorter) / (MORE_TOKENS - TOKENS)))
    return cache, CacheSize(max(0, shorter - per_token * TOKENS), per_token), weights.row_counts == {1}


def _survey_paging(
    network: Network, weights: BlankWeights, cache: Any, max_positions: int
) -> tuple[tuple[AttentionLayer, ...], str]:
    weights.row_counts.clear()
    try:
        layers = survey_attention(network, cache, max_positions)
    except UnpageableError as error:
        return (), str(error)
    except Exception:  # It does something with its mask or its cache that only the real ones allow.
        return (), "its attention works on its own mask or cache"
    if weights.row_counts != {TOKENS}:
        return (), "the rows of some linear layer are not the batch's tokens"
    return layers, ""


def _tensor_bytes(held: Any, seen: set[int]) -> int:
    if id(held) in seen or isinstance(held, nn.Module | PreTrainedConfig | type):
        return 0
    seen.add(id(held))
    if isinstance(held, Tensor):
        return held.nbytes
    parts = held if isinstance(held, list | tuple) else getattr(held, "__dict__", held)
    parts = parts.values() if isinstance(parts, dict) else parts if isinstance(parts, list | tuple) else ()
    return sum(_tensor_bytes(each, seen) for each in parts)


def _only_scales(embedding: Any) -> bool:
    """PEFT adds an embedding's LoRA after the module, times `embed_scale`. Graft adds it to the table."""
    expected = torch.as_tensor(BlankWeights.VALUE * getattr(embedding, "embed_scale", 1)).float()
    return torch.allclose(embedding(torch.zeros(1, 1, dtype=torch.long)), expected)


def _exposes_hidden_states(network: Network) -> bool:
    outputs: list[Any] = []
    bodies = {network.model.base_model, network.model.get_decoder()}
    with ExitStack() as hooks:
        for body in bodies:
            hooks.enter_context(body.register_forward_hook(lambda _, __, output: outputs.append(output)))
        states = network.run([0, 1]).states
    # The same memory, since blank weights would hide a scale.
    last = getattr(outputs[-1], "last_hidden_state", None) if outputs else None
    return last is not None and last.data_ptr() == states.data_ptr() and last.numel() == states.numel()


def _takes_added_tokens(network: Network, vocab_size: int) -> bool:
    """Some models look a token up in further tables."""
    try:
        network.run([vocab_size, 2 * vocab_size])
    except (IndexError, RuntimeError):
        return False
    return True
