"""Small jobs for each kernel. Every back end gets the same numbers, so their results can be compared."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from graft_server.kernels.batch import ForwardBatch
from graft_server.kernels.interface import (
    BLOCK_SIZE,
    ActivationDtypes,
    Adapter,
    AdapterTensors,
    AttentionConfig,
    Batch,
    Cache,
    Kernels,
    LogitsFilter,
    LoraWeights,
    NormWeights,
    Op,
    RoutingConfig,
    ScanConfig,
    Weight,
)
from graft_server.kernels.quantized import BITS, CODE_VALUES, GROUP_UNIT, Quantized, QuantType

EXPERTS = 4
HEAD_BOUNDS = (0, 1, 4)


@dataclass(frozen=True)
class Sizes:
    width: int
    head_size: int
    group_size: int
    vocabulary: int
    # The lengths of each step's rows. The first row has an adapter.
    steps: tuple[tuple[int, ...], ...]
    # Tokens before a row that decodes.
    context: int


SMALL = Sizes(width=80, head_size=20, group_size=32, vocabulary=80, steps=((20, 7, 1), (1,)), context=7)
# Triton compiles other code for multiples of 16, and each of these steps takes other tiles.
LIKE_A_MODEL = Sizes(
    width=1024,
    head_size=128,
    group_size=128,
    vocabulary=8208,
    steps=((250, 3, 1), (37, 1), (1, 1)),
    context=300,
)


class Cases:
    """Each public method runs one job, and returns all that it wrote."""

    def __init__(self, kernels: Kernels, sizes: Sizes, dtypes: ActivationDtypes) -> None:
        self._kernels, self._sizes, self._dtypes = kernels, sizes, dtypes
        self._width, self._tokens = sizes.width, max(map(sum, sizes.steps))
        self._generator = torch.Generator().manual_seed(0)

    def embedding(self) -> Tensor:
        table, out = self._dense(1, module_id=0), self._buffer(self._width)
        return self._run([self._kernels.embed(table, out, first=0, scale=2, module_id=0)], out)

    def norm(self) -> Tensor:
        weights = NormWeights(self._random(self._width), None, 1e-5, centered=False, module_id=0)
        residual, delta, out = self._buffer(self._width), self._output(self._width), self._input(self._width)
        return self._run([self._kernels.norm(residual, delta, 0.5, weights, out)], out)

    def activation(self) -> Tensor:
        out = self._input(self._width)
        return self._run([self._kernels.activate(self._output(2 * self._width), "silu", out)], out)

    def linear(self) -> Tensor:
        return self._linear(self._dense(1, module_id=0))

    def lora(self) -> Tensor:
        return self._linear(self._dense(2, module_id=1), slices=2)

    def fp8_linear(self) -> Tensor:
        """The inputs are values of FP8, so it does not matter whether a back end rounds them to that."""
        groups = -(-self._width // GROUP_UNIT)
        values = CODE_VALUES["fp8"][self._integers(96, 127, self._tokens, self._width)]
        values[:, 0] = -448
        return self._linear(self._pack(self._quantized("fp8", groups * GROUP_UNIT)), values / 256)

    def int4_linear(self) -> Tensor:
        return self._linear(self._pack(self._quantized("int4", self._sizes.group_size)))

    def nf4_linear(self) -> Tensor:
        return self._linear(self._pack(self._quantized("nf4", 2 * GROUP_UNIT)))

    def integer_linear(self) -> Tensor:
        """Rounding to 8 bits leaves these inputs as they are, whether or not a back end does it."""
        whole = self._integers(-127, 128, self._tokens, self._width).float()
        whole[:, ::GROUP_UNIT] = 127
        results = []
        for kind in ("q8", "q4"):
            matrix = self._quantized(kind, GROUP_UNIT)
            matrix = replace(matrix, codes=matrix.codes + 64, scales=matrix.scales.half().float())
            result = self._linear(self._pack(matrix), whole)
            results.append(result / 2 ** BITS[kind])
        return torch.cat(results)

    def experts(self) -> Tensor:
        return self._experts(first_module_id=1 + EXPERTS)

    def experts_with_lora(self) -> Tensor:
        return self._experts(first_module_id=1)

    def attention(self) -> Tensor:
        return self._attention(AttentionConfig(HEAD_BOUNDS, self._sizes.head_size**-0.5), fp8=False)

    def windowed_fp8_attention(self) -> Tensor:
        return self._attention(AttentionConfig(HEAD_BOUNDS, 0.2, sliding_window=18), fp8=True)

    def capped_attention(self) -> Tensor:
        return self._attention(AttentionConfig(HEAD_BOUNDS, 0.2, soft_cap=5, sinks=(0, 1, -1, 2)), fp8=False)

    def convolution(self) -> Tensor:
        taps, bias, out = self._random(3, self._width), self._random(self._width), self._buffer(self._width)
        state = self._buffer(2 * self._width, rows=3)
        return self._run(
            [self._kernels.causal_conv1d(self._buffer(self._width), taps, bias, "silu", state, out)], out
        )

    def delta_rule(self) -> Tensor:
        config, qkv, gates, state, out = self._scan_arguments()
        op = self._kernels.gated_delta_rule(qkv, gates[:, :4], gates[:, 4:], config, state, out)
        return self._run([op], out, self._sizes.steps[-2:-1])

    def mamba2(self) -> Tensor:
        config, qkv, gates, state, out = self._scan_arguments()
        op = self._kernels.mamba2_scan(qkv, gates[:, :4], (1, 0, 2, -1), config, state, out)
        return self._run([op], out, self._sizes.steps[-2:-1])

    def sampling(self) -> Tensor:
        logits = self._buffer(self._sizes.vocabulary, rows=2)
        self._kernels.apply_token_bitmask(logits, {1: bytes([0b1010, 1])})
        self._kernels.filter_logits(logits, [LogitsFilter(0, 0.7, 20, 0.9, 0.01, 0.8)])
        samples = torch.tensor(self._kernels.sample(logits, [0.5, -1])())
        chosen = one_hot(samples[:, 0].long(), logits.shape[1])
        return torch.cat([logits.softmax(1).cpu(), chosen, samples[:, 1:]], dim=1)

    def _linear(self, weight: Weight, inputs: Tensor | None = None, slices: int = 1) -> Tensor:
        """Into both types of buffer that a model has."""
        x = self._input(self._width)
        if inputs is not None:
            x.copy_(inputs)
        dtypes = dict.fromkeys([torch.float32, self._dtypes.outputs])
        outs = [self._buffer(slices * self._width, dtype) for dtype in dtypes]
        results = [self._run([self._kernels.linear(x, weight, out)], out) for out in outs]
        return torch.stack(results)

    def _experts(self, first_module_id: int) -> Tensor:
        gate_up = [self._dense(2, first_module_id + expert) for expert in range(EXPERTS)]
        down = [self._dense(1, first_module_id + EXPERTS + expert) for expert in range(EXPERTS)]
        x, scores, out = self._input(self._width), self._buffer(EXPERTS), self._output(self._width)
        # One expert gets no token.
        scores[:, 2] = -9
        return self._run(
            [self._kernels.fused_moe(x, scores, RoutingConfig(2), gate_up, down, "silu", out)], out
        )

    def _attention(self, config: AttentionConfig, fp8: bool) -> Tensor:
        kernels, size, context = self._kernels, self._sizes.head_size, self._sizes.context
        blocks = self._block_tables()
        cache: Cache = kernels.new_cache(sum(map(len, blocks)), 2, size, fp8)
        for table in blocks[1:]:
            earlier: ForwardBatch[Adapter] = ForwardBatch()
            earlier.add_row([0] * context, 0, [table])
            kernels.rope_and_cache(self._buffer(8 * size, rows=context), None, cache)(
                kernels.prepare_batch(earlier)
            )
        qkv, out = self._buffer(8 * size), self._input(4 * size)
        angles = self._buffer(size // 2)
        cos_sin = None if fp8 else torch.cat([angles.cos(), angles.sin()], dim=1)
        unrotated = qkv.clone()

        def restore(_: Batch) -> None:
            """Back ends differ in whether they also rotate the keys in place."""
            qkv.copy_(unrotated)

        ops = [kernels.rope_and_cache(qkv, cos_sin, cache), kernels.attention(qkv, cache, config, out)]
        return self._run([restore, *ops], out)

    def _scan_arguments(self) -> tuple[ScanConfig, Tensor, Tensor, Tensor, Tensor]:
        size = self._sizes.head_size
        config = ScanConfig(HEAD_BOUNDS, size, size, (-0.1, -1, -0.5, -0.01), (0, 1, -1, -2))
        state = self._buffer(4 * size * size, rows=3)
        return config, self._buffer(8 * size), self._buffer(8), state, self._buffer(4 * size)

    def _run(self, ops: Sequence[Op], out: Tensor, steps: Sequence[Sequence[int]] = ()) -> Tensor:
        results = []
        for lengths in steps or self._sizes.steps:
            batch: ForwardBatch[Adapter] = ForwardBatch()
            for row, (length, table) in enumerate(zip(lengths, self._block_tables(), strict=False)):
                start, adapter = (self._sizes.context, None) if row else (0, self._adapter)
                batch.add_row(range(length), start, [table], adapter, state_slot=row)
            self._kernels.sequence(ops)(self._kernels.prepare_batch(batch))
            results.append(out[: sum(lengths)].to("cpu", torch.float32, copy=True))
        return torch.cat(results)

    def _block_tables(self) -> list[list[int]]:
        """For each row, and in falling order."""
        each = -(-(self._sizes.context + self._tokens) // BLOCK_SIZE)
        return [list(range(end - 1, end - each - 1, -1)) for end in accumulate([each] * 3)]

    @cached_property
    def _adapter(self) -> Adapter:
        lora = LoraWeights(self._matrix(5, self._width), self._matrix(self._width, 5), scale=2)
        return self._kernels.upload_adapter(self._kernels.pack_adapter(AdapterTensors({1: [lora, None]})))

    def _dense(self, slices: int, module_id: int) -> Weight:
        matrices = [self._matrix(self._width, self._width) for _ in range(slices)]
        return self._kernels.pack_weight(matrices, None, module_id)

    def _quantized(self, kind: QuantType, group_size: int) -> Quantized:
        groups = -(-self._width // group_size)
        codes = self._integers(0, 127, self._width, groups * group_size * BITS[kind] // 8).byte()
        zeros = codes[:, :groups] % 16 if kind == "int4" else None
        return Quantized(kind, codes, self._random(self._width, groups), zeros, self._width)

    def _pack(self, matrix: Quantized) -> Weight:
        return self._kernels.pack_weight([matrix], None, 0)

    def _input(self, width: int) -> Tensor:
        return self._buffer(width, self._dtypes.inputs)

    def _output(self, width: int) -> Tensor:
        return self._buffer(width, self._dtypes.outputs)

    def _buffer(self, width: int, dtype: torch.dtype = torch.float32, rows: int = 0) -> Tensor:
        return self._random(rows or self._tokens, width).to(self._kernels.device, dtype)

    def _matrix(self, outputs: int, inputs: int) -> Tensor:
        return self._random(outputs, inputs).div(inputs**0.5).bfloat16()

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator)

    def _integers(self, low: int, high: int, *shape: int) -> Tensor:
        return torch.randint(low, high, shape, generator=self._generator)
