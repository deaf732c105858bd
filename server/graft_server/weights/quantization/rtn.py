"""--quantize: each weight goes to the nearest code, with no calibration."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from graft_server.kernels.quantized import CODE_VALUES, Quantized, QuantType
from graft_server.weights.quantization.unpacked import UnpackedMatrix, groups_of

MAX_FP8 = 448
# Keeps a group of zeros from dividing by zero.
MIN_SCALE = 1e-30


@dataclass(frozen=True)
class RoundToNearest:
    kind: QuantType
    # None is a whole row.
    group_size: int | None = None

    @property
    def layout(self) -> tuple[QuantType, int | None]:
        return self.kind, self.group_size

    def shard(self, matrix: Tensor, rows: slice, columns: slice) -> Quantized:
        return self(matrix[rows]).shard(slice(None), columns)

    def __call__(self, rows: Tensor) -> UnpackedMatrix:
        """Takes whole rows, so that the result does not depend on how ranks split them."""
        outputs, inputs = rows.shape
        size = self.group_size or inputs
        groups = pad(rows.float(), (0, -inputs % size)).reshape(outputs, -1, size)
        codes, scales, zeros = self._round(groups)
        codes = codes.to(torch.uint8).flatten(1)[:, :inputs]
        return UnpackedMatrix(
            self.kind,
            codes,
            scales[..., 0],
            None if zeros is None else zeros[..., 0],
            groups_of(size, inputs),
        )

    def _round(self, groups: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        largest = groups.abs().amax(-1, keepdim=True).clamp(min=MIN_SCALE)
        if self.kind == "int8":
            return (groups * (127 / largest)).round_().add_(128), largest / 127, torch.full_like(largest, 128)
        if self.kind == "fp8":
            scales = largest / MAX_FP8
            return (groups / scales).to(torch.float8_e4m3fn).view(torch.uint8), scales, None
        return _nearest(groups * (1 / largest), CODE_VALUES[self.kind]), largest, None


def _nearest(weights: Tensor, values: Tensor) -> Tensor:
    """Steps from code to code past each midpoint. In numpy that is several times faster than a search."""
    ordered, codes = values.sort()
    nearest = np.full(weights.shape, int(codes[0]), np.uint8)
    for midpoint, step in zip(
        ((ordered[1:] + ordered[:-1]) / 2).numpy(), codes.diff().to(torch.uint8).numpy(), strict=True
    ):
        nearest += (weights.numpy() > midpoint).view(np.uint8) * step
    return torch.from_numpy(nearest)
