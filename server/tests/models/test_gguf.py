"""Files that llama.cpp converted, against transformers and PEFT on the checkpoints that they came from."""

import json

import pytest
import torch
from sentencepiece import SentencePieceProcessor
from tokenizers import Tokenizer, pre_tokenizers, trainers
from transformers import Qwen2Tokenizer

from graft_server.models.config import read_config
from graft_server.text.export import export_tokenizer
from graft_store.models.gguf.tokenizer import tokenizer_files
from harness.checkpoints import CHAT_TEMPLATE, every_projection, write_adapter
from harness.driver import Driver, Generation, random_tokens
from harness.expected import reference_model
from harness.gguf_files import FIXTURES, ORIGINALS, folder_for, rewrite, write_original

MIXED = {"": "Q8_0", "attn_q": "Q4_0", "attn_k": "Q5_0", "ffn_up": "Q4_1", "embd": "Q5_1", "gate_inp": "F16"}
TEXTS = [
    "The model's weights",
    "  two  spaces\n\nand 12345 tokens ",
    "naïve 日本語 🦙 cafe\u0301",
    "I'LL (go)!\r\n",
]


def logprobs(driver):
    (generation,) = driver.generate([Generation(random_tokens(50))], new_tokens=1)
    return torch.tensor([output.logprob for output in generation.outputs])


@pytest.mark.parametrize("family", ORIGINALS)
def test_an_adapter_of_the_original_checkpoint_agrees_with_peft(tmp_path, family):
    original = write_original(tmp_path / "original", family)
    adapter = write_adapter(tmp_path / "adapter", original, **every_projection(family))
    driver = Driver(folder_for(FIXTURES / f"{family}.gguf", tmp_path))
    batch = [Generation(random_tokens(70), each) for each in (driver.install(adapter), 0)]
    adapted, plain = driver.generate(batch, new_tokens=2)
    adapted.assert_agrees(reference_model(original, adapter))
    plain.assert_agrees(reference_model(original))


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_quantized_tensors_stay_packed_and_have_the_librarys_weights(tmp_path, family):
    packed, widened = (
        Driver(folder_for(rewrite(tmp_path / f"{each}.gguf", family, types=MIXED, widened=each), tmp_path))
        for each in (False, True)
    )
    layout = packed.shard.model.layout
    for part in [*layout.embedding.slices, *(each[0].slice for each in layout.placements.values())]:
        if widened.shard.base.checkpoint.has(part):
            found, expected = (each.shard.base.checkpoint.matrix(part).float() for each in (packed, widened))
            assert torch.equal(found, expected)
    assert packed.shard.weight_bytes < 0.3 * widened.shard.weight_bytes
    # Only the rounding of the activations is left to differ.
    assert (logprobs(packed) - logprobs(widened)).abs().median() < 0.03


def test_a_sentencepiece_vocabulary_tokenizes_as_sentencepiece_does(tmp_path):
    folder, output = folder_for(FIXTURES / "llama.gguf", tmp_path), tmp_path / "exported"
    export_tokenizer(folder, output, read_config(folder).export_options)
    tokenizer = Tokenizer.from_file(str(output / "tokenizer.json"))
    original = SentencePieceProcessor(str(FIXTURES / "tokenizer.model"))
    for text in TEXTS:
        assert tokenizer.encode(text).ids == original.encode(text, add_bos=True)
        assert tokenizer.decode(original.encode(text)) == text
    settings = json.loads((output / "text.json").read_text())
    assert settings["eos_token_ids"] == original.piece_to_id(["</s>", "<end_of_turn>"])
    assert settings["chat_templates"] == {"default": CHAT_TEMPLATE}


def test_a_byte_level_vocabulary_tokenizes_as_its_original_does():
    original = Qwen2Tokenizer().backend_tokenizer
    # Merges that cross every boundary, so that only the right split gives the same tokens.
    learner = Tokenizer.from_str(original.to_str())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    learner.train_from_iterator(TEXTS, trainers.BpeTrainer(initial_alphabet=alphabet, show_progress=False))
    original.model, learned = learner.model, json.loads(learner.to_str())["model"]
    tokens = sorted(learned["vocab"], key=learned["vocab"].get)
    stated = {
        "model": "gpt2",
        "pre": "qwen2",
        "tokens": [*tokens, "<|im_end|>", "<think>", "[PAD9]"],
        "token_type": [1] * len(tokens) + [3, 4, 5],
        "merges": [" ".join(each) for each in learned["merges"]],
        "bos_token_id": 11,
    }
    files = tokenizer_files({f"tokenizer.ggml.{key}": value for key, value in stated.items()})
    tokenizer, end = Tokenizer.from_str(files["tokenizer.json"]), len(tokens)
    for text in TEXTS:
        assert tokenizer.encode(text).tokens == original.encode(text).tokens
    assert tokenizer.encode("<think><|im_end|>").ids == [end + 1, end]
    assert tokenizer.decode([end, end + 1, end + 2]) == "<think>"
    assert json.loads(files["generation_config.json"]) == {"eos_token_id": [end]}
    assert "bos_token" not in json.loads(files["tokenizer_config.json"])


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_transformers_code_gives_the_same_answer(tmp_path, family):
    folder = folder_for(rewrite(tmp_path / "tiny.gguf", family, types=MIXED), tmp_path)
    native, other = (logprobs(Driver(folder, model_impl=each)) for each in ("native", "transformers"))
    assert (native - other).abs().median() < 0.01
