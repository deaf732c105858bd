"""Where a layer's projections lie in a checkpoint, alone or fused with others."""

from collections.abc import Sequence
from typing import NamedTuple

from graft_server.spec.names import ModuleNames
from graft_server.weights.layout import WeightName, WeightSlice


class Outputs(NamedTuple):
    module: str
    total: int
    # This rank's share of them.
    own: range


def column_parallel(
    names: ModuleNames, layer: int, parts: Sequence[Outputs], inputs: int
) -> list[WeightSlice]:
    """Parts that name the same module follow each other in its rows."""
    slices = []
    for position, part in enumerate(parts):
        counts = [each.total * (each.module == part.module) for each in parts]
        weight_names = _weight_names(names, layer, part.module, (sum(counts), inputs), sum(counts[:position]))
        slices.append(WeightSlice(weight_names, part.own, range(inputs), quantizable=True))
    return slices


def row_parallel(
    names: ModuleNames, layer: int, module: str, shape: tuple[int, int], own: range
) -> WeightSlice:
    return WeightSlice(_weight_names(names, layer, module, shape, 0), range(shape[0]), own, quantizable=True)


def _weight_names(
    names: ModuleNames, layer: int, module: str, shape: tuple[int, int], first_row: int
) -> tuple[WeightName, ...]:
    return tuple(
        WeightName(f"{name}.weight", shape, first_row, transposed=names.transposed)
        for name in names.in_layer(layer, module)
    )
