"""The experts' matmuls as MegaBlocks formulates them, on stk's block-sparse kernels.

Each expert's members are padded to whole blocks of rows, and the inner features of all experts lie side
by side, so that a block of rows is non-zero under its own expert only. The number of blocks is the
most that any routing could need, so nothing is read back from the device.
"""

import torch
from stk import Matrix, ops
from torch import Tensor
from torch.nn.functional import pad

from graft_common.errors import RefusalError
from graft_server.kernels.triton.batch import TritonBatch
from graft_server.kernels.triton.ops.routing import Routing
from graft_server.kernels.triton.weights import DeviceWeight

BLOCK = 128
WAY_OUT = "Use --moe-kernel grouped."


class BlockSparseMatmuls:
    def __init__(self, gate_up: DeviceWeight, down: DeviceWeight, max_pairs: int) -> None:
        if any(part.kind != "dense" for part in (*gate_up.parts, *down.parts)):
            raise RefusalError(f"stk does not multiply quantized experts. {WAY_OUT}")
        if gate_up.bias is not None:
            raise RefusalError(f"stk does not multiply experts that have biases. {WAY_OUT}")
        up_values, down_values = _whole_blocks(gate_up.parts[0].values), _whole_blocks(down.parts[0].values)
        if up_values.is_cuda and up_values.dtype == torch.float32:
            raise RefusalError(
                "stk rounds float32 to 19 bits. Use a 16-bit --dtype, or --moe-kernel grouped."
            )
        max_rows = _max_blocks(max_pairs, gate_up.experts) * BLOCK
        if max(up_values.numel(), max_rows * max(up_values.shape[1:])) >= 2**31:
            raise RefusalError(f"These experts are too large for stk's 32-bit offsets. {WAY_OUT}")
        self._experts = gate_up.experts
        self._gate_up = up_values.flatten(0, 1).T
        self._down = down_values.transpose(1, 2).flatten(0, 1).contiguous()

    def up(self, x: Tensor, out: Tensor, routing: Routing, batch: TritonBatch) -> None:
        owners, pairs, places = _arrange(routing)
        rows = _padded(x[pairs // routing.top_k], self._gate_up, len(self._gate_up))
        per_expert = self._gate_up.shape[1] // self._experts // BLOCK
        shape = rows.new_empty(1).expand(len(owners) * per_expert, BLOCK, BLOCK)
        blocks = ops.sdd(rows, self._gate_up, self._sparse(shape, owners)).data
        by_row = blocks.view(len(owners), per_expert, BLOCK, BLOCK).transpose(1, 2)
        out.copy_(by_row[places // BLOCK, places % BLOCK].flatten(1)[:, : out.shape[1]])

    def down(self, x: Tensor, out: Tensor, routing: Routing, batch: TritonBatch) -> None:
        owners, pairs, places = _arrange(routing)
        rows = _padded(x[pairs], self._down, len(self._down) // self._experts)
        blocks = rows.view(len(owners), BLOCK, -1, BLOCK).transpose(1, 2).flatten(0, 1).contiguous()
        out.copy_(ops.dsd(self._sparse(blocks, owners), self._down)[places, : out.shape[1]])

    def _sparse(self, blocks: Tensor, owners: Tensor) -> Matrix:
        per_expert, device = len(blocks) // len(owners), owners.device
        rows = torch.arange(len(blocks), device=device) // per_expert
        columns = (owners[:, None] * per_expert + torch.arange(per_expert, device=device)).flatten()
        offsets = torch.arange(len(owners) + 1, dtype=torch.int32, device=device) * per_expert
        size = (len(owners) * BLOCK, self._experts * per_expert * BLOCK)
        # The transpose is for gradients, and stk would compute it unless something is given.
        return Matrix(size, blocks, rows.int(), columns.int(), offsets, offsets, offsets, offsets)


def _max_blocks(pairs: int, experts: int) -> int:
    return pairs // BLOCK + min(experts, pairs)


def _whole_blocks(matrices: Tensor) -> Tensor:
    return pad(matrices, (0, -matrices.shape[2] % BLOCK, 0, -matrices.shape[1] % BLOCK))


def _padded(x: Tensor, like: Tensor, width: int) -> Tensor:
    return pad(x.to(like.dtype), (0, width - x.shape[1]))


def _arrange(routing: Routing) -> tuple[Tensor, Tensor, Tensor]:
    """The expert of each block, the pair of each row, and the row of each pair."""
    (experts, tokens), pairs, device = routing.members.shape, len(routing.shares), routing.counts.device
    own_blocks = (routing.counts.long() + BLOCK - 1) // BLOCK
    ends, block = own_blocks.cumsum(0), torch.arange(_max_blocks(pairs, experts), device=device)
    owners = torch.searchsorted(ends, block, right=True).clamp(max=experts - 1)
    place = (block - (ends - own_blocks)[owners])[:, None] * BLOCK + torch.arange(BLOCK, device=device)
    members = routing.members[owners[:, None], place.clamp(max=tokens - 1)]
    # Spare rows compute some pair again, and no pair reads them.
    by_row = torch.where(place < routing.counts[owners][:, None], members, pairs).flatten().long()
    places = by_row.new_zeros(pairs + 1).scatter_(0, by_row, torch.arange(len(by_row), device=device))
    return owners, by_row.clamp(max=pairs - 1), places[:pairs]
