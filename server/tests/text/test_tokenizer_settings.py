"""What a tokenizer and a generation config say about inference is done, and what served training is not."""

import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, models, processors
from transformers import AutoTokenizer

from graft_common.errors import RefusalError
from graft_server.worker.step import NO_ADAPTER
from harness.checkpoints import byte_tokenizer, load_model, write_adapter
from harness.driver import Driver, Generation
from harness.text_shard import TextShard

TEXT = "Hello there!"
BOS, PAD, EOS = 0, 1, 2
TOKENIZER, GENERATION = "tokenizer_config.json", "generation_config.json"


@pytest.fixture
def model(tiny, tmp_path):
    return shutil.copytree(tiny("llama"), tmp_path / "model")


@pytest.fixture
def adapter(tiny, tmp_path):
    return write_adapter(tmp_path / "adapter", tiny("llama"))


def restate(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def edit_backend(folder, **parts):
    backend = Tokenizer.from_file(str(folder / "tokenizer.json"))
    for name, part in parts.items():
        setattr(backend, name, part)
    backend.save(str(folder / "tokenizer.json"))


def test_an_adapters_tokenizer_reads_as_it_would_without_its_training_settings(model, adapter):
    trained = AutoTokenizer.from_pretrained(model, add_eos_token=True, pad_token="!", padding_side="left")
    trained([TEXT], padding="max_length", truncation=True, max_length=6)
    trained.save_pretrained(adapter)
    expected = byte_tokenizer().encode(TEXT)
    assert AutoTokenizer.from_pretrained(adapter).encode(TEXT) == [*expected[1:], EOS]
    shard = TextShard(model)
    tokenizer = shard.tokenizer(shard.install(adapter))
    assert tokenizer.encode(TEXT).ids == expected
    assert tokenizer.decode(expected, skip_special_tokens=True) == TEXT


def test_a_models_own_prompts_do_not_end_in_eos_either(model):
    AutoTokenizer.from_pretrained(model, add_bos_token=True, add_eos_token=True).save_pretrained(model)
    assert TextShard(model).tokenizer().encode(TEXT).ids == byte_tokenizer().encode(TEXT)


def test_bpe_dropout_is_off(model):
    vocabulary = {"<s>": 0, "<pad>": 1, "</s>": 2, "a": 3, "aa": 4}
    edit_backend(model, model=models.BPE(vocabulary, [("a", "a")], dropout=0.9))
    assert TextShard(model).tokenizer().encode("aa" * 20).ids == [BOS] + [4] * 20


@pytest.mark.parametrize("adds_bos", [True, False])
def test_add_bos_token_in_the_config_alone_is_followed(model, adds_bos):
    if adds_bos:
        edit_backend(model, post_processor=processors.ByteLevel(trim_offsets=True))
    saved = Tokenizer.from_file(str(model / "tokenizer.json"))
    restate(model / TOKENIZER, add_bos_token=adds_bos)
    tokenizer, plain = TextShard(model).tokenizer(), saved.encode(TEXT, add_special_tokens=False)
    assert tokenizer.encode(TEXT).ids == AutoTokenizer.from_pretrained(model, add_bos_token=adds_bos).encode(
        TEXT
    )
    assert tokenizer.encode(TEXT).ids == [BOS] * adds_bos + plain.ids
    assert tokenizer.encode(TEXT, add_special_tokens=False).offsets == plain.offsets


@pytest.mark.parametrize(
    ("files", "stop_ids"),
    [
        ({GENERATION: {"eos_token_id": 0}}, {0, EOS}),
        ({GENERATION: {"eos_token_id": None}, "config.json": {"eos_token_id": [0, 9]}}, {0, 9, EOS}),
        # As in transformers, a generation config stands in for config.json.
        ({"config.json": {"eos_token_id": 9}}, {EOS}),
        ({GENERATION: {"stop_strings": ["<pad>"]}}, {PAD, EOS}),
        ({TOKENIZER: {"eos_token": "<past the vocabulary>"}}, {EOS}),
    ],
)
def test_the_tokenizers_eos_stops_beside_the_configs(model, files, stop_ids):
    for name, changes in files.items():
        restate(model / name, **changes)
    assert set(TextShard(model).settings[NO_ADAPTER]["eos_token_ids"]) == stop_ids


def test_the_eos_of_another_tokenizer_config_stops(model, tmp_path):
    restate(other := tmp_path / "other.json", eos_token={"content": "<pad>"})
    assert set(TextShard(model, other).settings[NO_ADAPTER]["eos_token_ids"]) == {PAD, EOS}


def test_an_adapter_stops_at_its_generation_configs_eos_and_at_its_tokenizers(model, adapter):
    restate(model / GENERATION, eos_token_id=[8])
    restate(adapter / GENERATION, eos_token_id=9)
    shard = TextShard(model)
    assert set(shard.settings[shard.install(adapter)]["eos_token_ids"]) == {9, EOS}


def test_suppressed_tokens_are_never_generated(model, adapter):
    def greedy(driver, handle=NO_ADAPTER):
        return [each.token for each in driver.generate([Generation([5], handle)])[0].outputs]

    driver = Driver(model)
    free, adapted = greedy(driver), greedy(driver, driver.install(adapter))
    restate(
        model / GENERATION, suppress_tokens=free[:1] + adapted, bad_words_ids=[[each] for each in free[1:]]
    )
    expected = load_model(model).generate(torch.tensor([[5]]), max_new_tokens=6)[0, 1:].tolist()
    driver = Driver(model)
    assert greedy(driver) == expected != free
    assert not set(greedy(driver, driver.install(adapter))) & set(adapted)
    restate(adapter / GENERATION, suppress_tokens=[])
    assert greedy(driver, driver.install(adapter)) == adapted


@pytest.mark.parametrize(
    ("file", "name", "value"),
    [
        (TOKENIZER, "split_special_tokens", True),
        (TOKENIZER, "sanitize_control_tokens", True),
        (GENERATION, "stop_strings", "User:"),
        (GENERATION, "bad_words_ids", [[5, 6]]),
        (GENERATION, "begin_suppress_tokens", [5]),
        (GENERATION, "forced_bos_token_id", 0),
        (GENERATION, "sequence_bias", [[[5], -2.0]]),
    ],
)
def test_a_setting_that_is_not_served_is_refused_by_name(model, file, name, value):
    restate(model / file, **{name: value})
    with pytest.raises(RefusalError, match=name):
        TextShard(model)
