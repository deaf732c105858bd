"""Every setting in sentence-transformers' files gives its embeddings, or a refusal that names the setting."""

import json
import shutil
import string

import pytest
import torch
from peft import LoraConfig
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import AutoModel, BertTokenizer

from graft_common.errors import RefusalError
from graft_server.pooling.config import POOLING_SWITCHES
from harness.checkpoints import write_adapter, write_model
from harness.driver import Driver, Embedding
from harness.text_shard import TextShard

WIDTH = 72
# The last is longer than the model's positions.
TEXTS = ["Hello World", "  two Spaces ", "", "a Long text " * 14 + "and its end"]
PROMPTS = {"prompts": {"query": "Ask me ", "document": "text "}, "default_prompt_name": "query"}
TRANSFORMER, MODEL = "sentence_bert_config.json", "config_sentence_transformers.json"


@pytest.fixture(scope="module")
def bert(tmp_path_factory):
    """A plain BERT that tells capitals apart, and has no chat template."""
    folder = write_model(tmp_path_factory.mktemp("bert"), "bert")
    (folder / "chat_template.jinja").unlink()
    pieces = ["[UNK]", "[PAD]", "[CLS]", "[SEP]", "[MASK]"]
    pieces += [prefix + letter for prefix in ("", "##") for letter in string.ascii_letters]
    BertTokenizer({piece: index for index, piece in enumerate(pieces)}, do_lower_case=False).save_pretrained(
        folder
    )
    return folder


def save(folder, bert, *modules, lora=False, max_seq_length=None, **settings):
    model = SentenceTransformer(
        modules=[Transformer(str(bert), max_seq_length=max_seq_length), *modules], device="cpu", **settings
    )
    if lora:
        model.add_adapter(LoraConfig(r=4, target_modules=["query", "value"]))
    for name, parameter in model.named_parameters():
        if "lora_B" in name or not name.startswith("0."):
            parameter.data += 0.1 * torch.randn_like(parameter)
    model.save(str(folder), create_model_card=False)
    return folder


def restate(file, changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def assert_same(embeddings, reference):
    torch.testing.assert_close(
        embeddings, reference.encode(TEXTS, convert_to_tensor=True), atol=1e-4, rtol=1e-4
    )


def reference(folder):
    return SentenceTransformer(str(folder), device="cpu")


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_a_default_prompt(bert, tmp_path, include_prompt):
    save(tmp_path, bert, Pooling(WIDTH, Pooling.POOLING_MODES[::-1], include_prompt), **PROMPTS)
    assert_same(TextShard(tmp_path).embed(TEXTS), reference(tmp_path))


def test_the_modules_after_the_pooling_apply_in_order_and_truncate_dim_last(bert, tmp_path):
    modules = [Dense(WIDTH, 40), Normalize(), Dropout(0.5), LayerNorm(40)]
    modules += [Dense(40, 40, False, torch.nn.GELU(), use_residual=True)]
    modules += [Dense(40, 24, activation_function=None, use_residual=True), Normalize()]
    save(tmp_path, bert, Pooling(WIDTH), *modules, truncate_dim=17)
    assert_same(TextShard(tmp_path).embed(TEXTS), reference(tmp_path))


@pytest.fixture(scope="module")
def saved(bert, tmp_path_factory):
    return save(tmp_path_factory.mktemp("saved"), bert, Pooling(WIDTH), Dense(WIDTH, 9), Normalize())


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        (TRANSFORMER, {"max_seq_length": 12, "do_lower_case": True}),
        (TRANSFORMER, {"max_seq_length": 12, "tokenizer_args": {"model_max_length": 7}}),
        (TRANSFORMER, {"processing_kwargs": {"text": {"max_length": 9}}, "query_length": 4}),
        ("tokenizer_config.json", {"model_max_length": 20, "truncation_side": "left"}),
        (MODEL, PROMPTS | {"default_prompt_name": None}),
    ],
)
def test_texts_are_prepared_as_the_files_say(saved, tmp_path, file, changes):
    restate(shutil.copytree(saved, tmp_path, dirs_exist_ok=True) / file, changes)
    assert_same(TextShard(tmp_path).embed(TEXTS), reference(tmp_path))


@pytest.mark.parametrize("switched_on", [[], ["cls"], list(POOLING_SWITCHES)])
def test_the_pooling_switches_of_older_versions(bert, tmp_path, switched_on):
    switches = {switch: mode in switched_on for mode, switch in reversed(POOLING_SWITCHES.items())}
    file = save(tmp_path, bert, Pooling(WIDTH)) / "1_Pooling/config.json"
    file.write_text(json.dumps(switches | {"word_embedding_dimension": WIDTH}))
    assert_same(TextShard(tmp_path).embed(TEXTS), reference(tmp_path))


def test_an_adapter_brings_its_own_modules_and_leaves_the_base_as_it_was(bert, tmp_path):
    modules = Pooling(WIDTH, "mean", include_prompt=False), Dense(WIDTH, 9), Normalize()
    save(tmp_path, bert, *modules, lora=True, max_seq_length=15, **PROMPTS)
    restate(tmp_path / TRANSFORMER, {"do_lower_case": True})
    shard = TextShard(bert)
    before = shard.embed(TEXTS[:2])
    assert_same(shard.embed(TEXTS, shard.install(tmp_path)), reference(tmp_path))
    assert before.shape == (2, WIDTH) and torch.equal(shard.embed(TEXTS[:2]), before)


def test_a_plain_adapter_keeps_the_bases_settings_whatever_its_tokenizer_was_trained_with(saved, tmp_path):
    base = shutil.copytree(saved, tmp_path / "base")
    restate(base / TRANSFORMER, {"max_seq_length": 12, "do_lower_case": True})
    adapter = write_adapter(tmp_path / "adapter", base, target_modules=["query"])
    expected = reference(base)
    expected.load_adapter(str(adapter))
    BertTokenizer.from_pretrained(base, model_max_length=5, truncation_side="left").save_pretrained(adapter)
    shard = TextShard(base)
    assert_same(shard.embed(TEXTS, shard.install(adapter)), expected)


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        (MODEL, {"model_type": "SparseEncoder"}, "model_type SparseEncoder"),
        (MODEL, {"default_prompt_name": "absent"}, "default_prompt_name 'absent'"),
        (MODEL, {"model_type": "CrossEncoder"}, "only scores is served"),
        (MODEL, {"prompts": ["query"]}, "an object of texts"),
        (MODEL, {"truncate_dim": 0}, "truncate_dim is 0"),
        (TRANSFORMER, {"transformer_task": "fill-mask"}, "transformer_task"),
        (TRANSFORMER, {"modality_config": {"message": {"method": "forward"}}}, "modality_config.message"),
        (TRANSFORMER, {"config_args": {"num_hidden_layers": 1}}, "config_args.num_hidden_layers"),
        (TRANSFORMER, {"processing_kwargs": {"text": {"add_special_tokens": False}}}, "add_special_tokens"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "pooling median"),
        ("1_Pooling/config.json", {"pooling_mode": ["max"] * 17}, "at most 16"),
        ("2_Dense/config.json", {"activation_function": "mine.Tanh"}, "activation_function mine.Tanh"),
        ("2_Dense/config.json", {"module_input_name": "token_embeddings"}, "module_input_name"),
        ("2_Dense/config.json", {"out_features": 10}, r"In 2_Dense: .*linear.weight .* \[10, 72\]"),
        ("2_Dense/config.json", {"bias": False}, "does not use, such as linear.bias"),
    ],
)
def test_a_setting_that_is_not_served_is_refused_by_name(saved, tmp_path, file, changes, message):
    restate(shutil.copytree(saved, tmp_path, dirs_exist_ok=True) / file, changes)
    with pytest.raises(RefusalError, match=message):
        TextShard(tmp_path)


@pytest.mark.parametrize(
    ("position", "changes", "message"),
    [
        (0, {"type": "custom_st.Transformer"}, "custom_st.Transformer is not served"),
        (1, {"type": "sentence_transformers.models.WeightedLayerPooling"}, "WeightedLayerPooling is not"),
        (1, {"path": "../1_Pooling"}, "gives Pooling the path"),
        (1, {"path": "absent"}, "absent/config.json is missing"),
    ],
)
def test_a_module_that_is_not_served_is_refused_by_name(saved, tmp_path, position, changes, message):
    file = shutil.copytree(saved, tmp_path, dirs_exist_ok=True) / "modules.json"
    modules = json.loads(file.read_text())
    modules[position] |= changes
    file.write_text(json.dumps(modules))
    with pytest.raises(RefusalError, match=message):
        TextShard(tmp_path)


def test_a_decoder_embeds_as_qwen3_embedding_does(tmp_path):
    """Its config names an LM head, its tensors have no root, and its files are from before templates."""
    body = write_model(tmp_path / "body", "qwen3", kind=AutoModel)
    (body / "chat_template.jinja").unlink()
    folder = save(tmp_path / "saved", body, Pooling(WIDTH, "lasttoken"), Normalize())
    restate(folder / "config.json", {"architectures": ["Qwen3ForCausalLM"]})
    (folder / TRANSFORMER).unlink()
    model, driver = reference(folder), Driver(folder)
    requests = driver.generate([Embedding(model.tokenizer.encode(text)) for text in TEXTS], chunk=50)
    assert_same(torch.tensor([each.vectors[0] for each in requests]), model)
    assert driver.shard.heads.tasks == ["embed", "token_embed"]


def cross_encoder(kind, bert, llama):
    if kind == "classifier":
        return CrossEncoder(str(bert), activation_fn=torch.nn.Tanh())
    if kind == "pooled":
        last = Dense(9, 1, activation_function=None, module_output_name="scores")
        modules = [Transformer(str(bert)), Pooling(WIDTH, "cls"), Dense(WIDTH, 9), LayerNorm(9), last]
    else:
        modules = [Transformer(str(llama), transformer_task="text-generation"), LogitScore(70, 80)]
    return CrossEncoder(modules=modules, activation_fn=torch.nn.Tanh())


@pytest.mark.parametrize("kind", ["classifier", "pooled", "next token"])
def test_every_kind_of_cross_encoder_gives_its_logit(bert, tiny, tmp_path, kind):
    model, pair = cross_encoder(kind, bert, tiny("granite")), ("What is it", "A long Text")
    model.save(str(tmp_path), create_model_card=False)
    inputs, driver = model.preprocess([pair]), Driver(tmp_path)
    tokens, types = inputs["input_ids"][0].tolist(), inputs.get("token_type_ids")
    if kind == "next token":
        (logit,) = driver.generate([Embedding(tokens, task="classify")], chunk=8)[0].vectors[0]
    else:
        logit = driver.encode([(tokens, 0)], "classify", second_segment=types[0].tolist().index(1))[0].item()
    assert logit == pytest.approx(model.predict(pair, activation_fn=torch.nn.Identity()), abs=1e-4)
    assert driver.shard.heads.poolers["classify"].classes.score_activation == "tanh"
    assert driver.shard.heads.generates == (kind == "next token")
