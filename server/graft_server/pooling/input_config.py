"""How sentence-transformers prepares a text, as its files state it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypedDict

from graft_common.errors import RefusalError
from graft_common.files import read_object

MODEL_CONFIG = "config_sentence_transformers.json"
# Early versions named the file after the family.
TRANSFORMER_CONFIGS = tuple(
    f"sentence_{family}_config.json" for family in ("bert", "roberta", "distilbert", "xlm-roberta")
)
# For each transformer_task: the output of the model that is read, and its name for the next module.
OUTPUTS = {
    "feature-extraction": ("last_hidden_state", "token_embeddings"),
    "sequence-classification": ("logits", "scores"),
    "text-generation": ("logits", "causal_logits"),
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
TEMPLATE_SETTINGS = "processing_kwargs.chat_template."
# transformers takes these for itself. Any other goes to the template.
NO_TEMPLATE_VARIABLES = ("chat_template", "continue_final_message", "max_length", "padding", "truncation")


class MessageConfig(TypedDict):
    """For a model whose texts go through its chat template."""

    # Whether a message's content is a list of parts.
    structured: bool
    variables: dict[str, Any]
    # Whether a text that is truncated still ends as the template does.
    restore_suffix: bool


@dataclass(frozen=True)
class InputConfig:
    # None for the tokenizer's own limit.
    max_seq_length: int | None
    do_lower_case: bool
    prompts: dict[str, str]
    default_prompt: str
    messages: MessageConfig | None


def read_transformer_config(folder: Path, model_config: dict[str, Any]) -> tuple[str, InputConfig]:
    """With the module's transformer_task."""
    file = next(filter(Path.exists, (folder / name for name in TRANSFORMER_CONFIGS)), None)
    settings = _by_path(read_object(file)) if file else {}
    lengths = [positive_count(path, settings.pop(path, None)) for path in LENGTH_SETTINGS]
    do_lower_case = bool(settings.pop("do_lower_case", False))
    task = next((each for each in OUTPUTS if each == settings.get("transformer_task")), "feature-extraction")
    required = {"transformer_task": task, "module_output_name": OUTPUTS[task][1]}
    messages = _take_message_config(settings)
    for modality in ("text", "message") if messages else ("text",):
        required[f"modality_config.{modality}.method"] = "forward"
        required[f"modality_config.{modality}.method_output_name"] = OUTPUTS[task][0]
    for path, value in settings.items():
        if value not in (None, required.get(path)) and path.rpartition(".")[2] not in IGNORED_SETTINGS:
            raise RefusalError(
                f"{file and file.name} sets {path} to {value!r:.80}, which is not served. Remove it if the "
                "results do not depend on it."
            )
    return task, InputConfig(
        next(filter(None, lengths), None), do_lower_case, *_prompts(model_config), messages
    )


def positive_count(name: str, value: Any) -> int | None:
    if value is not None and (type(value) is not int or value < 1):
        raise RefusalError(f"{name} is {value!r:.80}, where sentence-transformers needs a number from 1 up.")
    return value


def _take_message_config(settings: dict[str, Any]) -> MessageConfig | None:
    if settings.get("modality_config.message.format") not in ("flat", "structured"):
        return None
    names = [path.removeprefix(TEMPLATE_SETTINGS) for path in settings if path.startswith(TEMPLATE_SETTINGS)]
    variables = {
        name: settings.pop(TEMPLATE_SETTINGS + name)
        for name in names
        if "." not in name and name not in NO_TEMPLATE_VARIABLES
    }
    return {
        "structured": settings.pop("modality_config.message.format") == "structured",
        "restore_suffix": bool(variables.pop("restore_suffix", True)),
        "variables": variables,
    }


def _prompts(model_config: dict[str, Any]) -> tuple[dict[str, str], str]:
    stated, name = model_config.get("prompts") or {}, model_config.get("default_prompt_name")
    if not isinstance(stated, dict) or not all(isinstance(each, str | None) for each in stated.values()):
        raise RefusalError(f"The prompts in {MODEL_CONFIG} must be an object of texts. Save the model again.")
    # These two always exist.
    prompts = {"query": "", "document": ""} | {key: text or "" for key, text in stated.items()}
    if name is not None and (not isinstance(name, str) or name not in prompts):
        raise RefusalError(
            f"The default_prompt_name {name!r} names no prompt in {MODEL_CONFIG}. Add it there."
        )
    return prompts, "" if name is None else prompts[name]


def _by_path(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested objects, with dots between their keys."""
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= _by_path(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
