"""Where a network gets its weights: from the kernels and the checkpoint, or blank ones for a survey."""

from collections.abc import Sequence
from typing import Protocol

import torch
from torch import Tensor

from graft_server.models.transformers_impl.anatomy import Matrix


class Matmul(Protocol):
    def __call__(self, x: Tensor, tokens: Sequence[int] | None = None) -> Tensor:
        """`tokens` has each row's place in the batch, unless the rows are the batch's tokens in order."""


class Weights(Protocol):
    @property
    def device(self) -> torch.device: ...

    def matmul(self, matrix: Matrix) -> Matmul: ...

    def embed(self, token_ids: Tensor) -> Tensor: ...

    def tensor(self, name: str, like: Tensor) -> Tensor | None:
        """A parameter or a buffer, if the checkpoint has it. Floats come as float32."""

    def matrix(self, matrix: Matrix) -> Tensor:
        """Its values in float32, as [outputs, inputs]."""


class BlankWeights:
    """Take no memory and no arithmetic, so that a model of any size can run before it is downloaded."""

    device = torch.device("cpu")
    VALUE = 0.5

    def __init__(self, embedding_size: int) -> None:
        self._embedding_size = embedding_size
        # How many rows the inputs of linear layers have had.
        self.row_counts: set[int] = set()

    def matmul(self, matrix: Matrix) -> Matmul:
        def multiply(x: Tensor, tokens: Sequence[int] | None = None) -> Tensor:
            if tokens is None:
                self.row_counts.add(x.shape[:-1].numel())
            return torch.full((*x.shape[:-1], matrix.shape[0]), self.VALUE)

        return multiply

    def embed(self, token_ids: Tensor) -> Tensor:
        self.row_counts.add(token_ids.numel())
        return torch.full((*token_ids.shape, self._embedding_size), self.VALUE)

    def tensor(self, name: str, like: Tensor) -> Tensor | None:
        return torch.tensor(self.VALUE).to(like.dtype).expand(like.shape) if like.is_meta else None

    def matrix(self, matrix: Matrix) -> Tensor:
        return torch.tensor(self.VALUE).expand(matrix.shape)
