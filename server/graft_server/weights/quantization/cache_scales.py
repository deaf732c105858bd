"""What a checkpoint says about an FP8 KV cache: whether it was calibrated for one, and the scales."""

from typing import Any, Literal, TypeAlias

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.weights.files import TensorFiles

# "other" is for integers, or for scales that follow groups or tokens.
CacheFormat: TypeAlias = Literal["fp8", "other"]

# Quantizers put a scale on the attention, or on the projection whose output is cached.
NAME_TEMPLATES = (
    "{attention}.{kind}_scale",
    "{attention}.attn.{kind}_scale",
    "{projection}.{kind}_scale",
    "{attention}.kv_scale",
    "{projection}.output_scale",
)


def stated_cache_format(stated: dict[str, Any]) -> CacheFormat | None:
    """From a quantization_config."""
    scheme = stated.get("kv_cache_scheme") or stated.get("quantization", stated).get("kv_cache_quant_algo")
    if not scheme:
        return None
    if isinstance(scheme, str):
        # ModelOpt's word, and AutoFP8's.
        return "fp8" if scheme in ("FP8", "static") else "other"
    is_fp8 = (scheme.get("type"), scheme.get("num_bits")) == ("float", 8) and not scheme.get("dynamic")
    return "fp8" if is_fp8 and scheme.get("strategy") in (None, "tensor", "attn_head") else "other"


def read_cache_scales(files: TensorFiles, keys: list[str], values: list[str], kv_heads: int) -> Tensor | None:
    """[2, KV heads], for one layer's keys and values, whose projections go by these names."""
    names = [_find(files, "k", keys), _find(files, "v", values)]
    if not any(names):
        return None
    scales = torch.ones(2, kv_heads)
    for row, name in zip(scales, names, strict=True):
        stored = files.read(name).flatten().float() if name else row
        if len(stored) not in (1, kv_heads) or not (stored.isfinite() & (stored > 0)).all():
            raise RefusalError(
                f"The checkpoint's {name} must be one positive number, or one for each of the {kv_heads} KV "
                "heads. Quantize the model again, or keep the cache unquantized with --quantize fp8."
            )
        row.copy_(stored)
    return scales


def _find(files: TensorFiles, kind: str, projections: list[str]) -> str | None:
    names = (
        template.format(attention=projection.rpartition(".")[0], projection=projection, kind=kind)
        for template in NAME_TEMPLATES
        for projection in projections
    )
    return next(filter(files.__contains__, names), None)
