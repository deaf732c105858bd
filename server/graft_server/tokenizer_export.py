"""Writes a tokenizer out as transformers resolves it, so that the router reads one form only."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from graft_server.errors import RefusalError, first_line
from graft_server.weights.json_files import read_json


def export_tokenizer(
    folder: Path, output: Path, config_override: Path | None, trust_remote_code: bool
) -> None:
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code)
        backend = tokenizer.backend_tokenizer
    except Exception as error:  # Each tokenizer format fails in its own way.
        raise RefusalError(
            f"The tokenizer in {folder} cannot be loaded ({first_line(error)}). Save a tokenizer.json there."
        ) from error
    # Given no files at all, transformers makes up a tokenizer of special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise RefusalError(f"{folder} has no tokenizer. Save a tokenizer.json there.")

    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    templates = tokenizer.chat_template
    if config_override:
        override = read_json(config_override)
        templates = override.get("chat_template", templates)
        for name, token in override.items():
            if name.endswith("_token") and isinstance(token, str | dict):
                special[name] = token["content"] if isinstance(token, dict) else token

    output.mkdir(parents=True, exist_ok=True)
    backend.no_padding()
    backend.no_truncation()
    backend.save(str(output / "tokenizer.json"), pretty=False)
    text = {
        "eos_token_ids": _eos_token_ids(folder, tokenizer.eos_token_id),
        "special_tokens": special,
        "chat_templates": _by_name(templates),
    }
    (output / "text.json").write_text(json.dumps(text), encoding="utf-8")


def _eos_token_ids(folder: Path, tokenizers_own: int | None) -> list[int]:
    files = [file for file in (folder / "generation_config.json", folder / "config.json") if file.exists()]
    for stated in (*(read_json(file).get("eos_token_id") for file in files), tokenizers_own):
        if stated is not None:
            return stated if isinstance(stated, list) else [stated]
    return []


def _by_name(templates: str | dict[str, str] | list[dict[str, str]] | None) -> dict[str, str]:
    if isinstance(templates, str):
        return {"default": templates}
    if isinstance(templates, list):
        return {each["name"]: each["template"] for each in templates}
    return templates or {}
