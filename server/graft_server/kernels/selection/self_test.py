"""Runs every kernel of a back end beside the reference, before a model depends on it."""

from dataclasses import replace

import torch
from torch import Tensor

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import (
    Adapter,
    AdapterTensors,
    AttentionConfig,
    Kernels,
    LogitsFilter,
    LoraWeights,
    NormWeights,
    RoutingConfig,
    ScanConfig,
    Weight,
    opaque,
)
from graft_server.kernels.quantized import BITS, GROUP_UNIT, Quantized, QuantType
from graft_server.kernels.reference import ReferenceKernels

WIDTH, HEAD_SIZE, TOKENS, EXPERTS = 80, 20, 28, 3


def self_test(kernels: Kernels, dtype: torch.dtype) -> str | None:
    """Says which kernel first gives a wrong result, if any does."""
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    expected = _results(opaque(ReferenceKernels(kernels.device, dtype)))
    for name, result in _results(kernels).items():
        error = float((result - expected[name]).norm() / expected[name].norm())
        if not error < tolerance:
            return f"its {name} kernel differs from plain torch by {error:.1e}"
    return None


def _results(kernels: Kernels) -> dict[str, Tensor]:
    generator = torch.Generator().manual_seed(0)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    def matrix(outputs: int, inputs: int) -> Tensor:
        return random(outputs, inputs).div(inputs**0.5).bfloat16()

    def buffer(width: int) -> Tensor:
        return random(TOKENS, width).to(kernels.device)

    def quantized(kind: QuantType) -> Quantized:
        shape = (WIDTH, 3 * GROUP_UNIT * BITS[kind] // 8)
        codes = torch.randint(127, shape, generator=generator, dtype=torch.uint8)
        return Quantized(kind, codes, random(WIDTH, 3), codes[:, :3] % 16 if kind == "int4" else None, WIDTH)

    def experts(slices: int, first_module_id: int) -> list[Weight]:
        module_ids = range(first_module_id, first_module_id + EXPERTS)
        return [
            kernels.pack_weight([matrix(WIDTH, WIDTH) for _ in range(slices)], None, module_id)
            for module_id in module_ids
        ]

    lora = LoraWeights(matrix(5, WIDTH), matrix(WIDTH, 5), scale=2)
    adapter = kernels.upload_adapter(kernels.pack_adapter(AdapterTensors({1: [lora, None]})))
    batch: ForwardBatch[Adapter] = ForwardBatch()
    batch.add_row(range(20), 0, [[2, 0]], adapter)
    batch.add_row(range(7), 0, [[1]], state_slot=1)
    # A row of one token takes the decoding kernels.
    batch.add_row([7], 7, [[1]], state_slot=2)
    wide, square = experts(2, first_module_id=1), experts(1, first_module_id=1 + EXPERTS)
    x, qkv, norm = (
        buffer(WIDTH),
        buffer(2 * WIDTH),
        NormWeights(random(WIDTH), None, 1e-5, centered=False, module_id=0),
    )
    config = AttentionConfig((0, 1, 4), scale=0.2, sliding_window=18, soft_cap=5, sinks=(0, 1, -1, 2))
    out: dict[str, Tensor] = {}

    def result(name: str, width: int = WIDTH) -> Tensor:
        out[name] = buffer(width)
        return out[name]

    ops = [
        kernels.embed(square[0], result("embedding"), first=0, scale=2, module_id=0),
        kernels.norm(buffer(WIDTH), x, 0.5, norm, result("norm")),
        kernels.linear(x, wide[0], result("linear", 2 * WIDTH)),
        kernels.linear(x, kernels.pack_weight([quantized("fp8")], None, 0), result("FP8 linear")),
        kernels.linear(x, kernels.pack_weight([quantized("int4")], None, 0), result("4-bit linear")),
        kernels.activate(qkv, "silu", result("activation")),
        kernels.fused_moe(x, buffer(EXPERTS), RoutingConfig(2), wide, square, "silu", result("experts")),
    ]
    # Rounding to 8 bits leaves these as they are, whether or not a back end does it.
    whole = torch.randint(-127, 128, (TOKENS, WIDTH), generator=generator).float()
    whole[:, ::GROUP_UNIT] = 127
    for kind in ("q8", "q4"):
        integers = quantized(kind)
        integers = replace(integers, codes=integers.codes + 64, scales=integers.scales.half().float())
        weight = kernels.pack_weight([integers], None, 0)
        ops.append(kernels.linear(whole.to(kernels.device), weight, result(f"{kind} linear")))
    scan, gates = (
        ScanConfig((0, 1, 4), HEAD_SIZE, HEAD_SIZE, (-0.1, -1, -0.5, -0.01), (0, 1, -1, -2)),
        buffer(8),
    )
    dt, beta, state_size = gates[:, :4], gates[:, 4:], WIDTH * HEAD_SIZE
    ops += [
        kernels.causal_conv1d(
            x, random(3, WIDTH), random(WIDTH), "silu", buffer(2 * WIDTH), result("convolution")
        ),
        kernels.gated_delta_rule(qkv, dt, beta, scan, buffer(state_size), result("delta rule")),
        kernels.mamba2_scan(qkv, dt, (1, 0, 2, -1), scan, buffer(state_size), result("Mamba-2")),
    ]
    for name, cos_sin in (("FP8 attention", None), ("attention", buffer(HEAD_SIZE))):
        cache = kernels.new_cache(3, 2, HEAD_SIZE, fp8=cos_sin is None)
        ops += [
            kernels.rope_and_cache(qkv, cos_sin, cache),
            kernels.attention(qkv, cache, config, result(name)),
        ]
    kernels.sequence(ops)(kernels.prepare_batch(batch))
    kernels.linear(x, wide[0], result("decoding linear", 2 * WIDTH))(
        kernels.prepare_batch(ForwardBatch.one_token_each([adapter]))
    )

    logits = buffer(WIDTH)
    kernels.apply_token_bitmask(logits, {1: bytes([0b1010, 1])})
    kernels.filter_logits(logits, [LogitsFilter(0, 0.7, 20, 0.9, 0.01, 0.8)])
    return out | {"sampling": torch.tensor(kernels.sample(logits, [0.5, -1])())}
