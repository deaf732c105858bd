"""Each Triton kernel against the reference, on ragged and boundary shapes."""

from dataclasses import replace
from itertools import cycle, product

import pytest
import torch

from graft_server.kernels.interface import (
    AdapterTensors,
    AttentionConfig,
    LogitsFilter,
    LoraWeights,
    NormWeights,
    RoutingConfig,
    TokenRows,
)
from graft_server.kernels.quantized import BITS, ZERO_TYPES, Quantized
from graft_server.kernels.reference import ReferenceKernels
from graft_server.kernels.triton import linear
from graft_server.kernels.triton.ops import lora, matmul
from harness.batches import Row, prepare
from harness.gpu import ALL_CASES, DEVICE, DTYPES, MOE_KERNELS, ON_GPU, triton_kernels, triton_setup
from harness.recurrent import assert_recurrent_kernels_agree

pytestmark = pytest.mark.usefixtures("guarded_memory")
# As on a T4, where Triton has no tensor cores.
T4 = {"tensor_cores": False}
# With enough of them to fill, a matmul splits its inputs.
SPLIT = {"multiprocessors": 132}
TOLERANCES = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 4e-2}


def in_turn(names, *cases):
    """Each case in every type, or in a short run with the types taking turns."""
    pairs = product(DTYPES, cases) if ALL_CASES else zip(cycle(DTYPES), cases)
    return pytest.mark.parametrize(
        ["dtype", *names.split()], [(dtype, *case) for dtype, case in pairs], ids=str
    )


def assert_same(dtype, compute, moe_kernel="grouped", **options):
    """`compute(kernels, put)` gets the same random numbers for both back ends; `put` moves to the device."""
    results = []
    ours = triton_kernels(dtype, moe_kernel, **options)
    for kernels in (ours, ReferenceKernels(torch.device("cpu"), torch.float32)):
        torch.manual_seed(0)
        results.append(compute(kernels, lambda tensor, device=kernels.device: tensor.to(device)))
    tolerance = TOLERANCES[dtype]
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance, check_device=False, equal_nan=True)


def exact(*shape):
    """Numbers that every type holds exactly, so that rounding cannot hide a fault."""
    return torch.randint(-31, 32, shape) / 128


def quantized(kind, outputs, inputs, group, ordered=False):
    if kind == "dense":
        return exact(outputs, inputs)
    groups = -(-inputs // group) + ordered * int(torch.randint(2, ()))
    codes = torch.randint(256, (outputs, groups * group * BITS[kind] // 8), dtype=torch.uint8)
    # Not NaN.
    codes = codes & 0xFE if kind == "fp8" else codes
    zeros = (
        (torch.rand(outputs, groups) * 2 ** BITS[kind]).to(ZERO_TYPES[kind]) if kind in ZERO_TYPES else None
    )
    scales = torch.rand(outputs, groups) / {
        "int4": 32,
        "hqq4": 32,
        "hqq3": 16,
        "hqq2": 8,
        "int8": 512,
        "fp8": 512,
    }.get(kind, 4)
    return Quantized(
        kind, codes, scales, zeros, inputs, torch.randperm(groups * group).int() if ordered else None
    )


def install(kernels, *tensors):
    return kernels.upload_adapter(kernels.pack_adapter(AdapterTensors(*tensors)))


def mixed_batch(kernels, lengths, adapters):
    choices = cycle([*(install(kernels, each) for each in adapters), None])
    return prepare(kernels, [Row([0] * n, 0, [], each) for n, each in zip(lengths, choices, strict=False)])


@in_turn(
    "inputs widths lengths rank options",
    (1, [1], [1], 1, {"disabled": ["cublas"]}),
    (257, [33, 256, 1], [1, 1, 1, 1, 1], 16, {}),
    (2100, [31], [16], 17, {"disabled": ["cublas"], **SPLIT}),
    (64, [257, 40], [17, 2, 1, 3, 16], 70, {}),
    (129, [5, 6, 7], [3, 2], 0, {}),
    (40, [130], [70, 1, 2], 3, {"disabled": ["cublas"]}),
)
def test_linear(dtype, inputs, widths, lengths, rank, options):
    def compute(kernels, put):
        weight = kernels.pack_weight(
            [exact(width, inputs) for width in widths], exact(sum(widths)), module_id=3
        )
        plain = [LoraWeights(exact(rank, inputs), exact(width, rank), 1.5) for width in widths]
        gained = LoraWeights(exact(3, inputs), exact(widths[-1], 3), -2, exact(widths[-1]), exact(widths[-1]))
        adapters = [{3: plain}, {3: [*[None] * (len(widths) - 1), gained]}, {1: plain}]
        # The spare row must stay as it is.
        out = put(torch.full((sum(lengths) + 1, sum(widths)), 7.0))
        kernels.linear(put(exact(len(out), inputs)), weight, out)(mixed_batch(kernels, lengths, adapters))
        return out

    assert_same(dtype, compute, **options)


def test_a_rank_beyond_the_scratch_memory_takes_several_rounds(monkeypatch):
    monkeypatch.setattr(lora, "MAX_SCRATCH_BYTES", 1)

    def compute(kernels, put):
        adapters = [
            {1: [LoraWeights(exact(rank, 20), exact(9, rank), 2, exact(9) + 2, exact(9))]}
            for rank in (40, 16, 0)
        ]
        out, weight = put(torch.zeros(4, 9)), kernels.pack_weight([exact(9, 20)], None, 1)
        kernels.linear(put(exact(4, 20)), weight, out)(mixed_batch(kernels, [1] * 4, adapters))
        return out

    assert_same(torch.float32, compute)


@in_turn(
    "kinds inputs group ordered tokens options",
    (["int4", "int4"], 300, 32, False, 3, SPLIT),
    (["int4", "int8"], 200, 96, True, 17, {}),
    (["int8"], 33, 64, False, 129, {}),
    (["fp8", "dense", "fp8"], 260, 288, False, 16, {}),
    (["nf4"], 128, 64, False, 65, {}),
    (["hqq4", "hqq3", "hqq2"], 150, 64, False, 5, {}),
    (["fp4"], 95, 32, True, 1, {}),
    (["int4"], 256, 128, False, 2, T4),
    (["int4", "nf4", "hqq3"], 200, 64, False, 3, {"disabled": ["quantized_matmul"]}),
    (["int4", "fp8"], 100, 32, True, 2, {"disabled": ["quantized_matmul", "dequantize"]}),
    (["int4"] * 3, 70, 32, False, 257, {}),
    (["int8"], 70, 32, True, 257, {}),
)
def test_quantized_linear(monkeypatch, dtype, kinds, inputs, group, ordered, tokens, options):
    # So that a matrix of over 256 outputs is dequantized in pieces.
    monkeypatch.setattr(linear, "MAX_DEQUANTIZED_BYTES", 1)
    monkeypatch.setattr(matmul, "MIN_ITERATIONS", 1)

    def compute(kernels, put):
        width = 90 if tokens > 256 else 35
        slices = [quantized(kind, width, inputs, group, ordered) for kind in kinds]
        weight = kernels.pack_weight(slices, exact(width * len(kinds)), module_id=1)
        out, own = (
            put(torch.zeros(tokens, width * len(kinds))),
            LoraWeights(exact(2, inputs), exact(width, 2), 2),
        )
        kernels.linear(put(exact(tokens, inputs)), weight, out)(
            mixed_batch(kernels, [1, tokens - 1], [{1: [own]}])
        )
        return out

    assert_same(dtype, compute, **options)


@pytest.mark.skipif(ON_GPU and torch.cuda.get_device_capability() < (8, 9), reason="needs FP8 tensor cores")
def test_fp8_matmul_rounds_each_token_on_its_own_scale(monkeypatch):
    def on_cpu(left, right, row_scales, column_scales, out_dtype):
        """torch checks a GPU's rules for the operands on the `meta` device."""
        torch.ops.aten._scaled_mm(*(each.to("meta") for each in (left, right, row_scales, column_scales)))
        return (left.float() @ right.float() * row_scales * column_scales).to(out_dtype)

    if not ON_GPU:
        monkeypatch.setattr(torch, "_scaled_mm", on_cpu)
    torch.manual_seed(0)
    kernels = replace(triton_setup(torch.bfloat16), disabled=frozenset()).kernels()
    matrix, x = quantized("fp8", 48, 96, 96), torch.randn(33, 96) * torch.logspace(-3, 3, 33)[:, None]
    x[5, 7], out = torch.nan, torch.empty(33, 48, device=DEVICE)
    kernels.linear(x.to(DEVICE), kernels.pack_weight([matrix], None, 0), out)(mixed_batch(kernels, [33], []))
    scales = x.abs().amax(1, keepdim=True) / 448
    expected = (x / scales).to(torch.float8_e4m3fn).float() * scales @ matrix.dequantize().T
    errors = (out.cpu() - expected).norm(dim=1) / expected.norm(dim=1)
    assert (errors < 0.01).tolist() == [row != 5 for row in range(33)]
    assert not out[5].isfinite().any()


@pytest.mark.parametrize("moe_kernel", MOE_KERNELS)
@in_turn(
    "hidden inner count top_k lengths lopsided renormalize options",
    (1, 1, 1, 1, [1], False, True, {}),
    (40, 65, 5, 2, [1, 2, 1, 5], False, False, {}),
    (130, 17, 3, 3, [18, 1], False, True, T4),
    (16, 16, 4, 1, [2, 1, 126], True, True, {}),
    (16, 16, 2, 1, [70, 2, 1, 9], True, True, {}),
    (24, 16, 3, 2, [2, 3, 1], False, False, {"disabled": ["routing", "activation"]}),
    (24, 16, 3, 2, [2, 3, 1], False, True, {"disabled": ["matmul", "lora"]}),
)
def test_experts(dtype, moe_kernel, hidden, inner, count, top_k, lengths, lopsided, renormalize, options):
    if moe_kernel == "stk" and options:
        pytest.skip("These cases are for the grouped matmuls")
    if moe_kernel == "stk" and ON_GPU and dtype == torch.float32:
        pytest.skip("stk is refused in float32")

    def compute(kernels, put):
        gate_up = [
            kernels.pack_weight([exact(inner, hidden), exact(inner, hidden)], None, e) for e in range(count)
        ]
        down = [kernels.pack_weight([exact(hidden, inner)], None, count + e) for e in range(count)]
        ups = {e: [None, LoraWeights(exact(2, hidden), exact(inner, 2), 2)] for e in range(0, count, 2)}
        downs = {count + e: [LoraWeights(exact(5, inner), exact(hidden, 5), 2)] for e in range(count)}
        scores = put(torch.randn(sum(lengths), count) + 50 * lopsided * torch.arange(count))
        x, out = put(2 * exact(sum(lengths), hidden)), put(torch.empty(sum(lengths), hidden))
        batch = mixed_batch(kernels, lengths, [ups, downs])
        kernels.fused_moe(x, scores, RoutingConfig(top_k, renormalize), gate_up, down, "silu", out)(batch)
        return 8 * out

    assert_same(dtype, compute, moe_kernel, **options)


@in_turn("kind ordered", ("int4", True), ("fp8", False))
def test_quantized_experts_and_a_broken_token(dtype, kind, ordered):
    def compute(kernels, put):
        ups = [
            kernels.pack_weight([quantized(kind, 20, 50, 32, ordered) for _ in "gu"], None, e)
            for e in range(3)
        ]
        downs = [kernels.pack_weight([quantized(kind, 50, 20, 32, ordered)], None, 3 + e) for e in range(3)]
        x, scores, out = exact(6, 50), torch.randn(6, 3), put(torch.empty(6, 50))
        x[2], scores[2] = torch.nan, torch.nan
        kernels.fused_moe(put(x), put(scores), RoutingConfig(2), ups, downs, "gelu", out)(
            mixed_batch(kernels, [6], [])
        )
        return 8 * out

    assert_same(dtype, compute)


@in_turn(
    "size bounds settings fp8 starts_and_lengths options",
    (64, (0, 1), {}, False, [(0, 1), (15, 2), (16, 1), (290, 1)], {}),
    (128, (0, 4, 8), {"sliding_window": 45}, False, [(255, 1), (60, 33)], {}),
    (20, (0, 1, 19), {"soft_cap": 2.0, "sliding_window": 1}, False, [(3, 3), (17, 1)], {}),
    (256, (0, 2), {"soft_cap": 5.0}, True, [(130, 1), (0, 40)], {}),
    (80, (0, 1, 3), {"sliding_window": 150}, True, [(300, 1), (140, 23)], {}),
    (96, (0, 1, 2), {"causal": False}, False, [(0, 130), (0, 1)], {}),
    # Draft tokens, of which only the last sees any key of the second split.
    (32, (0, 4), {"sinks": (0, 1, 2, 3)}, False, [(125, 6), (0, 20)], {}),
    (32, (0, 2, 3), {"sliding_window": 100}, True, [(70, 130), (9, 2), (0, 90)], T4),
    (32, (0, 2), {}, False, [(0, 17), (5, 18), (40, 1)], {"disabled": ["prefill_attention"]}),
    (32, (0, 2), {"causal": False}, False, [(0, 17)], {"disabled": ["prefill_attention"]}),
    (32, (0, 2), {"soft_cap": 2.0}, False, [(3, 18), (4, 1)], {"disabled": ["prefill_attention"]}),
    (32, (0, 2), {}, False, [(3, 18), (40, 3)], {"disabled": ["decode_attention", "rope"]}),
)
def test_attention(dtype, size, bounds, settings, fp8, starts_and_lengths, options):
    def compute(kernels, put):
        kv_heads, blocks = len(bounds) - 1, iter(torch.randperm(60).tolist())
        # Powers of two, so that no division can round another way.
        scales = torch.tensor([[0.25, 2], [4, 0.5]])[:, :kv_heads] if fp8 else None
        cache = kernels.view_cache(kernels.new_cache(60, kv_heads, size, fp8), 0, scales)
        width = (bounds[-1] + 2 * kv_heads) * size
        # Whatever an earlier request left in a block must not show.
        for part in (cache.keys, cache.values):
            part.view(torch.uint8).fill_(0xFF)
        rows = []
        for start, length in starts_and_lengths:
            rows.append(Row([0] * length, start, [next(blocks) for _ in range(0, start + length, 16)], None))
            for part in (cache.keys, cache.values):
                slots = torch.tensor([rows[-1].blocks[at // 16] * 16 + at % 16 for at in range(start)]).long()
                earlier = (8 * exact(start, kv_heads, size)).to(part.dtype)
                part.view(torch.uint8)[slots] = put(earlier.view(torch.uint8))
        batch = prepare(kernels, rows)
        qkv, out = (
            put(8 * exact(batch.num_tokens, width)),
            put(torch.zeros(batch.num_tokens + 1, bounds[-1] * size)),
        )
        kernels.rope_and_cache(qkv, None, cache)(batch)
        kernels.attention(qkv, cache, AttentionConfig(bounds, size**-0.5, **settings), out)(batch)
        return out

    assert_same(dtype, compute, **options)


@in_turn("size pairs interleaved", (64, 32, False), (20, 4, False), (80, 40, True), (256, 3, True))
def test_rotation(dtype, size, pairs, interleaved):
    def compute(kernels, put):
        cache, cos_sin = kernels.new_cache(3, 2, size), put(torch.empty(5, 2 * pairs))
        cache.keys.zero_(), cache.values.zero_()
        qkv = put(torch.randn(5, 7 * size))
        batch = prepare(kernels, [Row([0] * 3, 14, [2, 0], None, 4), Row([0], 2, [1], None, 9)])
        kernels.rope_cos_sin(put(torch.rand(16, pairs)), 1.2, cos_sin)(batch)
        kernels.rope_and_cache(qkv, cos_sin, cache, interleaved)(batch)
        return qkv[:, : 3 * size], cache.keys.float(), cache.values.float()

    assert_same(dtype, compute)


def test_the_fp8_cache_rounds_as_torch_does():
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (codes[1:] + codes[:-1]) / 2
    sizes = torch.cat(
        [codes, ties, ties * 1.001, ties * 0.999, torch.tensor([465, 1e9, torch.inf, 1e-9] * 2)]
    )
    values = torch.cat([sizes, -sizes])[:1024].view(4, 256)
    kernels = triton_kernels(torch.float16)
    cache = kernels.new_cache(1, 1, 256, fp8=True)
    write = kernels.rope_and_cache(values.repeat(1, 3).to(DEVICE), None, cache)
    write(prepare(kernels, [Row([0] * 4, 0, [0], None)]))
    assert torch.equal(
        cache.values[:4, 0].cpu().float(), values.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    )


@in_turn(
    "width flag activation",
    (1, False, "silu"),
    (1025, True, "gelu"),
    (72, False, "gelu_tanh"),
    (256, True, "relu"),
)
def test_pointwise(dtype, width, flag, activation):
    def compute(kernels, put):
        lookup = LoraWeights(exact(70, 3), exact(width, 3), 2, exact(width), exact(width))
        own_norm = LoraWeights(exact(0, width), exact(width, 0), 1, exact(width), exact(width))
        rows = TokenRows(list(range(0, 90, 3)), exact(30, width))
        adapter = install(kernels, {1: [lookup], 2: [own_norm]}, rows, rows)
        batch = prepare(kernels, [Row([9, 79], 8, [], None), Row([3, 8, 10, 12, 78, 98], 0, [], adapter)])
        residual, embedded, normed, activated = put(torch.randn(4, 8, width))
        table = kernels.pack_weight([exact(70, width)], None, 0)
        norm = NormWeights(
            torch.randn(width), torch.randn(width) if flag else None, 1e-3, centered=flag, module_id=2
        )
        x = put(torch.randn(8, width * (2 - flag)) * torch.logspace(-2, 2, 8)[:, None])
        ops = [
            kernels.embed(
                table,
                embedded,
                first=9,
                scale=3,
                module_id=None if activation == "relu" else 1,
                by_position=activation == "relu",
            ),
            kernels.norm(residual, embedded, 0.5, norm, normed),
            kernels.activate(x, activation, activated),
            kernels.add(embedded, x if flag else None, activated),
        ]
        kernels.sequence(ops)(batch)
        logits = put(torch.zeros(8, 99))
        kernels.overwrite_logits(put(exact(8, width)), adapter, logits)
        return residual, embedded, normed, activated, logits

    assert_same(dtype, compute)


@in_turn("length centered", (20, False), (60, True))
def test_head_norms(dtype, length, centered):
    def compute(kernels, put):
        own = LoraWeights(exact(0, length), exact(length, 0), 1, exact(length), exact(length))
        x, norm = (
            put(torch.randn(4, 107)),
            NormWeights(torch.randn(length), None, 1e-3, centered, module_id=5),
        )
        kernels.qk_norm(x, range(20, 80), 20, norm)(mixed_batch(kernels, [1, 2], [{5: [own]}]))
        return x

    assert_same(dtype, compute)


@pytest.mark.parametrize("width", [1, 4096, 8201])
def test_sampling(width):
    def compute(kernels, put):
        logits = put(torch.randn(5, width))
        kernels.apply_token_bitmask(logits, {1: b"\x05" * 700, 4: b"\x01"})
        # Here top-k ends among equal logits, which all stay.
        logits[2] = logits[2].round()
        filters = [
            LogitsFilter(0, 0.7, 900, 0.5, 0),
            LogitsFilter(3, 0, 0, 0, 0.1),
            LogitsFilter(2, 0, 40, 0, 0),
        ]
        kernels.filter_logits(logits, filters)
        return logits.log_softmax(1), torch.tensor(kernels.sample(logits, [0.8, 0.99, -1, 0, 0.5])())[:, 0]

    assert_same(torch.float32, compute)


def test_offsets_past_two_to_the_31():
    """The memory is reserved, and only its ends are touched."""
    blocks, size = 2**31 // (16 * 64) + 2, 64

    def compute(kernels, put):
        is_far = kernels.name == "triton"
        cache = kernels.new_cache(blocks if is_far else 2, 1, size, fp8=True)
        stride = 2**30 + 16 if is_far else 3 * size
        qkv = torch.empty_strided((3, 3 * size), (stride, 1), device=kernels.device)
        x, out = put(exact(3, 40)), put(torch.zeros(3, size))
        adapter = install(kernels, {1: [LoraWeights(exact(2, 40), exact(3 * size, 2), 2)]})
        table = [blocks - 1, blocks - 2] if is_far else [1, 0]
        batch = prepare(kernels, [Row([0, 0], 0, table[:1], None), Row([0], 0, table[1:], adapter)])
        ops = [
            kernels.linear(x, kernels.pack_weight([exact(3 * size, 40)], None, 1), qkv),
            kernels.qk_norm(qkv, range(size), size, NormWeights(exact(size), None, 1e-3, False, module_id=0)),
            kernels.rope_and_cache(qkv, None, cache),
            kernels.attention(qkv, cache, AttentionConfig((0, 1), 1), out),
        ]
        kernels.sequence(ops)(batch)
        return qkv.contiguous(), out

    assert_same(torch.float32, compute, disabled=["cublas"])


@pytest.mark.parametrize(("key_size", "value_size", "chunk"), [(128, 128, 18), (7, 75, 2)])
def test_recurrent_kernels(key_size, value_size, chunk):
    assert_recurrent_kernels_agree(
        triton_kernels(torch.float32), key_size, value_size, [chunk + 3, 1, 2], chunk
    )


@pytest.mark.parametrize("disabled", [None, [], ["cublas"]], ids=str)
def test_a_float16_product_may_leave_the_range_of_float16(disabled):
    is_reference = disabled is None
    kernels = (
        ReferenceKernels(DEVICE, torch.float16)
        if is_reference
        else triton_kernels(torch.float16, disabled=disabled)
    )
    x = torch.full((1, 32), 300, dtype=kernels.activation_dtypes.inputs, device=DEVICE)
    out = torch.empty(1, 32, dtype=kernels.activation_dtypes.outputs, device=DEVICE)
    kernels.linear(x, kernels.pack_weight([torch.full((32, 32), 50.0)], None, 0), out)(
        mixed_batch(kernels, [1], [])
    )
    assert out.tolist() == [[300 * 50 * 32] * 32]
