"""Whatever is done to an adapter's files, it loads and runs, or it is refused."""

import contextlib
import json
import os

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save

from graft_common.errors import RefusalError
from graft_server.worker.step import Step
from harness.adapter_kinds import KINDS
from harness.checkpoints import write_adapter
from harness.driver import Driver, Generation

SEEDS = {
    "granite": ["table DoRA", "grown with trainable tokens", "tied embedding LoRA", "saved norms"],
    "mixtral": ["expert patterns", "old expert names"],
}
WORDS = st.sampled_from(
    ["q_proj", "lm_head", "embed_tokens", "norm", "all-linear", ".*", "", "layers", "LORA"]
)
SCALARS = (
    st.none()
    | st.booleans()
    | st.integers(-2, 300)
    | st.integers()
    | st.floats()
    | WORDS
    | st.text(max_size=6)
)
VALUES = st.recursive(
    SCALARS, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2)
)
KEY_PARTS = st.sampled_from(
    [
        "lora_A",
        "lora_B",
        "lora_a",
        "weight",
        "bias",
        "base_layer",
        "lora_embedding_A",
        "lm_head",
        "experts",
        "9",
        "m",
    ]
)
TENSOR_CHANGES = [
    lambda tensor: tensor.flatten(),
    lambda tensor: tensor.transpose(0, -1),
    lambda tensor: tensor[1:],
    lambda tensor: tensor[None],
    lambda tensor: tensor.sum(),
    lambda tensor: tensor * 0,
    lambda tensor: tensor.half(),
    lambda tensor: tensor.to(torch.float8_e4m3fn),
    lambda tensor: tensor.int(),
]
# FUZZ_EXAMPLES makes this a fuzzing run, with fresh seeds.
FUZZ_EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))


@pytest.fixture(scope="module", params=SEEDS)
def subject(request, tiny, tmp_path_factory):
    family, folder = request.param, tmp_path_factory.mktemp("changed")
    seeds = [write_adapter(folder / kind, tiny(family), **KINDS[family][kind]) for kind in SEEDS[family]]
    return Driver(tiny(family), blocks=4), seeds, folder


@settings(max_examples=FUZZ_EXAMPLES or 300, derandomize=not FUZZ_EXAMPLES, deadline=None, database=None)
@given(data=st.data())
def test_a_changed_adapter_runs_or_is_refused(subject, data):
    driver, seeds, folder = subject
    seed = data.draw(st.sampled_from(seeds))
    config = json.loads((seed / "adapter_config.json").read_text())
    tensors = load_file(seed / "adapter_model.safetensors")
    fields = st.sampled_from([*config, "lora_parameters", "lora_B_layout"])
    config |= data.draw(st.dictionaries(fields, VALUES, max_size=2))
    for key in data.draw(st.lists(st.sampled_from(sorted(tensors)), max_size=2, unique=True)):
        tensor, parts = tensors.pop(key), key.split(".")
        fate = data.draw(st.sampled_from(["dropped", "renamed", "changed"]))
        if fate == "renamed":
            parts[data.draw(st.integers(-3, -1))] = data.draw(KEY_PARTS)
        elif fate == "changed":
            tensor = data.draw(st.sampled_from(TENSOR_CHANGES))(tensor)
        if fate != "dropped":
            tensors[".".join(parts)] = tensor.contiguous()
    (folder / "adapter_config.json").write_text(json.dumps(config))
    (folder / "adapter_model.safetensors").write_bytes(save(tensors))

    with contextlib.suppress(RefusalError):
        handle = driver.install(folder)
        assert len(driver.generate([Generation([5, 6, 7], handle)], new_tokens=1)[0].outputs) == 3
        driver.shard.runner.run(Step(dropped_requests=[0], evicted_adapters=[handle]))
