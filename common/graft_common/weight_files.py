"""Which of a model's files are its weights. What the launcher fetches is what the shards read."""

from collections.abc import Collection
from pathlib import Path

from graft_common.errors import LaunchError
from graft_common.files import read_json

SAFETENSORS = "model.safetensors"
PICKLE = "pytorch_model.bin"
INDEXES = {whole: f"{whole}.index.json" for whole in (SAFETENSORS, PICKLE)}
# Of the links in a GGUF model's folder. A repository's own GGUF files are many copies of its weights.
GGUF_LINK = ".gguf-link"
# Files that repositories hold beside the weights.
COPIES = ("consolidated", "adapter_")


def weight_files(names: Collection[str], folder: Path) -> list[str]:
    """One copy of the weights, in transformers' order of preference. The folder must hold the indexes."""
    loose = [
        name
        for name in names
        if name.endswith(".safetensors") and "/" not in name and not name.startswith(COPIES)
    ]
    links = sorted(name for name in names if name.endswith(GGUF_LINK))
    return links or _standard(SAFETENSORS, names, folder) or sorted(loose) or _standard(PICKLE, names, folder)


def dense_folder(embedding_dim: int) -> str:
    """Where an embedder with several output sizes keeps the last layer for this one."""
    return f"2_Dense_{embedding_dim}"


def is_weight_file(name: str) -> bool:
    return name.removesuffix(".index.json").endswith((".safetensors", ".bin", GGUF_LINK))


def _standard(whole: str, names: Collection[str], folder: Path) -> list[str]:
    if whole in names:
        return [whole]
    if INDEXES[whole] not in names:
        return []
    index = folder / INDEXES[whole]
    try:
        return sorted(set(read_json(index, LaunchError)["weight_map"].values()))
    except (TypeError, KeyError, AttributeError):
        raise LaunchError(f"{index} has no valid weight_map: fetch the model again.") from None
