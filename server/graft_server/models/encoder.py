"""BERT and its kin, over the decoder's layers. Tokens see each other both ways, and no cache is kept."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.batch import BlockTables, ForwardBatch
from graft_server.kernels.interface import BLOCK_SIZE, Adapter, Batch
from graft_server.kernels.transfer import upload
from graft_server.layers.binder import Binder, CachePlacement
from graft_server.layers.logits import LogitsHead
from graft_server.layers.rope import Rope, bind_cos_sin
from graft_server.layers.transformer_layer import TransformerLayer
from graft_server.layers.vocabulary import VocabParallelEmbedding, bind_positions, token_types
from graft_server.spec.cache_groups import CacheGroup
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout


class Encoder:
    def __init__(self, spec: ModelSpec, ropes: Sequence[Rope], parallel: ParallelState) -> None:
        """`ropes` has one for each layer, or is empty if positions are learned."""
        self.spec, self._ropes = spec, ropes
        names, shape = spec.names, (spec.hidden_size,)
        assert names.embedding_norm
        self._embedding = VocabParallelEmbedding(spec, parallel)
        self.layout = layout = ModelLayout(self._embedding.table)
        self._first_norm = layout.add_norm(names.in_body(names.embedding_norm), shape)
        self._layers = [TransformerLayer(spec, layer, parallel, layout) for layer in range(spec.num_layers)]
        self._last_norm = None if spec.post_norm else layout.add_norm(names.in_body(names.final_norm), shape)
        self.cache_groups: list[CacheGroup] = []
        self.is_last_stage = True
        self.logits_head: LogitsHead | None = None

    def other_stage_tensors(self) -> list[str]:
        return []

    def load(self, binder: Binder, max_seq_len: int, kv_blocks: int) -> None:
        spec, kernels = self.spec, binder.kernels
        if kernels.name == "triton" and any(spec.sliding_windows):
            raise RefusalError(
                "The triton back end has no window that looks both ways, which this encoder's local "
                "attention needs. Use --kernels reference."
            )
        states, delta = binder.buffer("states", spec.hidden_size), binder.buffer("delta", spec.hidden_size)
        lookups = self._embedding.bind(binder, self._embedding.load(binder), states)
        positions = delta if spec.names.position_embedding else None
        if positions is not None:
            lookups.append(bind_positions(binder, spec, positions))
        types = token_types(binder, spec)
        # What a token of the second type has more than one of the first.
        self._second_type = (
            None if types is None or len(types) < 2 else (types[1] - types[0]).to(states.device)
        )

        ops, cos_sin = bind_cos_sin(binder, self._ropes, max_seq_len)
        ops.append(kernels.norm(states, positions, 1, binder.norm(self._first_norm, spec), states))
        # Nothing outlives a layer, so all share one cache. At worst each token is a row with a block.
        cache = self._layers[0].attention.new_cache(binder, CachePlacement(binder.step_tokens))
        pending = None
        for index, layer in enumerate(self._layers):
            if spec.post_norm:
                own = layer.bind_post_norm(binder, states, cache, delta)
            else:
                own, pending = layer.bind(binder, states, pending, cos_sin[index], cache, delta)
            ops += own
            if index == 0:
                self._first_layer = kernels.sequence([*lookups, *ops])
        if self._last_norm:
            ops.append(kernels.norm(states, pending, 1, binder.norm(self._last_norm, spec), states))
        self._kernels, self._states = kernels, states
        self._lookups, self._body = kernels.sequence(lookups), kernels.sequence(ops)

    def profile_run(self, tokens: int, context: int) -> None:
        """Layers share their buffers, so one takes as much memory as all."""
        batch: ForwardBatch[Adapter] = ForwardBatch()
        for first in range(0, tokens, context):
            batch.add_row([0] * min(context, tokens - first), 0)
        self._first_layer(self._prepare(batch))

    def capture_graph(self, max_rows: int, max_rank: int) -> None:
        """Graphs are for decoding."""

    def forward(self, batch: ForwardBatch[Adapter]) -> None:
        prepared = self._prepare(batch)
        self._lookups(prepared)
        if batch.second_segment_tokens and self._second_type is not None:
            self._states[upload(torch.tensor(batch.second_segment_tokens), self._states.device)] += (
                self._second_type
            )
        self._body(prepared)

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
