"""The one decoder."""

import math
import re
from collections.abc import Sequence

from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.batch import ForwardBatch, ImageBatch
from graft_server.kernels.interface import BLOCK_SIZE, HEAD_PADDING, Adapter, Cache, Op
from graft_server.layers.binder import Binder, CachePlacement
from graft_server.layers.cross_attention import CrossAttentionLayer
from graft_server.layers.images import add_deepstack, for_images, for_text, merge_embeddings, mrope_cos_sin
from graft_server.layers.logits import LogitsHead
from graft_server.layers.per_layer_inputs import PerLayerEmbedding
from graft_server.layers.rope import Rope, bind_cos_sin
from graft_server.layers.transformer_layer import TransformerLayer
from graft_server.layers.vocabulary import ParallelLmHead, VocabParallelEmbedding, bind_positions
from graft_server.spec.cache_groups import cache_groups
from graft_server.spec.mixers import AttentionSpec
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout


class Decoder:
    """Every stage of a pipeline lays out the whole model, by which adapters are read, and loads its part."""

    def __init__(self, spec: ModelSpec, ropes: Sequence[Rope], parallel: ParallelState) -> None:
        """`ropes` has one for each layer, or is empty if no layer has RoPE."""
        self.spec, self._ropes = spec, ropes
        self._embedding = VocabParallelEmbedding(spec, parallel)
        self.layout = layout = ModelLayout(self._embedding.table)
        self._per_layer_embedding = (
            PerLayerEmbedding(spec, parallel, layout) if spec.per_layer_input_size else None
        )
        # The layer whose cache each attention reads.
        self._kv_layers = {
            layer: mixer.kv_layer
            for layer, mixer in enumerate(spec.mixers)
            if isinstance(mixer, AttentionSpec) and mixer.kv_layer is not None
        } | {layer: layer for layer in spec.kv_shapes}
        own_layers = parallel.layers(spec.num_layers)
        reads_other_stage = any(self._kv_layers.get(layer, layer) not in own_layers for layer in own_layers)
        if reads_other_stage or (self._per_layer_embedding and parallel.pp_size > 1):
            raise RefusalError(
                "This model's layers share their keys or their embeddings (num_kv_shared_layers, "
                "hidden_size_per_layer_input), so it is not split into stages: use --pipeline-stages 1."
            )
        self._layers: dict[int, TransformerLayer] = {}
        for layer in range(spec.num_layers):
            first_module_id = layout.num_modules
            transformer_layer = TransformerLayer(spec, layer, parallel, layout)
            if layer in own_layers:
                self._layers[layer] = transformer_layer
            else:
                layout.other_stage_modules.update(range(first_module_id, layout.num_modules))
        self._cross_attention = {
            layer: CrossAttentionLayer(spec, layer, parallel, layout)
            for layer in (spec.vision.cross_attention_layers if spec.vision else ())
        }
        self._images = ImageBatch()
        # The head is linear, so its scale can ride on the last norm.
        self._last_norm = layout.add_norm(
            spec.names.in_body(spec.names.final_norm), (spec.hidden_size,), scale=spec.logit_scale
        )
        self._head = ParallelLmHead(spec, parallel, layout) if spec.task == "generate" else None
        self._parallel = parallel
        self.cache_groups = cache_groups(spec)
        self.is_last_stage = parallel.is_last_stage
        self.logits_head: LogitsHead | None = None
        for table, is_own in ((layout.embedding, parallel.is_first_stage), (layout.head, self.is_last_stage)):
            if table and not is_own:
                layout.other_stage_modules.add(table.module_id)

    def other_stage_tensors(self) -> list[str]:
        names, others = self.spec.names, set(range(self.spec.num_layers)) - set(self._layers)
        prefixes = [prefix for layer in others for prefix in names.in_layer(layer, "")]
        if not self._parallel.is_first_stage:
            tables = filter(None, (names.embedding, names.position_embedding))
            prefixes += [f"{module}." for table in tables for module in names.in_body(table)]
        if not self.is_last_stage:
            prefixes.append(f"{names.head}.")
        return [f"^{re.escape(prefix)}" for prefix in prefixes]

    def load(self, binder: Binder, max_seq_len: int, kv_blocks: int) -> None:
        spec, ropes, kernels = self.spec, self._ropes, binder.kernels
        residual, normed = (binder.buffer(name, spec.hidden_size) for name in ("residual", "normed"))
        delta = binder.matmul_output("delta", spec.hidden_size)
        head_weight = self._head.load(binder, self._embedding) if self._head and self.is_last_stage else None
        ops, pending = [], None
        if self._parallel.is_first_stage:
            table = head_weight if spec.tie_word_embeddings and head_weight else self._embedding.load(binder)
            ops += self._embedding.bind(binder, table, residual)
            if spec.vision:
                ops.append(merge_embeddings(residual))
            if spec.names.position_embedding:
                ops.append(bind_positions(binder, spec, pending := delta))
            if self._per_layer_embedding:
                ops += self._per_layer_embedding.bind(binder, residual)
        angles, cos_sin = bind_cos_sin(binder, ropes, max_seq_len)
        ops += angles
        if spec.vision and spec.vision.mrope_axes:
            ops.append(mrope_cos_sin(ropes[0], spec.vision.mrope_axes, cos_sin[0]))
        # Experts and attention take scratch memory that other layers do not.
        profiled = max(
            min(filter(kind, self._layers), default=min(self._layers))
            for kind in (spec.expert_names, self._kv_layers.__contains__)
        )
        caches = self._new_caches(binder, kv_blocks)
        for layer, transformer_layer in self._layers.items():
            cache = caches.get(self._kv_layers.get(layer, layer))
            own, pending = transformer_layer.bind(
                binder, residual, pending, cos_sin[layer] if ropes else None, cache, delta
            )
            ops += own
            if layer in self._cross_attention:
                ops.append(self._cross_attention[layer].bind(binder, residual, pending, delta))
            if spec.vision and layer < spec.vision.deepstack_layers:
                ops.append(add_deepstack(residual, layer))
            if layer == profiled:
                self._first_layers = for_text(kernels, ops)
        # Earlier stages need only its addition, which completes the residual that they send on.
        ops.append(
            kernels.norm(residual, pending, spec.residual_scale, binder.norm(self._last_norm, spec), normed)
        )

        self._kernels = kernels
        self._body = for_text(kernels, ops)
        self._image_body = for_images(kernels, ops, lambda: self._images)
        self._residual, self._states, self._recurrent_states = residual, normed, binder.states
        if self._head and head_weight:
            self.logits_head = LogitsHead(binder, spec, self._head, head_weight, normed)

    def _new_caches(self, binder: Binder, kv_blocks: int) -> dict[int, Cache]:
        attentions = {
            layer: self._layers[layer].attention for layer in self.spec.kv_shapes if layer in self._layers
        }
        shapes = {attention.kv_shape for attention in attentions.values()}
        widths = [heads * math.ceil(size / HEAD_PADDING) * HEAD_PADDING for heads, size in shapes]
        widest, blocks = (1, max(widths)) if len(shapes) > 1 else None, kv_blocks * len(self.cache_groups)
        return {
            layer: attentions[layer].new_cache(binder, CachePlacement(blocks, memory, index, widest))
            for index, group in enumerate(self.cache_groups)
            for memory, layer in enumerate(each for each in group.layers if each in attentions)
        }

    def capture_graph(self, max_rows: int, max_rank: int) -> None:
        self._body = self._kernels.capture_graph(self._body, max_rows, max_rank)

    def forward(self, batch: ForwardBatch[Adapter]) -> None:
        if not batch.images:
            self._run(self._body, batch)
            return
        self._images = batch.images
        try:
            self._run(self._image_body, batch)
        finally:
            self._images = ImageBatch()

    def copy_state(self, source: int, target: int) -> None:
        for state in self._recurrent_states:
            state[target] = state[source]

    def drop_state(self, slot: int) -> None:
        """Slots have a fixed size, and a row at position zero starts one anew."""

    def hidden_states(self, start: int, end: int) -> Tensor:
        # The last norm carries the logits' scale.
        return self._states[start:end] / self.spec.logit_scale

    def _run(self, layers: Op, batch: ForwardBatch[Adapter]) -> None:
        """Sends and receives stay outside a graph, so that each stage may pad its batch as it likes."""
        prepared, tokens = self._kernels.prepare_batch(batch), len(batch.token_ids)
        if not self._parallel.is_first_stage:
            self._parallel.recv_hidden_states(self._residual[:tokens])
        layers(prepared)
        if not self.is_last_stage:
            self._parallel.send_hidden_states(self._residual[:tokens])

    def profile_run(self, tokens: int, context: int) -> None:
        """Layers share their buffers, so the first take as much memory as all."""
        block_tables = [[0] * -(-context // BLOCK_SIZE)] * len(self.cache_groups)
        batch: ForwardBatch[Adapter] = ForwardBatch()
        for first in range(0, tokens, context):
            length = min(context, tokens - first)
            batch.add_row([0] * length, context - length, block_tables)
        self._run(self._first_layers, batch)
        if self.logits_head:
            self.logits_head.profile_run(tokens)
