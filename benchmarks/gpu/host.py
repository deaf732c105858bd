"""The Python that a decode step takes, from the runner's first line to its results.

Without a GPU, no kernel is launched and the graph's replay does nothing, so the figure leaves out what
CUDA's calls take. With one, the model is tiny, and the device is idle whenever the clock starts.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack
from statistics import median
from unittest.mock import patch

import torch
from triton.runtime.jit import KernelInterface

from benchmarks.gpu.card import Card
from benchmarks.gpu.models import TINY, model_config
from benchmarks.gpu.steps import Steps
from graft_server.kernels.selection.triton_setup import TritonSetup
from graft_server.kernels.triton import sampler
from graft_server.kernels.triton.graphs import CudaGraphRunner
from graft_server.sampling.params import SamplingParams

ROWS, CONTEXT = 128, 8192
SAMPLING = SamplingParams(do_sample=True, temperature=0.7, top_p=0.9)


def host_times(card: Card, setup: TritonSetup, steps: int) -> Iterator[tuple[str, float]]:
    """The median seconds of a step."""
    with ExitStack() as patches:
        if card.device.type != "cuda":
            patches.enter_context(
                patch.object(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
            )
            patches.enter_context(patch.object(CudaGraphRunner, "_replay", lambda *_: None))
            patches.enter_context(patch.object(sampler, "download", lambda samples: samples.zero_().tolist))
        model = Steps(card, setup.kernels(), model_config("mistral", **TINY), ROWS, CONTEXT, steps)
        for name, adapters, params, reorder in (
            ("greedy", 0, SamplingParams(), False),
            ("greedy, 32 adapters", 32, SamplingParams(), False),
            ("greedy, 32 adapters, another batch each step", 32, SamplingParams(), True),
            ("top-p, 32 adapters", 32, SAMPLING, False),
        ):
            times = []
            for index, step in enumerate(model.decode_steps(ROWS, adapters, params)):
                step.rows = step.rows[:: -1 if reorder and index % 2 else 1]
                if card.device.type == "cuda":
                    torch.cuda.synchronize()
                start = time.perf_counter()
                # It reads the results of the step before, too.
                model.runner.start(step)
                times.append(time.perf_counter() - start)
            yield name, median(times)
