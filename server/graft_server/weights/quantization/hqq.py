"""--quantize hqq-*: Half-Quadratic Quantization, with the settings of the `hqq` package.

A group's scale spans its weights. Its zero then moves in steps, to lessen an error that forgives outliers.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from graft_server.kernels.quantized import BITS, GROUP_UNIT, Quantized, QuantType
from graft_server.weights.quantization.unpacked import UnpackedMatrix, groups_of

GROUP_SIZE = 64
MAX_STEPS = 20
# The error's norm, and the weight of the quadratic term beside it.
P, BETA = 0.7, 10
# Shrinking leaves nothing of an error below this, and most errors are.
MIN_OUTLIER = BETA ** (-1 / (2 - P))
# Codes for each unit of weight. The package keeps them within float16, and gives a flat group one.
MAX_GAIN, FLAT_SPAN = 2e4, 1e-4
# So many groups stay in the CPU's cache through a step's several passes.
CHUNK_GROUPS = 4096


@dataclass(frozen=True)
class Hqq:
    kind: QuantType

    @property
    def layout(self) -> tuple[QuantType, int | None]:
        return self.kind, GROUP_SIZE

    def shard(self, matrix: Tensor, rows: slice, columns: slice) -> Quantized:
        """The whole matrix decides when the search ends, so every rank searches all of it."""
        return self(matrix).shard(rows, columns)

    def __call__(self, matrix: Tensor) -> UnpackedMatrix:
        outputs, inputs = matrix.shape
        # The package lets a group run on into the next row. The kernels can follow it there in whole units.
        runs_on = inputs % GROUP_UNIT == 0 and matrix.numel() % GROUP_SIZE == 0
        whole = matrix if runs_on else _in_whole_groups(matrix)
        codes, scales, zeros = _quantize(whole.reshape(-1, GROUP_SIZE), BITS[self.kind])
        run = math.gcd(GROUP_SIZE, whole.shape[1])
        scales, zeros = (
            each.repeat_interleave(GROUP_SIZE // run).view(outputs, -1) for each in (scales, zeros)
        )
        return UnpackedMatrix(
            self.kind, codes.view(outputs, -1)[:, :inputs], scales, zeros, groups_of(run, inputs)
        )


def _in_whole_groups(matrix: Tensor) -> Tensor:
    """Fills each row's last group by repeating its own weights."""
    inputs = matrix.shape[1]
    tail = inputs % GROUP_SIZE
    repeated = inputs - tail + torch.arange(-inputs % GROUP_SIZE) % max(tail, 1)
    return torch.cat([matrix, matrix[:, repeated]], dim=1)


def _quantize(groups: Tensor, bits: int) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, and each group's scale and zero."""
    top = 2**bits - 1
    weights = groups.to(torch.float32, copy=True)
    lowest, highest = weights.amin(1, keepdim=True), weights.amax(1, keepdim=True)
    gains = torch.where(highest - lowest <= FLAT_SPAN, 1, top / (highest - lowest)).clamp_(max=MAX_GAIN)
    zeros = -lowest * gains
    if bits == 4:
        zeros.round_()
    # From here on, weights are in units of one code.
    weights *= gains
    _search_zeros(weights, gains, zeros, top)
    return weights.add_(zeros).round_().clamp_(0, top).to(torch.uint8), 1 / gains, zeros


def _search_zeros(weights: Tensor, gains: Tensor, zeros: Tensor, top: int) -> None:
    """In place, until the whole matrix's error stops falling. A zero that stayed once stays for good."""
    moving, errors, least_error = torch.arange(len(weights)), torch.empty(len(weights)), math.inf
    for _ in range(MAX_STEPS):
        before = zeros[moving]
        for chunk in torch.split(moving, CHUNK_GROUPS):
            zeros[chunk], errors[chunk] = _step(
                weights.index_select(0, chunk), gains[chunk], zeros[chunk], top
            )
        moving = moving[(zeros[moving] != before).flatten()]
        error = float(errors.sum(dtype=torch.float64))
        if error >= least_error or not len(moving):
            return
        least_error = error


def _step(weights: Tensor, gains: Tensor, zeros: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Each group's next zero, and its error with this one."""
    offsets = (weights + zeros).round_().clamp_(0, top).sub_(weights)
    sizes = (zeros - offsets).abs_().div_(gains)
    moved = offsets.mean(1, keepdim=True)
    if len(outlying := (sizes.amax(1) > MIN_OUTLIER).nonzero().flatten()):
        # The clamp spares the logarithm a zero, and changes no result.
        large = sizes.index_select(0, outlying).clamp_(min=MIN_OUTLIER / 2)
        shrunk = large.sub_(large.log().mul_(P - 1).exp_(), alpha=1 / BETA).clamp_(min=0)
        signs = zeros[outlying] - offsets.index_select(0, outlying)
        moved[outlying] += shrunk.copysign_(signs).mean(1, keepdim=True) * gains[outlying]
    return moved, sizes.sum(1)
