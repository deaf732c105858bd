"""BERT and its kin, over the decoder's layers: norms come after, and every token sees all others."""

from dataclasses import replace
from itertools import accumulate, pairwise

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.batch import BlockTables, ForwardBatch
from graft_server.kernels.interface import BLOCK_SIZE, Adapter, Batch
from graft_server.layers.binder import Binder, CachePlacement
from graft_server.layers.logits import LogitsHead
from graft_server.layers.transformer_layer import TransformerLayer
from graft_server.layers.vocabulary import VocabParallelEmbedding, bind_positions
from graft_server.spec.cache_groups import CacheGroup
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout, matrix


class Encoder:
    def __init__(self, spec: ModelSpec, parallel: ParallelState) -> None:
        self.spec = spec
        self._embedding = VocabParallelEmbedding(spec, parallel)
        self.layout = layout = ModelLayout(self._embedding.table)
        self._first_norm = layout.add_norm(spec.names.in_body(spec.names.outer_norm), (spec.hidden_size,))
        self._layers = [TransformerLayer(spec, layer, parallel, layout) for layer in range(spec.num_layers)]
        classifier = matrix([spec.names.head], len(spec.labels), spec.hidden_size)
        self._classifier = layout.add(classifier, biased=True) if spec.labels else None
        self.cache_groups: list[CacheGroup] = []
        self.is_last_stage = True
        self.logits_head: LogitsHead | None = None
        self.class_logits: Tensor | None = None

    def other_stage_tensors(self) -> list[str]:
        return []

    def load(self, binder: Binder, max_seq_len: int, kv_blocks: int) -> None:
        spec, kernels = self.spec, binder.kernels
        states, delta = binder.buffer("states", spec.hidden_size), binder.buffer("delta", spec.hidden_size)
        ops = [
            *self._embedding.bind(binder, self._embedding.load(binder), states),
            bind_positions(binder, spec, delta),
            kernels.norm(states, delta, 1, binder.norm(self._first_norm, spec), states),
        ]
        # Nothing outlives a layer, so all share one cache. At worst each token is a row with a block.
        cache = self._layers[0].attention.new_cache(binder, CachePlacement(binder.step_tokens))
        for layer in self._layers:
            ops += layer.bind_post_norm(binder, states, cache, delta)
            if layer is self._layers[0]:
                self._first_layer = kernels.sequence(list(ops))
        self._states = states
        if self._classifier:
            self.class_logits = binder.buffer("classes", len(spec.labels))
            ops.append(binder.linear(states, self._classifier, self.class_logits))
        self._kernels = kernels
        self._body = kernels.sequence(ops)

    def profile_run(self, tokens: int, context: int) -> None:
        """Layers share their buffers, so one takes as much memory as all."""
        batch: ForwardBatch[Adapter] = ForwardBatch()
        for first in range(0, tokens, context):
            batch.add_row([0] * min(context, tokens - first), 0)
        self._first_layer(self._prepare(batch))

    def capture_graph(self, max_rows: int, max_rank: int) -> None:
        """Graphs are for decoding."""

    def forward(self, batch: ForwardBatch[Adapter]) -> None:
        self._body(self._prepare(batch))

    def copy_state(self, source: int, target: int) -> None:
        raise ValueError("an encoder keeps no state")

    def drop_state(self, slot: int) -> None:
        """It keeps none."""

    def hidden_states(self, start: int, end: int) -> Tensor:
        return self._states[start:end]

    def _prepare(self, batch: ForwardBatch[Adapter]) -> Batch:
        """Rows come without blocks, and borrow them for the step."""
        bounds = accumulate((-(-seq_len // BLOCK_SIZE) for seq_len in batch.seq_lens), initial=0)
        tables: list[BlockTables] = [[list(range(*each))] for each in pairwise(bounds)]
        return self._kernels.prepare_batch(replace(batch, block_tables=tables))
