"""Images through a shard, against transformers with PEFT."""

import functools
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file

from graft_common.errors import RefusalError
from graft_server.adapters.merging import Merge
from graft_server.multimodal import tower_kernels
from graft_server.worker.step import NewRequest, Step, StepRow
from harness.checkpoints import ATTENTION
from harness.driver import Driver, Generation, random_tokens
from harness.expected import assert_greedy_agrees
from harness.image_files import data_url, saved
from harness.server import serve
from harness.vision import VISION_FAMILIES, picture, vision_reference, write_vision_model
from harness.vision_driver import VisionModel

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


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
    [(family, "auto") for family in VISION_FAMILIES] + [("gemma4", "reference"), ("qwen3_vl", "reference")],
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


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3", "mllama"])
def test_the_triton_back_end(tiny, family):
    own = tiny(family)
    driver = own.driver(kernels="triton")
    request = own.request(driver, "A {}?", [own.image(20, 17)], driver.install(own.adapter))
    driver.generate([request], new_tokens=2)
    own.assert_agrees(request, own.adapter)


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


def test_two_shards_of_a_real_server(tiny):
    own, image = tiny("mllama"), picture(20, 9)

    def details(adapter):
        named = {"adapter_id": str(adapter), "adapter_source": "local"} if adapter else {}
        inputs = f"See ![]({data_url(saved(image))}) and tell."
        return server.generate(inputs, max_new_tokens=5, ignore_eos_token=True, details=True, **named)[
            "details"
        ]

    adapters = [None, own.adapter]
    with serve(own.model, "--dtype", "float32", "--num-shard", 2) as server, ThreadPoolExecutor() as pool:
        replies = list(pool.map(details, adapters))
    for adapter, reply in zip(adapters, replies, strict=True):
        prompt, reference = vision_reference(own.model, adapter, "See <|image|> and tell.", [image])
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


def test_an_adapter_that_images_cannot_follow_still_serves_text(tiny):
    own = tiny("idefics3")
    adapter, driver = own.write_adapter(target_modules=["position_embedding", "up_proj"]), own.driver()
    handle = driver.install(adapter)
    add(driver, 7, own.request(driver, "{}", [own.image(9, 8)], handle))
    assert "position_embedding is not served" in encode(driver, 7)[7]
    driver.generate([Generation(random_tokens(9), handle)])[0].assert_agrees(own.reference(adapter))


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
    ],
)
def test_prompts_that_the_processor_refuses(tiny, family, text, size, cause):
    own = tiny(family)
    with pytest.raises(RefusalError, match=cause):
        own.request(own.driver(), text, [own.image(*size)])


def test_a_checkpoint_without_its_tower_or_its_processor_serves_text(tiny, tmp_path):
    own = tiny("mllama")
    towerless = rewrite_tensors(
        own.model, tmp_path / "towerless", "model.safetensors", lambda name: "language_model" in name and name
    )
    broken = shutil.copytree(own.model, tmp_path / "broken")
    (broken / "preprocessor_config.json").write_text("{")
    for model, cause in ((towerless, "has no vision tower"), (broken, "processor cannot be loaded")):
        driver = Driver(model)
        assert not driver.shard.vision
        assert any("serves text only" in notice and cause in notice for notice in driver.shard.notices)
        request = Generation(random_tokens(9), driver.install(own.adapter))
        driver.generate([request])[0].assert_agrees(own.reference(own.adapter))
