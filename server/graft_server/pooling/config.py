"""Reads the files of sentence-transformers. Each setting in them is followed, or refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from graft_common.errors import RefusalError
from graft_common.files import read_json, read_object

MODULES = "modules.json"
MODEL_CONFIG = "config_sentence_transformers.json"
# Early versions named the file after the family.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json" for family in ("bert", "roberta", "distilbert", "xlm-roberta")
)
AFTER_POOLING = ("Dense", "LayerNorm", "Normalize", "Dropout")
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
# Settings of the Transformer module, by their paths in its config, that are served with this value only.
REQUIRED_VALUES = {
    "transformer_task": "feature-extraction",
    "module_output_name": "token_embeddings",
    "modality_config.text.method": "forward",
    "modality_config.text.method_output_name": "last_hidden_state",
}
# In order of precedence.
LENGTH_SETTINGS = (
    "processing_kwargs.text.max_length",
    "tokenizer_args.model_max_length",
    "processor_kwargs.model_max_length",
    "max_seq_length",
)
# These choose how the same vector is computed, or apply only to `encode_query` and `encode_document`.
IGNORED_SETTINGS = frozenset(
    """add_pooling_layer attn_implementation backend document_length dtype query_length torch_dtype
    trust_remote_code unpad_inputs""".split()  # noqa: SIM905
)


class Module(NamedTuple):
    kind: str
    # Its folder, inside the model's.
    path: str
    settings: Mapping[str, Any]


@dataclass(frozen=True)
class InputConfig:
    """How a text is prepared."""

    # None for the tokenizer's own limit.
    max_seq_length: int | None
    do_lower_case: bool
    prompt: str


@dataclass(frozen=True)
class EmbeddingConfig:
    input: InputConfig
    pooling_modes: tuple[str, ...]
    include_prompt: bool
    after_pooling: tuple[Module, ...]
    truncate_dim: int | None


def read_embedding_config(folder: Path) -> EmbeddingConfig | None:
    if not (folder / MODULES).exists():
        return None
    stated = read_object(folder / MODEL_CONFIG)
    if (model_type := stated.get("model_type", "SentenceTransformer")) != "SentenceTransformer":
        raise RefusalError(
            f"{MODEL_CONFIG} has the model_type {model_type}; only SentenceTransformer is served."
        )
    pooling, *after_pooling = _modules(folder)
    return EmbeddingConfig(
        _input_config(folder, _default_prompt(stated)),
        _pooling_modes(pooling),
        bool(pooling.settings.get("include_prompt", True)),
        tuple(after_pooling),
        _count("truncate_dim", stated.get("truncate_dim")),
    )


def _modules(folder: Path) -> list[Module]:
    """From the pooling on."""
    try:
        listed = [(str(each["type"]), Path(each["path"])) for each in read_json(folder / MODULES)]
    except (TypeError, KeyError):
        raise RefusalError(
            f"{MODULES} is not a list of modules with a type and a path. Save it again."
        ) from None
    if len(listed) < 2:
        raise RefusalError(f"{MODULES} has no Pooling module, so it defines no embedding. Add one.")
    if len(listed) > MAX_MODULES:
        raise RefusalError(f"{MODULES} lists {len(listed)} modules, and at most {MAX_MODULES} are served.")
    modules = []
    for position, (name, path) in enumerate(listed):
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else None
        if kind not in [("Transformer",), ("Pooling",), AFTER_POOLING][min(position, 2)]:
            raise RefusalError(
                f"The module {name} is not served at its place in {MODULES}. A model needs the Transformer "
                f"and the Pooling of sentence-transformers, and may then have {', '.join(AFTER_POOLING)}."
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
    settings = read_object(file)
    for key in ("module_input_name", "module_output_name"):
        if settings.get(key) not in (None, "sentence_embedding"):
            raise RefusalError(f"{kind} has the {key} {settings[key]}; only sentence_embedding is served.")
    return Module(kind, str(path), settings)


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


def _default_prompt(stated: dict[str, Any]) -> str:
    name, prompts = stated.get("default_prompt_name"), stated.get("prompts")
    if name is None:
        return ""
    # These two always exist.
    known = {"query": "", "document": ""} | (prompts if isinstance(prompts, dict) else {})
    if not isinstance(name, str) or name not in known or not isinstance(known[name], str | None):
        raise RefusalError(
            f"The default_prompt_name {name!r} names no prompt in {MODEL_CONFIG}. Add it there."
        )
    return known[name] or ""


def _input_config(folder: Path, prompt: str) -> InputConfig:
    file = next(filter(Path.exists, (folder / name for name in TRANSFORMER_CONFIGS)), None)
    settings = _by_path(read_object(file)) if file else {}
    lengths = [_count(path, settings.pop(path, None)) for path in LENGTH_SETTINGS]
    do_lower_case = bool(settings.pop("do_lower_case", False))
    for path, value in settings.items():
        if value not in (None, REQUIRED_VALUES.get(path)) and path.rpartition(".")[2] not in IGNORED_SETTINGS:
            raise RefusalError(
                f"{file and file.name} sets {path} to {value!r:.80}, which is not served. Remove it if the "
                "embeddings do not depend on it."
            )
    return InputConfig(next(filter(None, lengths), None), do_lower_case, prompt)


def _by_path(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested objects, with dots between their keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _by_path(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat


def _count(name: str, value: Any) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise RefusalError(f"{name} is {value!r:.80}, where sentence-transformers needs a number from 1 up.")
    return value
