"""What `generation_config.json` says about where an answer ends and what it may hold.

Its defaults for sampling and length are not read: as in LoRAX, those come from the request.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from graft_common.errors import RefusalError
from graft_common.files import read_object

FILE = "generation_config.json"
UNSERVED_FIELDS = ("begin_suppress_tokens", "forced_bos_token_id", "forced_decoder_ids", "sequence_bias")


def read_stop_ids(folder: Path, added_tokens: Mapping[str, int]) -> tuple[list[int], list[int]]:
    """Those of `eos_token_id`, and those of `stop_strings`."""
    stated = read_object(folder / FILE)
    strings = _listed(stated.get("stop_strings"))
    for string in strings:
        if not isinstance(string, str) or string not in added_tokens:
            raise RefusalError(
                f"The stop_strings in {FILE} are served only where each is a special token, and "
                f"{string!r:.80} is not. Remove it there, and send it as a stop sequence with each request."
            )
    return token_ids(stated, "eos_token_id", FILE), [added_tokens[each] for each in strings]


def read_suppressed_tokens(folder: Path, vocab_size: int) -> list[int] | None:
    """The tokens that are never generated, or None if the folder says nothing of them."""
    stated = read_object(folder / FILE)
    for name in UNSERVED_FIELDS:
        if stated.get(name) not in (None, [], {}):
            raise RefusalError(f"{FILE} sets {name}, which is not served. Remove it there.")
    if stated.get("suppress_tokens") is None and stated.get("bad_words_ids") is None:
        return None
    words = [_listed(word) for word in _listed(stated.get("bad_words_ids"))]
    if any(len(word) != 1 for word in words):
        raise RefusalError(
            f"The bad_words_ids in {FILE} are served only as single tokens. Remove the others."
        )
    banned = token_ids({"bad_words_ids": [token for (token,) in words]}, "bad_words_ids", FILE)
    # As in transformers, a bad word cannot keep an answer from ending.
    ends = token_ids(stated, "eos_token_id", FILE)
    suppressed = set(token_ids(stated, "suppress_tokens", FILE)) | (set(banned) - set(ends))
    return sorted(token for token in suppressed if token < vocab_size)


def token_ids(stated: Mapping[str, Any], name: str, file: str) -> list[int]:
    ids = _listed(stated.get(name))
    if not all(type(each) is int and 0 <= each < 2**32 for each in ids):
        raise RefusalError(f"The {name} in {file} must be a token id or a list of them.")
    return ids


def _listed(value: Any) -> list[Any]:
    return [] if value is None else value if isinstance(value, list) else [value]
