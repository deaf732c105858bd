"""Writes a tokenizer out for the router: as transformers resolves it, less what only served training."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import models, normalizers
from transformers import AutoTokenizer

from graft_common.errors import RefusalError, first_line
from graft_common.files import read_object, read_text
from graft_server.pooling.input_config import InputConfig
from graft_server.text.files import CONFIG, read_templates, stage_tokenizer, templates_by_name
from graft_server.text.generation_config import read_stop_ids, token_ids
from graft_server.text.options import ExportOptions
from graft_server.text.special_tokens import (
    SpecialTokens,
    read_pair_tokens,
    read_special_tokens,
    set_special_tokens,
)
from graft_server.text.tiktoken_conversion import from_tiktoken

# Each makes transformers read a special token's name in a prompt as plain text.
UNSERVED_SETTINGS = ("split_special_tokens", "sanitize_control_tokens")
# How vocabularies spell a token that is no text.
MARKER = re.compile(r"<.+>|\[.+\]")


def export_tokenizer(
    folder: Path,
    output: Path,
    options: ExportOptions,
    config_override: Path | None = None,
    trust_remote_code: bool = False,
) -> None:
    tokenizer = load_tokenizer(folder, trust_remote_code)
    if options.generates:
        _restore_text_used_as_padding(tokenizer)
    backend = tokenizer.backend_tokenizer
    backend.no_padding()
    backend.no_truncation()
    if isinstance(backend.model, models.BPE):
        backend.model.dropout = None

    special = {name: token for name, token in tokenizer.special_tokens_map.items() if isinstance(token, str)}
    # A tokenizer's own code may bring a template.
    templates = read_templates(folder, options.takes_images) or templates_by_name(tokenizer.chat_template)
    override = _read_override(config_override) if config_override else {}
    if "chat_template" in override:
        templates = templates_by_name(override["chat_template"])
    for name, token in override.items():
        if name.endswith("_token") and isinstance(token, str | dict):
            special[name] = token["content"] if isinstance(token, dict) else token

    added_tokens = tokenizer.get_added_vocab()
    eos_id = backend.token_to_id(special["eos_token"]) if "eos_token" in special else None
    stop_ids = _stop_ids(folder, added_tokens, eos_id, options) if options.generates else []
    # Before a prompt's own rules apply.
    framing = _framing(tokenizer, options)
    if options.generates:
        _set_prompt_special_tokens(tokenizer, stop_ids, read_object(folder / CONFIG) | override, options)
    if options.pooling_input and options.pooling_input.do_lower_case:
        backend.normalizer = normalizers.Sequence(
            [normalizers.Lowercase(), *filter(None, [backend.normalizer])]
        )

    output.mkdir(parents=True, exist_ok=True)
    backend.save(str(output / "tokenizer.json"), pretty=False)
    text = {
        "eos_token_ids": stop_ids,
        "special_tokens": special,
        "chat_templates": templates,
        "framing": framing,
        "pooling_input": options.pooling_input and _pooling_input(framing, options.pooling_input, options),
        # The rest is for the shards.
        "added_tokens": added_tokens,
        "adds_bos": tokenizer.bos_token_id in read_special_tokens(backend).before,
    }
    (output / "text.json").write_text(json.dumps(text), encoding="utf-8")


def _read_override(file: Path) -> dict[str, Any]:
    return {"chat_template": read_text(file)} if file.suffix == ".jinja" else read_object(file)


def load_tokenizer(folder: Path, trust_remote_code: bool) -> Any:
    with tempfile.TemporaryDirectory() as staged:
        stage_tokenizer(folder, Path(staged))
        try:
            tokenizer: Any = AutoTokenizer.from_pretrained(staged, trust_remote_code=trust_remote_code)
            if not hasattr(tokenizer, "backend_tokenizer"):
                tokenizer = from_tiktoken(tokenizer)
        except Exception as error:  # Each tokenizer format fails in its own way.
            cause = first_line(error).replace(staged, str(folder))
            raise RefusalError(
                f"The tokenizer in {folder} cannot be loaded ({cause}). Save a tokenizer.json there."
            ) from error
    # Given no files at all, transformers makes up a tokenizer of special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_tokens):
        raise RefusalError(f"{folder} has no tokenizer. Save a tokenizer.json there.")
    for name in UNSERVED_SETTINGS:
        if getattr(tokenizer, name, False):
            raise RefusalError(f"{CONFIG} sets {name}, which is not served. Remove it there.")
    return tokenizer


def _restore_text_used_as_padding(tokenizer: Any) -> None:
    """A trainer may pad with text, such as "!". As a special token it would vanish from answers."""
    pad, backend = tokenizer.pad_token, tokenizer.backend_tokenizer
    roles = list(tokenizer.special_tokens_map.values())
    if not pad or MARKER.fullmatch(pad) or roles.count(pad) > 1 or backend.model.token_to_id(pad) is None:
        return
    # The library cannot remove an added token.
    state = json.loads(backend.to_str())
    state["added_tokens"] = [each for each in state["added_tokens"] if each["content"] != pad]
    backend.__setstate__(json.dumps(state).encode())


def _stop_ids(
    folder: Path, added_tokens: dict[str, int], eos_id: int | None, options: ExportOptions
) -> list[int]:
    """Tuning often changes the tokenizer's EOS and leaves the configs as they were, so either stops."""
    ends, stop_strings = read_stop_ids(folder, added_tokens)
    config = read_object(folder / "config.json")
    for stated in (config, config.get("text_config") or {}):
        ends = ends or token_ids(stated, "eos_token_id", "config.json")
    own = [eos_id] if eos_id is not None and eos_id < options.vocab_size else []
    return list(dict.fromkeys(ends + stop_strings + own))


def _set_prompt_special_tokens(
    tokenizer: Any, stop_ids: list[int], config: dict[str, Any], options: ExportOptions
) -> None:
    """A training example ends in EOS, and a prompt must not."""
    saved, bos = read_special_tokens(tokenizer.backend_tokenizer), tokenizer.bos_token_id
    after = [each for each in saved.after if each not in stop_ids and each != tokenizer.eos_token_id]
    # transformers 5 overlooks this setting wherever there is a tokenizer.json.
    adds_bos = config.get("add_bos_token")
    if adds_bos is None:
        # It also drops BOS when it is told to add EOS.
        adds_bos = bos in saved.before or (after != saved.after and options.base_adds_bos)
    before = saved.before
    if bos is not None and bool(adds_bos) != (bos in before):
        before = [bos, *before] if adds_bos else [each for each in before if each != bos]
    if SpecialTokens(before, after) != saved:
        set_special_tokens(tokenizer.backend_tokenizer, SpecialTokens(before, after))


def _framing(tokenizer: Any, options: ExportOptions) -> dict[str, Any]:
    pair, second_segment = read_pair_tokens(tokenizer.backend_tokenizer)
    return {
        "single": read_special_tokens(tokenizer.backend_tokenizer),
        "pair": pair,
        "second_segment": second_segment if "token_type_ids" in tokenizer.model_input_names else None,
        "truncation": {
            "max_tokens": int(min(tokenizer.model_max_length, options.max_positions)),
            "left": tokenizer.truncation_side == "left",
        },
    }


def _pooling_input(framing: dict[str, Any], stated: InputConfig, options: ExportOptions) -> dict[str, Any]:
    limit = {"max_tokens": min(stated.max_seq_length, options.max_positions)} if stated.max_seq_length else {}
    return {
        "truncation": framing["truncation"] | limit,
        "prompts": stated.prompts,
        "default_prompt": stated.default_prompt,
        "messages": stated.messages,
    }
