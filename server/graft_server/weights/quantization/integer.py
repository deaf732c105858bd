"""--quantize q8 and q4: weights for integer products, in groups that are symmetric about zero."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from graft_server.kernels.quantized import GROUP_UNIT, Quantized, QuantType
from graft_server.weights.quantization.unpacked import UnpackedMatrix, groups_of

# So many weights are rounded at once, which keeps every pass over them in the CPU's cache.
CHUNK = 2**17


@dataclass(frozen=True)
class IntegerRounding:
    kind: QuantType

    @property
    def layout(self) -> tuple[QuantType, int | None]:
        return self.kind, GROUP_UNIT

    def shard(self, matrix: Tensor, rows: slice, columns: slice) -> Quantized:
        """Rounds whole rows, so that the weights do not depend on how ranks split them."""
        own, inputs = matrix[rows], matrix.shape[1]
        groups = pad(own, (0, -inputs % GROUP_UNIT)) if inputs % GROUP_UNIT else own
        groups = groups.reshape(-1, GROUP_UNIT)
        codes, scales = torch.empty(groups.shape, dtype=torch.uint8), torch.empty(len(groups), 1)
        for first in range(0, len(groups), CHUNK // GROUP_UNIT):
            chunk = slice(first, first + CHUNK // GROUP_UNIT)
            codes[chunk], scales[chunk] = self._round(groups[chunk].float())
        unpacked = UnpackedMatrix(
            self.kind,
            codes.view(len(own), -1)[:, :inputs],
            scales.view(len(own), -1),
            None,
            groups_of(GROUP_UNIT, inputs),
        )
        return unpacked.shard(slice(None), columns)

    def _round(self, groups: Tensor) -> tuple[Tensor, Tensor]:
        highest, lowest = groups.amax(1, keepdim=True), groups.amin(1, keepdim=True)
        # The largest weight takes the lowest code, which in q4 has no opposite.
        extreme = torch.where(highest > -lowest, highest, lowest)
        zero, steps = (128, 127) if self.kind == "q8" else (8, 8)
        scales = extreme / -steps
        values = (groups * torch.where(scales == 0, 0, 1 / scales)).round_().clamp_(-steps, zero - 1)
        # Once the codes are chosen, this scale leaves the least squared error.
        fitted = (values * groups).sum(1, keepdim=True) / values.square().sum(1, keepdim=True).clamp_(min=1)
        return values.add_(zero), fitted.half().float()
