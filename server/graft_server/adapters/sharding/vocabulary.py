"""Reduces changes to the embedding and the head to finished rows, and a LoRA for all other rows."""

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.adapters.changes import BaseModel, MatrixChange, TableChange
from graft_server.adapters.sharding.projections import dora_gain, empty_lora, with_lora
from graft_server.kernels.interface import LoraWeights, TokenRows


def embedding_parts(
    change: TableChange, size: int, base: BaseModel
) -> tuple[LoraWeights | None, TokenRows | None]:
    """A rank takes the rows of its own tokens, and the last rank those of the added ones too."""
    own = base.layout.embedding.slices[0].rows
    size += base.spec.input_only_tokens
    end = size if own.stop == base.spec.embedding_rows else own.stop
    rows = _stacked(change, [token for token in sorted(change.rows) if own.start <= token < end])
    if not change.lora:
        return None, rows
    tensors, scale = change.lora.tensors, change.lora.scale
    a, b, gain, shift = tensors["a"].T, tensors["b"], None, None
    if "magnitude" in tensors:
        # Here DoRA's norms run over the vocabulary.
        gain = dora_gain(
            tensors["magnitude"], with_lora(_whole(change, size, base, of_head=False), b.T, a, scale).T
        )
        shift = torch.zeros_like(gain)
    if rows:
        rows = TokenRows(
            rows.ids, with_lora(rows.rows, b.T, a[rows.ids], scale) * (1 if gain is None else gain)
        )
    return LoraWeights(_shard_rows(a, own), b, scale, gain, shift), rows


def head_parts(
    change: TableChange, size: int, base: BaseModel
) -> tuple[LoraWeights | None, TokenRows | None]:
    """Every rank takes all rows, since they apply once the ranks' logits are joined."""
    rows = _stacked(change, sorted(change.rows))
    if not base.layout.head or (not change.lora and change.bias is None):
        return None, rows
    own, empty = base.layout.head.slices[0].rows, empty_lora(size, base.spec.hidden_size)
    lora = change.lora or MatrixChange({"a": empty.a, "b": empty.b}, 1)
    tensors, scale = lora.tensors, lora.scale
    a, b, gain = tensors["a"], tensors["b"], torch.ones(size)
    if "magnitude" in tensors:
        gain = dora_gain(
            tensors["magnitude"], with_lora(_whole(change, size, base, of_head=True), a, b, scale)
        )
    if rows:
        if "b_bias" in tensors:
            raise RefusalError(
                "lora_bias on a head that also has rows of its own is not served. Train it without."
            )
        rows = TokenRows(rows.ids, with_lora(rows.rows, a, b[rows.ids], scale) * gain[rows.ids, None])
    if tensors.keys() == {"a", "b"} and change.bias is None:
        return LoraWeights(a, _shard_rows(b, own), scale), rows
    # The logits' scale rides on the last norm, which a bias does not pass through.
    shift = base.spec.logit_scale * scale * tensors.get("b_bias", torch.zeros(size)).float()
    if base.spec.head_bias:
        # The gain must not scale the base's bias.
        shift += _bias(change, size, base) - gain * _shard_rows(base.head_bias(), range(size))
    return LoraWeights(a, _shard_rows(b, own), scale, _shard_rows(gain, own), _shard_rows(shift, own)), rows


def row_biases(head: TableChange, size: int, base: BaseModel) -> Tensor | None:
    if not base.spec.head_bias or not head.rows:
        return None
    biases, ids = torch.zeros(size), list(head.rows)
    biases[ids] = _bias(head, size, base)[ids]
    return biases


def _bias(head: TableChange, size: int, base: BaseModel) -> Tensor:
    return base.head_bias()[:size] if head.bias is None else head.bias.float()


def _stacked(change: TableChange, ids: list[int]) -> TokenRows | None:
    return TokenRows(ids, torch.stack([change.rows[token] for token in ids])) if ids else None


def _whole(change: TableChange, size: int, base: BaseModel, of_head: bool) -> Tensor:
    table = _shard_rows(base.table(of_head), range(size)).to(torch.float32, copy=True)
    if rows := _stacked(change, list(change.rows)):
        table[rows.ids] = rows.rows.float()
    return table


def _shard_rows(by_token: Tensor, own: range) -> Tensor:
    """Padded with zeros, since the adapter's vocabulary and the base's may differ in size."""
    present = by_token[own.start : own.stop]
    if len(present) == len(own):
        return present
    return torch.cat([present, present.new_zeros(len(own) - len(present), *present.shape[1:])])
