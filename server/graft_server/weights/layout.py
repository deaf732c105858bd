"""Where a rank's weights lie in a model's parameters. Checkpoints and adapters are read by it."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

EMBEDDING_MODULE_ID = 0


@dataclass(frozen=True)
class WeightName:
    """One name under which files hold a matrix, alone or inside a larger parameter."""

    parameter: str
    shape: tuple[int, ...]
    first_row: int = 0
    # For a parameter that stacks all experts.
    expert: int | None = None
    # Whether files hold it, unless quantized, as [inputs, outputs]. The shape is the other way round.
    transposed: bool = False
    # The shape in files, if it is the weight of a convolution over patches.
    convolution_shape: tuple[int, ...] = ()


@dataclass(frozen=True)
class WeightSlice:
    """This rank's part of one [outputs, inputs] matrix."""

    weight_names: tuple[WeightName, ...]
    rows: range
    columns: range
    # Whether --quantize applies to it. Token tables and routers are small or sensitive.
    quantizable: bool = False
    # Whether the kernels multiply by its transpose: latent attention's keys, moved to the query's side.
    absorbed: bool = False

    def index(self, weight_name: WeightName) -> tuple[slice, slice]:
        first = weight_name.first_row
        return slice(first + self.rows.start, first + self.rows.stop), slice(
            self.columns.start, self.columns.stop
        )


@dataclass(frozen=True)
class Projection:
    """Matrices that read the same input, run as one."""

    # Its key in every adapter.
    module_id: int
    slices: tuple[WeightSlice, ...]
    biased: bool

    @property
    def outputs(self) -> int:
        return sum(len(each.rows) for each in self.slices)


@dataclass(frozen=True)
class Placement:
    """Where a part of some parameter ends up."""

    projection: Projection
    position: int
    weight_name: WeightName

    @property
    def slice(self) -> WeightSlice:
        return self.projection.slices[self.position]


@dataclass(frozen=True)
class NormLayout:
    module_id: int
    # The names that it goes by.
    modules: tuple[str, ...]
    # Of its parameters in files, and this rank's share of them once they are flattened.
    shape: tuple[int, ...]
    own: range
    # Folded into its parameters.
    scale: float
    # For these two, None stands for the model's.
    offset: float | None = None
    epsilon: float | None = None


@dataclass(frozen=True)
class TowerParameter:
    # In the tower's modules.
    name: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TowerLayout:
    """Of a vision tower and its projector."""

    # Those of its linear layers, which are among the model's placements.
    module_ids: range = range(0)
    # Its other tensors, by every name that they go by.
    parameters: Mapping[str, TowerParameter] = field(default_factory=dict)
    # Is found in every name, under any root, that has a part in encoding an image.
    names: str = ""


@dataclass
class ModelLayout:
    """All of a model that an adapter can change, by name."""

    embedding: Projection
    # A decoder's. It is among the placements too.
    head: Projection | None = None
    placements: dict[str, list[Placement]] = field(default_factory=dict)
    norms: dict[str, NormLayout] = field(default_factory=dict)
    num_modules: int = EMBEDDING_MODULE_ID + 1
    # Sites whose weights another stage of the pipeline has.
    other_stage_modules: set[int] = field(default_factory=set)
    # Where transformers' code would not see a change as it does under PEFT: any change to the first, and
    # any but LoRA on the module to the second.
    fixed_modules: set[int] = field(default_factory=set)
    fixed_weights: set[int] = field(default_factory=set)
    # Not if earlier tokens pass through the projections again, when the adapter is already on.
    serves_alora: bool = True
    tower: TowerLayout = field(default_factory=TowerLayout)

    def add(self, *slices: WeightSlice, biased: bool = False) -> Projection:
        projection = Projection(self._new_module_id(), slices, biased)
        for position, each in enumerate(slices):
            for weight_name in each.weight_names:
                placement = Placement(projection, position, weight_name)
                self.placements.setdefault(weight_name.parameter, []).append(placement)
        return projection

    def add_norm(
        self,
        modules: Iterable[str],
        shape: tuple[int, ...],
        own: range | None = None,
        scale: float = 1,
        offset: float | None = None,
        epsilon: float | None = None,
    ) -> NormLayout:
        place = NormLayout(
            self._new_module_id(),
            tuple(modules),
            shape,
            own or range(math.prod(shape)),
            scale,
            offset,
            epsilon,
        )
        self.norms |= dict.fromkeys(place.modules, place)
        return place

    def places(self, parameter: str) -> list[tuple[int, int]]:
        """The module and position of each slice in it, which are the same under any of its names."""
        return [(each.projection.module_id, each.position) for each in self.placements[parameter]]

    def is_in_tower(self, parameter: str) -> bool:
        return self.placements[parameter][0].projection.module_id in self.tower.module_ids

    def _new_module_id(self) -> int:
        self.num_modules += 1
        return self.num_modules - 1


def matrix(
    modules: Iterable[str], outputs: int, inputs: int, rows: range | None = None, columns: range | None = None
) -> WeightSlice:
    """The weight of a plain module, which goes by any of these names."""
    weight_names = tuple(WeightName(f"{module}.weight", (outputs, inputs)) for module in modules)
    return WeightSlice(
        weight_names, range(outputs) if rows is None else rows, range(inputs) if columns is None else columns
    )


def bias_name(weight: str) -> str:
    """A module's, or that of a parameter which stacks experts."""
    return weight.removesuffix("weight") + "bias" if weight.endswith("weight") else f"{weight}_bias"
