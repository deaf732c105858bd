"""Compiles the Triton kernels for GPUs that are not here, and checks their shared memory.

The back end runs on torch's `meta` device over every kind of job that changes its choice of kernel.
A configuration is a kernel with its constants, its pointers' types and its launch options.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from typing import get_args

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import (
    Activation,
    AdapterTensors,
    AttentionConfig,
    ClampedSwiglu,
    LogitsFilter,
    LoraWeights,
    NormWeights,
    RoutingConfig,
    ScanConfig,
)
from graft_server.kernels.quantized import BITS, INTEGER_KINDS, ZERO_TYPES, Quantized
from graft_server.kernels.triton.backend import TritonKernels
from graft_server.kernels.triton.tiles import MAX_HEAD_SIZE, Tiles

# KiB for one block, from the table of compute capabilities in NVIDIA's CUDA programming guide.
SHARED_MEMORY = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
META = torch.device("meta")
WIDTH = 1024


class AbsentGpu:
    """As much of Triton's driver as compiling asks for."""

    def __init__(self, capability):
        self.get_current_device = lambda: capability
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)


def buffer(width, dtype=torch.float32, rows=512):
    return torch.empty(rows, width, dtype=dtype, device=META)


def weight(kernels, kind="dense", ordered=False, module_id=1, slices=1):
    if kind == "dense":
        return kernels.pack_weight([buffer(WIDTH, rows=WIDTH)] * slices, None, module_id)
    zeros = buffer(8, ZERO_TYPES[kind], WIDTH) if kind in ZERO_TYPES else None
    order = torch.arange(WIDTH, dtype=torch.int32) if ordered else None
    codes = buffer(WIDTH * BITS[kind] // 8, torch.uint8, WIDTH)
    return kernels.pack_weight(
        [Quantized(kind, codes, buffer(8, rows=WIDTH), zeros, WIDTH, order)] * slices, None, module_id
    )


def run_every_job(kernels, kinds):
    lora = LoraWeights(torch.zeros(1, WIDTH), torch.zeros(WIDTH, 1), 1)
    adapter = kernels.upload_adapter(kernels.pack_adapter(AdapterTensors({1: [lora]})))
    x, out = buffer(WIDTH), buffer(WIDTH)
    ops = [kernels.embed(weight(kernels), out, first=0, scale=1, module_id=1)]
    ops += [kernels.activate(x, activation, out) for activation in get_args(Activation)]
    for width in (2**power for power in range(8, 15)):
        ops.append(
            kernels.norm(
                buffer(width), None, 1, NormWeights(torch.ones(width), None, 1, False, 0), buffer(width)
            )
        )
    for size, fp8 in product((64, 128, 256), (False, True)):
        cache, qkv = kernels.new_cache(1, 1, size, fp8), buffer(6 * size)
        ops.append(kernels.rope_and_cache(qkv, buffer(size), cache))
        ops.append(kernels.attention(qkv, cache, AttentionConfig((0, 4), 1), buffer(4 * size)))
    for size in (512, MAX_HEAD_SIZE) if kernels._tiles.dtype.itemsize == 2 else ():
        cache, qkv = kernels.new_cache(1, 1, size), buffer(6 * size)
        ops.append(kernels.rope_and_cache(qkv, buffer(64), cache))
        ops.append(kernels.attention(qkv, cache, AttentionConfig((0, 4), 1), buffer(4 * size)))
    scan, qkv, gates, state = (
        ScanConfig((0, 8), 128, 128, (-1,) * 8, (0,) * 8),
        buffer(1280),
        buffer(8),
        buffer(1),
    )
    ops += [
        kernels.causal_conv1d(x, torch.zeros(4, WIDTH), torch.zeros(WIDTH), "silu", state, out),
        kernels.gated_delta_rule(qkv, gates, gates, scan, state, out),
        kernels.mamba2_scan(qkv, gates, [1] * 8, scan, state, out),
        kernels.fused_moe(
            x,
            buffer(1),
            RoutingConfig(1),
            [weight(kernels, slices=2)],
            [weight(kernels)],
            ClampedSwiglu(1, 1),
            out,
        ),
    ]
    for kind in ("dense", *kinds):
        experts = [weight(kernels, kind, slices=2)], [weight(kernels, kind)]
        ops.append(kernels.fused_moe(x, buffer(1), RoutingConfig(1), *experts, "silu", out))
    ops.append(kernels.linear(x, weight(kernels, "int4", ordered=True), out))
    for length in (1, 64, 512):
        batch = ForwardBatch()
        batch.add_row([0] * length, 0, [[0] * 32], adapter)
        kernels.sequence(ops)(kernels.prepare_batch(batch))
    kernels.apply_token_bitmask(x, {0: b"1"})
    kernels.filter_logits(x, [LogitsFilter(0, 1, 1, 1, 0)])
    kernels.sample(x, [0])


def configurations(capability, kinds):
    """By name, the first launch of each."""
    launches = {}

    def note(kernel, *arguments, grid, warmup, **options):
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | options
        constants = {each.name for each in kernel.params if each.is_constexpr} | options.keys()
        parts = [
            str(value) if name in constants else str(getattr(value, "dtype", ""))
            for name, value in given.items()
        ]
        name = f"{kernel.__name__}({' '.join(filter(None, parts))})".replace("torch.", "")
        launches.setdefault(name, (kernel, arguments, options))

    launch, JITFunction.run = JITFunction.run, note
    for dtype in DTYPES:
        run_every_job(TritonKernels(META, Tiles(dtype, SHARED_MEMORY[capability] * 1024)), kinds)
    JITFunction.run = launch
    return launches


def compile_for(capability, turn, turns):
    """Takes every `turns`th configuration, and the first of each kernel. Returns the faults."""
    triton.runtime.driver.set_active(AbsentGpu(capability))
    faults, seen, compiled, most = [], set(), 0, 0
    # These two run only lines that int4 and hqq3 run too, so a short run leaves them out.
    kinds = [
        kind for kind in BITS if kind not in INTEGER_KINDS and (turns == 1 or kind not in ("hqq4", "hqq2"))
    ]
    launches = configurations(capability, kinds)
    for index, (name, (kernel, arguments, options)) in enumerate(launches.items()):
        if kernel in seen and index % turns != turn % turns:
            continue
        seen.add(kernel)
        shared = kernel.run(*arguments, grid=(1,), warmup=True, **options).metadata.shared
        compiled, most = compiled + 1, max(most, shared)
        if shared > SHARED_MEMORY[capability] * 1024:
            faults.append(f"{name} needs {shared // 1024} KiB of shared memory on sm_{capability}")
    print(
        f"sm_{capability}: {compiled} of {len(launches)} configurations, at most {most // 1024} KiB",
        flush=True,
    )
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--turns", type=int, default=1, help="let the targets share the configurations in turns"
    )
    turns, targets = parser.parse_args().turns, list(SHARED_MEMORY)
    with ProcessPoolExecutor(min(len(targets), os.cpu_count()), get_context("fork")) as pool:
        found = pool.map(compile_for, targets, range(len(targets)), [turns] * len(targets))
        sys.exit("\n".join(fault for faults in found for fault in faults) or None)
