"""`graft check`, on adapters that PEFT wrote."""

import json
import os
import shutil
import subprocess

import pytest
import torch
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

from graft_common.errors import RefusalError
from graft_server.worker.plan import Plan
from graft_server.worker.shard import Shard
from graft_tools.cli import app
from harness.checkpoints import byte_tokenizer, load_model, write_adapter
from harness.driver import Driver
from harness.heads import MedusaHeads, write_task_adapter
from harness.mock_hub import mock_hub
from harness.s3_server import s3_server
from harness.server import GRAFT
from harness.vision import write_vision_model

PLAIN = {"r": 8, "target_modules": ["q_proj", "v_proj"]}
# What each adapter changes, and why LoRAX differed.
KINDS = {
    "plain": ({}, "LoRA of rank 8 on q_proj, v_proj in 2 of 2 layers", None),
    "idle-patterns": ({"rank_pattern": {"absent": 3}, "alpha_pattern": {"absent": 3}}, "rank 8", None),
    "nested/dora": ({"use_dora": True}, "DoRA", "DoRA"),
    "odd-rank": ({"r": 12}, "rank 12", "padded rank 12"),
    "ranks": ({"rank_pattern": {"q_proj": 16}}, "rank 8 to 16", "rank_pattern"),
    "alphas": ({"alpha_pattern": {"q_proj": 3}}, "rank 8", "alpha_pattern"),
    "rs": ({"use_rslora": True}, "rsLoRA", "use_rslora"),
    "one-layer": ({"layers_to_transform": [0]}, "1 of 2 layers", "dropped q_proj, v_proj"),
    "saved": ({"modules_to_save": ["norm"]}, "replaces", "modules_to_save"),
    "embedding": ({"target_modules": ["embed_tokens"]}, "on embedding", "the embedding"),
    "bias": ({"lora_bias": True}, "biases of q_proj", "biases"),
    "grown": ({"vocab_size": 263}, "263 tokens", "token rows"),
}


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    root = tmp_path_factory.mktemp("adapters")
    for name, (config, _, _) in KINDS.items():
        write_adapter(root / name, tiny("llama"), **PLAIN | config)
    return root


def check(model, *arguments):
    result = CliRunner().invoke(
        app, ["check", "--model-id", str(model), *map(str, arguments)], catch_exceptions=False
    )
    return result.exit_code, result.stdout


def verdicts(output):
    return {each["id"]: each for each in json.loads(output)["adapters"]}


def test_a_folder_of_many_is_described_and_marked(tiny, adapters):
    status, output = check(tiny("llama"), adapters, "--json")
    assert (status, len(verdicts(output))) == (0, len(KINDS))
    for name, (_, change, reason) in KINDS.items():
        verdict = verdicts(output)[str(adapters / name)]
        assert change in "; ".join(verdict["changes"]), name
        assert [reason in each for each in verdict["differs_from_lorax"]] == [True] * bool(reason), name


def test_heads_are_described(tiny, tmp_path):
    write_task_adapter(tmp_path / "topics", tiny("llama"), "classify", 3)
    MedusaHeads(load_model(tiny("llama")).lm_head, 1).save(tmp_path / "medusa")
    found = verdicts(check(tiny("llama"), tmp_path / "topics", tmp_path / "medusa", "--json")[1])
    phrases = [each["changes"][-1] for each in found.values()]
    assert phrases == ["classifies texts with 3 labels", "Medusa version 1, which drafts 3 ahead"]


def test_the_memory_is_what_a_shard_takes(tiny, adapters):
    heads = json.loads((tiny("llama") / "config.json").read_text())["num_attention_heads"]
    shard = Shard(Plan("", "", "float32", "auto", (0, heads), 4, 16, 64), tiny("llama"), torch.device("cpu"))
    [verdict] = verdicts(check(tiny("llama"), adapters / "grown", "--json")[1]).values()
    assert verdict["memory_bytes"] == shard.prepare_adapter(1, adapters / "grown").packed.nbytes


def test_weights_on_a_vision_tower_are_judged_as_a_shard_does(tmp_path):
    model = write_vision_model(tmp_path / "model", "idefics3")
    good = write_adapter(tmp_path / "all/good", model, modules_to_save=["post_layernorm"])
    table = write_adapter(tmp_path / "all/table", model, target_modules=["q_proj", "position_embedding"])
    bad = shutil.copytree(good, tmp_path / "all/bad")
    tensors = load_file(good / "adapter_model.safetensors")
    cut = next(name for name in tensors if "vision_model" in name and "fc1.lora_B" in name)
    save_file(tensors | {cut: tensors[cut][1:]}, bad / "adapter_model.safetensors")

    found, shard = verdicts(check(model, tmp_path / "all", "--json")[1]), Driver(model).shard
    assert found[str(good)]["memory_bytes"] == shard.prepare_adapter(1, good).nbytes
    lora, saved = found[str(good)]["changes"]
    assert "layers and in the vision tower" in lora and "post_layernorm" in saved
    assert "takes no images" in found[str(table)]["warnings"][0]
    assert found[str(table)]["warnings"] == shard.prepare_adapter(3, table).warnings
    with pytest.raises(RefusalError) as refusal:
        shard.prepare_adapter(2, bad)
    assert found[str(bad)]["refusal"] == str(refusal.value)


def test_a_copy_of_the_bases_tokenizer_is_not_marked_and_a_changed_one_is(tiny, adapters, tmp_path):
    folder = shutil.copytree(adapters / "plain", tmp_path / "adapter")
    tokenizer = byte_tokenizer()

    def reasons():
        tokenizer.save_pretrained(folder)
        return verdicts(check(tiny("llama"), folder, "--json")[1])[str(folder)]["differs_from_lorax"]

    assert reasons() == []
    tokenizer.chat_template = "{{ messages }}"
    assert reasons() == ["LoRAX ignored an adapter's own chat template."]
    tokenizer.add_tokens(["<new>"])
    tokenizer.eos_token = "<pad>"
    assert len(reasons()) == 3


def test_the_table_names_each_refusal_and_keeps_names_as_text(tiny, adapters, tmp_path):
    shutil.copytree(adapters / "plain", tmp_path / "[bold]good")
    cut = shutil.copytree(adapters / "plain", tmp_path / "cut")
    os.truncate(cut / "adapter_model.safetensors", 100)
    status, output = check(tiny("llama"), tmp_path, tmp_path / "absent")
    assert status == 1
    for expected in ("[bold]good", "cannot be read", "was not found", "1 of 3 will load"):
        assert expected in output


def test_a_bad_base_is_not_blamed_on_the_adapter(adapters, tmp_path):
    assert check(tmp_path, adapters / "plain") == (2, "")


def test_graft_checks_an_s3_prefix_and_the_hub_and_fetches_base_weights_only_if_needed(
    tiny, adapters, tmp_path
):
    with mock_hub() as hub, s3_server() as s3:
        base = hub.publish("org/base", tiny("llama"))
        hub.publish("org/dora", adapters / "nested/dora")
        for name in ("plain", "odd-rank"):
            s3.upload(f"bucket/team/{name}", adapters / name)

        def checked_ids(adapter):
            command = [GRAFT, "check", adapter, "--model-id", "org/base", "--json"]
            environment = os.environ | hub.environment(tmp_path) | s3.environment()
            return list(verdicts(subprocess.check_output(command, env=environment)))

        assert checked_ids("s3://bucket/team") == ["s3://bucket/team/odd-rank", "s3://bucket/team/plain"]
        assert "model.safetensors" not in base.downloads
        assert checked_ids("org/dora") == ["org/dora"]
        assert "model.safetensors" in base.downloads
