"""Images through a shard, against transformers with PEFT. ALL_IMAGE_CASES=1 runs a wider matrix."""

import functools
import json
import os
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from graft_common.errors import RefusalError
from graft_server.adapters.merging import Merge
from graft_server.models.config import read_config
from graft_server.multimodal import prompts, tower_kernels
from graft_server.multimodal.footprint import vision_footprint
from graft_server.worker.step import NewRequest, Step, StepRow
from harness.checkpoints import ATTENTION
from harness.driver import Driver, Generation, random_tokens
from harness.expected import assert_greedy_agrees
from harness.image_files import data_url, saved
from harness.replies import in_one_batch, metric
from harness.server import serve
from harness.vision import VISION_FAMILIES, picture, placeholder, vision_reference, write_vision_model
from harness.vision_driver import VisionModel

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
ALL_CASES = bool(os.environ.get("ALL_IMAGE_CASES"))


def families(*usual):
    return list(VISION_FAMILIES) if ALL_CASES else usual


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    @functools.cache
    def of_family(family):
        folder = tmp_path_factory.mktemp(family)
        return VisionModel(folder, write_vision_model(folder / "model", family))

    return of_family


def add(driver, number, request, cached=0):
    new = NewRequest(number, request.adapter, request.sampling, len(request.prompt), request.prompt[:cached])
    driver.shard.runner.run(Step(added_requests=[replace(new, images=request.images)]))


def encode(driver, *numbers, seconds=60):
    """By request, for those that are done: the failure, if any."""
    return driver.shard.runner.start(Step(encoding_requests=numbers, encoding_s=seconds)).encoding.encoded


def rewrite_tensors(source, target, file, rename):
    """Copies a folder. A tensor whose new name is None is left out."""
    shutil.copytree(source, target)
    tensors = {rename(name): tensor for name, tensor in load_file(source / file).items()}
    save_file({name: tensor for name, tensor in tensors.items() if name}, target / file)
    return target


@pytest.mark.parametrize(
    ("family", "kernels"),
    [(family, "auto") for family in VISION_FAMILIES if ALL_CASES or family not in ("smolvlm", "qwen3_5_moe")]
    + [(family, "reference") for family in families("gemma4")],
)
def test_images_and_text_share_steps_with_and_without_an_adapter(tiny, monkeypatch, family, kernels):
    # As a real image would, a tiny one then takes several pieces for each matmul and attention.
    monkeypatch.setattr(tower_kernels, "CPU_PIECE_FLOPS", 1)
    monkeypatch.setattr(tower_kernels, "MIN_PIECE_ROWS", 13)
    own = tiny(family)
    driver = own.driver(kernels=kernels)
    handle = driver.install(own.adapter)
    wide, tall, small = own.image(61, 23), own.image(30, 50, 1), own.image(9, 8, 2)
    plain = own.request(driver, "Look: {} and {}{} What differs?", [wide, tall, small])
    adapted = own.request(driver, "{}Is it {}?", [tall, wide], handle)
    text = Generation(random_tokens(40), handle)

    driver.generate([plain, text, adapted], chunk=11)

    own.assert_agrees(plain)
    own.assert_agrees(adapted, own.adapter)
    text.assert_agrees(own.reference(own.adapter))


@pytest.mark.parametrize("family", families("mllama"))
def test_the_triton_back_end_replays_graphs_between_steps_with_images(tiny, family):
    own = tiny(family)
    driver = own.driver(kernels="triton", graph_rows=4, graph_rank=16)
    request = own.request(driver, "A {}?", [own.image(20, 17)], driver.install(own.adapter))
    text = Generation(random_tokens(3))
    driver.generate([text, request], new_tokens=2)
    own.assert_agrees(request, own.adapter)
    text.assert_agrees(own.reference(None))


@pytest.mark.parametrize("family", families("mllama"))
@pytest.mark.parametrize("options", [{"dtype": "bfloat16"}, {"quantize": "q8"}])
def test_narrow_weights_stay_close_and_give_the_same_bits_in_any_batch(tiny, family, options):
    own = tiny(family)
    exact, narrow = own.driver(), own.driver(**options)

    def next_logprobs(driver, seed, others=(), chunk=1000):
        request = own.request(
            driver, "{} What is it?", [own.image(30, 20, seed)], driver.install(own.adapter)
        )
        request.sampling = replace(request.sampling, logprob_tokens=range(200))
        driver.generate([*others, request], new_tokens=1, chunk=chunk)
        return torch.tensor([logprob for _, logprob in sorted(request.outputs[-1].top_logprobs)])

    expected, of_another_image = next_logprobs(exact, 0), next_logprobs(exact, 1)
    alone = next_logprobs(narrow, 0)
    assert (alone - expected).norm() < 0.5 * (of_another_image - expected).norm()
    assert alone.equal(next_logprobs(narrow, 0, [Generation(random_tokens(20))], chunk=7))


def test_the_real_smolvlm(tmp_path):
    model = tmp_path / "model"
    model.mkdir()
    for file in Path(snapshot_download(SMOLVLM, ignore_patterns=["onnx/*"])).glob("*.*"):
        (model / file.name).symlink_to(file)
    # One tile, since transformers takes seconds for each of the usual seventeen.
    settings = model / "preprocessor_config.json"
    stated = json.loads(settings.read_text()) | {"size": {"longest_edge": 512}}
    settings.unlink()
    settings.write_text(json.dumps(stated))
    own = VisionModel(tmp_path, model)
    adapter, driver = own.write_adapter(r=8, spread=0.01), own.driver()
    text = "<|im_start|>User:{}What is it?<end_of_utterance>\nAssistant:"
    request = own.request(driver, text, [own.image(640, 480)], driver.install(adapter))
    driver.generate([request], new_tokens=4)
    own.assert_agrees(request, adapter, tolerance=5e-3)


@pytest.mark.parametrize("family", families("qwen3_vl"))
def test_two_shards_that_speculate_preempt_and_reuse_prefixes(tiny, family):
    own, images = tiny(family), [picture(20, 9, seed) for seed in range(2)]
    # Long enough for a snapshot of a recurrent state.
    text = "See this, which is a picture: {} and tell, and tell, and tell, and tell, and tell, and"

    def details(case):
        adapter, image = case
        named = {"adapter_id": str(adapter), "adapter_source": "local"} if adapter else {}
        inputs = text.format(f"![]({data_url(saved(image))})")
        reply = server.generate(inputs, max_new_tokens=70, ignore_eos_token=True, details=True, **named)
        return reply["details"]

    cases = [(adapter, image) for adapter in (None, own.adapter) for image in images]
    flags = "--dtype float32 --num-shard 2 --speculative-tokens 2 --max-step-tokens 80"
    flags += " --max-total-tokens 256 --max-batch-total-tokens 384 --open-admin"
    with serve(own.model, *flags.split()) as server:
        replies = in_one_batch(server, details, cases)
        assert details(cases[-1])["tokens"] == details(cases[-1])["tokens"] == replies[-1]["tokens"]
        # Its requests free their blocks behind a short window.
        assert metric(server, "graft_preemptions") > 0 or family == "llava_next"
        assert metric(server, "graft_prefix_cache_hit_tokens") > 0
    for (adapter, image), reply in zip(cases, replies, strict=True):
        prompt, reference = vision_reference(own.model, adapter, text.format(placeholder(family)), [image])
        tokens, logprobs = ([token[key] for token in reply["tokens"]] for key in ("id", "logprob"))
        assert_greedy_agrees(reference, prompt, None, tokens, logprobs)


@pytest.mark.parametrize(
    ("family", "config"),
    [
        (
            "gemma3",
            {"target_modules": ["q_proj"], "modules_to_save": ["multi_modal_projector"], "bias": "all"},
        ),
        ("qwen2_5_vl", {"target_modules": ["proj", "qkv"], "modules_to_save": ["merger"], "use_dora": True}),
        ("llava_next", {"target_modules": ["patch_embedding", "linear_2"], "use_rslora": True}),
        ("mllama", {"target_modules": ["embed_tokens"], "modules_to_save": ["k_norm", "lm_head"]}),
    ],
)
def test_adapters_that_change_more_than_linear_layers(tiny, family, config):
    own = tiny(family)
    adapter, driver, image = own.write_adapter(**config), own.driver(), own.image(30, 20)
    adapted = own.request(driver, "A {}?", [image], driver.install(adapter))
    plain = own.request(driver, "A {}?", [image])
    driver.generate([adapted, plain], new_tokens=2)
    own.assert_agrees(adapted, adapter)
    own.assert_agrees(plain)


def test_an_adapter_with_the_names_of_transformers_4_and_a_merge_of_its_halves(tiny, tmp_path):
    def old(name):
        name = name.replace("model.language_model", "language_model.model")
        name = name.replace("model.vision_tower", "vision_tower.vision_model")
        return name.replace("model.multi_modal", "multi_modal")

    own = tiny("llava_next")
    renamed = rewrite_tensors(own.adapter, tmp_path / "old", "adapter_model.safetensors", old)
    config = json.loads((renamed / "adapter_config.json").read_text()) | {"target_modules": "all-linear"}
    (renamed / "adapter_config.json").write_text(json.dumps(config))
    driver = own.driver()
    handle = driver.install(Merge([own.adapter, renamed], [0.5, 0.5]))
    request = own.request(driver, "A {}?", [own.image(30, 20)], handle)
    driver.generate([request], new_tokens=2)
    own.assert_agrees(request, own.adapter)


@pytest.mark.parametrize(
    ("family", "config", "module"),
    [
        ("idefics3", {"target_modules": ["position_embedding", "up_proj"]}, "position_embedding"),
        (
            "gemma3",
            {"target_modules": ["up_proj"], "target_parameters": ["mm_input_projection_weight"]},
            "multi_modal_projector",
        ),
    ],
)
def test_an_adapter_that_images_cannot_follow_still_serves_text(tiny, family, config, module):
    own = tiny(family)
    adapter, driver = own.write_adapter(**config), own.driver()
    handle = driver.install(adapter)
    add(driver, 7, own.request(driver, "{}", [own.image(9, 8)], handle))
    assert f"{module}, which is no linear layer" in encode(driver, 7)[7]
    driver.generate([Generation(random_tokens(9), handle)])[0].assert_agrees(own.reference(adapter))


def test_a_prompt_with_a_token_that_has_no_logit_is_not_scored(tiny):
    driver = tiny("mllama").driver()
    prompt = [1, driver.shard.spec.vision.image_token_id, 2]
    row = StepRow(0, 0, prompt, [0], samples=True, prompt_logprob_targets=prompt[1:])
    (result,) = driver.shard.runner.run(Step([row], [NewRequest(0, prompt_length=3)]))
    assert "without a logit" in result.failure


def test_qwen_with_its_settings_as_transformers_4_saved_them(tiny, tmp_path):
    model = shutil.copytree(tiny("qwen2_5_vl").model, tmp_path / "model")
    config = json.loads((model / "config.json").read_text())
    config = config.pop("text_config") | config
    rope = config.pop("rope_parameters")
    config |= {"rope_theta": 100.0, "rope_scaling": {"type": "mrope", "mrope_section": rope["mrope_section"]}}
    settings = {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 256}
    (model / "config.json").write_text(json.dumps(config))
    (model / "preprocessor_config.json").write_text(json.dumps(settings | {"max_pixels": 900}))
    own = VisionModel(tmp_path, model)
    driver = own.driver()
    request = own.request(driver, "{} or {}?", [own.image(9, 8), own.image(90, 40)])
    own.assert_agrees(driver.generate([request], new_tokens=2)[0])


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_the_launcher_is_told_the_size_of_the_tower(tiny, family):
    own = tiny(family)
    loaded = own.driver(dtype="bfloat16").shard.weight_bytes
    without = own.driver(dtype="bfloat16", text_only=True).shard.weight_bytes
    planned = 2 * vision_footprint(own.model, read_config(own.model)).parameters
    # The kernels pad a tiny matrix by much.
    assert 0.6 * (loaded - without) < planned <= loaded - without


def test_encoding_goes_on_between_steps_and_changes_no_bit(tiny):
    own = tiny("qwen3_vl")
    driver = own.driver()
    handle = driver.install(own.write_adapter(target_modules=["qkv"], modules_to_save=["merger"]))
    image = own.image(40, 30)
    at_once, in_pieces, cancelled = (
        own.request(driver, "A {}?", [replace(image, cache_key=key)], adapter)
        for key, adapter in (("first", 0), ("second", 0), ("third", handle))
    )
    text = driver.generate([at_once, Generation(random_tokens(9))])[1]

    # It stops halfway through the tower, with its adapter's parameters in place.
    add(driver, 8, cancelled)
    while not driver.shard.vision.encoder._running:
        encode(driver, 8, seconds=0)
    assert not any(encode(driver, 8, seconds=0) for _ in range(20))
    driver.shard.runner.run(Step(dropped_requests=[8]))
    add(driver, 9, in_pieces)
    steps = 0
    while not encode(driver, 9, seconds=0):
        steps += 1
        if steps % 100 == 0:
            assert driver.generate([Generation(text.prompt)])[0].outputs == text.outputs

    assert steps > 100
    assert driver.generate([in_pieces], chunk=5)[0].outputs == at_once.outputs


@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
def test_a_cached_prefix_may_end_inside_an_image(tiny, family):
    own = tiny(family)
    driver = own.driver()
    request = own.request(driver, "{} and {}?", [own.image(9, 8), own.image(50, 40)])
    prompt, (first, second), blocks = request.prompt, request.images, range(20)
    add(driver, 1, request)
    (whole,) = driver.shard.runner.run(Step([StepRow(1, 0, prompt, blocks, samples=True)]))

    # The first image lies within the prefix, so its file is not read.
    request.images[0] = replace(first, image=replace(first.image, path=Path("gone"), cache_key="other"))
    cached = second.start + second.length // 2
    add(driver, 2, request, cached)
    (rest,) = driver.shard.runner.run(Step([StepRow(2, cached, prompt[cached:], blocks, samples=True)]))
    assert rest == whole


def test_the_encoder_cache_is_shared_by_adapters_that_spare_the_tower(tiny):
    own = tiny("idefics3")
    driver, image = own.driver(), own.image(30, 20, seed=5)
    decoder_only = own.write_adapter(target_modules=rf".*text_model.*\.({'|'.join(ATTENTION)})")
    handles = [0, driver.install(decoder_only), driver.install(own.adapter)]
    for number, handle in enumerate(handles):
        add(driver, number, own.request(driver, "{}", [image], handle))
    assert encode(driver, 0) == {0: ""}

    image.path.unlink()
    results = encode(driver, 1, 2)
    assert results[1] == ""
    assert "No such file" in results[2]


def test_requests_wait_while_others_hold_the_encoder_cache(tiny):
    own = tiny("mllama")
    driver = own.driver()
    driver.shard.vision.encoder._cache.max_bytes = 1
    for number in range(2):
        add(driver, number, own.request(driver, "{}", [own.image(9, 8, number)]))
    assert encode(driver, 0) == {0: ""}
    assert encode(driver, 1, seconds=0.05) == {}
    driver.shard.runner.run(Step(dropped_requests=[0]))
    assert encode(driver, 1) == {1: ""}


@pytest.mark.parametrize(
    ("family", "text", "size", "cause"),
    [
        ("idefics3", "No place for it", (9, 8), "0 times for 1 images"),
        ("idefics3", "{} <image>", (9, 8), "2 times for 1 images"),
        ("gemma3", "{} <image_soft_token>", (9, 8), "do not match its images"),
        ("qwen3_vl", "{}", (900, 2), "900 by 2 pixels .*aspect ratio"),
        ("qwen3_vl", "{}", (40, 40), "has 25 tokens, and at most 24"),
    ],
)
def test_prompts_that_the_processor_refuses(tiny, monkeypatch, family, text, size, cause):
    monkeypatch.setattr(prompts, "MAX_IMAGE_TOKENS", 24)
    own = tiny(family)
    with pytest.raises(RefusalError, match=cause):
        own.request(own.driver(), text, [own.image(*size)])


@pytest.mark.parametrize("family", families("mllama"))
def test_a_model_that_cannot_take_images_refuses_them_and_serves_text(tiny, tmp_path, family):
    own = tiny(family)
    partial = rewrite_tensors(
        own.model,
        tmp_path / "partial",
        "model.safetensors",
        lambda name: not re.search(r"vis.*(\.1\.|_ln1)", name) and name,
    )
    broken = shutil.copytree(own.model, tmp_path / "broken")
    (broken / "preprocessor_config.json").write_text("{")
    bare = shutil.copytree(
        own.model, tmp_path / "bare", ignore=shutil.ignore_patterns("*processor_config.json")
    )
    for model, options, cause in (
        (partial, {}, "lacks the vision tower's"),
        (broken, {}, "processor cannot be loaded"),
        (bare, {}, "no preprocessor_config.json"),
        (own.model, {"text_only": True}, None),
    ):
        driver = Driver(model, **options)
        notices = [notice for notice in driver.shard.notices if "serves text only" in notice]
        assert [cause in notice for notice in notices] == [True] * bool(cause)
        with pytest.raises(RefusalError, match="takes no images"):
            driver.shard.expand_prompt(placeholder(family), [own.image(9, 8)], True, None)
        request = Generation(random_tokens(9), driver.install(own.adapter))
        driver.generate([request], new_tokens=2)[0].assert_agrees(own.reference(own.adapter))
