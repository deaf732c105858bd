"""Text on a tokenizer that adds a first token and a first space, as Llama 2's and Mistral's do."""

import string

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from harness.checkpoints import CHAT_TEMPLATE, SPECIAL_TOKENS, write_adapter, write_model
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
def model(tmp_path_factory, tokenizer):
    """Its configs name another EOS than its tokenizer does, as after tuning to a new chat format."""
    folder = write_model(tmp_path_factory.mktemp("model"), "mistral", eos_token_id=1)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def server(model):
    with serve(model) as server:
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


@pytest.mark.parametrize("token", ["<pad>", "</s>"])
def test_an_answer_ends_at_the_configs_eos_and_at_the_tokenizers(server, token):
    body = ONLY_SPACE_A | {"prompt": "a", "logit_bias": {PIECES.index(token): 100}}
    reply = server.post("/v1/completions", body).json()
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("stop", 1)


def test_a_tokenizer_saved_for_training_does_not_end_an_adapters_prompts(server, model, tmp_path):
    def prompt_ids(**adapter):
        reply = server.generate("a b", max_new_tokens=1, decoder_input_details=True, **adapter)
        return [token["id"] for token in reply["details"]["prefill"]]

    AutoTokenizer.from_pretrained(model, add_eos_token=True).save_pretrained(write_adapter(tmp_path, model))
    assert prompt_ids(adapter_id=str(tmp_path), adapter_source="local") == prompt_ids()
