"""Compiles the Triton kernels for GPUs that are not here, and checks their shared memory.

The back end runs on torch's `meta` device over every kind of job that changes its choice of kernel.
A configuration is a kernel with its constants, its pointers' types and its launch options.
"""

import argparse
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from itertools import product
from multiprocessing import get_context
from typing import get_args
from unittest.mock import patch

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
from graft_server.kernels.selection.candidates import DeviceTraits
from graft_server.kernels.selection.triton_setup import untested_setup
from graft_server.kernels.triton.ops.routing import Routing
from graft_server.kernels.triton.tiles import MAX_HEAD_SIZE

# KiB for one block, from the table of compute capabilities in NVIDIA's CUDA programming guide.
SHARED_MEMORY = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
WITH_EVERY_KERNEL = (89, 90, 100, 120)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
META = torch.device("meta")
WIDTH = 1024
# A short run takes one configuration in this many.
SPACING = 12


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
    groups = 1 if kind == "fp8" else 8
    zeros = buffer(groups, ZERO_TYPES[kind], WIDTH) if kind in ZERO_TYPES else None
    order = torch.arange(WIDTH, dtype=torch.int32) if ordered else None
    codes = buffer(WIDTH * BITS[kind] // 8, torch.uint8, WIDTH)
    return kernels.pack_weight(
        [Quantized(kind, codes, buffer(groups, rows=WIDTH), zeros, WIDTH, order)] * slices, None, module_id
    )


def run_every_job(kernels, kinds):
    lora = LoraWeights(torch.zeros(1, WIDTH), torch.zeros(WIDTH, 1), 1)
    adapter = kernels.upload_adapter(kernels.pack_adapter(AdapterTensors({1: [lora]})))
    x, out = (buffer(WIDTH, dtype) for dtype in kernels.activation_dtypes)
    ops = [kernels.embed(weight(kernels), out, first=0, scale=1, module_id=1)]
    ops += [kernels.activate(out, activation, x) for activation in get_args(Activation)]
    for width in (2**power for power in range(8, 15)):
        weights = NormWeights(torch.ones(width), None, 1, False, 0)
        ops.append(kernels.norm(buffer(width), buffer(width, out.dtype), 1, weights, buffer(width, x.dtype)))
    for size, fp8 in product((64, 128, 256), (False, True)):
        cache, qkv = kernels.new_cache(1, 1, size, fp8), buffer(6 * size)
        ops.append(kernels.rope_and_cache(qkv, buffer(size), cache))
        ops.append(kernels.attention(qkv, cache, AttentionConfig((0, 4), 1), buffer(4 * size, x.dtype)))
    ops.append(
        kernels.attention(qkv, cache, AttentionConfig((0, 4), 1, soft_cap=9), buffer(4 * size, x.dtype))
    )
    for size in (512, MAX_HEAD_SIZE) if kernels._tiles.max_head_size == MAX_HEAD_SIZE else ():
        cache, qkv = kernels.new_cache(1, 1, size), buffer(6 * size)
        ops.append(kernels.rope_and_cache(qkv, buffer(64), cache))
        ops.append(kernels.attention(qkv, cache, AttentionConfig((0, 4), 1), buffer(4 * size, x.dtype)))
    scan, qkv, gates, state = (
        ScanConfig((0, 8), 128, 128, (-1,) * 8, (0,) * 8),
        buffer(1280),
        buffer(8),
        buffer(1),
    )
    ops += [
        kernels.causal_conv1d(
            buffer(WIDTH), torch.zeros(4, WIDTH), torch.zeros(WIDTH), "silu", state, buffer(WIDTH)
        ),
        kernels.gated_delta_rule(qkv, gates, gates, scan, state, buffer(WIDTH)),
        kernels.mamba2_scan(qkv, gates, [1] * 8, scan, state, buffer(WIDTH)),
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
        ops.append(kernels.linear(x, weight(kernels, kind), out))
    ops.append(kernels.linear(x, weight(kernels, "int4", ordered=True), out))
    for length in (1, 64, 512):
        batch = ForwardBatch()
        batch.add_row([0] * length, 0, [[0] * 32], adapter)
        kernels.sequence(ops)(kernels.prepare_batch(batch))
    logits = buffer(WIDTH)
    kernels.apply_token_bitmask(logits, {0: b"1"})
    kernels.filter_logits(logits, [LogitsFilter(0, 1, 1, 1, 0)])
    kernels.sample(logits, [0])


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

    traits = DeviceTraits(divmod(capability, 10), SHARED_MEMORY[capability] * 1024, multiprocessors=40)
    with (
        patch.object(JITFunction, "run", note),
        # A T4's loop over experts reads their counts, which are not there, and only launches what others do.
        patch.object(Routing, "members_on_host", lambda _: []),
        # On `meta`, torch checks the operands of this form only.
        patch.object(torch, "_scaled_mm", lambda *operands, **_: torch.ops.aten._scaled_mm(*operands)),
    ):
        for dtype in DTYPES[traits.lacks_bfloat16 :]:
            run_every_job(untested_setup(META, traits, dtype).kernels(), kinds)
    return launches


def sample(launches, capability):
    """One target's share of a short run. Between them, the targets compile every kernel."""
    firsts, turn = {}, list(SHARED_MEMORY).index(capability)
    for name, (kernel, _, _) in launches.items():
        firsts.setdefault(kernel, name)
    # Those with tiles differ most from one target to the next, so each of them goes to several.
    tiled = [name for name in firsts.values() if "num_stages" in launches[name][2]]
    names = tiled[turn % 2 :: 2] + list(launches)[turn * SPACING :: len(SHARED_MEMORY) * SPACING]
    if capability in WITH_EVERY_KERNEL:
        names += list(firsts.values())[WITH_EVERY_KERNEL.index(capability) :: len(WITH_EVERY_KERNEL)]
    return {name: launches[name] for name in names}


def compile_for(capability, is_short):
    """Returns the faults."""
    triton.runtime.driver.set_active(AbsentGpu(capability))
    launches = configurations(capability, [kind for kind in BITS if kind not in INTEGER_KINDS])
    chosen = sample(launches, capability) if is_short else launches
    faults, most = [], 0
    for name, (kernel, arguments, options) in chosen.items():
        binary = kernel.run(*arguments, grid=(1,), warmup=True, **options)
        shared = binary.metadata.shared
        if name.startswith(("_shrink", "_expand")) and "ld.global.b16" in binary.asm["ptx"]:
            faults.append(f"{name} loads two bytes at a time on sm_{capability}")
        most = max(most, shared)
        if shared > SHARED_MEMORY[capability] * 1024:
            faults.append(f"{name} needs {shared // 1024} KiB of shared memory on sm_{capability}")
    print(
        f"sm_{capability}: {len(chosen)} of {len(launches)} configurations, at most {most // 1024} KiB",
        flush=True,
    )
    return faults


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="let the targets share a sample")
    parser.add_argument("--targets", type=int, nargs="+", choices=SHARED_MEMORY, default=list(SHARED_MEMORY))
    options = parser.parse_args()
    with ProcessPoolExecutor(min(len(options.targets), os.cpu_count()), get_context("fork")) as pool:
        found = pool.map(partial(compile_for, is_short=options.short), options.targets)
        sys.exit("\n".join(fault for faults in found for fault in faults) or None)
