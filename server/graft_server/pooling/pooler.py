"""A head for any task but generation: how hidden states are pooled, and the layers that come after."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from torch import Tensor

from graft_server.spec.model import TaskName

Layer: TypeAlias = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Classes:
    """The protocol's `Head` documents the fields."""

    labels: tuple[str, ...]
    activation: str
    score_activation: str
    pad_token: int | None = None


@dataclass(frozen=True)
class Pooler:
    # Without any, each token has an output of its own.
    modes: tuple[str, ...]
    # Of an output.
    width: int
    layers: Sequence[Layer] = ()
    # Of the layers' weights.
    nbytes: int = 0
    include_instruction: bool = True
    normalizes: bool = False
    # Whether it takes the LM head's logits in place of the hidden state.
    reads_logits: bool = False
    classes: Classes | None = None

    @property
    def reads_last_token_only(self) -> bool:
        return self.modes == ("lasttoken",)

    def project(self, pooled: Tensor) -> Tensor:
        """From a vector, or a row for each token. The layers are small, and stay on the host."""
        pooled = pooled.cpu()
        for layer in self.layers:
            pooled = layer(pooled)
        return pooled


@dataclass(frozen=True)
class Heads:
    """The tasks that a model or an adapter serves."""

    generates: bool = True
    poolers: Mapping[TaskName, Pooler] = field(default_factory=dict)

    @property
    def tasks(self) -> list[TaskName]:
        generate: list[TaskName] = ["generate"] if self.generates else []
        return [*generate, *self.poolers]

    @property
    def nbytes(self) -> int:
        return sum(pooler.nbytes for pooler in self.poolers.values())
