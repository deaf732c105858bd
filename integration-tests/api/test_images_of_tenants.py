"""Tenants' caches and quotas with images, on a model whose images no chunk may cut."""

import json
import subprocess

import pytest

from harness.image_files import data_url, noise, saved
from harness.server import GRAFT, serve
from harness.vision import write_vision_model

IMAGE = f"![]({data_url(saved(noise()))})"
PROMPT = f"Is {IMAGE} or {IMAGE} the larger one?"


@pytest.fixture(scope="module")
def complete(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    file, keys = folder / "tenants.json", {}
    for name in ("first", "second"):
        keys[name] = subprocess.check_output([GRAFT, "key", name, "--tenants", file], text=True).strip()
    listing = json.loads(file.read_text())
    listing["second"]["tokens_per_minute"] = 60
    file.write_text(json.dumps(listing))
    flags = ["--tenants", file, "--max-step-tokens", 20, "--max-image-size", "10kB", "--image-space", "50kB"]
    with serve(write_vision_model(folder / "model", "gemma3"), *flags) as server:

        def complete(tenant, prompt):
            body = {"model": "", "prompt": prompt, "max_tokens": 4, "ignore_eos": True}
            return server.post("/v1/completions", body, headers={"Authorization": f"Bearer {keys[tenant]}"})

        yield complete


def test_a_tenant_has_its_own_cache_and_pays_for_its_images_tokens(complete):
    replies = [complete(tenant, PROMPT).json() for tenant in ("first", "first", "second")]
    assert len({reply["choices"][0]["text"] for reply in replies}) == 1
    cached = [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]
    assert cached[0] == cached[2] == 0 < cached[1]
    refused = complete("second", PROMPT)
    assert refused.status_code == 429 and "60 tokens a minute" in refused.text


def test_images_beyond_the_servers_space_are_turned_away(complete):
    refused = complete("first", IMAGE * 10)
    assert refused.status_code == 429 and "--image-space" in refused.text
    assert complete("first", IMAGE * 6).ok
