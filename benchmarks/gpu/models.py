"""The models that the benchmarks take their shapes from, with random weights."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

import torch
from torch import Tensor
from transformers import AutoConfig

from benchmarks.gpu.card import Card
from graft_server.kernels.quantized import BITS, Quantized, QuantType
from graft_server.kernels.reference.attention import PagedCache
from graft_server.models.config import ModelConfig, read_config
from graft_server.weights.layout import WeightSlice

TINY = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
TINY |= {"vocab_size": 64, "num_hidden_layers": 1, "num_local_experts": 2}
# Those of GPTQ and AWQ, and of bitsandbytes. FP8 has a scale for each row.
GROUP_SIZES: dict[QuantType, int] = {"int4": 128, "nf4": 64}


def model_config(family: str, **changes: int) -> ModelConfig:
    """transformers' defaults are the shapes of Mistral-7B and Mixtral-8x7B."""
    with tempfile.TemporaryDirectory() as folder:
        AutoConfig.for_model(family, **changes).save_pretrained(folder)
        return read_config(Path(folder))


def random_matrix(card: Card, outputs: int, inputs: int) -> Tensor:
    return torch.randn(outputs, inputs, dtype=card.dtype, device=card.device).mul_(inputs**-0.5)


def random_quantized(card: Card, kind: QuantType, outputs: int, inputs: int) -> Quantized:
    groups = inputs // min(inputs, GROUP_SIZES.get(kind, inputs))
    codes = torch.randint(256, (outputs, inputs * BITS[kind] // 8), dtype=torch.uint8, device=card.device)
    spread = {"int4": 5, "fp8": 100}.get(kind, 0.5)
    scales = (0.5 + torch.rand(outputs, groups, device=card.device)) / (spread * inputs**0.5)
    zeros = 7 + codes[:, :groups] % 2 if kind == "int4" else None
    # With its lowest bit clear, no FP8 code is NaN.
    return Quantized(kind, codes & 0xFE if kind == "fp8" else codes, scales, zeros, inputs)


def fill_at_random(cache: object) -> tuple[Tensor, Tensor]:
    assert isinstance(cache, PagedCache)
    return cache.keys.normal_(), cache.values.normal_()


class RandomCheckpoint:
    quantization = SimpleNamespace(fp8_cache=False, table_quantizer=None)

    def __init__(self, card: Card, kind: QuantType | None) -> None:
        self._card = card
        self._kind = kind

    def packed(self, part: WeightSlice) -> Tensor | Quantized:
        if self._kind and part.quantizable:
            return random_quantized(self._card, self._kind, len(part.rows), len(part.columns))
        return self.matrix(part)

    def matrix(self, part: WeightSlice) -> Tensor:
        return random_matrix(self._card, len(part.rows), len(part.columns))

    table = matrix

    def parameter(self, modules: object, name: str, shape: tuple[int, ...]) -> Tensor:
        return torch.ones(shape)

    def cache_scales(self, keys: object, values: object, kv_heads: int) -> None:
        return None
