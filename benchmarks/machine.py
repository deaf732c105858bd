"""The speed that no server could exceed on this machine."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from benchmarks.workloads import RANK
from graft_server.kernels.cpu.variants import runnable_variants
from graft_server.spec.model import ModelSpec
from graft_tools.bench.workloads import Workload


@dataclass(frozen=True)
class Machine:
    bytes_per_second: float
    flop_per_second: float

    def limit(self, spec: ModelSpec, workload: Workload) -> float:
        """Counted tokens a second, if arithmetic and the reading of 16-bit numbers overlapped perfectly."""
        head = spec.vocab_size * spec.hidden_size
        body = spec.parameters - head * (1 if spec.tie_word_embeddings else 2)
        queries, keys = spec.num_heads * spec.head_size, spec.num_kv_heads * spec.head_size
        adapter = RANK * spec.adapter_parameters if workload.adapters else 0

        tokens = workload.prompt_tokens + workload.new_tokens - 1
        flop = 2 * (
            tokens * (body + adapter) + workload.new_tokens * head + spec.num_layers * queries * tokens**2
        )
        cached = (workload.prompt_tokens + workload.new_tokens / 2) * spec.num_layers * 2 * keys
        read = 2 * workload.new_tokens * ((body + head) / workload.clients + adapter + cached)
        return workload.counted_tokens / max(flop / self.flop_per_second, read / self.bytes_per_second)


def measure_machine(bfloat16: bool) -> Machine:
    """torch's best rates on a 1 GiB sum and a product, in bfloat16 where the CPU has instructions for it."""
    native = "avx512bf16" in runnable_variants(torch.cpu.get_capabilities())
    dtype = torch.bfloat16 if bfloat16 and native else torch.float32
    vector, square = torch.ones(2**28), torch.rand(1024, 1024, dtype=dtype)
    return Machine(vector.nbytes / _shortest(vector.sum), 2 * 1024**3 / _shortest(lambda: square @ square.T))


def _shortest(job: Callable[[], object], seconds: float = 4) -> float:
    shortest, deadline = float("inf"), time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline:
        job()
        shortest = min(shortest, time.perf_counter() - start)
    return shortest
