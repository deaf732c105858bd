"""A GGUF file's vocabulary, special tokens and chat templates, as the files that transformers reads.

transformers' own conversion splits text as GPT-2 does wherever it does not know a file's pre-tokenizer, and
ignores add_space_prefix. Both would change the tokens in silence.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from graft_common.errors import RefusalError, first_line
from graft_store.models.gguf.config import ORIGINAL

SPACE = "▁"
_CONTRACTIONS_AND_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CASED_WORDS = rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
# How each family of byte-level vocabularies splits text. The others split it as GPT-2 does.
SPLITS = {
    "llama3": _CONTRACTIONS_AND_WORDS + r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "qwen2": _CONTRACTIONS_AND_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES,
    "tekken": _CASED_WORDS + r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES,
}
# By tokenizer.ggml.pre.
FAMILIES = {
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], "llama3"),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], "qwen2"),
    **{name: name for name in ("tekken", "smollm", "gpt-2")},
}
# These take a word that is in the vocabulary whole, and start a prompt with BOS unless the file says not to.
FROM_TIKTOKEN = ("llama3", "tekken")
# A file has room for one EOS, so llama.cpp knows a model's other stop tokens by their names.
STOP_TOKENS = (
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<end_of_turn>", "<eos>", "</s>"),
)
ROLES = {"bos": "bos_token", "eos": "eos_token", "unknown": "unk_token", "padding": "pad_token"}


def tokenizer_files(metadata: Mapping[str, Any]) -> dict[str, str]:
    stated = {key.removeprefix("tokenizer.ggml."): value for key, value in metadata.items()}
    if stated.get("model") not in ("gpt2", "llama"):
        raise RefusalError(
            f"The GGUF file's tokenizer.ggml.model is {stated.get('model')!r}, and only gpt2 and llama are "
            f"served. {ORIGINAL}"
        )
    tokens, types = list(stated["tokens"]), stated["token_type"]
    # These only pad the vocabulary to the size of the embedding.
    while types[len(tokens) - 1] == TokenType.UNUSED and tokens[-1].startswith("[PAD"):
        tokens.pop()
    is_byte_level = stated["model"] == "gpt2"
    tokenizer = _byte_level(tokens, stated) if is_byte_level else _sentencepiece(tokens, stated)

    stop_ids = [stated[key] for role in ("eos", "eot", "eom") if (key := f"{role}_token_id") in stated]
    added = {
        index: token
        for index, token in enumerate(tokens)
        if types[index] in (TokenType.CONTROL, TokenType.USER_DEFINED, TokenType.UNKNOWN) or index in stop_ids
    }
    stop_ids += [index for index, token in added.items() if token in STOP_TOKENS and index not in stop_ids]
    tokenizer.add_tokens(
        [
            AddedToken(
                token, normalized=False, special=types[index] != TokenType.USER_DEFINED or index in stop_ids
            )
            for index, token in added.items()
        ]
    )
    usually_adds_bos = not is_byte_level or FAMILIES[stated["pre"]] in FROM_TIKTOKEN
    adds_bos = stated.get("add_bos_token", usually_adds_bos)
    settings = {"tokenizer_class": "TokenizersBackend", "add_bos_token": adds_bos, **_templates(metadata)}
    for role, name in ROLES.items():
        # Some files give an unused role to ordinary text, which must not become special.
        index = stated.get(f"{role}_token_id")
        if index in added or (role == "bos" and adds_bos and index is not None):
            settings[name] = tokens[index]
    return {
        "tokenizer.json": tokenizer.to_str(),
        "tokenizer_config.json": json.dumps(settings),
        "generation_config.json": json.dumps({"eos_token_id": stop_ids}),
    }


def _byte_level(tokens: Sequence[str], stated: Mapping[str, Any]) -> Tokenizer:
    if not (family := FAMILIES.get(stated.get("pre", ""))):
        raise RefusalError(
            f"The GGUF file's tokenizer.ggml.pre is {stated.get('pre')!r}, and only these are served: "
            f"{', '.join(FAMILIES)}. {ORIGINAL}"
        )
    merges = [tuple(merge.split(" ")) for merge in stated.get("merges", ())]
    tokenizer = _bpe(tokens, merges, ignore_merges=family in FROM_TIKTOKEN)
    steps: list[Any] = [pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=family not in SPLITS)]
    if family in SPLITS:
        steps.insert(0, pre_tokenizers.Split(Regex(SPLITS[family]), "isolated"))
    if family == "smollm":
        steps.insert(0, pre_tokenizers.Digits(individual_digits=True))
    if family == "qwen2":
        tokenizer.normalizer = normalizers.NFC()
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def _sentencepiece(tokens: Sequence[str], stated: Mapping[str, Any]) -> Tokenizer:
    """SentencePiece joins the neighbours whose union has the best score, which BPE needs as a list."""
    known, types, scores = set(tokens), stated["token_type"], stated["scores"]
    merges = [
        (token[:cut], token[cut:])
        for index, token in sorted(enumerate(tokens), key=lambda each: -scores[each[0]])
        if types[index] in (TokenType.NORMAL, TokenType.USER_DEFINED)
        for cut in range(1, len(token))
        if token[:cut] in known and token[cut:] in known
    ]
    unknown = tokens[types.index(TokenType.UNKNOWN)] if TokenType.UNKNOWN in types else None
    tokenizer = _bpe(tokens, merges, byte_fallback=True, unk_token=unknown, fuse_unk=True)
    encoding: list[Any] = [normalizers.Replace(" ", SPACE)]
    decoding = [decoders.Replace(SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    if stated.get("add_space_prefix", True):
        encoding.insert(0, normalizers.Prepend(SPACE))
        decoding.append(decoders.Strip(" ", left=1))
    tokenizer.normalizer, tokenizer.decoder = normalizers.Sequence(encoding), decoders.Sequence(decoding)
    return tokenizer


def _bpe(tokens: Sequence[str], merges: list[Any], **options: Any) -> Tokenizer:
    try:
        return Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges, **options))
    except Exception as error:  # The library has no class of its own.
        raise ValueError(first_line(error)) from None


def _templates(metadata: Mapping[str, Any]) -> dict[str, Any]:
    templates = [
        {"name": key.removeprefix("tokenizer.chat_template").lstrip(".") or "default", "template": value}
        for key, value in metadata.items()
        if f"{key}.".startswith("tokenizer.chat_template.")
    ]
    return {"chat_template": templates} if templates else {}
