"""Reduces whatever an adapter does to a matrix to the kernels' one form, for this rank's slices."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from graft_server.adapters.config import LoraConfig
from graft_server.adapters.tensors import Module, Role
from graft_server.errors import RefusalError
from graft_server.kernels.interface import Update
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import Placement, Slice


def require_shapes(name: str, module: Module, shapes: dict[Role, tuple[int, ...]]) -> None:
    for role, tensor in module.items():
        what = {"a": "lora_A", "b": "lora_B", "b_bias": "lora_B bias"}.get(role, role)
        if role not in shapes:
            raise RefusalError(
                f"{name} has a {what}, which neither the base model nor the config accounts for."
            )
        if tensor.shape != shapes[role]:
            raise RefusalError(
                f"The {what} of {name} has shape {list(tensor.shape)}, but this base model and the config's "
                f"rank need {list(shapes[role])}. Check that the adapter was trained on this model."
            )
    for role in shapes.keys() - module.keys() - {"weight", "bias"}:
        raise RefusalError(
            f"{name} lacks its LoRA tensor {role!r}, which the config calls for. Save it again."
        )


def matrix_updates(
    name: str, key: str, module: Module, placements: Sequence[Placement], config: LoraConfig, base: Checkpoint
) -> Iterator[tuple[Placement, Update]]:
    """For a plain module. `key` is the name by which the config selects it."""
    outputs, inputs = placements[0].spelling.shape
    rank, scale = config.rank_and_scale(key)
    shapes: dict[Role, tuple[int, ...]] = {"weight": (outputs, inputs)}
    if placements[0].projection.biased:
        shapes["bias"] = (outputs,)
    if module.keys() - {"weight", "bias"}:
        shapes |= {"a": (rank, inputs), "b": (outputs, rank)}
        shapes |= {"magnitude": (outputs,)} if config.dora else {}
        shapes |= {"b_bias": (outputs,)} if config.lora_bias else {}
    require_shapes(name, module, shapes)

    for placement in placements:
        rows, columns = placement.slice.index(placement.spelling)
        own = {role: tensor if role == "a" else tensor[rows] for role, tensor in module.items()}
        if "a" in own:
            update = Update(own["a"][:, columns], own["b"], scale)
        else:
            update = Update(
                torch.empty(0, len(placement.slice.columns)), torch.empty(len(placement.slice.rows), 0), 1
            )
        if "weight" in own:
            update = _plus(update, own["weight"][:, columns].float() - base.matrix(placement.slice))
        if own.keys() & {"magnitude", "bias", "b_bias"}:
            gain = _dora_gain(own, scale, replace(placement.slice, columns=range(inputs)), base)
            update = replace(update, gain=gain, shift=_shift(own, scale, gain, placement, base))
        yield placement, update


def stacked_updates(
    name: str, module: Module, placements: Sequence[Placement], config: LoraConfig
) -> Iterator[tuple[Placement, Update]]:
    """For a parameter that stacks all experts, and whose A and B do too."""
    experts, outputs, inputs = placements[0].spelling.shape
    rank, scale = config.rank_and_scale(name)
    if config.peft_version.startswith(("0.17.", "0.18.")):
        raise RefusalError(
            f"PEFT {config.peft_version} saved stacked experts with inputs and outputs exchanged. "
            "Merge the adapter with that version, or train it with a later one."
        )
    require_shapes(name, module, {"a": (experts * rank, inputs), "b": (outputs, experts * rank)})
    columns = placements[0].slice.index(placements[0].spelling)[1]
    # One object for each expert, so that gate and up share it.
    a = torch.split(module["a"][:, columns], rank)
    if config.b_grouped_by_expert:
        b = module["b"].reshape(outputs, experts, rank).permute(1, 0, 2).contiguous()
    else:
        b = module["b"].reshape(outputs, rank, experts).permute(2, 0, 1).contiguous()
    for placement in placements:
        expert, (rows, _) = placement.spelling.expert, placement.slice.index(placement.spelling)
        assert expert is not None
        yield placement, Update(a[expert], b[expert, rows], scale)


def _plus(update: Update, difference: Tensor) -> Update:
    """A replaced weight is an update of full rank, with an identity on its narrower side."""
    if not difference.any():
        return update
    rows, columns = difference.shape
    a, b = (difference, torch.eye(rows)) if rows < columns else (torch.eye(columns), difference)
    return Update(torch.cat([update.a, a]), torch.cat([update.b.float() * update.scale, b], dim=1), 1)


def _dora_gain(own: Module, scale: float, whole_rows: Slice, base: Checkpoint) -> Tensor:
    if "magnitude" not in own:
        return torch.ones(len(whole_rows.rows))
    weight = own["weight"] if "weight" in own else base.matrix(whole_rows)
    norms: Tensor = torch.addmm(weight.float(), own["b"].float(), own["a"].float(), alpha=scale).norm(dim=1)
    return own["magnitude"] / norms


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
