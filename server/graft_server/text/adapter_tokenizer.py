"""An adapter's own tokenizer, chat templates and stop tokens, laid over the base model's."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graft_common.errors import RefusalError
from graft_server.text.files import read_templates
from graft_server.text.generation_config import read_stop_ids
from graft_server.text.options import ExportOptions
from graft_server.text.tokenizer_cache import ExportedTokenizer, TokenizerCache


@dataclass(frozen=True)
class AdapterTokenizer:
    # None for the base's.
    tokenizer: ExportedTokenizer | None
    # As in text.json.
    settings: dict[str, Any]
    # Which of "tokenizer", "chat template" and "stop tokens" differ from the base's.
    differences: list[str]


def read_adapter_tokenizer(
    folder: Path, vocab_size: int, tokenizers: TokenizerCache, options: ExportOptions
) -> AdapterTokenizer:
    base, own = tokenizers.base, tokenizers.get(folder, options)
    # Without sentence-transformers' files of its own, a limit in its tokenizer only served its training.
    keeps_input = options.pooling_input is tokenizers.options.pooling_input
    settings = {
        "eos_token_ids": _stop_ids(folder, own, base, vocab_size) if options.generates else [],
        "special_tokens": own.settings["special_tokens"],
        "chat_templates": read_templates(folder, options.takes_images) or base.settings["chat_templates"],
        "framing": own.settings["framing"],
        "pooling_input": (base if keeps_input else own).settings["pooling_input"],
    }
    stops_otherwise = set(settings["eos_token_ids"]) != set(base.settings["eos_token_ids"])
    differs = {
        "tokenizer": own.digest != base.digest,
        "chat template": settings["chat_templates"] != base.settings["chat_templates"],
        "stop tokens": options.generates and stops_otherwise,
    }
    return AdapterTokenizer(
        own if differs["tokenizer"] else None, settings, [part for part in differs if differs[part]]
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
