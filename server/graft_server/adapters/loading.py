"""Matches an adapter's modules to the model. Each is applied or harmless, or the adapter is refused."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from graft_server.adapters.config import LoraConfig, read_adapter_config
from graft_server.adapters.projections import matrix_updates, stacked_updates
from graft_server.adapters.tensors import Module, read_modules
from graft_server.errors import RefusalError
from graft_server.kernels.interface import AdapterTensors, Update
from graft_server.models.spec import Spec
from graft_server.weights.checkpoint import Checkpoint
from graft_server.weights.layout import Layout, Placement


@dataclass(frozen=True)
class LoadedAdapter:
    tensors: AdapterTensors
    warnings: list[str]


def load_adapter(folder: Path, model_id: str, spec: Spec, layout: Layout, base: Checkpoint) -> LoadedAdapter:
    config = read_adapter_config(folder, spec.names.default_targets)
    projections: dict[int, list[Update | None]] = {}
    for name, module in read_modules(folder).items():
        if re.search(spec.names.unused, f"{name}.weight"):
            continue
        for placement, update in _updates(name, module, config, spec, layout, base):
            slices = projections.setdefault(
                placement.projection.site, [None] * len(placement.projection.slices)
            )
            if slices[placement.position]:
                raise RefusalError(f"The file adapts {name} under two names. Save one adapter at a time.")
            slices[placement.position] = update
    if not projections:
        raise RefusalError("None of the adapter's tensors affects this model's output.")

    warnings = _check_complete(projections, config, layout)
    if config.base_model and Path(config.base_model).name != Path(model_id).name:
        warnings.append(f"It was trained on {config.base_model}, and is served on {model_id}.")
    if config.unknown_fields:
        warnings.append(f"Like PEFT, Graft ignores these config fields: {', '.join(config.unknown_fields)}.")
    return LoadedAdapter(AdapterTensors(projections), warnings)


def _updates(
    name: str, module: Module, config: LoraConfig, spec: Spec, layout: Layout, base: Checkpoint
) -> Iterator[tuple[Placement, Update]]:
    weight = f"{name}.weight"
    if name.endswith(spec.names.embedding) or (
        name == spec.names.head and spec.tied_head and "weight" in module
    ):
        raise RefusalError(
            f"The adapter changes the embeddings ({name}), which is not served. Train it without."
        )
    if weight in layout.placements and len(layout.placements[weight][0].spelling.shape) == 2:
        by_parameter = config.targets_parameter(weight)
        if "a" in module and not by_parameter and not config.targets_module(name):
            raise RefusalError(
                f"The file has LoRA weights for {name}, but adapter_config.json does not target it. "
                "Use the config that the adapter was saved with."
            )
        return matrix_updates(
            name, weight if by_parameter else name, module, layout.placements[weight], config, base
        )
    if stack := _stacked_parameter(name, config, layout):
        return stacked_updates(stack, module, layout.placements[stack], config)
    if "a" not in module and "norm" in name.lower():
        raise RefusalError(f"The adapter replaces a norm ({name}), which is not served. Train it without.")
    raise RefusalError(
        f"The adapter has weights for {name}, which is no targeted projection of this model. "
        "Check that the adapter was trained on this model."
    )


def _stacked_parameter(name: str, config: LoraConfig, layout: Layout) -> str | None:
    """PEFT wraps a module once for each targeted parameter, and leaves their names out of its keys."""
    module, depth = re.subn(r"\.base_layer", "", name)
    outermost_first = [f"{module}.down_proj", f"{module}.gate_up_proj"]
    targeted = [
        each for each in outermost_first if each in layout.placements and config.targets_parameter(each)
    ]
    return targeted[depth] if depth < len(targeted) else None


def _check_complete(
    projections: dict[int, list[Update | None]], config: LoraConfig, layout: Layout
) -> list[str]:
    """PEFT leaves a target without weights as it was initialised, which is usually as no update."""
    missing = []
    for parameter, (placement, *_) in layout.placements.items():
        module, slices = parameter.removesuffix(".weight"), projections.get(placement.projection.site)
        if slices and slices[placement.position]:
            continue
        if config.saves(module):
            raise RefusalError(
                f"modules_to_save names {module}, but the file lacks its weights. Save it again."
            )
        named = config.target_modules != "all-linear" and config.targets_module(module)
        if named or config.targets_parameter(parameter):
            missing.append(module)
    if missing and config.starts_random:
        raise RefusalError(
            f"The config targets {missing[0]}, but the file has no weights for it. Save it again."
        )
    return [f"The config targets {missing[0]}, which has no weights and stays as it is."] if missing else []
