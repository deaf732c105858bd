"""Runs every kernel of a back end beside the reference, before a model depends on it."""

import torch
from torch import Tensor

from graft_server.kernels.interface import AdapterTensors, Heads, Kernels, Narrowing, Norm, Row, Update
from graft_server.kernels.reference import ReferenceKernels

WIDTH, HEAD_SIZE, TOKENS, EXPERTS = 80, 20, 27, 3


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

    update = Update(matrix(5, WIDTH), matrix(WIDTH, 5), scale=2)
    adapter = kernels.upload_adapter(kernels.pack_adapter(AdapterTensors({1: [update, None]})))
    batch = kernels.new_batch([Row(list(range(20)), 0, [2, 0], adapter), Row(list(range(7)), 0, [1], None)])
    wide = [
        kernels.pack_weight([matrix(WIDTH, WIDTH), matrix(WIDTH, WIDTH)], None, 1) for _ in range(EXPERTS)
    ]
    square = [kernels.pack_weight([matrix(WIDTH, WIDTH)], None, 2) for _ in range(EXPERTS)]
    cache = kernels.new_cache(3, 2, HEAD_SIZE)
    x, qkv, norm = buffer(WIDTH), buffer(2 * WIDTH), Norm(random(WIDTH), None, 1e-5, centered=False, site=0)

    out = {name: buffer(WIDTH) for name in ("embedding", "norm", "activation", "attention", "experts")}
    out["linear"] = buffer(2 * WIDTH)
    ops = [
        kernels.embed(square[0], out["embedding"], first=0, scale=2, site=0),
        kernels.norm(buffer(WIDTH), x, 0.5, norm, out["norm"]),
        kernels.linear(x, wide[0], out["linear"]),
        kernels.activate(qkv, "silu", out["activation"]),
        kernels.rotate_and_cache(qkv, buffer(HEAD_SIZE), cache),
        kernels.attention(qkv, cache, Heads((0, 1, 4), scale=0.2, window=18), out["attention"]),
        kernels.experts(x, buffer(EXPERTS), 2, wide, square, "silu", out["experts"]),
    ]
    kernels.sequence(ops)(batch)

    logits = buffer(WIDTH)
    kernels.narrow(logits, [Narrowing(0, 0.7, 20, 0.9, 0.01)])
    return out | {"sampling": torch.tensor(kernels.pick(logits, [0.5, -1])())}
