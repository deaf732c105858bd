"""What the ways of running a step have in common."""

from typing import Any, Protocol

from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import Adapter
from graft_server.models.transformers_impl.kernel_weights import KernelWeights
from graft_server.models.transformers_impl.network import Network, Pass
from graft_server.models.transformers_impl.rope import RopeLengths


class Executor(Protocol):
    def run(self, batch: ForwardBatch[Adapter]) -> Tensor:
        """The head's input for each token."""

    def drop_state(self, slot: int) -> None: ...


class LoadedNetwork:
    """Runs a batch's tokens as one sequence, with each token's adapter and RoPE."""

    def __init__(self, network: Network, weights: KernelWeights, rope_fixed_until: int) -> None:
        self._network, self.weights = network, weights
        self._rope = RopeLengths(network.model, rope_fixed_until)

    def run(self, batch: ForwardBatch[Adapter], **options: Any) -> Pass:
        self.weights.begin(batch)
        self._rope.begin(batch)
        try:
            return self._network.run(batch.token_ids, **options)
        finally:
            self.weights.end()
