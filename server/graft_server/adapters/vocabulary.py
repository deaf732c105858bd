"""Reduces changes to the embedding and the head to finished rows, and an update for all other rows."""

import torch
from torch import Tensor

from graft_server.adapters.changes import BaseModel, TableChange
from graft_server.adapters.projections import dora_gain, with_lora
from graft_server.errors import RefusalError
from graft_server.kernels.interface import TokenRows, Update


def embedding_parts(
    change: TableChange, size: int, base: BaseModel
) -> tuple[Update | None, TokenRows | None]:
    """A rank takes the rows of its own tokens, and the last rank those of the added ones too."""
    own = base.layout.embedding.slices[0].rows
    end = size if own.stop == base.spec.vocab_size else own.stop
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
    return Update(_share(a, own), b, scale, gain, shift), rows


def head_parts(change: TableChange, size: int, base: BaseModel) -> tuple[Update | None, TokenRows | None]:
    """Every rank takes all rows, since they apply once the ranks' logits are joined."""
    rows = _stacked(change, sorted(change.rows))
    if not change.lora or not base.layout.head:
        return None, rows
    own, tensors, scale = base.layout.head.slices[0].rows, change.lora.tensors, change.lora.scale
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
    if tensors.keys() == {"a", "b"}:
        return Update(a, _share(b, own), scale), rows
    # The logits' scale rides on the last norm, which a bias does not pass through.
    shift = base.spec.logit_scale * scale * tensors.get("b_bias", torch.zeros(size)).float()
    return Update(a, _share(b, own), scale, _share(gain, own), _share(shift, own)), rows


def _stacked(change: TableChange, ids: list[int]) -> TokenRows | None:
    return TokenRows(ids, torch.stack([change.rows[token] for token in ids])) if ids else None


def _whole(change: TableChange, size: int, base: BaseModel, of_head: bool) -> Tensor:
    table = _share(base.table(of_head), range(size)).to(torch.float32, copy=True)
    if rows := _stacked(change, list(change.rows)):
        table[rows.ids] = rows.rows.float()
    return table


def _share(by_token: Tensor, own: range) -> Tensor:
    """Padded with zeros, since the adapter's vocabulary and the base's may differ in size."""
    present = by_token[own.start : own.stop]
    if len(present) == len(own):
        return present
    return torch.cat([present, present.new_zeros(len(own) - len(present), *present.shape[1:])])
