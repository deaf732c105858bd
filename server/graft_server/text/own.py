"""An adapter's own tokenizer, chat templates and stop tokens, laid over the base model's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graft_server.errors import RefusalError
from graft_server.text.files import read_stop_ids, read_templates
from graft_server.text.own_tokenizers import Export, OwnTokenizers


@dataclass(frozen=True)
class OwnText:
    # None for the base's.
    tokenizer: Export | None
    # As in text.json.
    settings: dict[str, Any]
    # Which of "tokenizer", "chat template" and "stop tokens" differ from the base's.
    differences: list[str]


def read_own_text(folder: Path, vocab_size: int, tokenizers: OwnTokenizers) -> OwnText:
    base, own = tokenizers.base, tokenizers.of(folder)
    settings = {
        "eos_token_ids": _stop_ids(folder, own, base, vocab_size),
        "special_tokens": own.settings["special_tokens"],
        "chat_templates": read_templates(folder) or base.settings["chat_templates"],
    }
    differs = {
        "tokenizer": own.digest != base.digest,
        "chat template": settings["chat_templates"] != base.settings["chat_templates"],
        "stop tokens": set(settings["eos_token_ids"]) != set(base.settings["eos_token_ids"]),
    }
    return OwnText(
        own if differs["tokenizer"] else None, settings, [part for part in differs if differs[part]]
    )


def _stop_ids(folder: Path, own: Export, base: Export, vocab_size: int) -> list[int]:
    """Its generation config's, or else the base's; and its tokenizer's, if training changed that."""
    own_ids, inherited = own.settings["added_tokens"], base.settings["eos_token_ids"]
    moved = {
        token_id: own_ids.get(token, token_id) for token, token_id in base.settings["added_tokens"].items()
    }
    ids = read_stop_ids(folder / "generation_config.json") or [moved.get(each, each) for each in inherited]
    token = own.settings["special_tokens"].get("eos_token")
    if token != base.settings["special_tokens"].get("eos_token") and token in own_ids:
        ids = list(dict.fromkeys([*ids, own_ids[token]]))
    if ids != inherited and max(ids) >= vocab_size:
        raise RefusalError(
            f"Its stop token {max(ids)} lies past its vocabulary of {vocab_size} tokens. "
            "Check its eos_token and generation_config.json, and that its embeddings were saved."
        )
    return ids
