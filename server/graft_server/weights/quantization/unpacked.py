"""A quantized matrix between its file and the kernels, and how a rank cuts its share from it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from graft_server.kernels.quantized import (
    BITS,
    GROUP_UNIT,
    INTEGER_KINDS,
    ZERO_TYPES,
    Quantized,
    QuantType,
    pack,
)


@dataclass(frozen=True)
class UnpackedMatrix:
    kind: QuantType
    # uint8 [outputs, inputs], a code to a byte.
    codes: Tensor
    # Both are [outputs, groups].
    scales: Tensor
    zeros: Tensor | None
    # For each input. With activation order, a group's inputs lie all over the matrix.
    groups: Tensor
    # As in `Quantized`.
    mins: Tensor | None = None
    multipliers: Tensor | None = None

    def shard(self, rows: slice, columns: slice) -> Quantized:
        """Sorts the columns by group. What the cut leaves of a group is padded to whole runs of one size."""
        groups = self.groups[columns].long()
        inputs, counts = len(groups), groups.bincount()
        size = _run_size(self.kind, counts)
        runs = -(-counts // size)
        padding = runs * size - counts
        by_group = groups.argsort(stable=True)
        order = torch.full((int(runs.sum()) * size,), inputs)
        order[torch.arange(inputs) + (padding.cumsum(0) - padding)[groups[by_group]]] = by_group
        if self.kind == "q6k":
            # Each half of a group has its own multiplier, so a cut group's columns must keep their places.
            order[:size] = order[:size].roll((columns.start or 0) % size)

        in_order = torch.equal(order[:inputs], torch.arange(inputs))
        codes = pad(self.codes[rows, columns], (0, len(order) - inputs))
        codes = codes if in_order else codes[:, order]
        group_of_run = torch.repeat_interleave(runs)
        scales = self.scales[rows][:, group_of_run].float()
        zeros = None if self.zeros is None else self.zeros[rows][:, group_of_run].to(ZERO_TYPES[self.kind])
        return Quantized(
            self.kind,
            pack(codes, BITS[self.kind]).contiguous(),
            scales.contiguous(),
            zeros,
            inputs,
            None if in_order else order.int(),
            *(
                None if each is None else each[rows][:, group_of_run]
                for each in (self.mins, self.multipliers)
            ),
        )


def groups_of(size: int | None, inputs: int) -> Tensor:
    """Runs of `size` inputs, or one group of all."""
    return torch.arange(inputs) // (size or inputs)


def integer_kind(bits: int) -> QuantType:
    return "int4" if bits <= 4 else "int8"


def run_bytes(kind: QuantType, size: int) -> int:
    """Its codes, its scale and any zero."""
    return (
        size * BITS[kind] // 8
        + (2 if kind in INTEGER_KINDS else 4)
        + (ZERO_TYPES[kind].itemsize if kind in ZERO_TYPES else 0)
    )


def _run_size(kind: QuantType, counts: Tensor) -> int:
    """The one that takes the least memory."""
    largest = -(-int(counts.max()) // GROUP_UNIT) * GROUP_UNIT
    sizes = (largest, 4 * GROUP_UNIT, 2 * GROUP_UNIT, GROUP_UNIT)
    return min(sizes, key=lambda size: int((-(-counts // size)).sum()) * run_bytes(kind, size))
