"""The embedding and the head. Ranks split both by token id."""

from dataclasses import replace

import torch
from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import Op, Weight
from graft_server.layers.binder import Binder
from graft_server.spec.model import ModelSpec
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import EMBEDDING_MODULE_ID, ModelLayout, Projection, matrix


def resolve_weight_tying(spec: ModelSpec, checkpoint: Checkpoint) -> ModelSpec:
    """As in transformers, a head that was saved with other values wins over a config that ties it."""
    modules = (spec.names.head, *spec.names.in_body(spec.names.embedding))
    tables = [matrix([module], spec.vocab_size, spec.hidden_size) for module in modules]
    saved = list(filter(checkpoint.has, tables))
    if not spec.tie_word_embeddings or len(saved) < 2:
        return spec
    return replace(
        spec, tie_word_embeddings=torch.equal(checkpoint.matrix(saved[0]), checkpoint.matrix(saved[1]))
    )


class VocabParallelEmbedding:
    def __init__(self, spec: ModelSpec, parallel: ParallelState) -> None:
        # A tied checkpoint may keep either name.
        names = spec.names.in_body(spec.names.embedding) + [spec.names.head] * spec.tie_word_embeddings
        own = matrix(
            names, spec.embedding_rows, spec.hidden_size, rows=parallel.partition(spec.embedding_rows)
        )
        self.table = Projection(EMBEDDING_MODULE_ID, (own,), biased=False)
        self._scale = spec.embedding_scale
        self._parallel = parallel

    def load(
        self, binder: Binder, bias: Tensor | None = None, module_id: int = EMBEDDING_MODULE_ID
    ) -> Weight:
        return binder.pack([binder.checkpoint.table(self.table.slices[0])], bias, module_id)

    def bind(self, binder: Binder, table: Weight, out: Tensor) -> list[Op]:
        first = self.table.slices[0].rows.start
        lookup = binder.kernels.embed(
            table, out, first=first, scale=self._scale, module_id=self.table.module_id
        )
        return [lookup, *self._parallel.all_reduce(out)]


def bind_positions(binder: Binder, spec: ModelSpec, out: Tensor) -> Op:
    """Looks up learned positions, with the first token type added. Every rank has the whole table."""
    assert spec.names.position_embedding
    table = _whole_table(
        binder, spec, spec.names.position_embedding, spec.first_position + spec.max_positions
    )
    if (types := token_types(binder, spec)) is not None:
        table = table + types[0]
    positions = binder.pack([table], None, EMBEDDING_MODULE_ID)
    return binder.kernels.embed(
        positions, out, first=-spec.first_position, scale=1, module_id=None, by_position=True
    )


def token_types(binder: Binder, spec: ModelSpec) -> Tensor | None:
    name = spec.names.token_type_embedding
    return _whole_table(binder, spec, name, spec.type_vocab_size) if name else None


def _whole_table(binder: Binder, spec: ModelSpec, name: str, entries: int) -> Tensor:
    return binder.checkpoint.matrix(matrix(spec.names.in_body(name), entries, spec.hidden_size)).float()


class ParallelLmHead:
    def __init__(self, spec: ModelSpec, parallel: ParallelState, layout: ModelLayout) -> None:
        own = matrix(
            [spec.names.head], spec.vocab_size, spec.hidden_size, rows=parallel.partition(spec.vocab_size)
        )
        layout.head = self._projection = layout.add(own, biased=spec.head_bias)
        self._tied = spec.tie_word_embeddings
        self._parallel = parallel

    def load(self, binder: Binder, embedding: VocabParallelEmbedding) -> Weight:
        """If it is tied, it serves as the embedding's table too."""
        (own,), module_id, checkpoint = self._projection.slices, self._projection.module_id, binder.checkpoint
        if not self._tied and not checkpoint.quantization.table_quantizer:
            return binder.weight(self._projection)
        # A lookup ignores the bias.
        bias = checkpoint.bias(own) if self._projection.biased else None
        return (
            embedding.load(binder, bias, module_id)
            if self._tied
            else binder.pack([checkpoint.table(own)], bias, module_id)
        )

    def bind(self, binder: Binder, weight: Weight, x: Tensor, logits: Tensor) -> list[Op]:
        if self._parallel.tp_size == 1:
            return [binder.kernels.linear(x, weight, logits)]
        own = binder.buffer("own logits", self._projection.outputs, rows=len(logits))
        return [binder.kernels.linear(x, weight, own), self._parallel.all_gather(own, logits)]
