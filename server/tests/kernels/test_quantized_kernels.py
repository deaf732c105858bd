"""The packed layouts and the FP8 cache, on every CPU variant against the reference."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from graft_server.kernels.cpu.backend import CpuKernels
from graft_server.kernels.interface import AttentionConfig
from graft_server.kernels.quantized import BITS, CODE_VALUES, INTEGER_KINDS, SYMMETRIC_KINDS, ZERO_TYPES
from graft_server.kernels.reference import ReferenceKernels
from graft_server.weights.quantization.integer import IntegerRounding
from graft_server.weights.quantization.unpacked import UnpackedMatrix
from harness.batches import Row, prepare
from harness.driver import CPU_KERNELS

pytestmark = pytest.mark.parametrize("name", CPU_KERNELS)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", [kind for kind in BITS if kind not in INTEGER_KINDS])
@settings(max_examples=12, deadline=None, derandomize=True, database=None)
@given(
    st.integers(1, 150),
    st.integers(2, 300),
    st.sampled_from([16, 32, 128, 300]),
    st.integers(1, 20),
    st.booleans(),
)
# Groups that span several of a widened panel's pieces, and pieces of many groups.
@example(70, 2400, 1200, 200, False)
@example(70, 1200, 96, 13, False)
def test_any_cut_of_a_matrix_multiplies_as_its_values_do_in_any_batch(
    name, kind, dtype, outputs, inputs, size, rows, shuffled
):
    torch.manual_seed(0)
    groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // size
    usable = CODE_VALUES[kind].isfinite().nonzero().flatten()
    codes = usable[torch.randint(len(usable), (outputs, inputs))]
    scales = torch.randn(outputs, int(groups.max()) + 1) / CODE_VALUES[kind][usable].max()
    zeros = (torch.rand(scales.shape) * len(usable)).to(ZERO_TYPES.get(kind, torch.uint8)) * (
        kind in ZERO_TYPES
    )
    unpacked = UnpackedMatrix(
        kind, codes.to(torch.uint8), scales, zeros if kind in ZERO_TYPES else None, groups
    )
    columns = slice(inputs // 3, None)
    share, values = (
        unpacked.shard(slice(None), columns),
        (CODE_VALUES[kind][codes] - zeros[:, groups]) * scales[:, groups],
    )
    assert torch.equal(share.dequantize(), values[:, columns])

    kernels = CpuKernels(name.removeprefix("cpu-"), dtype, threads=2)
    # Some processors round the inputs of a bfloat16 model.
    x, bias = (torch.randn(rows, share.inputs) / inputs**0.5).to(dtype).float(), torch.randn(2 * outputs)
    weight = kernels.pack_weight([torch.zeros(outputs, share.inputs), share], bias, 0)

    def product(x):
        out = torch.empty(len(x), 2 * outputs)
        kernels.linear(x, weight, out)(prepare(kernels, [Row([0] * len(x), 0, [], None)]))
        return out

    # NF4's values are held in 16 bits, which on those processors are a bfloat16.
    tolerance = (2e-5 if dtype == torch.float32 else 3e-4) * (30 if kind == "nf4" else 1)
    together, expected = product(x), torch.nn.functional.pad(x @ share.dequantize().T, (outputs, 0)) + bias
    torch.testing.assert_close(together, expected, atol=tolerance, rtol=0)
    assert torch.equal(together[-1:], product(x[-1:])) and torch.equal(together[:5], product(x[:5]))


@pytest.mark.parametrize("kind", SYMMETRIC_KINDS)
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 150), st.integers(2, 300), st.integers(1, 15), st.booleans(), st.booleans())
def test_integer_products_are_exact_for_any_cut_and_any_batch(
    name, kind, outputs, inputs, rows, cut, extreme
):
    torch.manual_seed(0)
    matrix, x = torch.randn(outputs, inputs), torch.randn(rows, inputs)
    if extreme:
        # Every product is the largest, and of one sign, so a sum that saturated or wrapped would show.
        matrix, x = matrix[:, :1].sign().expand(-1, inputs), x[:, :1].sign().repeat(1, inputs)
    columns = slice(inputs // 3 * cut, None)
    share, x = IntegerRounding(kind).shard(matrix, slice(None), columns), x[:, columns].contiguous()

    def product(kernels, x):
        out = torch.empty(len(x), 2 * outputs)
        weight = kernels.pack_weight([share, share], torch.arange(2.0 * outputs), 0)
        kernels.linear(x, weight, out)(prepare(kernels, [Row([0] * len(x), 0, [], None)]))
        return out

    kernels = CpuKernels(name.removeprefix("cpu-"), torch.bfloat16, threads=2)
    together = product(kernels, x)
    torch.testing.assert_close(
        together, product(ReferenceKernels(x.device, torch.float32), x), atol=1e-4, rtol=1e-5
    )
    assert torch.equal(together[-1:], product(kernels, x[-1:]))
    x[0, -1] = torch.inf
    spoiled = product(kernels, x)
    assert spoiled[0].isnan().all() and torch.equal(spoiled[1:], together[1:])


def test_the_fp8_cache_rounds_as_torch_does_and_saturates(name):
    exact = CODE_VALUES["fp8"][:127]
    sizes = torch.cat([exact, (exact[1:] + exact[:-1]) / 2, torch.logspace(-4, 4, 247)])
    values = torch.stack([sizes, -sizes]).view(-1, 20)
    # A token that sees only itself gets its own value back.
    qkv = torch.cat([torch.zeros(len(values), 40), values], dim=1)
    for kernels in (
        CpuKernels(name.removeprefix("cpu-"), torch.float32, 1),
        ReferenceKernels(qkv.device, torch.float32),
    ):
        cache, out = kernels.new_cache(4, 1, 20, fp8=True), torch.empty_like(values)
        ops = [
            kernels.rope_and_cache(qkv, None, cache),
            kernels.attention(qkv, cache, AttentionConfig((0, 1), 1, sliding_window=1), out),
        ]
        kernels.sequence(ops)(prepare(kernels, [Row([0] * len(values), 0, [3, 1, 0, 2], None)]))
        assert torch.equal(out, values.clamp(-448, 448).to(torch.float8_e4m3fn).float())


def test_an_fp8_cache_with_scales_holds_what_would_saturate_or_vanish_without(name):
    torch.manual_seed(0)
    # Two heads, whose queries make up for the size of their keys.
    scales = torch.tensor([[30, 1e-4], [1e-4, 50]])
    sizes = torch.cat([1e-4 / scales[0], scales[0], scales[1]]).repeat_interleave(20) * 100
    qkv = torch.randn(40, 120) * sizes
    queries, keys, values = qkv.view(40, 3, 2, 20).permute(1, 2, 0, 3)
    keys, values = (
        (each / scale[:, None, None]).to(torch.float8_e4m3fn).float() * scale[:, None, None]
        for each, scale in zip((keys, values), scales, strict=True)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(
        queries, keys, values, is_causal=True, scale=0.2
    )
    for kernels in (
        CpuKernels(name.removeprefix("cpu-"), torch.float32, 1),
        ReferenceKernels(qkv.device, torch.float32),
    ):
        cache, out = (
            kernels.view_cache(kernels.new_cache(3, 2, 20, fp8=True), 0, scales),
            torch.empty(40, 40),
        )
        ops = [
            kernels.rope_and_cache(qkv, None, cache),
            kernels.attention(qkv, cache, AttentionConfig((0, 1, 2), 0.2), out),
        ]
        kernels.sequence(ops)(prepare(kernels, [Row([0] * 40, 0, [2, 0, 1], None)]))
        errors = (out.view(40, 2, 20).transpose(0, 1) - expected) / scales[1, :, None, None]
        assert errors.abs().max() < 1e-3
