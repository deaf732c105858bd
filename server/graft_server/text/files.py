"""The small text files of a model or an adapter."""

from pathlib import Path
from typing import Any

from graft_server.errors import RefusalError
from graft_server.weights.json_files import read_json


def read_object(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    content = read_json(file) if file.exists() else {}
    if not isinstance(content, dict):
        raise RefusalError(f"{file.name} is no JSON object. Save it again.")
    return content


def templates_by_name(stated: Any) -> dict[str, str]:
    """From any of the forms that `chat_template` takes in a tokenizer's config."""
    if isinstance(stated, list) and all(isinstance(each, dict) for each in stated):
        stated = {str(each.get("name")): each.get("template") for each in stated}
    templates = {"default": stated} if isinstance(stated, str) else stated or {}
    if not isinstance(templates, dict) or not all(isinstance(each, str) for each in templates.values()):
        raise RefusalError("chat_template must be a template, or a list of {name, template}. Save it again.")
    return templates


def read_templates(folder: Path) -> dict[str, str]:
    """As in transformers, template files replace those in the tokenizer's config."""
    files = {file.stem: file for file in folder.glob("additional_chat_templates/*.jinja")}
    if (default := folder / "chat_template.jinja").exists():
        files["default"] = default
    try:
        if files:
            return {name: file.read_text(encoding="utf-8-sig") for name, file in files.items()}
    except UnicodeDecodeError:
        raise RefusalError("A chat template is not UTF-8. Save it again.") from None
    stated = (
        read_object(folder / name).get("chat_template")
        for name in ("tokenizer_config.json", "chat_template.json")
    )
    return templates_by_name(next(filter(None, stated), None))


def read_stop_ids(file: Path) -> list[int]:
    stated = read_object(file).get("eos_token_id")
    if stated is None:
        return []
    ids = stated if isinstance(stated, list) else [stated]
    if not all(type(each) is int and 0 <= each < 2**32 for each in ids):
        raise RefusalError(f"The eos_token_id in {file.name} must be a token id or a list of them.")
    return ids
