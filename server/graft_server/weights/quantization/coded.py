"""A quantized matrix between its file and the kernels, and how a rank cuts its share from it."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from graft_server.kernels.quantized import BITS, GROUP_UNIT, Kind, Quantized


@dataclass(frozen=True)
class Coded:
    kind: Kind
    # uint8 [outputs, inputs], a code to a byte.
    codes: Tensor
    # Both are [outputs, groups].
    scales: Tensor
    zeros: Tensor | None
    # For each input. With activation order, a group's inputs lie all over the matrix.
    groups: Tensor

    def share(self, rows: slice, columns: slice) -> Quantized:
        """Sorts the columns by group. What the cut leaves of a group is padded to whole runs of one size."""
        groups = self.groups[columns].long()
        inputs, counts = len(groups), groups.bincount()
        size = _run_size(self.kind, counts)
        runs = -(-counts // size)
        padding = runs * size - counts
        by_group = groups.argsort(stable=True)
        order = torch.full((int(runs.sum()) * size,), inputs)
        order[torch.arange(inputs) + (padding.cumsum(0) - padding)[groups[by_group]]] = by_group

        in_order = torch.equal(order[:inputs], torch.arange(inputs))
        codes = pad(self.codes[rows, columns], (0, len(order) - inputs))
        codes = codes if in_order else codes[:, order]
        if BITS[self.kind] == 4:
            codes = codes[:, ::2] | codes[:, 1::2] << 4
        group_of_run = torch.repeat_interleave(runs)
        scales = self.scales[rows][:, group_of_run].float()
        zeros = None if self.zeros is None else self.zeros[rows][:, group_of_run].to(torch.uint8)
        return Quantized(
            self.kind,
            codes.contiguous(),
            scales.contiguous(),
            zeros,
            inputs,
            None if in_order else order.int(),
        )


def groups_of(size: int | None, inputs: int) -> Tensor:
    """Runs of `size` inputs, or one group of all."""
    return torch.arange(inputs) // (size or inputs)


def integer_kind(bits: int) -> Kind:
    return "int4" if bits <= 4 else "int8"


def run_bytes(kind: Kind, size: int) -> int:
    """Its codes, its scale and any zero."""
    return size * BITS[kind] // 8 + 4 + kind.startswith("int")


def unpack(words: Tensor, bits: int, count: int) -> Tensor:
    """The first fields of each row, which is one stream of bits with the lowest first."""
    octets = words.contiguous().view(torch.uint8)
    if 8 % bits == 0:
        fields = [octets >> shift & (2**bits - 1) for shift in range(0, 8, bits)]
        return torch.stack(fields, dim=-1).flatten(1)[:, :count]
    starts, octets = torch.arange(count) * bits, pad(octets, (0, 1)).short()
    pairs = octets[:, starts // 8] | octets[:, starts // 8 + 1] << 8
    return (pairs >> (starts % 8).short()).bitwise_and(2**bits - 1).to(torch.uint8)


def _run_size(kind: Kind, counts: Tensor) -> int:
    """The one that takes the least memory."""
    largest = -(-int(counts.max()) // GROUP_UNIT) * GROUP_UNIT
    sizes = (largest, 4 * GROUP_UNIT, 2 * GROUP_UNIT, GROUP_UNIT)
    return min(sizes, key=lambda size: int((-(-counts // size)).sum()) * run_bytes(kind, size))
