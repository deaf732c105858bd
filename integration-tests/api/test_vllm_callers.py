"""What vLLM's users send, to a server that was started as theirs is. transformers and PEFT are the judges."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from accelerate import PartialState
from peft import LoraConfig, get_peft_model
from trl.generation.async_vllm_client import AsyncVLLMClient
from trl.trainer.async_grpo_trainer import select_adapter_sync

from harness.checkpoints import byte_tokenizer, load_model, write_adapter, write_model
from harness.expected import TOLERANCE, distributions, reference_model
from harness.replies import events, metric
from harness.scripted import published_templates
from harness.server import GRAFT, serve, wait_until

PROMPT = [0, 70, 71, 72, 73, 74, 75]
TEMPLATE = published_templates()["qwen2_5"]
CHAT = [{"role": "user", "content": "Hello"}]
TOOLS = [
    {"type": "function", "function": {"name": "look", "parameters": {"type": "object", "properties": {}}}}
]
ENDLESS = {"ignore_eos": True, "max_tokens": 4000, "stream": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vllm")
    model = write_model(folder / "model", "llama", max_position_embeddings=5000)
    settings = json.loads((model / "generation_config.json").read_text()) | {"do_sample": True, "top_k": 3}
    (model / "generation_config.json").write_text(json.dumps(settings))
    (folder / "chat.jinja").write_text(TEMPLATE)
    for seed, name in enumerate(["root/sql", "root/next", "outside"]):
        write_adapter(folder / name, model, seed=seed)
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = """--enable-lora --lora-modules sql=root/sql --served-model-name base alias --dtype auto -tp 1
        --max_lora_rank 64 --chat-template chat.jinja --logprobs-mode processed_logprobs --open-admin
        --adapter-root root"""
    with serve(folder / "model", *flags.split(), as_vllm=True, cwd=folder) as server:
        yield server


def complete(server, **fields):
    body = {"model": "base", "prompt": PROMPT, "temperature": 0, "return_token_ids": True} | fields
    response = server.post("/v1/completions", body, stream=body.get("stream", False))
    if body.get("stream"):
        return events(response)
    assert response.ok, response.text
    return response.json()["choices"]


def generated(folder, **options):
    """Sixteen tokens by transformers, for each sequence."""
    model, options = reference_model(folder / "model"), {"do_sample": False, "max_new_tokens": 16} | options
    return model.generate(torch.tensor([PROMPT]), **options)[:, len(PROMPT) :].tolist()


def test_the_command_line_and_the_defaults_are_vllms(server, folder):
    listed = server.get("/v1/models").json()["data"]
    assert [(each["id"], each["max_model_len"]) for each in listed] == [
        ("base", 5000),
        ("alias", 5000),
        ("sql", 5000),
    ]
    assert "--max-lora-rank has no effect" in server.log()
    body = {"model": "alias", "prompt": PROMPT, "ignore_eos": True, "logprobs": 5, "seed": 1}
    reply = server.post("/v1/completions", body).json()
    assert (reply["model"], reply["usage"]["completion_tokens"]) == ("base", 16)
    # It samples among the three tokens that the model's own settings leave.
    scores = reply["choices"][0]["logprobs"]
    assert {len(top) for top in scores["top_logprobs"]} == {3}
    assert scores["token_logprobs"] != [max(top.values()) for top in scores["top_logprobs"]]


def test_a_path_needs_no_source_and_each_reply_names_its_version(server, folder):
    names = ["sql", "root/sql", "./root/sql", str(folder / "root/sql"), "root/next"]
    digests = [
        server.post("/v1/completions", {"model": it, "prompt": "a"}).json()["adapter_digest"] for it in names
    ]
    assert len(set(digests[:4])) == 1 and digests[4] != digests[0]
    assert server.post("/v1/completions", {"model": "outside", "prompt": "a"}).status_code == 404


def test_a_trainers_sample_has_its_ids_and_its_logprobs_after_temperature(server, folder):
    fields = {
        "temperature": 0.7,
        "top_k": -1,
        "seed": 2**62,
        "logprobs": True,
        "ignore_eos": True,
        "max_tokens": 6,
    }
    (choice,) = complete(server, model="sql", return_tokens_as_token_ids=True, prompt_logprobs=2, **fields)
    tokens, scores = choice["token_ids"], choice["logprobs"]
    expected = distributions(reference_model(folder / "model", folder / "root/sql"), PROMPT + tokens)
    tempered = (expected[len(PROMPT) - 1 :] / 0.7).log_softmax(-1)[range(6), tokens]
    assert scores["token_logprobs"] == pytest.approx(tempered.tolist(), abs=TOLERANCE)
    assert (choice["prompt_token_ids"], scores["tokens"]) == (PROMPT, [f"token_id:{it}" for it in tokens])

    assert choice["prompt_logprobs"][0] is None
    for token, listed, row in zip(PROMPT[1:], choice["prompt_logprobs"][1:], expected, strict=False):
        ranked = row.argsort(descending=True).tolist()
        ranks = {str(it): ranked.index(it) + 1 for it in [token, *ranked[:2]]}
        assert {name: each["rank"] for name, each in listed.items()} == ranks
        assert listed[str(token)]["logprob"] == pytest.approx(row[token].item(), abs=TOLERANCE)

    body = {"model": "sql", "token_ids": PROMPT, "sampling_params": fields | {"logprobs": 0}}
    (same,) = server.post("/inference/v1/generate", body).json()["choices"]
    assert same["token_ids"] == tokens
    assert [each["logprob"] for each in same["logprobs"]["content"]] == scores["token_logprobs"]
    misplaced = server.post("/inference/v1/generate", body | {"temperature": 0}).json()
    assert "belongs in `sampling_params`" in misplaced["error"]["message"]


def test_a_chat_has_its_ids_and_shows_tools_that_it_may_not_call(server):
    body = {
        "messages": CHAT,
        "tools": TOOLS,
        "tool_choice": "none",
        "max_tokens": 3,
        "return_token_ids": True,
    }
    reply = server.post("/v1/chat/completions", body | {"temperature": 0, "return_prompt_text": True}).json()
    tokenizer = byte_tokenizer()
    text = tokenizer.apply_chat_template(
        CHAT, TOOLS, chat_template=TEMPLATE, add_generation_prompt=True, tokenize=False
    )
    ids = tokenizer.encode(text, add_special_tokens=False)
    assert (reply["prompt_text"], reply["prompt_token_ids"]) == (text, ids)
    usage = {"include_usage": True, "continuous_usage_stats": True}
    streamed = body | {"temperature": 0, "stream": True, "stream_options": usage}
    *chunks, _, _ = events(server.post("/v1/chat/completions", streamed))
    assert [chunk.get("prompt_token_ids") for chunk in chunks] == [ids, None, None]
    assert [chunk["choices"][0]["token_ids"][0] for chunk in chunks] == reply["choices"][0]["token_ids"]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == [1, 2, 3]

    tokenized = server.post("/tokenize", {"model": "base", "messages": CHAT, "tools": TOOLS}).json()
    assert tokenized == {"count": len(ids), "max_model_len": 5000, "tokens": ids, "token_strs": None}
    assert server.post("/tokenize", {"prompt": "é"}).json()["tokens"] == tokenizer.encode("é")
    assert server.post("/detokenize", {"tokens": ids}).json() == {"prompt": text}
    assert server.get("/version").json()["version"] == server.get("/info").json()["version"]


def test_tokens_are_ruled_out_as_transformers_does_it(server, folder):
    tokenizer, letters = byte_tokenizer(), list(range(70, 90))
    others = [
        token for token in range(load_model(folder / "model").config.vocab_size) if token not in letters
    ]
    (free,) = generated(folder, suppress_tokens=others)
    assert complete(server, allowed_token_ids=letters)[0]["token_ids"] == free
    words = [free[1:3], free[-1:]]
    (choice,) = complete(server, allowed_token_ids=letters, bad_words=list(map(tokenizer.decode, words)))
    assert [choice["token_ids"]] == generated(folder, suppress_tokens=others, bad_words_ids=words) != [free]

    (stopped,) = complete(server, allowed_token_ids=letters, stop_token_ids=free[:1])
    assert (stopped["finish_reason"], stopped["stop_reason"]) == ("stop", free[0])
    limit = {"max_pattern_size": 4, "min_count": 3}
    (repeating,) = complete(server, allowed_token_ids=[70], repetition_detection=limit)
    assert (repeating["token_ids"], repeating["finish_reason"]) == ([70] * 3, "repetition")


def test_beam_search_finds_transformers_beams(server, folder):
    choices = complete(server, use_beam_search=True, n=3, ignore_eos=True)
    expected = generated(folder, num_beams=3, num_return_sequences=3, eos_token_id=None)
    assert [choice["token_ids"] for choice in choices] == expected
    assert expected[:1] != generated(folder, eos_token_id=None)


def test_listed_tokens_are_scored_and_either_end_of_a_prompt_is_kept(server, folder):
    fields = {"logprobs": 0, "logprob_token_ids": [9, 8], "return_tokens_as_token_ids": True, "max_tokens": 1}
    (choice,) = complete(server, truncate_prompt_tokens=3, truncation_side="right", **fields)
    expected = distributions(reference_model(folder / "model"), PROMPT[:3])[-1]
    listed = {f"token_id:{it}": expected[it].item() for it in [9, 8, *choice["token_ids"]]}
    assert choice["logprobs"]["top_logprobs"] == [pytest.approx(listed, abs=TOLERANCE)]
    (choice,) = complete(server, prompt="abcdef", truncate_prompt_tokens=3, truncation_side="right")
    assert choice["prompt_token_ids"] == byte_tokenizer().encode("ab")


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "SELECT " A-col ("," A-col){1,2} # Columns.\n  ";"\nA-col ::= [a-c/]\n | "\\"#\\""',
        'start: "SELECT " col ("," col){1,2} ";"\ncol: /[a-c\\/]/ | "\\"#\\""',
    ],
    ids=["GBNF", "Lark"],
)
def test_an_output_follows_its_grammar(server, grammar):
    fields = {"temperature": 5, "top_k": 0, "n": 8, "seed": 0, "max_tokens": 40}
    texts = {choice["text"] for choice in complete(server, structured_outputs={"grammar": grammar}, **fields)}
    assert len(texts) > 2 and all(
        re.fullmatch(r'SELECT ([a-c/]|"#")(,([a-c/]|"#")){1,2};', it) for it in texts
    )


def test_trls_client_swaps_an_adapter_while_a_sample_stands_still(server, folder):
    PartialState()
    client = AsyncVLLMClient(server.url, timeout=300)
    client.wait_for_server_ready()
    assert (client.get_max_model_len(), client.get_dtype()) == (5000, "torch.float32")
    policy = get_peft_model(load_model(folder / "model"), LoraConfig(r=128, target_modules=["q_proj"]))
    assert select_adapter_sync(client.get_server_info(), policy, type("Settings", (), {"max_staleness": 4}))

    stream = complete(server, model="sql", **ENDLESS)
    tokens = next(stream)["choices"][0]["token_ids"]
    client.pause()
    steps = metric(server, 'lorax_batch_inference_count{method="decode"}')
    client.load_lora_adapter("policy-v1", "root/next")
    with ThreadPoolExecutor() as pool:
        later = pool.submit(complete, server, model="policy-v1")
        wait_until(lambda: metric(server, "lorax_queue_length") == 1, "the new request to wait")
        assert server.get("/is_paused").json() == {"is_paused": True}
        assert metric(server, 'lorax_batch_inference_count{method="decode"}') == steps
        client.resume()
        assert later.result() == complete(server, model="root/next")
    length = min(int(steps), 300) + 20
    tokens += [next(stream)["choices"][0]["token_ids"][0] for _ in range(length - 1)]
    stream.close()
    assert tokens == complete(server, model="sql", ignore_eos=True, max_tokens=length)[0]["token_ids"]
    client.unload_lora_adapter("policy-v1")
    assert server.get("/v1/models/policy-v1").status_code == 404


def test_a_pause_may_wait_for_requests_or_end_them(server):
    wait_until(lambda: metric(server, "lorax_batch_current_size") == 0, "earlier requests to end")
    stream = complete(server, **ENDLESS | {"max_tokens": 300})
    next(stream)
    assert server.post("/pause?mode=wait", {}).json() == {"status": "paused"}
    *chunks, _ = stream
    assert (len(chunks), chunks[-1]["choices"][0]["finish_reason"]) == (299, "length")
    server.post("/resume", {})

    with ThreadPoolExecutor() as pool:
        before = metric(server, "graft_generated_tokens_total")
        whole = pool.submit(complete, server, n=2, **ENDLESS | {"stream": False})
        wait_until(lambda: metric(server, "graft_generated_tokens_total") > before + 9, "some tokens")
        stream = complete(server, **ENDLESS)
        next(stream)
        assert server.post("/pause", {}).ok
        *_, last, done = stream
        choices = whole.result()
    server.post("/resume", {})
    assert [each["finish_reason"] for each in [*choices, *last["choices"]]] == ["abort"] * 3
    assert done == "[DONE]" and 0 < len(choices[0]["token_ids"]) < 4000
    assert server.post("/pause?mode=soon", {}).status_code == 400


def test_open_admin_stays_within_the_root_and_is_closed_to_web_pages(server, folder):
    outside = server.post("/v1/load_lora_adapter", {"lora_name": "x", "lora_path": str(folder / "outside")})
    assert outside.status_code == 404
    assert server.post("/pause", {}, headers={"Origin": "http://page.test"}).status_code == 403
    assert server.get("/is_paused").json() == {"is_paused": False}


def test_a_batch_goes_on_after_a_kill_and_keeps_each_error_on_its_line(server, tmp_path):
    def line(custom_id, **body):
        body = {"prompt": f"{custom_id}\u2028é", "temperature": 0, "ignore_eos": True} | body
        fields = {"custom_id": custom_id, "method": "POST", "url": "/v1/completions", "body": body}
        return json.dumps(fields, ensure_ascii=False)

    lines = [line("first", model="sql"), "{broken", "", line("first"), line("wrong", top_p=7)]
    lines += [json.dumps({"custom_id": "admin", "url": "/pause", "body": {}})]
    lines += [line(f"long {index}", max_tokens=60) for index in range(12)]
    given, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    given.write_text("\r\n".join(lines), encoding="utf-8-sig", newline="")
    command = [GRAFT, "batch", given, output, "--url", server.url, "--concurrency", "1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first_run:
        wait_until(lambda: output.exists() and b"long 0" in output.read_bytes(), "some results")
        server.post("/pause?mode=keep", {})
        second = subprocess.run(command, capture_output=True, text=True, timeout=300)
        first_run.kill()
    server.post("/resume", {})
    assert "Another run is writing" in second.stderr
    kept = [each for each in output.read_text().splitlines() if '"error": null' in each]
    output.write_bytes(output.read_bytes() + b'{"id": "batch_req_12')

    ended = subprocess.run(command, capture_output=True, text=True, timeout=300, check=True)
    assert "13 of 17 lines" in ended.stdout and "17/17" in ended.stderr
    assert 1 < len(kept) < 13 and output.read_text().splitlines()[: len(kept)] == kept
    results = list(map(json.loads, output.read_text().splitlines()))
    errors = {each["error"]["line"]: each for each in results if each["error"]}
    assert [errors[number]["custom_id"] for number in sorted(errors)] == [None, "first", "wrong", "admin"]
    assert errors[5]["response"]["status_code"] == 400 and "top_p" in errors[5]["error"]["message"]
    assert len({each["id"] for each in results}) == len(results) == 17
    (expected,) = complete(server, model="sql", prompt="first\u2028é", ignore_eos=True)
    assert results[0]["response"]["body"]["choices"][0]["text"] == expected["text"]

    swapped = subprocess.run([GRAFT, "batch", given, given], capture_output=True, text=True, timeout=300)
    assert "Name a new file" in swapped.stderr and given.read_bytes().count(b"custom_id") == 16


def test_a_batch_asks_again_for_an_answer_that_a_pause_cut_short(server, tmp_path):
    body = {"prompt": PROMPT, "ignore_eos": True, "max_tokens": 5}
    given, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    given.write_text(json.dumps({"custom_id": "a", "url": "/v1/completions", "body": body}))
    server.post("/pause?mode=keep", {})
    with subprocess.Popen([GRAFT, "batch", given, output, "--url", f"{server.url}/v1/"]):
        try:
            wait_until(lambda: metric(server, "lorax_queue_length") == 1, "the request to wait")
            server.post("/pause?mode=abort", {})
        finally:
            server.post("/resume", {})
    reply = json.loads(output.read_text())["response"]["body"]
    assert (reply["choices"][0]["finish_reason"], reply["usage"]["completion_tokens"]) == ("length", 5)
