"""transformers' code on the Triton kernels, in the fast way and in the slow one."""

import pytest
from benchmarks.families import tiny_model

from harness.driver import Driver, Generation, random_tokens
from harness.gpu import DEVICE, ON_GPU, skip_self_tests

pytest.importorskip("transformers", minversion="5.27")

# Under the interpreter, the warm-up's passes alone take a quarter of a minute for each.
FAMILIES = {"gpt_neox": True} | (
    {"olmoe": True, "granite_swa": True, "bloom": False, "bamba": False} if ON_GPU else {}
)


@pytest.mark.parametrize("family", FAMILIES)
def test_triton_agrees_with_peft(tmp_path, monkeypatch, family):
    skip_self_tests(monkeypatch)
    one_layer = {} if ON_GPU else {"num_hidden_layers": 1}
    model = tiny_model.write_model(tmp_path / "model", family, **one_layer)
    adapted = tiny_model.write_adapter(tmp_path / "adapter", tiny_model.load_model(model))
    driver = Driver(model, "triton", device=str(DEVICE))
    assert driver.shard.model.is_paged == FAMILIES[family]
    batch = [
        Generation(random_tokens(12), driver.install(tmp_path / "adapter")),
        Generation(random_tokens(5)),
    ]
    driver.generate(batch, new_tokens=3)
    batch[0].assert_agrees(adapted)
    batch[1].assert_agrees(tiny_model.load_model(model))
