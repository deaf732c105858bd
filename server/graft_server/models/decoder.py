"""The one decoder."""

from collections.abc import Sequence

import torch
from torch import Tensor

from graft_server.kernels.interface import Adapter, Op, Row
from graft_server.layers.attention import Attention
from graft_server.layers.binder import Binder
from graft_server.layers.mlp import new_mlp
from graft_server.layers.vocabulary import Embedding, Head
from graft_server.models.spec import Spec
from graft_server.ranks import Ranks
from graft_server.weights.layout import Layout

# Positions whose logits are held at once.
LOGIT_TILE = 96


class Decoder:
    def __init__(self, spec: Spec, ranks: Ranks) -> None:
        self.spec = spec
        self.layout = layout = Layout()
        self._embedding = Embedding(spec, ranks)
        self._layers = [
            (Attention(spec, layer, ranks, layout), new_mlp(spec, layer, ranks, layout))
            for layer in range(spec.layers)
        ]
        self._head = Head(spec, ranks, layout)

    def load(self, binder: Binder, angles: Tensor, kv_blocks: int) -> None:
        spec, names, kernels = self.spec, self.spec.names, binder.kernels
        residual, normed, delta = (
            binder.buffer(name, spec.hidden_size) for name in ("residual", "normed", "delta")
        )

        def add_and_norm(added: Tensor | None, modules: Sequence[str], scale: float = 1) -> Op:
            return kernels.norm(
                residual, added, spec.residual_scale, binder.norm(modules, spec, scale), normed
            )

        table, head_weight = self._head.load(binder, self._embedding)
        ops = self._embedding.bind(binder, table, residual)
        for layer, (attention, mlp) in enumerate(self._layers):
            ops += [
                add_and_norm(delta if layer else None, names.in_layer(layer, names.attention_norm)),
                *attention.bind(binder, normed, angles, attention.new_cache(binder, kv_blocks), delta),
                add_and_norm(delta, names.in_layer(layer, names.mlp_norm)),
                *mlp.bind(binder, normed, delta),
            ]
        # The head is linear, so its scale can ride on the last norm.
        ops.append(add_and_norm(delta, names.in_body(names.outer_norm), spec.logit_scale))

        self._kernels = kernels
        self._body = kernels.sequence(ops)
        self._states = normed
        self._chosen_states = binder.buffer("chosen states", spec.hidden_size, rows=LOGIT_TILE)
        self._logits = binder.buffer("logits", spec.vocab_size, rows=LOGIT_TILE)
        self._project = kernels.sequence(
            self._head.bind(binder, head_weight, self._chosen_states, self._logits)
        )

    def forward(self, rows: Sequence[Row]) -> None:
        self._body(self._kernels.new_batch(rows))

    def logits(self, tokens: Sequence[int], adapters: Sequence[Adapter | None]) -> Tensor:
        """For up to LOGIT_TILE tokens of the last pass, by their place in it. Valid until the next call."""
        index = torch.tensor(tokens, device=self._states.device)
        torch.index_select(self._states, 0, index, out=self._chosen_states[: len(tokens)])
        self._project(self._kernels.new_batch([Row([0], 0, [], adapter) for adapter in adapters]))
        return self._logits[: len(tokens)]
