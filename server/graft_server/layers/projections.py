"""Where a layer's projections lie in a checkpoint, alone or fused with others."""

from collections.abc import Sequence
from typing import NamedTuple

from graft_server.spec.names import Names
from graft_server.weights.layout import Slice, Spelling


class Outputs(NamedTuple):
    module: str
    total: int
    # This rank's share of them.
    own: range


def split_by_output(names: Names, layer: int, parts: Sequence[Outputs], inputs: int) -> list[Slice]:
    """Parts that name the same module follow each other in its rows."""
    slices = []
    for position, part in enumerate(parts):
        counts = [each.total * (each.module == part.module) for each in parts]
        spellings = _spellings(names, layer, part.module, (sum(counts), inputs), sum(counts[:position]))
        slices.append(Slice(spellings, part.own, range(inputs), quantizable=True))
    return slices


def split_by_input(names: Names, layer: int, module: str, shape: tuple[int, int], own: range) -> Slice:
    return Slice(_spellings(names, layer, module, shape, 0), range(shape[0]), own, quantizable=True)


def _spellings(
    names: Names, layer: int, module: str, shape: tuple[int, int], first_row: int
) -> tuple[Spelling, ...]:
    return tuple(
        Spelling(f"{name}.weight", shape, first_row, transposed=names.transposed)
        for name in names.in_layer(layer, module)
    )
