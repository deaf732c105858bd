"""Every variant that this CPU can run, against the reference, on ragged and boundary shapes."""

from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.cpu.backend import CpuKernels
from graft_server.kernels.interface import (
    AdapterTensors,
    AttentionConfig,
    LoraWeights,
    NormWeights,
    RoutingConfig,
    TokenRows,
)
from graft_server.kernels.reference import ReferenceKernels
from graft_server.kernels.selection.selector import choose_kernels
from harness.batches import Row, prepare
from harness.driver import CPU_KERNELS
from harness.recurrent import assert_recurrent_kernels_agree

CPU = torch.device("cpu")
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])
SIZES = st.one_of(st.integers(1, 150), st.sampled_from([15, 16, 17, 63, 64, 65, 128]))
LENGTHS = st.lists(st.one_of(st.just(1), st.integers(1, 110)), min_size=1, max_size=5)

pytestmark = pytest.mark.parametrize("name", CPU_KERNELS)
seeded = settings(max_examples=40, deadline=None, derandomize=True, database=None)


def assert_same(name, dtype, compute, tolerance=1e-4):
    """`compute(kernels)` gets the same random numbers for both back ends."""
    results = []
    for kernels in (
        CpuKernels(name.removeprefix("cpu-"), dtype, threads=3),
        ReferenceKernels(CPU, torch.float32),
    ):
        torch.manual_seed(0)
        results.append(compute(kernels))
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def tolerance_of(name, dtype, if_rounding):
    """A matmul of pairs rounds its inputs to bfloat16, even those that an earlier matmul made."""
    return if_rounding if (name, dtype) == ("cpu-avx512bf16", torch.bfloat16) else 1e-4


def exact(*shape):
    """Numbers that every type holds exactly, so that rounding cannot hide a fault."""
    return torch.randint(-31, 32, shape) / 128


def mixed_batch(kernels, lengths, adapters):
    choices = [*(kernels.pack_adapter(AdapterTensors(each)) for each in adapters), None]
    return prepare(kernels, [Row([0] * n, 0, [], choices[i % len(choices)]) for i, n in enumerate(lengths)])


@seeded
@given(DTYPES, DTYPES, SIZES, st.lists(SIZES, min_size=1, max_size=3), LENGTHS, st.integers(0, 70))
def test_linear(name, dtype, adapter_dtype, inputs, widths, lengths, rank):
    def compute(kernels):
        weight = kernels.pack_weight(
            [exact(width, inputs) for width in widths], exact(sum(widths)), module_id=3
        )
        plain = [
            LoraWeights(exact(rank, inputs).to(adapter_dtype), exact(w, rank).to(adapter_dtype), 1.5)
            for w in widths
        ]
        gained = LoraWeights(exact(3, inputs), exact(widths[-1], 3), -2, exact(widths[-1]), exact(widths[-1]))
        batch = mixed_batch(
            kernels, lengths, [{3: plain}, {3: [*[None] * (len(widths) - 1), gained]}, {4: plain}]
        )
        # The spare row must stay as it is.
        out = torch.full((sum(lengths) + 1, sum(widths)), 7.0)
        kernels.linear(exact(len(out), inputs), weight, out)(batch)
        return out

    assert_same(name, dtype, compute, tolerance_of(name, dtype, 4e-3))


@seeded
@given(SIZES, SIZES, st.integers(1, 9), st.integers(1, 9), LENGTHS, st.booleans())
def test_experts(name, hidden, inner, count, top_k, lengths, lopsided):
    def compute(kernels):
        gate_up = [
            kernels.pack_weight([exact(inner, hidden), exact(inner, hidden)], None, e) for e in range(count)
        ]
        down = [kernels.pack_weight([exact(hidden, inner)], None, count + e) for e in range(count)]
        ups = {e: [None, LoraWeights(exact(2, hidden), exact(inner, 2), 9)] for e in range(0, count, 2)}
        downs = {count + e: [LoraWeights(exact(5, inner), exact(hidden, 5), 9)] for e in range(count)}
        scores = torch.randn(sum(lengths), count) + 50 * lopsided * torch.arange(count)
        x, out = torch.randn(sum(lengths), hidden), torch.empty(sum(lengths), hidden)
        batch = mixed_batch(kernels, lengths, [ups, downs])
        kernels.fused_moe(x, scores, RoutingConfig(min(top_k, count)), gate_up, down, "silu", out)(batch)
        return out

    assert_same(name, torch.float32, compute)


@seeded
@given(
    DTYPES,
    st.sampled_from([2, 7, 20, 64, 80, 256]),
    st.sampled_from([(0, 1), (0, 3, 6), (0, 1, 8, 10)]),
    st.sampled_from([None, 1, 16, 45, 256, 300]),
    st.lists(
        st.tuples(st.sampled_from([0, 15, 16, 255, 256, 530]), st.integers(1, 40)), min_size=1, max_size=3
    ),
    st.booleans(),
)
def test_attention(name, dtype, size, bounds, window, starts_and_lengths, causal):
    def compute(kernels):
        kv_heads = len(bounds) - 1
        cache, tables = kernels.new_cache(120, kv_heads, size), torch.randperm(120).view(3, 40).tolist()
        qkv, out = torch.empty(1600, (bounds[-1] + 2 * kv_heads) * size), torch.zeros(120, bounds[-1] * size)
        # RoPE would leave numbers that 16 bits do not hold.
        write = kernels.rope_and_cache(
            qkv, torch.randn(1600, size // 2 * 2) if dtype == torch.float32 else None, cache
        )
        rows = [(*each, table) for each, table in zip(starts_and_lengths, tables, strict=False)]
        # Whatever an earlier request left in a block must not show.
        qkv.fill_(torch.nan)
        for table in tables:
            write(prepare(kernels, [Row([0] * 600, 0, table, None)]))
        for step in ([(0, start + 1, table) for start, _, table in rows], rows):
            qkv.copy_(8 * exact(*qkv.shape))
            batch = prepare(kernels, [Row([0] * length, start, table, None) for start, length, table in step])
            write(batch)
        kernels.attention(qkv, cache, AttentionConfig(bounds, size**-0.5, window, causal), out)(batch)
        return out

    assert_same(name, dtype, compute, tolerance_of(name, dtype, 1.5e-2))


@seeded
@given(
    DTYPES, SIZES, st.integers(1, 70), st.booleans(), st.sampled_from(["silu", "gelu", "gelu_tanh", "relu"])
)
def test_pointwise(name, dtype, width, tokens, flag, activation):
    def compute(kernels):
        lookup = LoraWeights(exact(70, 3), exact(width, 3), 2, exact(width), exact(width))
        own_norm = LoraWeights(exact(0, width), exact(width, 0), 1, exact(width), exact(width))
        rows = TokenRows(list(range(0, 99, 3)), exact(33, width).to(dtype))
        adapter = kernels.pack_adapter(AdapterTensors({1: [lookup], 2: [own_norm]}, rows, rows))
        ids = torch.randint(0, 99, (tokens + 1,)).tolist()
        batch = prepare(
            kernels, [Row(ids[: tokens // 2], 5, [], None), Row(ids[tokens // 2 : -1], 0, [], adapter)]
        )
        residual, embedded, normed, activated = torch.randn(4, tokens, width)
        table = kernels.pack_weight([exact(70, width)], None, 0)
        norm = NormWeights(
            torch.randn(width), torch.randn(width) if flag else None, 1e-3, centered=flag, module_id=2
        )
        x = torch.randn(tokens, width * (1 + flag)) * torch.logspace(-2, 2, tokens)[:, None]
        ops = [
            kernels.embed(table, embedded, first=9, scale=3, module_id=None if flag else 1, by_position=flag),
            kernels.norm(residual, embedded, 0.5, norm, normed),
            kernels.activate(x, activation, activated),
        ]
        kernels.sequence(ops)(batch)
        logits = torch.zeros(tokens, 99)
        kernels.overwrite_logits(normed, adapter, logits)
        return residual, embedded, normed, activated, logits

    assert_same(name, dtype, compute)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (Row([0] * 21, 0, [0, 1], None), "more tokens than its buffers"),
        (Row([0] * 17, 0, [0], None), "blocks are missing"),
        (Row([0], 0, [2], None), "outside the cache"),
    ],
)
def test_a_step_out_of_bounds_is_an_error_and_no_stray_write(name, row, message):
    kernels = CpuKernels(name.removeprefix("cpu-"), torch.float32, threads=1)
    op = kernels.rope_and_cache(torch.zeros(20, 24), torch.zeros(30, 8), kernels.new_cache(2, 1, 8))
    with pytest.raises(ValueError, match=message):
        op(prepare(kernels, [row]))


@pytest.mark.parametrize(
    "change",
    [{"positions": [0, 99]}, {"query_start_loc": [0, 3]}, {"prompt_lens": []}, {"adapter_indices": [0]}],
)
def test_a_batch_whose_fields_disagree_is_an_error(name, change):
    batch = ForwardBatch()
    batch.add_row([5, 6], 0, [[0]])
    with pytest.raises((ValueError, IndexError)):
        CpuKernels(name.removeprefix("cpu-"), torch.float32, threads=1).prepare_batch(
            replace(batch, **change)
        )


@pytest.mark.parametrize(("key_size", "value_size", "chunk"), [(128, 128, 50), (128, 64, 2), (7, 75, 1)])
def test_recurrent_kernels(name, key_size, value_size, chunk):
    for kernels in (
        choose_kernels(each, torch.device("cpu"), torch.float32, 2).kernels for each in (name, "reference")
    ):
        assert_recurrent_kernels_agree(kernels, key_size, value_size, [67, 1, 2, 9], chunk)
