"""Where a rank's weights lie in a model's parameters. Checkpoints and adapters are read by it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field

EMBEDDING_SITE = 0


@dataclass(frozen=True)
class Spelling:
    """One name under which files hold a matrix, alone or inside a larger parameter."""

    parameter: str
    shape: tuple[int, ...]
    first_row: int = 0
    # For a parameter that stacks all experts.
    expert: int | None = None
    # Whether files hold it, unless quantized, as [inputs, outputs]. The shape is the other way round.
    transposed: bool = False


@dataclass(frozen=True)
class Slice:
    """This rank's part of one [outputs, inputs] matrix."""

    spellings: tuple[Spelling, ...]
    rows: range
    columns: range
    # Whether --quantize applies to it. Token tables and routers are small or sensitive.
    quantizable: bool = False

    def index(self, spelling: Spelling) -> tuple[slice, slice]:
        first = spelling.first_row
        return slice(first + self.rows.start, first + self.rows.stop), slice(
            self.columns.start, self.columns.stop
        )


@dataclass(frozen=True)
class Projection:
    """Matrices that read the same input, run as one."""

    # Its key in every adapter.
    site: int
    slices: tuple[Slice, ...]
    biased: bool

    @property
    def outputs(self) -> int:
        return sum(len(each.rows) for each in self.slices)


@dataclass(frozen=True)
class Placement:
    """Where a part of some parameter ends up."""

    projection: Projection
    position: int
    spelling: Spelling

    @property
    def slice(self) -> Slice:
        return self.projection.slices[self.position]


@dataclass(frozen=True)
class NormPlace:
    site: int
    # The names that it goes by.
    modules: tuple[str, ...]
    # Of its parameters in files, and this rank's share of them once they are flattened.
    shape: tuple[int, ...]
    own: range
    # Folded into its parameters.
    scale: float


@dataclass
class Layout:
    """All of a model that an adapter can change, by name."""

    embedding: Projection
    # A decoder's. It is among the placements too.
    head: Projection | None = None
    placements: dict[str, list[Placement]] = field(default_factory=dict)
    norms: dict[str, NormPlace] = field(default_factory=dict)
    site_count: int = EMBEDDING_SITE + 1
    # Sites whose weights another stage of the pipeline has.
    elsewhere: set[int] = field(default_factory=set)

    def add(self, *slices: Slice, biased: bool = False) -> Projection:
        projection = Projection(self._new_site(), slices, biased)
        for position, each in enumerate(slices):
            for spelling in each.spellings:
                placement = Placement(projection, position, spelling)
                self.placements.setdefault(spelling.parameter, []).append(placement)
        return projection

    def add_norm(
        self, modules: Iterable[str], shape: tuple[int, ...], own: range | None = None, scale: float = 1
    ) -> NormPlace:
        place = NormPlace(self._new_site(), tuple(modules), shape, own or range(math.prod(shape)), scale)
        self.norms |= dict.fromkeys(place.modules, place)
        return place

    def places(self, parameter: str) -> list[tuple[int, int]]:
        """The site and position of each slice in it, which are the same under any of its names."""
        return [(each.projection.site, each.position) for each in self.placements[parameter]]

    def _new_site(self) -> int:
        self.site_count += 1
        return self.site_count - 1


def matrix(
    modules: Iterable[str], outputs: int, inputs: int, rows: range | None = None, columns: range | None = None
) -> Slice:
    """The weight of a plain module, which goes by any of these names."""
    spellings = tuple(Spelling(f"{module}.weight", (outputs, inputs)) for module in modules)
    return Slice(
        spellings, range(outputs) if rows is None else rows, range(inputs) if columns is None else columns
    )


def bias_name(weight: str) -> str:
    return weight.removesuffix("weight") + "bias"
