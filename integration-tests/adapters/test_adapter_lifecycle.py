"""Versions, names, tiers, merges and an adapter's own text, on one server with little room."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from harness.checkpoints import byte_tokenizer, load_model, write_adapter, write_model
from harness.expected import assert_details_agree, reference_model
from harness.replies import events, metric
from harness.server import serve, wait_until

ADMIN = {"Authorization": "Bearer opensesame"}
PROMPT = "A prompt that is long enough to fill several blocks of the prefix cache, and then some."
PLACES = 3


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("lifecycle")


@pytest.fixture(scope="module")
def model(folder):
    return write_model(folder / "model", "llama")


@pytest.fixture(scope="module")
def adapters(folder, model):
    return [write_adapter(folder / str(seed), model, seed=seed) for seed in range(8)]


@pytest.fixture(scope="module")
def server(folder, model):
    (folder / "names.json").write_text("{}")
    flags = ["--dtype", "float32", "--default-adapter-source", "local", "--max-active-adapters", PLACES]
    flags += [
        "--adapter-host-memory",
        "150KiB",
        "--adapter-cycle-time-s",
        1,
        "--adapter-names",
        folder / "names.json",
    ]
    with serve(model, *flags, env={"ADMIN_KEY": "opensesame"}, cold=True) as server:
        yield server
        assert "opensesame" not in server.log()


def ask(server, adapter, route="/generate", stream=False, **parameters):
    defaults = {
        "adapter_id": adapter and str(adapter),
        "max_new_tokens": 5,
        "ignore_eos_token": True,
        "details": True,
    }
    return server.post(route, {"inputs": PROMPT, "parameters": defaults | parameters}, stream=stream)


def tokens(server, adapter, **parameters):
    response = ask(server, adapter, **parameters)
    assert response.status_code == 200, response.text
    return response.json()["details"]["tokens"]


def inventory(server):
    return server.get("/adapters", headers=ADMIN).json()


def place_of(server, digest):
    return next((each["place"] for each in inventory(server)["adapters"] if each["digest"] == digest), None)


def name(server, lora_name, path, **fields):
    return server.post(
        "/v1/load_lora_adapter", {"lora_name": lora_name, "lora_path": str(path)} | fields, headers=ADMIN
    )


def unname(server, lora_name):
    return server.post("/v1/unload_lora_adapter", {"lora_name": lora_name}, headers=ADMIN)


def test_new_weights_serve_the_next_request_and_running_ones_finish_on_the_old(server, adapters, tmp_path):
    expected_old = tokens(server, adapters[0], max_new_tokens=1500, cache_salt="cold")
    expected_new = tokens(server, adapters[1], cache_salt="cold")
    shutil.copytree(adapters[0], tmp_path, dirs_exist_ok=True)
    running = ask(server, tmp_path, "/generate_stream", stream=True, max_new_tokens=1500)
    old_digest = running.headers["x-adapter-digest"]

    shutil.copytree(adapters[1], tmp_path, dirs_exist_ok=True)
    new = ask(server, tmp_path)
    assert new.json()["details"]["tokens"] == expected_new
    assert new.headers["x-adapter-digest"] != old_digest
    assert [event["token"] for event in events(running)] == expected_old
    assert tokens(server, tmp_path, adapter_digest=old_digest) == expected_old[:5]
    # A digest opens no adapter that the id never was.
    assert ask(server, adapters[2], adapter_digest=old_digest).status_code == 424


def test_more_adapters_than_places_all_finish_within_the_budgets(server, adapters):
    everyone = [None, *adapters]
    alone = [tokens(server, each) for each in everyone]
    with ThreadPoolExecutor(40) as pool:
        assert list(pool.map(lambda each: tokens(server, each), everyone * 23)) == alone * 23
    seen = inventory(server)
    assert seen["device"]["adapters"] == PLACES
    assert 0 < seen["host"]["bytes"] <= seen["host"]["max_bytes"] == 150 * 1024
    assert (
        PLACES + seen["host"]["adapters"] == len(seen["adapters"]) < len(adapters) <= seen["disk"]["adapters"]
    )


def test_a_newcomer_gets_its_turn_while_every_resident_is_kept_busy(server, adapters):
    done = threading.Event()

    def keep_busy(adapter):
        for _ in range(200):
            if done.is_set():
                return True
            tokens(server, adapter, max_new_tokens=200)

    with ThreadPoolExecutor(3 * PLACES) as pool:
        busy = pool.map(keep_busy, adapters[:PLACES] * 3)
        wait_until(
            lambda: sum(each["running"] > 1 for each in inventory(server)["adapters"]) == PLACES, "traffic"
        )
        tokens(server, adapters[-1])
        done.set()
        assert all(busy)


def test_the_log_says_which_name_was_given_and_taken(server, adapters):
    assert name(server, "logged", adapters[0]).ok and unname(server, "logged").ok
    wait_until(lambda: server.log().count('lora_name="logged"') == 2, "both lines")


@pytest.mark.parametrize("headers", [{}, {"Authorization": "Bearer opensesam"}])
def test_admin_routes_need_the_key(server, adapters, headers):
    body = {"lora_name": "x", "lora_path": str(adapters[0])}
    assert server.get("/adapters", headers=headers).status_code == 401
    for route in ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"):
        assert server.post(route, body, headers=headers).status_code == 401


def test_admin_routes_are_off_without_a_key(smollm):
    response = smollm.get("/adapters", headers=ADMIN)
    assert (response.status_code, "--admin-key" in response.text) == (403, True)


def test_a_name_is_given_replaced_and_taken(server, model, adapters, tmp_path):
    def listed():
        return [each["id"] for each in server.get("/v1/models").json()["data"]]

    assert name(server, "support", adapters[3]).status_code == 200
    assert tokens(server, "support") == tokens(server, adapters[3])
    assert listed() == [str(model), "support"]
    assert name(server, "support", adapters[4]).status_code == 400
    assert name(server, "support", tmp_path, load_inplace=True).status_code == 404
    assert tokens(server, "support") == tokens(server, adapters[3])
    digest = name(server, "support", adapters[4], load_inplace=True).json()["adapter_digest"]

    body = {
        "model": "support",
        "prompt": PROMPT,
        "n": 16,
        "max_tokens": 150,
        "ignore_eos": True,
        "stream": True,
    }
    running = [server.post("/v1/completions", body, stream=True) for _ in range(3)]
    assert unname(server, "support").status_code == 200
    for response in running:
        *chunks, last = events(response)
        assert (len(chunks), last, chunks[0]["model"]) == (16 * 150, "[DONE]", "support")
        assert response.headers["x-adapter-digest"] == digest
    wait_until(lambda: place_of(server, digest) is None, "the adapter to leave memory")
    assert (ask(server, "support").status_code, unname(server, "support").status_code) == (424, 404)
    assert listed() == [str(model)]


def test_memory_returns_after_many_loads_and_unloads(server, model, tmp_path):
    write_adapter(tmp_path, model, r=256)

    def resident_bytes_after(cycles):
        for _ in range(cycles):
            digest = name(server, "churn", tmp_path).json()["adapter_digest"]
            tokens(server, "churn", max_new_tokens=1)
            unname(server, "churn")
        wait_until(lambda: place_of(server, digest) is None, "the adapter to leave memory")
        return sum(psutil.Process(child.pid).memory_info().rss for child in server.children())

    start = resident_bytes_after(50)
    # Keeping every copy would take a gigabyte.
    assert resident_bytes_after(500) - start < 30 * 2**20


def test_the_names_file_rolls_a_version_out_and_back(server, folder, adapters):
    def write(content):
        (folder / "names.json").write_text(json.dumps(content), encoding="utf-8-sig")

    def served():
        return inventory(server)["names"].get("fleet", {}).get("served")

    digests = [ask(server, each).headers["x-adapter-digest"] for each in adapters[5:7]]
    for index, entry in [
        (0, str(adapters[5])),
        (1, {"id": str(adapters[6]), "source": "local"}),
        (0, str(adapters[5])),
    ]:
        write({"fleet": entry})
        wait_until(lambda: served() == digests[index], "the version to load")  # noqa: B023
        assert tokens(server, "fleet") == tokens(server, adapters[5 + index])
    assert unname(server, "fleet").status_code == 400

    for broken, logged in [
        ({"fleet": str(folder / "absent")}, "does not load"),
        (["fleet"], "stay as they were"),
    ]:
        write(broken)
        wait_until(lambda: logged in server.log(), "the fault to be logged")  # noqa: B023
        assert tokens(server, "fleet") == tokens(server, adapters[5])
    write({})
    wait_until(lambda: ask(server, "fleet").status_code == 424, "the name to go")


def test_a_linear_merge_is_the_weighted_sum_and_is_cached(server, model, adapters):
    merge = {"ids": [str(each) for each in adapters[:2]], "weights": [1.5, -0.5], "merge_strategy": "Linear"}
    first, second = (reference_model(model, each).merge_and_unload().state_dict() for each in adapters[:2])
    expected = load_model(model)
    expected.load_state_dict({key: 1.5 * first[key] - 0.5 * second[key] for key in first})
    for _ in range(2):
        response = ask(server, None, merged_adapters=merge, decoder_input_details=True)
        assert_details_agree(expected, response.json()["details"])
    assert response.headers["x-adapter-id"] == ",".join(merge["ids"])
    merged = next(each for each in inventory(server)["adapters"] if len(each["parts"]) == 2)
    assert (merged["digest"], merged["requests"]) == (response.headers["x-adapter-digest"], 2)
    pruned = merge | {"merge_strategy": "dare_ties", "density": 0.5}
    assert tokens(server, None, merged_adapters=pruned) != response.json()["details"]["tokens"]


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"weights": [1]}, 422, "one for each id"),
        ({"merge_strategy": "ties"}, 422, "`merged_adapters.density` must be above 0"),
        ({"majority_sign_method": "vote"}, 422, "one of total, frequency"),
        ({"ids": ["/absent/one", "/absent/one"]}, 424, "'/absent/one'"),
    ],
)
def test_a_bad_merge_is_refused(server, adapters, change, status, message):
    merge = {"ids": [str(each) for each in adapters[:2]], "weights": [1, 1]} | change
    response = ask(server, None, merged_adapters=merge)
    assert (response.status_code, message in response.json()["error"]) == (status, True), response.text


def test_an_activated_adapter_shares_the_base_models_blocks(server, model, tmp_path):
    invocation = byte_tokenizer().encode("then", add_special_tokens=False)
    invoked = write_adapter(tmp_path / "a", model, alora_invocation_tokens=invocation, task_type="CAUSAL_LM")
    absent = write_adapter(tmp_path / "b", model, alora_invocation_tokens=[250, 251], task_type="CAUSAL_LM")
    base, hits = tokens(server, None, cache_salt="shared"), metric(server, "graft_prefix_cache_hit_tokens")
    warm = tokens(server, invoked, cache_salt="shared")
    assert metric(server, "graft_prefix_cache_hit_tokens") - hits == (PROMPT.index("then") + 1) // 16 * 16
    cold = ask(server, invoked, decoder_input_details=True).json()["details"]
    assert_details_agree(reference_model(model, invoked), cold)
    assert cold["tokens"] == warm != base == tokens(server, absent)


@pytest.fixture(scope="module")
def with_own_text(folder, model):
    own = write_adapter(folder / "own", model, vocab_size=260, modules_to_save=["embed_tokens", "lm_head"])
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }}{{ eos_token }}{% endfor %}>"
    # As training leaves it.
    tokenizer.backend_tokenizer.enable_truncation(4)
    tokenizer.save_pretrained(own)
    return own


def test_an_adapters_own_tokenizer_template_and_stop_token_apply(server, model, with_own_text):
    reply = server.generate(
        "one<|end|>two", adapter_id=str(with_own_text), max_new_tokens=4, decoder_input_details=True
    )
    tokenizer = AutoTokenizer.from_pretrained(with_own_text)
    assert [token["id"] for token in reply["details"]["prefill"]] == tokenizer.encode("one<|end|>two")
    assert_details_agree(reference_model(model, with_own_text, 260), reply["details"])
    spans = server.post(
        "/tokenize", {"inputs": "<|end|>", "parameters": {"adapter_id": str(with_own_text)}}
    ).json()
    assert spans[-1]["id"] == 259

    chat = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 5, "logit_bias": {"259": 100}}
    own = server.post("/v1/chat/completions", chat | {"model": str(with_own_text)}).json()
    rendered = tokenizer.apply_chat_template(chat["messages"], return_dict=False)
    assert (own["usage"]["prompt_tokens"], own["usage"]["completion_tokens"]) == (len(rendered), 1)
    assert own["choices"][0]["finish_reason"] == "stop"
    assert server.post("/v1/chat/completions", chat | {"model": ""}).status_code == 400


def test_a_copy_of_the_bases_tokenizer_splits_text_as_transformers_does(smollm, tmp_path):
    """transformers rebuilds this tokenizer, so the file alone would split numbered lists otherwise."""
    model_id, text = smollm.get("/info").json()["model_id"], "Steps:\n\n1. Mix\n  2. Bake\n\n3.<new>"
    shutil.copytree(Path(__file__).parents[2] / "examples/adapters/pirate", tmp_path, dirs_exist_ok=True)
    shutil.copy(hf_hub_download(model_id, "tokenizer.json"), tmp_path)
    config = json.loads(Path(hf_hub_download(model_id, "tokenizer_config.json")).read_text())
    for changes in ({}, {"pad_token": "<new>"}):
        (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | changes))
        parameters = {"adapter_id": str(tmp_path), "adapter_source": "local"}
        spans = smollm.post("/tokenize", {"inputs": text, "parameters": parameters}).json()
        assert [span["id"] for span in spans] == AutoTokenizer.from_pretrained(tmp_path).encode(text)


def test_a_generation_config_gives_the_stop_tokens(server, adapters, tmp_path):
    first = tokens(server, adapters[0])[0]["id"]
    shutil.copytree(adapters[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [first]}))
    assert len(tokens(server, tmp_path, ignore_eos_token=False)) == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"tokenizer.json": '{"model": '}, "The tokenizer in the adapter cannot be loaded"),
        ({"generation_config.json": '{"eos_token_id": [128009]}'}, "stop token 128009 lies past"),
        ({"generation_config.json": '{"eos_token_id": "2"}'}, "must be a token id"),
        ({"tokenizer_config.json": "[]"}, "tokenizer_config.json is no JSON object"),
    ],
)
def test_a_tokenizer_that_cannot_be_used_is_refused(server, with_own_text, tmp_path, files, message):
    shutil.copytree(with_own_text, tmp_path, dirs_exist_ok=True)
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    response = ask(server, tmp_path)
    assert (response.status_code, message in response.json()["error"]) == (424, True), response.text
