import pytest
import torch
from transformers import AutoModelForMaskedLM, AutoModelForSequenceClassification

from graft_common.errors import RefusalError
from graft_server.adapters.merging import Merge
from harness.checkpoints import ENCODERS, write_adapter, write_model
from harness.driver import ALL_KERNELS, Driver, random_tokens
from harness.expected import reference_model
from harness.heads import write_task_adapter

LABELS = ("O", "B-X", "I-X")
MODELS = {
    "FEATURE_EXTRACTION": {},
    "TOKEN_CLS": {"labels": LABELS},
    "SEQ_CLS": {"labels": LABELS, "kind": AutoModelForSequenceClassification},
}


@pytest.mark.parametrize("task", MODELS)
@pytest.mark.parametrize("family", ENCODERS)
def test_a_mixed_batch_agrees_with_peft(tmp_path, family, task):
    model = write_model(tmp_path / "model", family, **MODELS[task])
    excluded = r"(pre_)?classifier.*"
    adapter = write_adapter(tmp_path / "adapter", model, task_type=task, exclude_modules=excluded, bias="all")
    inputs = [(random_tokens(128), adapter), (random_tokens(1), None), (random_tokens(19), None)]
    outputs = [
        reference_model(model, used)(input_ids=torch.tensor([tokens]))[0][0].detach()
        for tokens, used in inputs
    ]
    expected = [each.flatten() if MODELS[task] else each[0] for each in outputs]
    for kernels in ALL_KERNELS:
        driver = Driver(model, kernels)
        results = driver.encode([(tokens, driver.install(used) if used else 0) for tokens, used in inputs])
        torch.testing.assert_close(results, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", ENCODERS)
def test_adapters_bring_classifiers_to_a_pretrained_encoder(tmp_path, family):
    """BERT's needs the checkpoint's pooler, and ModernBERT's the head that pre-training left."""
    model = write_model(tmp_path / "model", family, kind=AutoModelForMaskedLM if family != "bert" else None)
    driver, tokens = Driver(model), random_tokens(60)
    for task, labels in (("classify", 4), ("token_classify", 7)):
        adapter = write_task_adapter(tmp_path / task, model, task, labels, use_dora=True)
        (result,) = driver.encode([(tokens, driver.install(adapter.folder))], task)
        torch.testing.assert_close(result, adapter.expected(tokens).flatten(), atol=1e-4, rtol=0)


def test_a_head_that_peft_would_make_at_random_is_refused(tmp_path):
    model = write_model(tmp_path / "model", "bert", kind=AutoModelForMaskedLM)
    adapter = write_task_adapter(tmp_path / "adapter", model, "classify", target_modules=["query"])
    with pytest.raises(RefusalError, match=r"needs bert\.pooler\.dense.*modules_to_save"):
        Driver(model).install(adapter.folder)


def test_a_pairs_second_text_has_its_own_token_type_and_a_merge_adds_up_in_the_head(tmp_path):
    model = write_model(tmp_path / "model", "bert", **MODELS["SEQ_CLS"])
    adapter = write_adapter(tmp_path / "adapter", model, target_modules=["query", "dense", "classifier"])
    driver, tokens = Driver(model), random_tokens(30)
    halves = driver.install(Merge([adapter, adapter], [0.25, 0.75]))
    types = torch.tensor([[0] * 12 + [1] * 18])
    expected = [
        reference_model(model, used)(input_ids=torch.tensor([tokens]), token_type_ids=types)
        .logits[0]
        .detach()
        for used in (None, adapter)
    ]
    results = driver.encode([(tokens, 0), (tokens, halves)], second_segment=12)
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=0)
