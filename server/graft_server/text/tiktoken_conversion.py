"""Turns a model's own tokenizer around tiktoken, such as Qwen's, into one that the router can run."""

from typing import Any

from tokenizers import AddedToken, normalizers
from transformers import TokenizersBackend
from transformers.convert_slow_tokenizer import TikTokenConverter

# Has what tokenizers treat differently: contractions, digits, runs of spaces, and an accent of its own.
SAMPLE = "It's  12345 o'clock,\n\n\tsaid the cafe\u0301's owner: 你好 🙂 "


class _Converter(TikTokenConverter):
    def __init__(self, encoding: Any) -> None:
        super().__init__(pattern=encoding._pat_str)  # type: ignore[no-untyped-call]
        self._ranks: dict[bytes, int] = encoding._mergeable_ranks

    def load_tiktoken_bpe(self, tiktoken_url: str) -> dict[bytes, int]:  # type: ignore[override]
        return self._ranks


def from_tiktoken(tokenizer: Any) -> Any:
    """Raises a ValueError unless it wraps a tiktoken encoding, and the result tokenizes as it does."""
    encoding = next((each for each in vars(tokenizer).values() if hasattr(each, "_mergeable_ranks")), None)
    if encoding is None:
        raise ValueError(f"{type(tokenizer).__name__} runs only in Python")
    backend = _Converter(encoding).converted()
    special = sorted(encoding._special_tokens, key=encoding._special_tokens.get)
    backend.add_special_tokens([AddedToken(each, normalized=False, special=True) for each in special])
    sample = SAMPLE + "".join(special)
    for normalizer in (None, normalizers.NFC()):
        backend.normalizer = normalizer
        if backend.encode(sample).ids == tokenizer.encode(sample):
            named = {
                role: each for role, each in tokenizer.special_tokens_map.items() if isinstance(each, str)
            }
            return TokenizersBackend(tokenizer_object=backend, chat_template=tokenizer.chat_template, **named)
    raise ValueError(f"{type(tokenizer).__name__} does more than its tiktoken encoding")
