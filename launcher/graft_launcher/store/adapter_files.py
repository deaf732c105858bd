"""Which of a folder's or a repository's files make up an adapter."""

from collections.abc import Callable, Collection
from pathlib import Path

CONFIG = "adapter_config.json"
WEIGHTS_BY_PREFERENCE = ("adapter_model.safetensors", "adapter_model.bin")
TEMPLATE_FOLDER = "additional_chat_templates"
TOKENIZER_FILES = frozenset(
    (
        "tokenizer.json",
        "tokenizer_config.json",
        "tokenizer.model",
        "sentencepiece.bpe.model",
        "spiece.model",
        "special_tokens_map.json",
        "added_tokens.json",
        "vocab.json",
        "vocab.txt",
        "merges.txt",
        "chat_template.jinja",
        "chat_template.json",
    )
)
MAX_NAMES_SHOWN = 8


class AdapterError(Exception):
    """An adapter cannot be had. The message is shown to the caller who named it."""


def is_tokenizer_file(name: str) -> bool:
    folder, _, file = name.rpartition("/")
    return name in TOKENIZER_FILES or (folder == TEMPLATE_FOLDER and file.endswith(".jinja"))


def select_adapter_files(
    adapter_id: str, names: Collection[str], get_file: Callable[[str], Path]
) -> list[str]:
    """Choose among `names`, which are relative paths. `get_file` is only used to explain a refusal."""
    if CONFIG not in names:
        raise AdapterError(f"Adapter {adapter_id!r} {_why_no_adapter(names, get_file)}")
    weights = next((name for name in WEIGHTS_BY_PREFERENCE if name in names), None)
    if weights is None:
        hint = " (adapters.safetensors is MLX's format, which is not served yet)" * (
            "adapters.safetensors" in names
        )
        raise AdapterError(
            f"Adapter {adapter_id!r} has neither {' nor '.join(WEIGHTS_BY_PREFERENCE)}{hint}: "
            "save it with PEFT's save_pretrained."
        )
    return sorted([CONFIG, weights, *filter(is_tokenizer_file, names)])


def _why_no_adapter(names: Collection[str], get_file: Callable[[str], Path]) -> str:
    folders = [name.removesuffix(f"/{CONFIG}") for name in names if name.endswith(f"/{CONFIG}")]
    if folders:
        folders.sort(key=lambda folder: (len(folder), folder))  # checkpoint-500 before checkpoint-1000
        shown = ", ".join(folder[:100] for folder in folders[-MAX_NAMES_SHOWN:])
        more = f" and {len(folders) - MAX_NAMES_SHOWN} more" if len(folders) > MAX_NAMES_SHOWN else ""
        return f"has no {CONFIG} at its top. Use one of these folders in it as local: {shown}{more}."
    if "config.json" not in names:
        return f"has no {CONFIG}: name a folder or repository that PEFT's save_pretrained wrote."
    with get_file("config.json").open("rb") as config:
        if b'"medusa_num_heads"' in config.read(2**20):
            return "is a Medusa adapter, a kind that is not served: only LoRA adapters are."
    return f"has a config.json but no {CONFIG}, so it looks like a whole model: serve it with --model-id."
