"""A tokenizer's files and the chat templates beside them."""

import json
from pathlib import Path
from typing import Any

from graft_common.errors import RefusalError
from graft_common.files import read_object, read_text, refuse_lfs_pointer

VOCABULARIES = (
    "tokenizer.json",
    "tokenizer.model",
    "sentencepiece.bpe.model",
    "spiece.model",
    "vocab.json",
    "vocab.txt",
)
COMPANIONS = ("merges.txt", "added_tokens.json", "special_tokens_map.json")
CONFIG = "tokenizer_config.json"
PROCESSOR_TEMPLATE = "chat_template.json"
SETTINGS = ("config.json", CONFIG, "added_tokens.json", "special_tokens_map.json")


def is_spare(file: Path) -> bool:
    """transformers prefers tokenizer.json to a SentencePiece model, so that may well be an LFS pointer."""
    return file.suffix == ".model" and file.with_name("tokenizer.json").exists()


def clean_bytes(file: Path) -> bytes:
    """The file in the one encoding that transformers and tokenizers read."""
    if file.name in SETTINGS:
        return json.dumps(read_object(file)).encode()
    if file.suffix != ".model":
        return read_text(file).encode()
    refuse_lfs_pointer(file)
    return file.read_bytes()


def stage_tokenizer(folder: Path, staged: Path) -> None:
    """Other files are linked, since a model's own code may read any of them."""
    for file in folder.iterdir():
        if file.name in (*VOCABULARIES, *COMPANIONS, *SETTINGS) and not is_spare(file):
            (staged / file.name).write_bytes(clean_bytes(file))
        elif "chat_template" not in file.name:
            (staged / file.name).symlink_to(file.absolute())


def templates_by_name(stated: Any) -> dict[str, str]:
    """From any of the forms that `chat_template` takes in a tokenizer's config."""
    if isinstance(stated, list) and all(isinstance(each, dict) for each in stated):
        stated = {str(each.get("name")): each.get("template") for each in stated}
    templates = {"default": stated} if isinstance(stated, str) else stated or {}
    if not isinstance(templates, dict) or not all(isinstance(each, str) for each in templates.values()):
        raise RefusalError("chat_template must be a template, or a list of {name, template}. Save it again.")
    # transformers takes a file's byte-order mark for text, and saves it with the template.
    return {name: template.removeprefix("\ufeff") for name, template in templates.items()}


def read_templates(folder: Path, takes_images: bool = False) -> dict[str, str]:
    """As in transformers, template files replace those in the tokenizer's config."""
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    if files:
        return {name: _read_template(file) for name, file in files.items()}
    # The tokenizer's template may know nothing of images, where the processor's does.
    sources = (PROCESSOR_TEMPLATE, CONFIG) if takes_images else (CONFIG, PROCESSOR_TEMPLATE)
    stated = (read_object(folder / name).get("chat_template") for name in sources)
    return templates_by_name(next(filter(None, stated), None))


def _read_template(file: Path) -> str:
    if not (template := read_text(file)).strip():
        raise RefusalError(f"{file.name} is empty, so no message would reach the model. Save it again.")
    return template
