"""Prefill through torch's own attention, a row at a time. Unlike Triton, it uses a T4's tensor cores."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from graft_server.kernels.interface import BLOCK_SIZE, AttentionConfig
from graft_server.kernels.reference.attention import PagedCache
from graft_server.kernels.triton.batch import TritonBatch


def suits_sdpa(config: AttentionConfig) -> bool:
    return not config.soft_cap and not config.sinks


def attend_long_rows(
    qkv: Tensor, cache: PagedCache, config: AttentionConfig, kv_heads: Tensor, out: Tensor, batch: TritonBatch
) -> None:
    """`kv_heads` has the KV head of each query head."""
    dtype, window = batch.shared.tiles.dtype, config.sliding_window
    for tokens, seq_len, blocks in batch.long_rows():
        count = tokens.stop - tokens.start
        first_key = max(0, seq_len - count + 1 - window) if window else 0
        positions = torch.arange(first_key, seq_len, device=qkv.device)
        slots = blocks[positions // BLOCK_SIZE, cache.group] * BLOCK_SIZE + positions % BLOCK_SIZE
        keys, values = (
            _gather(half, slots, scales, dtype).index_select(1, kv_heads)
            for half, scales in zip((cache.keys, cache.values), cache.scales, strict=True)
        )
        queries = qkv[tokens, : out.shape[1]].to(dtype).unflatten(1, (len(kv_heads), -1))
        # torch's own causal mask fits only where the queries start with the keys.
        mask = None
        if (window and seq_len > window) or (config.causal and seq_len > count):
            own = positions[-count:, None]
            mask = positions > own - (window or seq_len)
            if config.causal:
                mask &= positions <= own
        result = scaled_dot_product_attention(
            queries.transpose(0, 1)[None],
            keys.transpose(0, 1)[None],
            values.transpose(0, 1)[None],
            mask,
            is_causal=config.causal and mask is None,
            scale=config.scale,
        )
        out[tokens] = result[0].transpose(0, 1).flatten(1)


def _gather(half: Tensor, slots: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if half.itemsize > 1:
        return half.index_select(0, slots)
    codes = half.view(torch.uint8).index_select(0, slots).view(half.dtype)
    return codes.to(dtype).mul_(scales[:, None])
