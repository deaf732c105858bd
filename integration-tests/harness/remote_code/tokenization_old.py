"""A tokenizer in Python around an object with the fields of tiktoken's `Encoding`, as Qwen 1 has."""

import unicodedata
from types import SimpleNamespace

from transformers import PreTrainedTokenizer

RANKS = {bytes([each]): each for each in range(256)} | {b"ab": 256}
SPECIAL = {"<|endoftext|>": 257, "<|im_end|>": 258}


class OldTokenizer(PreTrainedTokenizer):
    def __init__(self, lower_case=False, **kwargs):
        self.encoding = SimpleNamespace(_mergeable_ranks=RANKS, _special_tokens=SPECIAL, _pat_str=r"\s+|\S+")
        self.lower_case = lower_case
        super().__init__(**kwargs)

    def get_vocab(self):
        return RANKS | SPECIAL

    @property
    def vocab_size(self):
        return len(RANKS) + len(SPECIAL)

    def encode(self, text):
        left, ids = unicodedata.normalize("NFC", text.lower() if self.lower_case else text).encode(), []
        pieces = {name.encode(): each for name, each in SPECIAL.items()} | RANKS
        while left:
            piece = max(filter(left.startswith, pieces), key=len)
            left = left.removeprefix(piece)
            ids.append(pieces[piece])
        return ids
