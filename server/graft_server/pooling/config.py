"""Reads the files of sentence-transformers. Each setting in them is followed, or refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from graft_common.errors import RefusalError
from graft_common.files import read_json, read_object
from graft_server.pooling.classifier_config import score_activation
from graft_server.pooling.input_config import (
    MODEL_CONFIG,
    InputConfig,
    positive_count,
    read_transformer_config,
)
from graft_server.spec.model import TaskName

MODULES = "modules.json"
AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
# For each transformer_task: the model that it loads, and the module that must come next.
TRANSFORMER_TASKS: dict[str, tuple[TaskName, str | None]] = {
    "feature-extraction": ("embed", "Pooling"),
    "sequence-classification": ("classify", None),
    "text-generation": ("generate", "LogitScore"),
}
# An adapter's author writes these lists, and every request of the step waits while they run.
MAX_MODULES = MAX_POOLING_MODES = 16
# Each mode with the switch that older configs set for it, in the order in which those are joined.
POOLING_SWITCHES = {
    "cls": "pooling_mode_cls_token",
    "max": "pooling_mode_max_tokens",
    "mean": "pooling_mode_mean_tokens",
    "mean_sqrt_len_tokens": "pooling_mode_mean_sqrt_len_tokens",
    "weightedmean": "pooling_mode_weightedmean_tokens",
    "lasttoken": "pooling_mode_lasttoken",
}


class Module(NamedTuple):
    kind: str
    # Its folder, inside the model's.
    path: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class PoolingConfig:
    input: InputConfig
    # What the Transformer module is: a body that embeds, a classifier, or a model with an LM head.
    transformer_task: TaskName
    is_cross_encoder: bool
    # Those after the Transformer.
    modules: tuple[Module, ...]
    # Empty without a Pooling module.
    pooling_modes: tuple[str, ...]
    truncate_dim: int | None
    score_activation: str | None


def is_cross_encoder(folder: Path) -> bool:
    return read_object(folder / MODEL_CONFIG).get("model_type") == "CrossEncoder"


def read_pooling_config(folder: Path) -> PoolingConfig | None:
    if not (folder / MODULES).exists():
        return None
    stated = read_object(folder / MODEL_CONFIG)
    model_type = stated.get("model_type", "SentenceTransformer")
    if model_type not in ("SentenceTransformer", "CrossEncoder"):
        raise RefusalError(
            f"{MODEL_CONFIG} has the model_type {model_type}. "
            "Only SentenceTransformer and CrossEncoder are served."
        )
    scores = model_type == "CrossEncoder"
    transformer_task, input_config = read_transformer_config(folder, stated)
    task, second = TRANSFORMER_TASKS[transformer_task]
    if task != "embed" and not scores:
        raise RefusalError(
            f"The transformer_task {transformer_task} gives no embedding. If the model is a reranker, set "
            f"model_type to CrossEncoder in {MODEL_CONFIG}."
        )
    modules = _modules(folder, second)
    if task == "embed":
        _check_names(modules, "scores" if scores else "sentence_embedding")
    return PoolingConfig(
        input_config,
        task,
        scores,
        tuple(modules),
        _pooling_modes(modules[0]) if task == "embed" else (),
        positive_count("truncate_dim", stated.get("truncate_dim")),
        score_activation(stated.get("activation_fn")) if scores else None,
    )


def _modules(folder: Path, second: str | None) -> list[Module]:
    """Those after the Transformer, of which the first must be `second`."""
    try:
        listed = [(str(each["type"]), Path(each["path"])) for each in read_json(folder / MODULES)]
    except (TypeError, KeyError):
        raise RefusalError(
            f"{MODULES} is not a list of modules with a type and a path. Save it again."
        ) from None
    required = ["Transformer", *filter(None, [second])]
    optional = AFTER_POOLING if second == "Pooling" else ()
    if len(listed) < len(required):
        raise RefusalError(
            f"{MODULES} has no {required[len(listed)]} module, so it defines no result. Add one."
        )
    if len(listed) > MAX_MODULES:
        raise RefusalError(f"{MODULES} lists {len(listed)} modules, and at most {MAX_MODULES} are served.")
    modules = []
    for position, (name, path) in enumerate(listed):
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else ""
        if kind not in (required[position : position + 1] or optional):
            raise RefusalError(
                f"The module {name} is not served at its place in {MODULES}. This model needs "
                f"sentence-transformers' {' and '.join(required)}, and may then have "
                f"{', '.join(optional) or 'no other'}."
            )
        if path.is_absolute() or ".." in path.parts or bool(path.parts) == (kind == "Transformer"):
            raise RefusalError(
                f"{MODULES} gives {kind} the path {str(path)!r}. Save the model again, with the Transformer "
                "at the top and each other module in a folder below."
            )
        if kind != "Transformer":
            modules.append(_module(kind, folder, path))
    return modules


def _module(kind: str, folder: Path, path: Path) -> Module:
    file = folder / path / "config.json"
    if kind not in ("Normalize", "Dropout") and not file.exists():
        raise RefusalError(
            f"{MODULES} lists {kind}, but {path / file.name} is missing. Copy that folder too."
        )
    return Module(kind, str(path), read_object(file))


def _check_names(modules: list[Module], result: str) -> None:
    """Each module must read what the one before it wrote, and the last must write the result."""
    for module in modules:
        wanted = {"module_input_name": "sentence_embedding"}
        wanted["module_output_name"] = result if module is modules[-1] else "sentence_embedding"
        for key, name in wanted.items():
            if (stated := module.settings.get(key) or "sentence_embedding") != name:
                raise RefusalError(
                    f"{module.kind} has the {key} {stated}; at its place only {name} is served."
                )


def _pooling_modes(pooling: Module) -> tuple[str, ...]:
    switched = [mode for mode, switch in POOLING_SWITCHES.items() if pooling.settings.get(switch)]
    stated = pooling.settings.get("pooling_mode") or switched or "mean"
    modes = tuple(map(str, stated if isinstance(stated, list) else [stated]))
    if len(modes) > MAX_POOLING_MODES:
        raise RefusalError(
            f"pooling_mode has {len(modes)} modes, and at most {MAX_POOLING_MODES} are served."
        )
    unknown = [mode for mode in modes if mode not in POOLING_SWITCHES] + [
        key
        for key, value in pooling.settings.items()
        if value and key.startswith("pooling_mode_") and key not in POOLING_SWITCHES.values()
    ]
    if unknown:
        raise RefusalError(
            f"The pooling {unknown[0]} is not served. These are: {', '.join(POOLING_SWITCHES)}."
        )
    return modes
