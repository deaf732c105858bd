"""The device's limits, and how long work takes on it."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

# Dense, in 16 bits, from NVIDIA's data sheets. For other cards, torch's rate on a large matmul stands in.
NOMINAL_FLOP_PER_SECOND = {"NVIDIA H100 80GB HBM3": 989e12, "NVIDIA H200": 989e12}


def seconds(job: Callable[[], object], device: torch.device, as_graph: bool = True) -> float:
    """The median of many runs, with the L2 cache cleared between them."""
    start = time.perf_counter()
    job()
    if device.type != "cuda":
        return time.perf_counter() - start
    from triton.testing import do_bench

    if as_graph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            job()
        job = graph.replay
    return float(do_bench(job, warmup=10, rep=30, return_mode="median")) / 1e3


@dataclass(frozen=True)
class Card:
    device: torch.device
    dtype: torch.dtype
    bytes_per_second: float
    flop_per_second: float

    def share(self, elapsed: float, moved_bytes: float, flop: float) -> str:
        """Of whichever limit the job comes nearer to."""
        memory, arithmetic = moved_bytes / self.bytes_per_second, flop / self.flop_per_second
        limit = "bandwidth" if memory > arithmetic else "arithmetic"
        return f"{max(memory, arithmetic) / elapsed:.0%} of {limit}"


def measure_card(device: torch.device, dtype: torch.dtype) -> Card:
    """Bandwidth is the card's nominal one."""
    side = 8192 if device.type == "cuda" else 64
    square = torch.randn(side, side, dtype=dtype, device=device)
    flop_per_second = 2 * side**3 / seconds(lambda: square @ square.T, device)
    if device.type != "cuda":
        return Card(device, dtype, square.nbytes / seconds(square.sum, device), flop_per_second)
    gpu = torch.cuda.get_device_properties(device)
    flop_per_second = NOMINAL_FLOP_PER_SECOND.get(gpu.name, flop_per_second)
    # The clock is in kHz, and memory moves on both of its edges.
    return Card(device, dtype, 2e3 * gpu.memory_clock_rate * gpu.memory_bus_width / 8, flop_per_second)
