"""Reduces whatever an adapter does to a matrix to the kernels' one form, for this rank's slices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graft_server.adapters.changes import MatrixChange
from graft_server.adapters.peft.tensors import Module
from graft_server.kernels.interface import LoraWeights
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import Placement, WeightSlice


def empty_lora(outputs: int, inputs: int) -> LoraWeights:
    return LoraWeights(torch.empty(0, inputs), torch.empty(outputs, 0), 1)


def concat_loras(first: LoraWeights, second: LoraWeights) -> LoraWeights:
    """Their exact sum, side by side in rank. Neither has a gain yet."""
    b = torch.cat([each.b.float() * each.scale for each in (first, second)], dim=1)
    return LoraWeights(torch.cat([first.a, second.a]), b, 1)


def stacked_loras(change: MatrixChange, placements: Sequence[Placement]) -> Iterator[LoraWeights]:
    columns = placements[0].slice.index(placements[0].weight_name)[1]
    # One object for each expert, so that gate and up share it.
    a = change.tensors["a"][:, :, columns].unbind()
    for placement in placements:
        expert, (rows, _) = placement.weight_name.expert, placement.slice.index(placement.weight_name)
        assert expert is not None
        yield LoraWeights(a[expert], change.tensors["b"][expert, rows], change.scale)


def matrix_lora(change: MatrixChange, placement: Placement, base: Checkpoint) -> LoraWeights:
    part, scale = placement.slice, change.scale
    rows, columns = part.index(placement.weight_name)
    own = change.tensors
    if len(part.rows) < placement.weight_name.shape[0]:
        own = {role: tensor if role == "a" else tensor[rows] for role, tensor in own.items()}
    if part.absorbed:
        return _absorbed_lora(own, scale, part, base)
    if "a" in own:
        # The slices of a fused module get the very same A, so that the kernels apply it once.
        a = own["a"] if own["a"].shape[1] == len(part.columns) else own["a"][:, columns]
        lora = LoraWeights(a, own["b"], scale)
    else:
        lora = empty_lora(len(part.rows), len(part.columns))
    if "weight" in own:
        lora = _replacing(lora, own["weight"][:, columns].float() - base.matrix(part))
    if not own.keys() & {"magnitude", "bias", "b_bias"}:
        return lora
    gain = torch.ones(len(part.rows))
    if "magnitude" in own:
        whole_rows = replace(part, columns=range(placement.weight_name.shape[1]))
        weight = own["weight"] if "weight" in own else base.matrix(whole_rows)
        gain = dora_gain(own["magnitude"], with_lora(weight, own["a"], own["b"], scale))
    return replace(lora, gain=gain, shift=_shift(own, scale, gain, placement, base))


def with_lora(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return torch.addmm(weight.float(), b.float(), a.float(), alpha=scale)


def dora_gain(magnitude: Tensor, adapted: Tensor) -> Tensor:
    return magnitude.float() / adapted.square().sum(dim=1).sqrt()


def _absorbed_lora(own: Module, scale: float, part: WeightSlice, base: Checkpoint) -> LoraWeights:
    """For the transpose. A bias would add the same to all of a query's scores, which changes nothing."""
    if not own.keys() & {"weight", "magnitude"}:
        return LoraWeights(own["b"].T, own["a"].T, scale)
    unchanged = base.matrix(part).float()
    weight = own.get("weight", unchanged).float()
    if "a" in own:
        weight = with_lora(weight, own["a"], own["b"], scale)
    if "magnitude" in own:
        weight = weight * dora_gain(own["magnitude"], weight)[:, None]
    return _replacing(empty_lora(len(part.columns), len(part.rows)), (weight - unchanged).T)


def _replacing(lora: LoraWeights, difference: Tensor) -> LoraWeights:
    """A replaced weight is a LoRA of full rank, with an identity on its narrower side."""
    if not difference.any():
        return lora
    rows, columns = difference.shape
    a, b = (difference, torch.eye(rows)) if rows < columns else (torch.eye(columns), difference)
    return concat_loras(lora, LoraWeights(a, b, 1))


def _shift(own: Module, scale: float, gain: Tensor, placement: Placement, base: Checkpoint) -> Tensor:
    """Takes out the base's bias, which the gain must not scale, and puts in the adapter's."""
    shift = torch.zeros_like(gain)
    # Where ranks split the inputs, only the first adds biases.
    if placement.slice.columns.start > 0:
        return shift
    if placement.projection.biased:
        bias = base.bias(placement.slice)
        shift += own.get("bias", bias) - gain * bias
    return shift + scale * own["b_bias"].float() if "b_bias" in own else shift
