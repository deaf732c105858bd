"""Medusa heads propose what their definition gives. integration-tests checks that no token changes."""

import json

import pytest
import torch

from graft_common.errors import RefusalError
from graft_server.adapters.merging import Merge
from graft_server.worker.step import NewRequest, Step, StepRow
from harness.checkpoints import load_model, write_adapter
from harness.driver import Driver, random_tokens
from harness.expected import reference_model
from harness.heads import MedusaHeads, last_hidden_states


@pytest.fixture(scope="module")
def lm_head(tiny):
    return load_model(tiny("llama")).lm_head


@pytest.mark.parametrize("kernels", ["auto", "reference"])
@pytest.mark.parametrize(("version", "layers"), [(1, 2), (2, 1)])
def test_drafts_follow_the_last_token_that_stands(tiny, lm_head, tmp_path, kernels, version, layers):
    model, heads = tiny("llama"), MedusaHeads(lm_head, version, layers=layers)
    both = heads.save(write_adapter(tmp_path / "both", model))
    driver, prompt = Driver(model, kernels), random_tokens(9)
    alone, with_lora = driver.install(heads.save(tmp_path / "alone")), driver.install(both)
    rows, added, expected = [], [], []
    # How many of each row's two drafts are right.
    for index, (adapter, handle, right) in enumerate([(None, 0, 0), (both, with_lora, 1), (None, alone, 2)]):
        reference = reference_model(model, adapter)
        tokens = reference.generate(torch.tensor([prompt]), max_new_tokens=2, min_new_tokens=2)[0].tolist()
        drafted = [token + (at == len(prompt) + right) for at, token in enumerate(tokens)]
        rows.append(StepRow(index, 0, drafted, [index], samples=True, num_draft_tokens=2))
        added.append(NewRequest(index, handle, prompt_length=len(prompt)))
        state = last_hidden_states(reference, tokens)[len(prompt) - 1 + right]
        expected.append(heads(state).argmax(-1).tolist())
    results = driver.shard.runner.run(Step(rows, added, proposals=[(0, alone), (1, with_lora), (2, alone)]))
    assert [result.drafts for result in results] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"medusa_num_heads": 4}, r"lacks 3\.0\.linear\.weight"),
        ({"medusa_num_layers": 1}, r"has 0\.1\.linear\.\w+, which its config does not account for"),
        ({"medusa_num_heads": 17}, "from 1 to 16, and it is 17"),
        ({"medusa_num_layers": None}, "medusa_num_layers .* is missing"),
        ({"version": 3}, "version 3 is not served"),
    ],
)
def test_a_config_that_does_not_fit_its_weights_is_refused(tiny, lm_head, tmp_path, changes, message):
    heads = MedusaHeads(lm_head, 1, layers=2)
    (heads.save(tmp_path) / "config.json").write_text(json.dumps(heads.config | changes))
    with pytest.raises(RefusalError, match=message):
        Driver(tiny("llama")).install(tmp_path)


def test_heads_that_cannot_serve_are_refused_or_named_in_a_warning(tiny, lm_head, tmp_path):
    fitting, narrow = MedusaHeads(lm_head, 2).save(tmp_path / "a"), MedusaHeads(torch.nn.Linear(8, 259), 2)
    for family, files, message in (
        ("llama", narrow.save(tmp_path / "b"), "trained on this model"),
        ("llama", Merge([fitting], [1]), "no update to merge"),
        ("bert", fitting, "does not generate"),
    ):
        with pytest.raises(RefusalError, match=message):
            Driver(tiny(family)).install(files)
    on_hybrid = Driver(tiny("lfm2")).shard.prepare_adapter(1, fitting)
    assert on_hybrid.medusa is None and "cannot take back a draft" in on_hybrid.warnings[0]
