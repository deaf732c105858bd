"""The kernels that keep a state for each sequence. A program takes one sequence's tokens in order."""

from dataclasses import dataclass
from itertools import pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor

from graft_server.kernels.interface import Activation, ScanConfig
from graft_server.kernels.reference import recurrent
from graft_server.kernels.triton.batch import TritonBatch
from graft_server.kernels.triton.ops.pointwise import activated
from graft_server.kernels.triton.tables import COUNT, FIRST, SEQUENCE_WORDS, START, STATE_SLOT
from graft_server.kernels.triton.tiles import cdiv, next_power_of_2

L2_EPSILON = tl.constexpr(recurrent.L2_EPSILON)
# A program holds [keys, this many values] of a head's state in registers.
STATE_COLUMNS = 32
CONV_ROWS, CONV_COLUMNS = 16, 128


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    activation: Activation,
    state: Tensor,
    out: Tensor,
    batch: TritonBatch,
) -> None:
    sequences, (taps, channels) = batch.tables.sequences, weight.shape
    rows = batch.shared.tiles.rows(max(CONV_ROWS, next_power_of_2(taps)), batch.num_tokens)
    _causal_conv1d[(len(sequences), cdiv(channels, CONV_COLUMNS))](
        x, weight, bias, state, out, sequences, taps, channels, activation, rows, CONV_COLUMNS
    )


@dataclass(frozen=True)
class Scan:
    """The gated delta rule if it has `beta`, and else Mamba-2's."""

    qkv: Tensor
    dt: Tensor
    beta: Tensor | None
    config: ScanConfig
    state: Tensor
    out: Tensor
    # For each head: its group, its rate, its dt bias and its skip.
    heads: Tensor

    @staticmethod
    def head_table(config: ScanConfig, skip: list[float], device: torch.device) -> Tensor:
        groups = [group for group, bounds in enumerate(pairwise(config.head_bounds)) for _ in range(*bounds)]
        columns = torch.tensor([groups, config.rates, config.dt_bias, skip], dtype=torch.float32)
        return columns.T.contiguous().to(device)

    def __call__(self, batch: TritonBatch) -> None:
        config, sequences, heads = self.config, batch.tables.sequences, len(self.heads)
        # The interpreter pays for each token of each program, so there one program takes all of the state.
        whole = batch.shared.tiles.interpreted
        together = next_power_of_2(heads) if whole else 1
        columns = next_power_of_2(config.value_size) if whole else STATE_COLUMNS
        beta = self.dt if self.beta is None else self.beta
        _scan[(len(sequences), cdiv(heads, together), cdiv(config.value_size, columns))](
            *(self.qkv, self.qkv.stride(0), self.dt, self.dt.stride(0), beta, beta.stride(0)),
            *(self.state, self.out, sequences, self.heads, heads),
            *((len(config.head_bounds) - 1) * config.key_size, config.key_size, config.value_size),
            *(float(config.dt_limit[0]), min(float(config.dt_limit[1]), 3e38)),
            *(self.beta is not None, together, next_power_of_2(config.key_size), columns),
        )


@triton.jit
def _sequence(sequences: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """This program's first token, how many it has, its state slot, and whether that holds a state yet."""
    entry = sequences + tl.program_id(0).to(tl.int64) * SEQUENCE_WORDS
    count = tl.load(entry + COUNT).to(tl.int32)
    return tl.load(entry + FIRST), count, tl.load(entry + STATE_SLOT), tl.load(entry + START) > 0


@triton.jit
def _conv_inputs(
    x: tl.tensor,
    past: tl.tensor,
    row: tl.tensor,
    kept: tl.tensor,
    channels: tl.tensor,
    wanted: tl.tensor,
    has_past: tl.tensor,
) -> tl.tensor:
    """Rows are counted from the first of the state's, which come before the step's."""
    before = tl.load(past + row * channels, wanted & (row < kept) & has_past, other=0.0)
    return before + tl.load(x + (row - kept) * channels, wanted & (row >= kept), other=0.0)


@triton.jit(do_not_specialize=["taps"])
def _causal_conv1d(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    sequences: tl.tensor,
    taps: tl.tensor,
    channels: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, count, slot, has_past = _sequence(sequences)
    row, kept = tl.arange(0, ROWS)[:, None].to(tl.int64), taps - 1
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    has_channel = channel < channels
    own, past = x + first * channels + channel, states + slot * kept * channels + channel
    for start in range(0, count, ROWS):
        token = start + row
        inside = (token < count) & has_channel
        total = tl.full((ROWS, COLUMNS), 0.0, tl.float32) + tl.load(bias + channel, has_channel, other=0.0)
        for tap in range(taps):
            inputs = _conv_inputs(own, past, token + tap, kept, channels, inside, has_past)
            total += inputs * tl.load(weight + tap * channels + channel, has_channel, other=0.0)
        tl.store(out + (first + token) * channels + channel, activated(total, ACTIVATION), inside)

    is_kept = (row < kept) & has_channel & (count > 0)
    last = _conv_inputs(own, past, count + row, kept, channels, is_kept, has_past)
    # Other threads may still be reading the rows that this one overwrites.
    tl.debug_barrier()
    tl.store(past + row * channels, last, is_kept)


@triton.jit(
    do_not_specialize=["dt_stride", "beta_stride", "heads"], do_not_specialize_on_alignment=["dt", "beta"]
)
def _scan(
    qkv: tl.tensor,
    qkv_stride: tl.tensor,
    dt: tl.tensor,
    dt_stride: tl.tensor,
    beta: tl.tensor,
    beta_stride: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    sequences: tl.tensor,
    head_table: tl.tensor,
    heads: tl.tensor,
    key_width: tl.tensor,
    key_size: tl.tensor,
    value_size: tl.tensor,
    dt_low: tl.tensor,
    dt_high: tl.tensor,
    DELTA_RULE: tl.constexpr,
    HEADS: tl.constexpr,
    DEPTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    first, count, slot, has_past = _sequence(sequences)
    head = tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None, None]
    feature = tl.arange(0, DEPTH)[None, :, None]
    column = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, None, :]
    has_head = (head < heads) & (count > 0)
    has_key, has_value = has_head & (feature < key_size), has_head & (column < value_size)
    entry = head_table + head * 4
    query_at = tl.load(entry, has_head, other=0.0).to(tl.int32) * key_size + feature
    rate, dt_bias = tl.load(entry + 1, has_head, other=0.0), tl.load(entry + 2, has_head, other=0.0)
    skip, value_at = tl.load(entry + 3, has_head, other=0.0), head * value_size + column

    held = states + ((slot * heads + head) * key_size + feature) * value_size + column
    state = tl.load(held, has_key & has_value & has_past, other=0.0)
    for offset in range(count):
        token = first + offset
        inputs = qkv + token * qkv_stride
        query = tl.load(inputs + query_at, has_key, other=0.0)
        key = tl.load(inputs + key_width + query_at, has_key, other=0.0)
        value = tl.load(inputs + 2 * key_width + value_at, has_value, other=0.0)
        raw = tl.load(dt + token * dt_stride + head, has_head, other=0.0) + dt_bias
        # For a very negative input, 1 + e^x would lose most of e^x.
        grown = tl.exp(tl.where(raw > 20, 20.0, raw))
        step = tl.where(raw > 20, raw, tl.where(raw < -5, grown - 0.5 * grown * grown, tl.log(1 + grown)))
        step = tl.where(step < dt_low, dt_low, tl.where(step > dt_high, dt_high, step))
        state *= tl.exp(step * rate)
        if DELTA_RULE:
            query *= tl.rsqrt((tl.sum(query * query, 1, keep_dims=True) + L2_EPSILON) * key_size)
            key *= tl.rsqrt(tl.sum(key * key, 1, keep_dims=True) + L2_EPSILON)
            strength = 1 / (1 + tl.exp(-tl.load(beta + token * beta_stride + head, has_head, other=0.0)))
            state += key * (strength * (value - tl.sum(key * state, 1, keep_dims=True)))
        else:
            state += key * (step * value)
        result = tl.sum(query * state, 1, keep_dims=True) + skip * value
        tl.store(out + token * heads * value_size + value_at, result, has_value)
    tl.store(held, state, has_key & has_value)
