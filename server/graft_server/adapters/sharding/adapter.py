"""Cuts this rank's shard from a whole adapter."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from graft_server.adapters.changes import AdapterChanges, BaseModel
from graft_server.adapters.peft.tensors import Module
from graft_server.adapters.sharding.projections import concat_loras, empty_lora, matrix_lora, stacked_loras
from graft_server.adapters.sharding.vocabulary import embedding_parts, head_parts
from graft_server.kernels.interface import AdapterTensors, LoraWeights
from graft_server.layers.binder import norm_parameters
from graft_server.weights.layout import NormLayout


def shard_adapter(changes: AdapterChanges, base: BaseModel) -> AdapterTensors:
    layout = base.layout
    loras: dict[int, list[LoraWeights | None]] = {}
    for parameter, change in changes.matrices.items():
        placements = layout.placements[parameter]
        if placements[0].projection.module_id in layout.other_stage_modules:
            continue
        own: Iterable[LoraWeights] = (matrix_lora(change, each, base.checkpoint) for each in placements)
        if placements[0].weight_name.expert is not None:
            own = stacked_loras(change, placements)
        for placement, lora in zip(placements, own, strict=True):
            slices = loras.setdefault(
                placement.projection.module_id, [None] * len(placement.projection.slices)
            )
            # A merge may reach one slice under two names.
            earlier = slices[placement.position]
            slices[placement.position] = concat_loras(earlier, lora) if earlier else lora
    for name, module in changes.norms.items():
        loras[layout.norms[name].module_id] = [_norm_lora(module, layout.norms[name], base)]

    embedding_lora, embedding_rows = embedding_parts(changes.embedding, changes.vocab_size, base)
    head_lora, head_rows = head_parts(changes.head, changes.vocab_size, base)
    for table, table_lora in ((layout.embedding, embedding_lora), (layout.head, head_lora)):
        if table and table_lora:
            loras[table.module_id] = [table_lora]
    return AdapterTensors(
        {
            module_id: slices
            for module_id, slices in loras.items()
            if module_id not in layout.other_stage_modules
        },
        None if layout.embedding.module_id in layout.other_stage_modules else embedding_rows,
        None if layout.head and layout.head.module_id in layout.other_stage_modules else head_rows,
        uneven=base.is_split and any("weight" in each.tensors for each in changes.matrices.values()),
    )


def _norm_lora(module: Module, place: NormLayout, base: BaseModel) -> LoraWeights:
    gain, shift = norm_parameters(
        place, base.spec, base.checkpoint, {str(role): each for role, each in module.items()}
    )
    return replace(
        empty_lora(len(gain), len(gain)), gain=gain, shift=torch.zeros_like(gain) if shift is None else shift
    )
