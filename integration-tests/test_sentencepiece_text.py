"""Text on a tokenizer that adds a first token and a first space, as Llama 2's and Mistral's do."""

import string

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from harness.checkpoints import CHAT_TEMPLATE, SPECIAL_TOKENS, write_model
from harness.server import serve

PIECES = [*SPECIAL_TOKENS, "▁a", "▁", "é", "\n", "[", "]", *string.ascii_lowercase]
ONLY_SPACE_A = {"model": "", "max_tokens": 2, "temperature": 0, "logit_bias": {PIECES.index("▁a"): 100}}


@pytest.fixture(scope="module")
def tokenizer():
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(PIECES)}, [("▁", "a")]))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=CHAT_TEMPLATE
    )


@pytest.fixture(scope="module")
def server(tmp_path_factory, tokenizer):
    folder = write_model(tmp_path_factory.mktemp("model"), "mistral")
    tokenizer.save_pretrained(folder)
    with serve(folder) as server:
        yield server


def test_echoed_offsets_point_into_the_text(server):
    body = ONLY_SPACE_A | {"prompt": "aé a</s>", "echo": True, "logprobs": 0}
    (choice,) = server.post("/v1/completions", body).json()["choices"]
    assert choice["text"] == "aé a</s> a a"
    assert choice["logprobs"]["tokens"] == ["<s>", " a", "é", " a", "</s>", " a", " a"]
    assert choice["logprobs"]["text_offset"] == [0, 0, 1, 2, 4, 8, 10]


def test_a_chats_reply_starts_as_transformers_decodes_it_unless_a_pattern_says_otherwise(server, tokenizer):
    def reply(**fields):
        body = ONLY_SPACE_A | {"messages": [{"role": "user", "content": "hi"}]} | fields
        return server.post("/v1/chat/completions", body).json()["choices"][0]["message"]["content"]

    assert reply() == tokenizer.decode([PIECES.index("▁a")] * 2) == "a a"
    assert reply(response_format={"type": "regex", "regex": " a a"}) == " a a"
