"""Runs a network's linear layers and embedding on Graft's kernels, with each row's adapter."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.kernels.batch import BASE_MODEL, ForwardBatch
from graft_server.kernels.interface import Adapter, Batch, Weight
from graft_server.layers.binder import Binder
from graft_server.layers.vocabulary import VocabParallelEmbedding
from graft_server.models.transformers_impl.anatomy import Matrix
from graft_server.models.transformers_impl.weights import Matmul
from graft_server.weights.files import BELONGING
from graft_server.weights.layout import Projection


class KernelWeights:
    def __init__(
        self,
        binder: Binder,
        projections: Mapping[Matrix, Projection],
        embedding: VocabParallelEmbedding,
        table: Weight,
    ) -> None:
        self._binder, self._kernels, self._projections = binder, binder.kernels, projections
        self.device = binder.kernels.device
        self._embedded = binder.buffer("embedded", len(embedding.table.slices[0].columns))
        self._lookup = binder.kernels.sequence(embedding.bind(binder, table, self._embedded))
        # Of the tensors that stay with torch.
        self.tensor_bytes = 0

    def begin(self, batch: ForwardBatch[Adapter]) -> None:
        """The network's next pass is over these tokens."""
        self._batch, self._prepared = batch, dict[int, Batch]()
        adapters = {BASE_MODEL: None} | {index: adapter for adapter, index in batch.adapters.items()}
        rows = zip(batch.adapter_indices, batch.query_lens, strict=True)
        self._adapters = [adapters[index] for index, length in rows for _ in range(length)]
        self._is_mixed = len(set(batch.adapter_indices)) > 1

    def end(self) -> None:
        """Lets go of the adapters, whose memory the next ones may need."""
        self.begin(ForwardBatch())

    def prepared(self, rows: int) -> Batch:
        """The pass's own batch; or if its tokens have one adapter, that adapter on any number of rows."""
        if rows not in self._prepared:
            batch = self._batch
            if rows != len(batch.token_ids):
                batch = self._uniform([0] * rows)
            self._prepared[rows] = self._kernels.prepare_batch(batch)
        return self._prepared[rows]

    def matmul(self, matrix: Matrix) -> Matmul:
        outputs, inputs = matrix.shape
        buffer, product = self._binder.buffer("input", inputs), self._binder.buffer("product", outputs)
        linear = self._binder.linear(buffer, self._projections[matrix], product)

        def multiply(x: Tensor, tokens: Sequence[int] | None = None) -> Tensor:
            rows = x.reshape(-1, inputs)
            y = torch.empty(len(rows), outputs, device=self.device)
            for first in range(0, len(rows), len(buffer)):
                tile = slice(first, first + len(buffer))
                count = len(rows[tile])
                buffer[:count] = rows[tile]
                linear(self._selected(tokens[tile]) if tokens and self._is_mixed else self.prepared(count))
                y[tile] = product[:count]
            return y.view(*x.shape[:-1], outputs)

        return multiply

    def embed(self, token_ids: Tensor) -> Tensor:
        """A model may look up other ids than it was given, such as padding in place of an image's."""
        ids, tile, parts = token_ids.flatten().tolist(), len(self._embedded), []
        for first in range(0, len(ids), tile):
            own = ids[first : first + tile]
            is_whole = len(own) == len(self._batch.token_ids)
            batch = replace(self._batch, token_ids=own) if is_whole else self._uniform(own)
            self._lookup(self._kernels.prepare_batch(batch))
            parts.append(self._embedded[: len(own)].clone())
        return torch.cat(parts).view(*token_ids.shape, -1)

    def tensor(self, name: str, like: Tensor) -> Tensor | None:
        files = self._binder.checkpoint.files
        if name not in files:
            return None
        stored = (
            files.floats(name, like.shape) if like.is_floating_point() and like.is_meta else files.read(name)
        )
        if stored.shape != like.shape:
            raise RefusalError(
                f"The checkpoint's {name} has shape {list(stored.shape)}, but config.json implies "
                f"{list(like.shape)}. {BELONGING}"
            )
        loaded = stored.to(self.device, torch.float32 if like.is_floating_point() else like.dtype, copy=True)
        self.tensor_bytes += loaded.nbytes
        return loaded

    def matrix(self, matrix: Matrix) -> Tensor:
        parts = [self._binder.checkpoint.matrix(each) for each in matrix.slices]
        loaded = torch.cat(parts).to(self.device, torch.float32)
        self.tensor_bytes += loaded.nbytes
        return loaded

    def _uniform(self, token_ids: list[int]) -> ForwardBatch[Adapter]:
        if self._is_mixed:
            raise ValueError("a layer's rows are not the batch's tokens, so their adapters are not known")
        batch: ForwardBatch[Adapter] = ForwardBatch()
        batch.add_row(token_ids, 0, adapter=self._adapters[0])
        return batch

    def _selected(self, tokens: Sequence[int]) -> Batch:
        return self._kernels.prepare_batch(
            ForwardBatch.one_token_each([self._adapters[each] for each in tokens])
        )
