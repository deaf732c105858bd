"""Runs every kernel of a back end beside the reference, before a model depends on it."""

import torch
from torch import Tensor

from graft_server.kernels.interface import (
    AdapterTensors,
    Heads,
    Kernels,
    Narrowing,
    Norm,
    Row,
    Update,
    Weight,
)
from graft_server.kernels.quantized import BITS, GROUP_UNIT, Kind, Quantized
from graft_server.kernels.reference import ReferenceKernels

WIDTH, HEAD_SIZE, TOKENS, EXPERTS = 80, 20, 28, 3


def find_disagreement(kernels: Kernels, dtype: torch.dtype) -> str | None:
    """Says which kernel first gives a wrong result, if any does."""
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    expected = _results(ReferenceKernels(kernels.device, dtype))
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

    def coded(kind: Kind) -> Quantized:
        shape = (WIDTH, 3 * GROUP_UNIT * BITS[kind] // 8)
        codes = torch.randint(127, shape, generator=generator, dtype=torch.uint8)
        return Quantized(kind, codes, random(WIDTH, 3), codes[:, :3] % 16 if kind == "int4" else None, WIDTH)

    def experts(slices: int, first_site: int) -> list[Weight]:
        sites = range(first_site, first_site + EXPERTS)
        return [
            kernels.pack_weight([matrix(WIDTH, WIDTH) for _ in range(slices)], None, site) for site in sites
        ]

    update = Update(matrix(5, WIDTH), matrix(WIDTH, 5), scale=2)
    adapter = kernels.upload_adapter(kernels.pack_adapter(AdapterTensors({1: [update, None]})))
    # A row of one token takes the decoding kernels.
    rows = [
        Row(list(range(20)), 0, [2, 0], adapter),
        Row(list(range(7)), 0, [1], None),
        Row([7], 7, [1], None),
    ]
    wide, square = experts(2, first_site=1), experts(1, first_site=1 + EXPERTS)
    x, qkv, norm = buffer(WIDTH), buffer(2 * WIDTH), Norm(random(WIDTH), None, 1e-5, centered=False, site=0)
    heads = Heads((0, 1, 4), scale=0.2, window=18, soft_cap=5)
    out: dict[str, Tensor] = {}

    def result(name: str, width: int = WIDTH) -> Tensor:
        out[name] = buffer(width)
        return out[name]

    ops = [
        kernels.embed(square[0], result("embedding"), first=0, scale=2, site=0),
        kernels.norm(buffer(WIDTH), x, 0.5, norm, result("norm")),
        kernels.linear(x, wide[0], result("linear", 2 * WIDTH)),
        kernels.linear(x, kernels.pack_weight([coded("fp8")], None, 0), result("FP8 linear")),
        kernels.linear(x, kernels.pack_weight([coded("int4")], None, 0), result("4-bit linear")),
        kernels.activate(qkv, "silu", result("activation")),
        kernels.experts(x, buffer(EXPERTS), 2, wide, square, "silu", result("experts")),
    ]
    for name, angles in (("FP8 attention", None), ("attention", buffer(HEAD_SIZE))):
        cache = kernels.new_cache(3, 2, HEAD_SIZE, fp8=angles is None)
        ops += [
            kernels.rotate_and_cache(qkv, angles, cache),
            kernels.attention(qkv, cache, heads, result(name)),
        ]
    kernels.sequence(ops)(kernels.new_batch(rows))
    kernels.linear(x, wide[0], result("decoding linear", 2 * WIDTH))(
        kernels.new_batch([Row([0], 0, [], adapter)])
    )

    logits = buffer(WIDTH)
    kernels.keep_allowed(logits, {1: bytes([0b1010, 1])})
    kernels.narrow(logits, [Narrowing(0, 0.7, 20, 0.9, 0.01, 0.8)])
    return out | {"sampling": torch.tensor(kernels.pick(logits, [0.5, -1])())}
