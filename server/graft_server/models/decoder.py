"""The one decoder."""

import re
from collections.abc import Sequence

from torch import Tensor

from graft_server.distributed.parallel_state import Ranks
from graft_server.kernels.interface import BLOCK_SIZE, Op, Row
from graft_server.layers.binder import Binder, CacheSlot
from graft_server.layers.logits import LOGIT_TILE, LogitsHead
from graft_server.layers.rope import Rope
from graft_server.layers.transformer_layer import Block
from graft_server.layers.vocabulary import Embedding, Head, bind_positions
from graft_server.spec.cache_groups import cache_groups
from graft_server.spec.model import Spec
from graft_server.weights.layout import Layout


class Decoder:
    """Every stage of a pipeline lays out the whole model, by which adapters are read, and loads its part."""

    def __init__(self, spec: Spec, ranks: Ranks) -> None:
        self.spec = spec
        self._embedding = Embedding(spec, ranks)
        self.layout = layout = Layout(self._embedding.table)
        self._blocks: dict[int, Block] = {}
        for layer in range(spec.layers):
            first_site, block = layout.site_count, Block(spec, layer, ranks, layout)
            if layer in ranks.layers(spec.layers):
                self._blocks[layer] = block
            else:
                layout.elsewhere.update(range(first_site, layout.site_count))
        # The head is linear, so its scale can ride on the last norm.
        self._last_norm = layout.add_norm(
            spec.names.in_body(spec.names.outer_norm), (spec.hidden_size,), scale=spec.logit_scale
        )
        self._head = Head(spec, ranks, layout)
        self._ranks = ranks
        self._cache_groups = cache_groups(spec)
        self.has_head = ranks.in_last_stage
        for table, is_own in ((layout.embedding, ranks.in_first_stage), (layout.head, self.has_head)):
            if table and not is_own:
                layout.elsewhere.add(table.site)

    def tensors_elsewhere(self) -> list[str]:
        """Patterns for the names of the tensors that only other stages read."""
        names, others = self.spec.names, set(range(self.spec.layers)) - set(self._blocks)
        prefixes = [prefix for layer in others for prefix in names.in_layer(layer, "")]
        if not self._ranks.in_first_stage:
            tables = filter(None, (names.embedding, names.position_embedding))
            prefixes += [f"{module}." for table in tables for module in names.in_body(table)]
        if not self.has_head:
            prefixes.append(f"{names.head}.")
        return [f"^{re.escape(prefix)}" for prefix in prefixes]

    def load(self, binder: Binder, ropes: Sequence[Rope], longest: int, kv_blocks: int) -> None:
        """`ropes` has one for each layer, or is empty if positions are learned."""
        spec, kernels = self.spec, binder.kernels
        residual, normed, delta = (
            binder.buffer(name, spec.hidden_size) for name in ("residual", "normed", "delta")
        )
        head_weight = self._head.load(binder, self._embedding) if self.has_head else None
        ops, pending = [], None
        if self._ranks.in_first_stage:
            table = head_weight if spec.tied_head and self.has_head else self._embedding.load(binder)
            ops += self._embedding.bind(binder, table, residual)
            if spec.names.position_embedding:
                ops.append(bind_positions(binder, spec, pending := delta))
        angles: dict[Rope, Tensor] = {}
        for rope in dict.fromkeys(ropes):
            angles[rope] = binder.buffer(f"angles {len(angles)}", 2 * len(rope.frequencies))
            ops.append(kernels.turn(rope.table(longest).to(kernels.device), rope.amplitude, angles[rope]))
        # Experts take scratch memory that a dense layer does not.
        rehearsed = min(filter(spec.expert_names, self._blocks), default=min(self._blocks))
        slots = self._cache_slots(kv_blocks)
        for layer, block in self._blocks.items():
            cache = block.attention.new_cache(binder, slots[layer])
            ops += block.bind(
                binder, residual, pending, angles[ropes[layer]] if ropes else None, cache, delta
            )
            pending = delta
            if layer == rehearsed:
                self._first_layers = kernels.sequence(list(ops))
        # Earlier stages need only its addition, which completes the residual that they hand over.
        ops.append(
            kernels.norm(residual, delta, spec.residual_scale, binder.norm(self._last_norm, spec), normed)
        )

        self._kernels = kernels
        self._body = kernels.sequence(ops)
        self._residual, self._states = residual, normed
        self.logits_head = LogitsHead(binder, spec, self._head, head_weight, normed) if head_weight else None

    def _cache_slots(self, kv_blocks: int) -> dict[int, CacheSlot]:
        count = len(self._cache_groups)
        return {
            layer: CacheSlot(kv_blocks * count, memory, index, count)
            for index, group in enumerate(self._cache_groups)
            for memory, layer in enumerate(each for each in group.layers if each in self._blocks)
        }

    def record(self, most_rows: int, most_rank: int) -> None:
        """Once the caches have their last size."""
        self._body = self._kernels.record(self._body, most_rows, most_rank)

    def forward(self, rows: Sequence[Row]) -> None:
        self._run(self._body, rows)

    def _run(self, layers: Op, rows: Sequence[Row]) -> None:
        """Hand-overs stay outside a recording, so that each stage may pad its batch as it likes."""
        batch, tokens = self._kernels.new_batch(rows), sum(len(row.tokens) for row in rows)
        if not self._ranks.in_first_stage:
            self._ranks.take_over(self._residual[:tokens])
        layers(batch)
        if not self.has_head:
            self._ranks.hand_over(self._residual[:tokens])

    def rehearse(self, tokens: int, context: int) -> None:
        """Takes as much memory as the largest step can. Layers share their buffers, so the first do."""
        blocks = [0] * -(-context // BLOCK_SIZE) * len(self._cache_groups)
        lengths = [min(context, tokens - first) for first in range(0, tokens, context)]
        self._run(self._first_layers, [Row([0] * each, context - each, blocks, None) for each in lengths])
        if self.logits_head:
            positions = min(tokens, LOGIT_TILE)
            list(self.logits_head.compute_logits([0] * positions, [None] * positions))
