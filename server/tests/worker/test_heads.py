"""On a decoder, an adapter or a checkpoint brings the head for its task."""

import json
import shutil

import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification

from graft_common.errors import RefusalError
from graft_server.adapters.merging import Merge
from harness.checkpoints import write_adapter, write_model
from harness.driver import Driver, Embedding, Generation, random_tokens
from harness.expected import reference_model
from harness.heads import write_task_adapter

TARGETS = {"gpt2": ["c_attn"], "bloom": ["query_key_value"], "qwen3_next": ["q_proj", "in_proj_qkvz"]}


def assert_pooled(request, expected):
    (vector,) = request.vectors
    torch.testing.assert_close(torch.tensor(vector), expected.flatten(), atol=2e-4, rtol=0)


# Two cache groups; other names; a recurrent state; and transformers' own code.
@pytest.mark.parametrize("family", ["gemma2", "gpt2", "qwen3_next", "bloom"])
def test_every_task_shares_the_steps_and_agrees_with_peft(tiny, tmp_path, family):
    model, targets = tiny(family), {"target_modules": TARGETS.get(family, ["q_proj", "down_proj"])}
    chat = write_adapter(tmp_path / "chat", model, **targets)
    tasks = [("classify", 1), ("classify", 5), ("token_classify", 3), ("embed", 2)]
    adapters = [write_task_adapter(tmp_path / f"{n} {task}", model, task, n, **targets) for task, n in tasks]
    driver = Driver(model)
    generation = Generation(random_tokens(9), driver.install(chat))
    requests = [
        Embedding(random_tokens(70, seed), driver.install(each.folder), each.task)
        for seed, each in enumerate(adapters)
    ]
    driver.generate([generation, *requests], chunk=25)
    generation.assert_agrees(reference_model(model, chat))
    for request, adapter in zip(requests, adapters, strict=True):
        expected = adapter.expected(request.prompt)
        assert_pooled(request, expected[-1] if adapter.task == "embed" else expected)


@pytest.fixture(scope="module")
def classifier(tiny, tmp_path_factory):
    return write_task_adapter(tmp_path_factory.mktemp("classifier"), tiny("llama"), "classify", 3)


def test_a_heads_output_has_the_same_bits_in_any_chunks_and_any_batch(tiny, classifier, tmp_path):
    driver, prompt = Driver(tiny("llama")), random_tokens(90)
    tagger = write_task_adapter(tmp_path, tiny("llama"), "token_classify", 5)
    kinds = [(driver.install(each.folder), each.task) for each in (classifier, tagger)]
    alone = [driver.generate([Embedding(prompt, *kind)])[0] for kind in kinds]
    for chunk in (1, 7, 50):
        others = [Generation(random_tokens(chunk + 2))]
        assert (
            driver.generate(others + [Embedding(prompt, *kind) for kind in kinds], chunk=chunk)[1:] == alone
        )


def test_a_classifier_may_add_a_pad_token_without_an_lm_head(tiny, tmp_path):
    options = {"vocab_size": 261, "target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}
    adapter, driver = (
        write_task_adapter(tmp_path, tiny("llama"), "classify", **options),
        Driver(tiny("llama")),
    )
    (request,) = driver.generate([Embedding([5, 260, 7], driver.install(tmp_path), "classify")])
    assert_pooled(request, adapter.expected(request.prompt))


@pytest.mark.parametrize(
    ("family", "kind", "task"),
    [
        ("qwen3", AutoModelForSequenceClassification, "classify"),
        ("qwen2", None, "token_classify"),
        ("granite", AutoModel, "embed"),
    ],
)
def test_a_whole_decoder_without_an_lm_head(tmp_path, family, kind, task):
    model = write_model(tmp_path / "model", family, kind=kind, labels=("a", "b") * (task != "embed"))
    adapter, driver = write_adapter(tmp_path / "adapter", model, target_modules=["v_proj"]), Driver(model)
    assert driver.shard.heads.tasks[0] == task
    requests = [Embedding(random_tokens(40), handle, task) for handle in (0, driver.install(adapter))]
    for request, used in zip(driver.generate(requests, chunk=16), (None, adapter), strict=True):
        expected = reference_model(model, used)(input_ids=torch.tensor([request.prompt]))[0][0].detach()
        assert_pooled(request, expected[-1] if task == "embed" else expected)


def restated(source, folder, file, changes):
    file = shutil.copytree(source, folder, dirs_exist_ok=True) / file
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "tasks"),
    [
        ({"task_type": "SEQ_CLS"}, None),
        ({"task_type": "FEATURE_EXTRACTION"}, ["generate", "embed", "token_embed"]),
    ],
)
def test_an_adapter_trained_under_the_lm_head_generates_whatever_it_states(tiny, tmp_path, changes, tasks):
    adapter = restated(
        write_adapter(tmp_path / "a", tiny("llama")), tmp_path / "b", "adapter_config.json", changes
    )
    heads = Driver(tiny("llama")).shard.prepare_adapter(1, adapter).heads
    assert (heads and heads.tasks) == tasks


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("adapter_config.json", {"task_type": "CAUSAL_LM"}, "Set task_type to SEQ_CLS or TOKEN_CLS"),
        ("adapter_config.json", {"task_type": "TOKEN_CLS"}, "needs score"),
        ("adapter_config.json", {"alora_invocation_tokens": [5]}, "a decoder that generates"),
        ("config.json", {"id2label": {"0": "no", "1": "yes"}}, "names 2 classes, but the head has 3"),
        ("config.json", {"id2label": {"1": "a", "2": "b", "3": "c"}}, "each class from 0 up"),
        ("config.json", {"problem_type": "ranking"}, "problem_type 'ranking'"),
    ],
)
def test_a_classifier_that_is_unclear_is_refused(tiny, classifier, tmp_path, file, changes, message):
    with pytest.raises(RefusalError, match=message):
        Driver(tiny("llama")).install(restated(classifier.folder, tmp_path, file, changes))


def test_heads_are_not_merged(tiny, classifier, tmp_path):
    driver, chat = Driver(tiny("llama")), write_adapter(tmp_path / "chat", tiny("llama"))
    embedder = write_task_adapter(tmp_path / "embedder", tiny("llama"), "embed")
    for other, message in ((classifier, "more than plain LoRA"), (embedder, "another task than the first")):
        with pytest.raises(RefusalError, match=message):
            driver.install(Merge([chat, other.folder], [1, 1]))


def test_no_head_is_put_on_code_that_changes_the_hidden_state_before_its_lm_head(classifier, tmp_path):
    model = write_model(tmp_path, "minicpm3", num_key_value_heads=6, dim_model_base=9)
    with pytest.raises(RefusalError, match="not served on this model's code"):
        Driver(model).install(classifier.folder)
