import pytest

from graft_server.models.config import read_config
from harness.adapter_kinds import VOCABULARY
from harness.checkpoints import every_projection, write_adapter
from harness.driver import random_tokens
from harness.expected import reference_model

AT_THE_ENDS = ("saved norms", "table DoRA", "grown with saved tables", "trainable tokens")


@pytest.mark.parametrize("family", ["llama", "gpt2", "gemma2", "phi", "granitemoe"])
def test_two_stages_agree_with_peft(tiny, on_two_shards, tmp_path, family):
    model = tiny(family)
    kinds = [every_projection(family), *(VOCABULARY[kind] for kind in AT_THE_ENDS if family == "llama")]
    adapters = [write_adapter(tmp_path / str(index), model, **kind) for index, kind in enumerate(kinds)]
    layers = read_config(model).spec.num_layers
    requests = [(random_tokens(45), adapter) for adapter in adapters]
    generations = on_two_shards(model, requests, layer_bounds=(0, 1, layers))
    for generation, adapter, kind in zip(generations, adapters, kinds, strict=True):
        generation.assert_agrees(reference_model(model, adapter, kind.get("vocab_size")))
