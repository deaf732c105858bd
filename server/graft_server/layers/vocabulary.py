"""The embedding and the head. Ranks split both by token id."""

from dataclasses import replace

import torch
from torch import Tensor

from graft_server.distributed.parallel_state import Ranks
from graft_server.kernels.interface import Op, Weight
from graft_server.layers.binder import Binder
from graft_server.spec.model import Spec
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import EMBEDDING_SITE, Layout, Projection, matrix


def settle_tying(spec: Spec, checkpoint: Checkpoint) -> Spec:
    """As in transformers, a head that was saved with other values wins over a config that ties it."""
    modules = (spec.names.head, *spec.names.in_body(spec.names.embedding))
    tables = [matrix([module], spec.vocab_size, spec.hidden_size) for module in modules]
    saved = list(filter(checkpoint.has, tables))
    if not spec.tied_head or len(saved) < 2:
        return spec
    return replace(spec, tied_head=torch.equal(checkpoint.matrix(saved[0]), checkpoint.matrix(saved[1])))


class Embedding:
    def __init__(self, spec: Spec, ranks: Ranks) -> None:
        # A tied checkpoint may keep either name.
        names = spec.names.in_body(spec.names.embedding) + [spec.names.head] * spec.tied_head
        own = matrix(names, spec.vocab_size, spec.hidden_size, rows=ranks.share(spec.vocab_size))
        self.table = Projection(EMBEDDING_SITE, (own,), biased=False)
        self._scale = spec.embedding_scale
        self._ranks = ranks

    def load(self, binder: Binder, bias: Tensor | None = None, site: int = EMBEDDING_SITE) -> Weight:
        return binder.pack([binder.checkpoint.matrix(self.table.slices[0])], bias, site)

    def bind(self, binder: Binder, table: Weight, out: Tensor) -> list[Op]:
        first = self.table.slices[0].rows.start
        lookup = binder.kernels.embed(table, out, first=first, scale=self._scale, site=self.table.site)
        return [lookup, *self._ranks.sum(out)]


def bind_positions(binder: Binder, spec: Spec, out: Tensor) -> Op:
    """Looks up learned positions. Every rank has the whole table."""
    names = spec.names

    def read(name: str, entries: int) -> Tensor:
        return binder.checkpoint.matrix(matrix(names.in_body(name), entries, spec.hidden_size)).float()

    assert names.position_embedding
    table = read(names.position_embedding, spec.first_position + spec.max_positions)
    if names.token_type_embedding:
        # An input is one segment, so every token has the first type.
        table = table + read(names.token_type_embedding, spec.token_types)[0]
    positions = binder.pack([table], None, EMBEDDING_SITE)
    return binder.kernels.embed(positions, out, first=-spec.first_position, scale=1, site=None)


class Head:
    def __init__(self, spec: Spec, ranks: Ranks, layout: Layout) -> None:
        own = matrix([spec.names.head], spec.vocab_size, spec.hidden_size, rows=ranks.share(spec.vocab_size))
        layout.head = self._projection = layout.add(own, biased=spec.head_bias)
        self._tied = spec.tied_head
        self._ranks = ranks

    def load(self, binder: Binder, embedding: Embedding) -> Weight:
        """If it is tied, it serves as the embedding's table too."""
        if not self._tied:
            return binder.weight(self._projection)
        # A lookup ignores the bias.
        bias = binder.checkpoint.bias(self._projection.slices[0]) if self._projection.biased else None
        return embedding.load(binder, bias, self._projection.site)

    def bind(self, binder: Binder, weight: Weight, x: Tensor, logits: Tensor) -> list[Op]:
        if self._ranks.count == 1:
            return [binder.kernels.linear(x, weight, logits)]
        own = binder.buffer("own logits", self._projection.outputs, rows=len(logits))
        return [binder.kernels.linear(x, weight, own), self._ranks.join_columns(own, logits)]
