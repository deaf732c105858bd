"""Llama 3.2 Vision's layer that attends to a request's images. Tokens of other requests pass it unchanged."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.batch import CrossAttentionRow, ImageBatch
from graft_server.kernels.interface import Batch
from graft_server.layers.binder import Binder
from graft_server.layers.images import ImageOp
from graft_server.layers.mixers.heads import features
from graft_server.layers.mlp import Mlp
from graft_server.layers.projections import Outputs, column_parallel, row_parallel
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import ModelLayout


class CrossAttentionLayer:
    """Its keys and values come with the encoded images. Only its MLP is split among the ranks."""

    def __init__(self, spec: ModelSpec, layer: int, parallel: ParallelState, layout: ModelLayout) -> None:
        assert spec.vision
        names, hidden, heads = spec.names, spec.hidden_size, features(range(spec.num_heads), spec.head_size)
        self._spec, self._layer, self._parallel = spec, layer, parallel
        self._index = spec.vision.cross_attention_layers.index(layer)
        queries = Outputs("cross_attn.q_proj", len(heads), heads)
        self._query = layout.add(*column_parallel(names, layer, [queries], hidden))
        self._output = layout.add(
            row_parallel(names, layer, "cross_attn.o_proj", (hidden, len(heads)), heads)
        )
        self._mlp = Mlp(spec, names.mlp, spec.intermediate_size, layer, parallel, layout)
        self._query_norm = layout.add_norm(names.in_layer(layer, "cross_attn.q_norm"), (spec.head_size,))
        self._attention_norm, self._mlp_norm = (
            layout.add_norm(names.in_layer(layer, module), (hidden,))
            for module in ("input_layernorm", "post_attention_layernorm")
        )

    def bind(self, binder: Binder, residual: Tensor, pending: Tensor | None, delta: Tensor) -> ImageOp:
        """It adds what is pending to the residual, and leaves zeros in its place."""
        spec, kernels, width = self._spec, binder.kernels, self._query.outputs
        normed, queries = binder.matmul_input("normed", spec.hidden_size), binder.buffer("queries", width)
        attended = binder.matmul_input("attended", width)
        attention_gate, mlp_gate = (
            float(binder.floats(spec.names.in_layer(self._layer, f"cross_attn_{part}_gate"), 1).tanh())
            for part in ("attn", "mlp")
        )
        make_queries = kernels.sequence(
            [
                kernels.norm(residual, pending, 1, binder.norm(self._attention_norm, spec), normed),
                binder.linear(normed, self._query, queries),
                kernels.qk_norm(queries, range(width), spec.head_size, binder.norm(self._query_norm, spec)),
            ]
        )
        project = binder.linear(attended, self._output, delta)
        mlp = kernels.sequence(
            [
                kernels.norm(residual, None, 1, binder.norm(self._mlp_norm, spec), normed),
                *self._mlp.bind(binder, normed, delta),
                *self._parallel.all_reduce(delta),
            ]
        )

        def run(images: ImageBatch, batch: Batch) -> None:
            make_queries(batch)
            for row in images.cross_attention_rows:
                attended[row.tokens] = self._attend(queries[row.tokens], row)
            project(batch)
            for row in images.cross_attention_rows:
                residual[row.tokens] += attention_gate * delta[row.tokens]
            mlp(batch)
            # As in transformers, tokens before the first image skip the MLP, but not the attention.
            for row in images.cross_attention_rows:
                if not row.is_before_images:
                    residual[row.tokens] += mlp_gate * delta[row.tokens]
            delta[: batch.num_tokens] = 0

        return ImageOp(run)

    def _attend(self, queries: Tensor, row: CrossAttentionRow) -> Tensor:
        own = [states[self._index] for states in row.key_values]
        keys, values = own[0] if len(own) == 1 else torch.cat(own, dim=2)
        # torch's sums depend on the number of queries, and on a CPU a result must not depend on its chunks.
        runs = queries.split(1 if queries.is_cpu else len(queries))
        return torch.cat([self._attend_together(run.clone(), keys, values) for run in runs])

    def _attend_together(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Nothing is masked, so the heads that share a key can attend as further tokens of one head."""
        spec = self._spec
        grouped = queries.view(len(queries), spec.num_kv_heads, -1, spec.head_size).transpose(0, 1)
        attended = scaled_dot_product_attention(
            grouped.flatten(1, 2)[None].to(keys.dtype), keys[None], values[None]
        )
        return attended.reshape(grouped.shape).transpose(0, 1).flatten(1)
