"""Gemma 4's per-layer embeddings: each token brings a short vector of its own to every layer."""

from torch import Tensor

from graft_server.distributed.parallel_state import ParallelState
from graft_server.kernels.interface import Op
from graft_server.layers.binder import Binder
from graft_server.spec.model import ModelSpec
from graft_server.weights.layout import EMBEDDING_MODULE_ID, ModelLayout, matrix


def _inputs(binder: Binder, spec: ModelSpec) -> Tensor:
    return binder.buffer("per-layer inputs", spec.num_layers * spec.per_layer_input_size)


class PerLayerEmbedding:
    """Ranks split the table by token id, and each has the whole projection."""

    def __init__(self, spec: ModelSpec, parallel: ParallelState, layout: ModelLayout) -> None:
        names, width, tokens = (
            spec.names,
            spec.num_layers * spec.per_layer_input_size,
            spec.per_layer_vocab_size,
        )
        self._spec, self._parallel = spec, parallel
        self._table = matrix(
            names.in_body("embed_tokens_per_layer"), tokens, width, rows=parallel.partition(tokens)
        )
        self._projection = layout.add(
            matrix(names.in_body("per_layer_model_projection"), width, spec.hidden_size)
        )
        # The norm's input would be divided by the root of the hidden size, which only its epsilon notices.
        self._norm = layout.add_norm(
            names.in_body("per_layer_projection_norm"),
            (spec.per_layer_input_size,),
            epsilon=spec.norm_epsilon * spec.hidden_size,
        )

    def bind(self, binder: Binder, embedded: Tensor) -> list[Op]:
        spec, kernels, size = self._spec, binder.kernels, self._spec.per_layer_input_size
        inputs = _inputs(binder, spec)
        looked_up = binder.buffer("per-layer embeddings", inputs.shape[1])
        table = binder.pack([binder.checkpoint.matrix(self._table)], None, EMBEDDING_MODULE_ID)
        return [
            kernels.embed(table, looked_up, first=self._table.rows.start, scale=size**0.5, module_id=None),
            *self._parallel.all_reduce(looked_up),
            binder.linear(embedded, self._projection, inputs),
            kernels.qk_norm(inputs, range(inputs.shape[1]), size, binder.norm(self._norm, spec)),
            kernels.add(looked_up, None, inputs, scale=2**-0.5),
        ]


class PerLayerInput:
    """The last part of a layer. It is small, so every rank has all of it."""

    def __init__(self, spec: ModelSpec, layer: int, layout: ModelLayout) -> None:
        names, hidden, size = spec.names, spec.hidden_size, spec.per_layer_input_size
        self._spec, self._columns = spec, slice(layer * size, (layer + 1) * size)
        self._gate = layout.add(matrix(names.in_layer(layer, "per_layer_input_gate"), size, hidden))
        self._projection = layout.add(matrix(names.in_layer(layer, "per_layer_projection"), hidden, size))
        self._norm = layout.add_norm(names.in_layer(layer, "post_per_layer_input_norm"), (hidden,))

    def bind(self, binder: Binder, residual: Tensor, out: Tensor) -> list[Op]:
        spec, gated = self._spec, binder.buffer("per-layer gate", self._spec.per_layer_input_size)
        return [
            binder.linear(residual, self._gate, gated),
            binder.kernels.gate(gated, spec.activation, _inputs(binder, spec)[:, self._columns], gated),
            binder.linear(gated, self._projection, out),
            binder.kernels.norm(out, None, 1, binder.norm(self._norm, spec), out),
        ]
