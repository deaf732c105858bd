"""Tests a way to run a model: a prompt in chunks, beside another, against the prompt whole."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import (
    BLOCK_SIZE,
    Adapter,
    AdapterTensors,
    Kernels,
    LoraWeights,
)
from graft_server.models.transformers_impl.executor import Executor, LoadedNetwork
from graft_server.weights.layout import Projection
from graft_server.weights.quantization.config import QuantizationConfig
from graft_server.weights.quantization.integer import IntegerRounding

# A prompt's chunks, and then tokens one at a time.
CHUNKS, DECODES = (11, 3, 5), 3
TOKENS = sum(CHUNKS) + DECODES
# Of each group, for the two sequences.
BLOCKS = 2 * math.ceil(TOKENS / BLOCK_SIZE)
STEP_TOKENS = 2 * max(CHUNKS)
# Of a token's hidden state, relative to its length. Rounding alone makes about 1% if activations are rounded
# to 16 bits, and 3% if to 8.
FLOAT32_TOLERANCE, HALF_TOLERANCE, INT8_TOLERANCE = 2e-4, 0.05, 0.1


def tolerance(dtype: torch.dtype, quantization: QuantizationConfig) -> float:
    if isinstance(quantization.quantizer, IntegerRounding):
        return INT8_TOLERANCE
    return FLOAT32_TOLERANCE if dtype == torch.float32 else HALF_TOLERANCE


class ConsistencyCheck:
    def __init__(
        self, network: LoadedNetwork, vocab_size: int, tolerance: float, neighbour_adapter: Adapter
    ) -> None:
        # Special tokens are mostly at a vocabulary's two ends.
        draw = torch.Generator().manual_seed(0)
        self._tokens, self._neighbour = torch.randint(
            vocab_size // 8, vocab_size // 2, (2, TOKENS), generator=draw
        ).tolist()
        self._adapter = neighbour_adapter
        self._tolerance = tolerance
        whole: ForwardBatch[Adapter] = ForwardBatch()
        whole.add_row(self._tokens, 0, prompt_len=sum(CHUNKS))
        self.expected = network.run(whole).states

    def failure(self, executor: Executor, cache_groups: int) -> str | None:
        """Completes "because"."""
        try:
            states = self._in_chunks(executor, cache_groups)
        except Exception as error:  # It is transformers' code that runs, or the model's own.
            return f"a prompt in chunks fails ({type(error).__name__}: {error!s:.100})"
        finally:
            executor.drop_state(0)
            executor.drop_state(1)
        errors = (states - self.expected).norm(dim=1) / self.expected.norm(dim=1)
        # Medians, since rounding may tip a single token over to another expert.
        worst = torch.stack([each.median() for each in errors.split([*CHUNKS, DECODES])]).max()
        if worst <= self._tolerance:
            return None
        return f"a prompt in chunks differs from the same prompt whole by {worst:.2%}"

    def _in_chunks(self, executor: Executor, cache_groups: int) -> Tensor:
        tables = torch.arange(BLOCKS * cache_groups).view(2, cache_groups, -1).tolist()
        states, start = [], 0
        for length in (*CHUNKS, *[1] * DECODES):
            chunk, batch = slice(start, start + length), ForwardBatch[Adapter]()
            # The neighbour's adapter shows whether a layer mixes up the order of its rows.
            batch.add_row(self._neighbour[chunk], start, tables[0], self._adapter, sum(CHUNKS), state_slot=0)
            batch.add_row(self._tokens[chunk], start, tables[1], None, sum(CHUNKS), state_slot=1)
            states.append(executor.run(batch)[length:].clone())
            start += length
        return torch.cat(states)


def probe_adapter(kernels: Kernels, projections: Sequence[Projection]) -> Adapter:
    """Of rank 1, and strong enough to show on a token that should not have it."""
    draw = torch.Generator().manual_seed(0)

    def lora(outputs: int, inputs: int) -> LoraWeights:
        a, b = torch.randn(1, inputs, generator=draw), torch.randn(outputs, 1, generator=draw)
        return LoraWeights(a, b, 0.2 / math.sqrt(inputs))

    loras = {
        each.module_id: [lora(len(part.rows), len(part.columns)) for part in each.slices]
        for each in projections
    }
    return kernels.upload_adapter(kernels.pack_adapter(AdapterTensors(loras)))
