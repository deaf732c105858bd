"""Writes a tokenizer out as transformers resolves it, so that the router reads one form only."""

import json
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from graft_server.errors import RefusalError, first_line
from graft_server.text.files import read_object, read_stop_ids, templates_by_name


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
        override = read_object(config_override)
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
        "chat_templates": templates_by_name(templates),
        "added_tokens": tokenizer.get_added_vocab(),
    }
    (output / "text.json").write_text(json.dumps(text), encoding="utf-8")


def _eos_token_ids(folder: Path, tokenizers_own: int | None) -> list[int]:
    stated = read_stop_ids(folder / "generation_config.json") or read_stop_ids(folder / "config.json")
    return stated or ([] if tokenizers_own is None else [tokenizers_own])
