"""The embedding and the head. Ranks split both by token id."""

import torch
from torch import Tensor

from graft_server.kernels.interface import Op, Weight
from graft_server.layers.binder import Binder
from graft_server.models.spec import Spec
from graft_server.ranks import Ranks
from graft_server.weights.layout import Layout, matrix

# For tables that adapters do not update as projections.
NO_SITE = -1


class Embedding:
    def __init__(self, spec: Spec, ranks: Ranks) -> None:
        # A tied checkpoint may keep either name.
        names = spec.names.in_body(spec.names.embedding) + [spec.names.head] * spec.tied_head
        self.slice = matrix(names, spec.vocab_size, spec.hidden_size, rows=ranks.share(spec.vocab_size))
        self._scale = spec.embedding_scale
        self._ranks = ranks

    def load(self, binder: Binder) -> Weight:
        return binder.pack([binder.checkpoint.matrix(self.slice)], None, NO_SITE)

    def bind(self, binder: Binder, table: Weight, out: Tensor) -> list[Op]:
        lookup = binder.kernels.embed(
            table, out, first=self.slice.rows.start, scale=self._scale, by_position=False
        )
        return [lookup, *self._ranks.sum(out)]


class Head:
    def __init__(self, spec: Spec, ranks: Ranks, layout: Layout) -> None:
        own = ranks.share(spec.vocab_size)
        self._projection = layout.add(matrix([spec.names.head], spec.vocab_size, spec.hidden_size, rows=own))
        self._tied = spec.tied_head
        self._ranks = ranks

    def load(self, binder: Binder, embedding: Embedding) -> tuple[Weight, Weight]:
        """The embedding's table and the head's weight, which are one where they are tied."""
        checkpoint, own = binder.checkpoint, self._projection.slices[0]
        table = checkpoint.matrix(embedding.slice)
        # As in transformers, a head that was saved with other values wins over the config.
        saved = own.spellings[0].parameter in checkpoint
        if self._tied and (not saved or torch.equal(checkpoint.matrix(own), table)):
            shared = binder.pack([table], None, self._projection.site)
            return shared, shared
        return embedding.load(binder), binder.weight(self._projection)

    def bind(self, binder: Binder, weight: Weight, x: Tensor, logits: Tensor) -> list[Op]:
        if self._ranks.count == 1:
            return [binder.kernels.linear(x, weight, logits)]
        own = binder.buffer("own logits", self._projection.outputs, rows=len(logits))
        return [binder.kernels.linear(x, weight, own), self._ranks.join_columns(own, logits)]
