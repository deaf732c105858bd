"""Which of a folder's or a repository's files make up an adapter."""

import re
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path

from graft_common.sizes import format_bytes
from graft_store.errors import AdapterError

CONFIG = "adapter_config.json"
WEIGHTS_BY_PREFERENCE = (
    "adapter_model.safetensors",
    "adapter_model.bin",
    "adapters.safetensors",
    "adapter_model.pt",
)
# Beside an adapter, it describes Medusa heads or names a classifier's labels.
MODEL_CONFIG = "config.json"
MEDUSA_WEIGHTS = ("medusa_lm_head.safetensors", "medusa_lm_head.pt")
TORCHTUNE_EPOCH = re.compile(r"adapter_([0-9]{1,9})\.pt")
# The only folders that a refusal lists. Others may be other callers' adapters.
CHECKPOINT = re.compile(r"(checkpoint|epoch|step|global_step|final|best|last)[\w.-]*")
GENERATION_CONFIG = "generation_config.json"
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
MODULES = "modules.json"
# What sentence-transformers saves: its settings, and for each module a folder such as 1_Pooling.
MODULE_FOLDER = re.compile(r"[0-9]+_\w+")
SENTENCE_FILE = re.compile(
    r"modules\.json|config_sentence_transformers\.json|sentence_[\w-]+_config\.json"
    rf"|{MODULE_FOLDER.pattern}/(config\.json|model\.safetensors|pytorch_model\.bin)"
)
MAX_FILES = 64
MAX_IDS_SHOWN = 8
# gRPC drops a status of more than a few kilobytes.
MAX_SHOWN_BYTES = 1200
CHUNK_BYTES = 2**18

# Gives the contents of a file by its name, in chunks.
Reader = Callable[[str], Iterable[bytes]]


def is_tokenizer_file(name: str) -> bool:
    folder, _, file = name.rpartition("/")
    return name in TOKENIZER_FILES or (folder == TEMPLATE_FOLDER and file.endswith(".jinja"))


def read_chunks(file: Path) -> Iterator[bytes]:
    with file.open("rb", buffering=0) as reader:
        while chunk := reader.read(CHUNK_BYTES):
            yield chunk


def adapter_folders(names: Iterable[str]) -> list[str]:
    """The subfolders that hold an adapter, with checkpoint-500 before checkpoint-1000."""
    folders = [name.removesuffix(f"/{CONFIG}") for name in names if name.endswith(f"/{CONFIG}")]
    return sorted(folders, key=lambda folder: re.sub(r"[0-9]+", lambda digits: digits[0].zfill(20), folder))


def subfolder_id(adapter_id: str, folder: str) -> str:
    return f"{adapter_id.rstrip('/')}/{folder}"


def select_adapter_files(
    adapter_id: str, names: Collection[str], read: Reader, id_of: Callable[[str, str], str] = subfolder_id
) -> list[str]:
    """Choose among `names`, which are relative paths. `read` and `id_of` only serve to explain a refusal."""
    medusa = [name for name in MEDUSA_WEIGHTS if name in names][:1]
    head_files = [MODEL_CONFIG] * (MODEL_CONFIG in names) + medusa
    if CONFIG not in names and medusa:
        return head_files
    if CONFIG not in names:
        inner_ids = [
            id_of(adapter_id, folder) for folder in adapter_folders(names) if CHECKPOINT.fullmatch(folder)
        ]
        raise AdapterError(f"Adapter {adapter_id!r} {_why_no_adapter(names, inner_ids, read)}")
    epochs = {int(found[1]): name for name in names if (found := TORCHTUNE_EPOCH.fullmatch(name))}
    weights = [name for name in WEIGHTS_BY_PREFERENCE if name in names] or [
        epochs[epoch] for epoch in sorted(epochs, reverse=True)
    ]
    if not weights:
        raise AdapterError(
            f"Adapter {adapter_id!r} has no weights: it needs one of {', '.join(WEIGHTS_BY_PREFERENCE)}. "
            "Save it with PEFT's save_pretrained."
        )
    text_files = [name for name in names if is_tokenizer_file(name) or name == GENERATION_CONFIG]
    if MODULES in names:
        text_files += filter(SENTENCE_FILE.fullmatch, names)
    if len(text_files) > MAX_FILES:
        raise AdapterError(
            f"Adapter {adapter_id!r} has over {MAX_FILES} tokenizer and module files: remove some templates."
        )
    return sorted([CONFIG, weights[0], *head_files, *text_files])


def check_size(adapter_id: str, size: int, limit: int) -> None:
    if size > limit:
        raise AdapterError(
            f"Adapter {adapter_id!r} is larger than the {format_bytes(limit)} that this server takes: "
            "see --adapter-max-size and --adapter-disk."
        )


def _why_no_adapter(names: Collection[str], inner_ids: list[str], read: Reader) -> str:
    if inner_ids:
        shown = inner_ids[-MAX_IDS_SHOWN:]
        while len(shown) > 1 and len(ascii(shown)) > MAX_SHOWN_BYTES:
            del shown[0]
        more = f" and {len(inner_ids) - len(shown)} more" if len(shown) < len(inner_ids) else ""
        listed = ", ".join(map(repr, shown))
        return f"has no {CONFIG} at its top. Name one of the adapters in it: {listed}{more}."
    if MODEL_CONFIG not in names:
        return f"has no {CONFIG}: name a folder or repository that PEFT's save_pretrained wrote."
    if b'"medusa_num_heads"' in next(iter(read(MODEL_CONFIG)), b""):
        return f"has the config of Medusa heads but not their weights: add {MEDUSA_WEIGHTS[0]}."
    return f"has a config.json but no {CONFIG}, so it looks like a whole model: serve it with --model-id."
