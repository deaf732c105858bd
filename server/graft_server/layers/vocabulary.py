"""The embedding and the head. Ranks split both by token id."""

from dataclasses import replace

import torch
from torch import Tensor

from graft_server.kernels.interface import Op, Weight
from graft_server.layers.binder import Binder
from graft_server.models.spec import Spec
from graft_server.ranks import Ranks
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import EMBEDDING_SITE, Layout, Projection, matrix


def settle_tying(spec: Spec, checkpoint: Checkpoint) -> Spec:
    """As in transformers, a head that was saved with other values wins over a config that ties it."""
    names = [f"{name}.weight" for name in (spec.names.head, *spec.names.in_body(spec.names.embedding))]
    saved = [name for name in names if name in checkpoint]
    if not spec.tied_head or len(saved) < 2:
        return spec
    head, table = (checkpoint.read(name, (spec.vocab_size, spec.hidden_size)) for name in saved)
    return replace(spec, tied_head=torch.equal(head, table))


class Embedding:
    def __init__(self, spec: Spec, ranks: Ranks) -> None:
        # A tied checkpoint may keep either name.
        names = spec.names.in_body(spec.names.embedding) + [spec.names.head] * spec.tied_head
        own = matrix(names, spec.vocab_size, spec.hidden_size, rows=ranks.share(spec.vocab_size))
        self.table = Projection(EMBEDDING_SITE, (own,), biased=False)
        self._scale = spec.embedding_scale
        self._ranks = ranks

    def bind(self, binder: Binder, table: Weight, out: Tensor) -> list[Op]:
        first = self.table.slices[0].rows.start
        lookup = binder.kernels.embed(table, out, first=first, scale=self._scale, site=self.table.site)
        return [lookup, *self._ranks.sum(out)]


class Head:
    def __init__(self, spec: Spec, ranks: Ranks, layout: Layout) -> None:
        own = matrix([spec.names.head], spec.vocab_size, spec.hidden_size, rows=ranks.share(spec.vocab_size))
        layout.head = self._projection = layout.add(own)
        self._tied = spec.tied_head
        self._ranks = ranks

    def load(self, binder: Binder, embedding: Embedding) -> tuple[Weight, Weight]:
        """The embedding's table and the head's weight, which are one where they are tied."""
        if self._tied:
            shared = binder.weight(replace(embedding.table, site=self._projection.site))
            return shared, shared
        return binder.weight(embedding.table), binder.weight(self._projection)

    def bind(self, binder: Binder, weight: Weight, x: Tensor, logits: Tensor) -> list[Op]:
        if self._ranks.count == 1:
            return [binder.kernels.linear(x, weight, logits)]
        own = binder.buffer("own logits", self._projection.outputs, rows=len(logits))
        return [binder.kernels.linear(x, weight, own), self._ranks.join_columns(own, logits)]
