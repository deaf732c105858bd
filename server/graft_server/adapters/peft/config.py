"""Reads `adapter_config.json` as PEFT does, and refuses the kinds that are not served."""

import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from graft_common.errors import RefusalError
from graft_common.files import read_json
from graft_server.adapters.peft.matching import Matcher, Targets
from graft_server.spec.model import TaskName, architecture_task

MAX_FILE_BYTES = 16 * 2**20

# Fields that turn on other maths.
OTHER_KINDS = {
    "arrow_config": "Arrow routing",
    "enable_lora": "an early merged-QKV layout",
    "kasa_config": "KaSA",
    "layer_replication": "layer replication",
    "use_bdlora": "block-diagonal LoRA",
    "use_qalora": "QA-LoRA",
}
# The other initialisations change the base model's weights.
HARMLESS_INITIALISATIONS = (True, False, None, "gaussian", "eva", "orthogonal", "mica", "nora")
# Fields that matter in training alone, or whose effect shows in the tensors.
IGNORED_FIELDS = frozenset(
    """astra_config bias corda_config eva_config fan_in_fan_out
    inference_mode loftq_config lora_dropout lora_ga_config megatron_config megatron_core merge_weights
    monteclora_config qalora_group_size quantization_config revision runtime_config
    use_cache use_gradient_checkpointing use_reentrant velora_config""".split()  # noqa: SIM905
)
TASK_TYPES: dict[str, TaskName] = {
    "CAUSAL_LM": "generate",
    "FEATURE_EXTRACTION": "embed",
    "SEQ_CLS": "classify",
    "TOKEN_CLS": "token_classify",
}
# How PEFT and its forks name a field that turns on a variant of LoRA, or sets its scale.
VARIANT_FIELD = re.compile(r"^(use|enable|apply)_|_config$|alpha|scal(e|ing)", re.IGNORECASE)


@dataclass(frozen=True)
class LoraConfig:
    rank: int
    alpha: float
    rank_pattern: dict[str, int]
    alpha_pattern: dict[str, float]
    rank_stabilized: bool
    dora: bool
    lora_bias: bool
    target_modules: Targets
    exclude_modules: Targets
    target_parameters: frozenset[str]
    modules_to_save: frozenset[str]
    # For each module that has trainable tokens; the key "" stands for the embedding.
    trainable_tokens: dict[str, list[int]]
    # Whether a tied embedding and head share what is saved for either.
    keeps_tying: bool
    invocation_tokens: list[int]
    layers: list[int]
    layer_lists: list[str]
    # Whether a targeted module that has no saved weights would get a random update from PEFT.
    starts_random: bool
    # Whether the columns of a stacked B come expert by expert, rather than rank by rank.
    b_grouped_by_expert: bool
    peft_version: str
    base_model: str
    # As stated, which may be wrong.
    task: TaskName | None
    unknown_fields: list[str]
    _matcher: Matcher = field(default_factory=Matcher)

    def rank_and_scale(self, name: str) -> tuple[int, float]:
        rank = self._matcher.patterned(self.rank_pattern, name, self.rank)
        alpha = self._matcher.patterned(self.alpha_pattern, name, self.alpha)
        return int(rank), alpha / (math.sqrt(rank) if self.rank_stabilized else rank)

    def targets_parameter(self, name: str) -> bool:
        return self._matcher.named(self.target_parameters, name)

    def saves(self, module: str) -> bool:
        return self._matcher.named(self.modules_to_save, module)

    def token_ids(self, module: str, is_embedding: bool) -> list[int]:
        """The tokens whose rows in this module were trained."""
        for key, ids in self.trainable_tokens.items():
            if self._matcher.named(frozenset([key]), module) or (is_embedding and not key):
                return ids
        return []

    def targets_module(self, name: str) -> bool:
        if self._matcher.named(self.exclude_modules, name) or self.saves(name):
            return False
        targets = self.target_modules
        if isinstance(targets, str):
            return targets.lower() == "all-linear" or self._matcher.named(targets, name)
        return name in targets or (self._matcher.named(targets, name) and self._in_layers(name))

    def _in_layers(self, name: str) -> bool:
        if not self.layers:
            return True
        for pattern in [rf"(?:^|.*?\.){each}" for each in self.layer_lists] or [r".*?\.[^.]*"]:
            if found := self._matcher.match(rf"{pattern}\.(?P<layer>\d+)\..*", name):
                return int(found["layer"]) in self.layers
        return False


def read_config_file(folder: Path) -> dict[str, Any]:
    file = folder / "adapter_config.json"
    if file.exists() and file.stat().st_size > MAX_FILE_BYTES:
        raise RefusalError(f"adapter_config.json is over {MAX_FILE_BYTES} bytes. Shorten its lists.")
    stated = read_json(file)
    if not isinstance(stated, dict):
        raise RefusalError(
            "adapter_config.json must hold a JSON object, as PEFT's save_pretrained writes it."
        )
    return stated


def parse_config(stated: dict[str, Any], default_targets: tuple[str, ...]) -> LoraConfig:
    fields = _Fields(stated)
    _refuse_other_kinds(fields)
    parameters = frozenset(fields.take_list("target_parameters", str))
    targets = fields.take_targets("target_modules") or frozenset(() if parameters else default_targets)
    config = LoraConfig(
        rank=fields.take("r", int, 8),
        alpha=fields.take("lora_alpha", int | float, 8),
        rank_pattern=fields.take_patterns("rank_pattern", int),
        alpha_pattern=fields.take_patterns("alpha_pattern", int | float),
        rank_stabilized=fields.take("use_rslora", bool, False),
        dora=fields.take("use_dora", bool, False),
        lora_bias=fields.take("lora_bias", bool, False),
        target_modules=targets,
        exclude_modules=fields.take_targets("exclude_modules"),
        target_parameters=parameters,
        modules_to_save=frozenset(fields.take_list("modules_to_save", str)),
        trainable_tokens=_trainable_tokens(fields),
        keeps_tying=fields.take("ensure_weight_tying", bool, False),
        invocation_tokens=fields.take_list("alora_invocation_tokens", int),
        layers=fields.take_list("layers_to_transform", int),
        layer_lists=fields.take_list("layers_pattern", str),
        starts_random=_initialisation(fields) is False,
        b_grouped_by_expert=_b_layout(fields) == "grouped_by_expert",
        peft_version=fields.take("peft_version", str, ""),
        base_model=fields.take("base_model_name_or_path", str, ""),
        task=_task(fields),
        unknown_fields=[name for name, value in fields.left.items() if value and name not in IGNORED_FIELDS],
    )
    for name in filter(VARIANT_FIELD.search, config.unknown_fields):
        raise RefusalError(
            f"adapter_config.json sets {name:.80}, which is not known and may change what the weights mean. "
            "Merge the adapter with the library that trained it, or remove the field if it only served that."
        )
    if stated.get("lora_alpha", 8) is None:
        raise RefusalError("In adapter_config.json, lora_alpha is null. Set it to the value of the training.")
    alphas = [config.alpha, *config.alpha_pattern.values()]
    if not all(1 <= rank < 2**31 for rank in (config.rank, *config.rank_pattern.values())) or not all(
        abs(alpha) < 1e30 for alpha in alphas
    ):
        raise RefusalError("In adapter_config.json, ranks must be 1 or more and alphas must be finite.")
    return config


class _Fields:
    """The config's fields, checked as they are taken. Null stands for the default."""

    def __init__(self, stated: dict[str, Any]) -> None:
        self.left = dict(stated)

    def take(self, name: str, kind: Any, default: Any) -> Any:
        value = self.left.pop(name, None)
        return default if value is None else self._checked(name, value, kind)

    def take_list(self, name: str, kind: Any) -> list[Any]:
        value = self.take(name, list | kind, [])
        return [self._checked(name, each, kind) for each in (value if isinstance(value, list) else [value])]

    def take_targets(self, name: str) -> Targets:
        return (
            self.left.pop(name)
            if isinstance(self.left.get(name), str)
            else frozenset(self.take_list(name, str))
        )

    def take_patterns(self, name: str, kind: Any) -> dict[str, Any]:
        return {key: self._checked(name, value, kind) for key, value in self.take(name, dict, {}).items()}

    def _checked(self, name: str, value: Any, kind: Any) -> Any:
        if not isinstance(value, kind):
            expected = getattr(kind, "__name__", kind)
            raise RefusalError(
                f"In adapter_config.json, {name} holds {value!r:.80}, where PEFT needs {expected}."
            )
        return value


def _refuse_other_kinds(fields: _Fields) -> None:
    method = fields.take("peft_type", str, None)
    if method is None:
        raise RefusalError(
            "adapter_config.json has no peft_type. Save the adapter with PEFT's save_pretrained."
        )
    if not (method.isascii() and method.isidentifier()):
        raise RefusalError(f"In adapter_config.json, peft_type holds {method!r:.80}, not 'LORA'.")
    if method.upper() != "LORA":
        raise RefusalError(f"{method} adapters are not served; LoRA is. Merge this one into the base model.")
    for name, kind in OTHER_KINDS.items():
        if fields.left.pop(name, None):
            raise RefusalError(f"This adapter uses {kind} ({name}), which is not served. Train it without.")


def _initialisation(fields: _Fields) -> bool | str:
    name: bool | str = fields.take("init_lora_weights", bool | str, True)
    if (name.lower() if isinstance(name, str) else name) not in HARMLESS_INITIALISATIONS:
        raise RefusalError(
            f"init_lora_weights={name!r} changes the base model's weights, which all adapters share. "
            "Convert it with PEFT's save_pretrained(path_initial_model_for_weight_conversion=...)."
        )
    return name


def _task(fields: _Fields) -> TaskName | None:
    """Where it is given no task_type, PEFT notes the model's class."""
    task_type, mapping = fields.left.pop("task_type", None), fields.left.pop("auto_mapping", None)
    if task_type or not isinstance(mapping, dict):
        return TASK_TYPES.get(str(task_type).upper())
    return architecture_task(str(mapping.get("base_model_class")))


def _trainable_tokens(fields: _Fields) -> dict[str, list[int]]:
    stated = fields.take("trainable_token_indices", list | dict, {})
    by_module = stated if isinstance(stated, dict) else {"": stated}
    name = "trainable_token_indices"
    return {module: _Fields({name: ids}).take_list(name, int) for module, ids in by_module.items()}


def _b_layout(fields: _Fields) -> str:
    layout: str = fields.take("lora_B_layout", str, "rank_major")
    if layout not in ("rank_major", "grouped_by_expert"):
        raise RefusalError(f"lora_B_layout={layout!r} is not known; rank_major and grouped_by_expert are.")
    return layout
