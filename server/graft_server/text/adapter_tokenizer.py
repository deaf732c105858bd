"""An adapter's own tokenizer, chat templates and stop tokens, laid over the base model's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graft_common.errors import RefusalError
from graft_server.pooling.config import InputConfig
from graft_server.text.files import read_templates
from graft_server.text.generation_config import read_stop_ids
from graft_server.text.tokenizer_cache import ExportedTokenizer, TokenizerCache


@dataclass(frozen=True)
class AdapterTokenizer:
    # None for the base's.
    tokenizer: ExportedTokenizer | None
    # As in text.json.
    settings: dict[str, Any]
    # How many tokens the prefix of a text to embed takes.
    prompt_tokens: int
    # Which of "tokenizer", "chat template" and "stop tokens" differ from the base's.
    differences: list[str]


def read_adapter_tokenizer(
    folder: Path, vocab_size: int, tokenizers: TokenizerCache, embedding: InputConfig | None
) -> AdapterTokenizer:
    base, own = tokenizers.base, tokenizers.get(folder, embedding)
    settings = {
        "eos_token_ids": _stop_ids(folder, own, base, vocab_size) if tokenizers.options.generates else [],
        "special_tokens": own.settings["special_tokens"],
        "chat_templates": read_templates(folder) or base.settings["chat_templates"],
        # Without sentence-transformers' files, a limit in its tokenizer only served its training.
        "embedding_input": (own if embedding else base).settings["embedding_input"],
    }
    differs = {
        "tokenizer": own.digest != base.digest,
        "chat template": settings["chat_templates"] != base.settings["chat_templates"],
        "stop tokens": set(settings["eos_token_ids"]) != set(base.settings["eos_token_ids"]),
    }
    return AdapterTokenizer(
        own if differs["tokenizer"] else None,
        settings,
        own.settings["prompt_tokens"],
        [part for part in differs if differs[part]],
    )


def _stop_ids(folder: Path, own: ExportedTokenizer, base: ExportedTokenizer, vocab_size: int) -> list[int]:
    """Its generation config's, or else the base's; and its tokenizer's EOS."""
    own_ids, inherited = own.settings["added_tokens"], base.settings["eos_token_ids"]
    moved = {
        token_id: own_ids.get(token, token_id) for token, token_id in base.settings["added_tokens"].items()
    }
    ends, stop_strings = read_stop_ids(folder, own_ids)
    ids = (ends or [moved.get(each, each) for each in inherited]) + stop_strings
    token = own.settings["special_tokens"].get("eos_token")
    # The base's own EOS may be one that transformers made up, past the vocabulary.
    is_new = token != base.settings["special_tokens"].get("eos_token")
    if token in own_ids and (is_new or own_ids[token] < vocab_size):
        ids.append(own_ids[token])
    for each in ids:
        if each >= vocab_size and each not in inherited:
            raise RefusalError(
                f"Its stop token {each} lies past its vocabulary of {vocab_size} tokens. "
                "Check its eos_token and generation_config.json, and that its embeddings were saved."
            )
    return list(dict.fromkeys(ids))
