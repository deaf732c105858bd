"""The special tokens that a tokenizer puts around a text, or a pair of texts."""

import json
from collections.abc import Sequence
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer, processors


class SpecialTokens(NamedTuple):
    before: list[int]
    after: list[int]


def read_special_tokens(backend: Tokenizer) -> SpecialTokens:
    """By trial, since post-processors come in several kinds and may be nested."""
    framed: Encoding = backend.post_process(_one_token())
    text_at = framed.tokens.index("")
    return SpecialTokens(framed.ids[:text_at], framed.ids[text_at + 1 :])


def read_pair_tokens(backend: Tokenizer) -> tuple[list[list[int]], int | None]:
    """Those before, between and after the texts; and how many of the middle ones have the first type.

    That count is None if the second text has the first type too.
    """
    framed: Encoding = backend.post_process(_one_token(), _one_token(type_id=1))
    first, *others = (at for at, token in enumerate(framed.tokens) if not token)
    # A template may leave the second text out.
    second = others[0] if others else first
    runs = [framed.ids[:first], framed.ids[first + 1 : second], framed.ids[second + 1 :]]
    return runs, framed.type_ids[first + 1 : second].count(0) if framed.type_ids[second] else None


def set_special_tokens(backend: Tokenizer, frame: SpecialTokens) -> None:
    def names(ids: Sequence[int]) -> list[str]:
        return [f"token{each}" for each in ids]

    ids = list(dict.fromkeys(frame.before + frame.after))
    template = processors.TemplateProcessing(
        single=[*names(frame.before), "$A", *names(frame.after)],
        special_tokens=[
            {"id": name, "ids": [each], "tokens": [backend.id_to_token(each)]}
            for name, each in zip(names(ids), ids, strict=True)
        ],
    )
    # ByteLevel adds no token, but decides the offsets.
    old = json.loads(backend.post_processor.__getstate__()) if backend.post_processor else {}
    kept = [
        processors.ByteLevel(**{key: value for key, value in each.items() if key != "type"})
        for each in old.get("processors", [old])
        if each.get("type") == "ByteLevel"
    ]
    backend.post_processor = processors.Sequence([*kept, template]) if kept else template


def _one_token(type_id: int = 0) -> Encoding:
    """A text of one token without a name, which no vocabulary need have."""
    encoding = Encoding()
    encoding.pad(1, pad_type_id=type_id, pad_token="")
    return encoding
