"""Cuts this rank's shard from a whole adapter."""

from collections.abc import Iterable
from dataclasses import replace

import torch

from graft_server.adapters.changes import BaseModel, Changes
from graft_server.adapters.peft.tensors import Module
from graft_server.adapters.sharding.projections import added, matrix_update, no_update, stacked_updates
from graft_server.adapters.sharding.vocabulary import embedding_parts, head_parts
from graft_server.kernels.interface import AdapterTensors, Update
from graft_server.layers.binder import norm_parameters
from graft_server.weights.layout import NormPlace


def own_share(changes: Changes, base: BaseModel) -> AdapterTensors:
    layout = base.layout
    updates: dict[int, list[Update | None]] = {}
    for parameter, change in changes.matrices.items():
        placements = layout.placements[parameter]
        if placements[0].projection.site in layout.elsewhere:
            continue
        own: Iterable[Update] = (matrix_update(change, each, base.checkpoint) for each in placements)
        if placements[0].spelling.expert is not None:
            own = stacked_updates(change, placements)
        for placement, update in zip(placements, own, strict=True):
            slices = updates.setdefault(placement.projection.site, [None] * len(placement.projection.slices))
            # A merge may reach one slice under two names.
            earlier = slices[placement.position]
            slices[placement.position] = added(earlier, update) if earlier else update
    for name, module in changes.norms.items():
        updates[layout.norms[name].site] = [_norm_update(module, layout.norms[name], base)]

    embedding_update, embedding_rows = embedding_parts(changes.embedding, changes.vocab_size, base)
    head_update, head_rows = head_parts(changes.head, changes.vocab_size, base)
    for table, table_update in ((layout.embedding, embedding_update), (layout.head, head_update)):
        if table and table_update:
            updates[table.site] = [table_update]
    return AdapterTensors(
        {site: slices for site, slices in updates.items() if site not in layout.elsewhere},
        None if layout.embedding.site in layout.elsewhere else embedding_rows,
        None if layout.head and layout.head.site in layout.elsewhere else head_rows,
        uneven=base.is_split and any("weight" in each.tensors for each in changes.matrices.values()),
    )


def _norm_update(module: Module, place: NormPlace, base: BaseModel) -> Update:
    gain, shift = norm_parameters(
        place, base.spec, base.checkpoint, {str(role): each for role, each in module.items()}
    )
    return replace(
        no_update(len(gain), len(gain)), gain=gain, shift=torch.zeros_like(gain) if shift is None else shift
    )
