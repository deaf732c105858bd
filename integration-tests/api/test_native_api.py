"""LoRAX's routes on the real model: shapes, headers, rules and errors."""

import json
import statistics

import jsonschema
import pytest
import requests
from huggingface_hub import InferenceClient
from transformers import AutoTokenizer

from harness.replies import events, metric, stream

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The capital of France is"
QUESTION = "Say only the word yes."


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


def ids(tokens):
    return [token["id"] for token in tokens]


def test_all_four_routes_give_the_same_text(smollm):
    body = {"inputs": PROMPT, "parameters": {"max_new_tokens": 4}, "unknown_key": 1}
    reply = smollm.post("/generate", body).json()
    assert list(reply) == ["generated_text"] and reply["generated_text"].startswith(" Paris")
    for path in ("/", "/invocations"):
        assert smollm.post(path, body).json() == [reply]
    for path in ("/", "/invocations", "/generate_stream"):
        *early, last = events(smollm.post(path, body | {"stream": True}))
        assert [(event["generated_text"], event["details"]) for event in early] == [(None, None)] * 3
        assert (last["generated_text"], last["details"]) == (reply["generated_text"], None)


def test_details_list_the_prompt_the_tokens_and_their_alternatives(smollm, tokenizer):
    options = {"decoder_input_details": True, "return_k_alternatives": 3, "return_full_text": True}
    reply = smollm.generate(PROMPT, max_new_tokens=3, **options)
    details = reply["details"]
    prefill, tokens = details.pop("prefill"), details.pop("tokens")
    counts = {"prompt_tokens": 5, "generated_tokens": 3, "skipped_tokens": 0}
    assert details == {"finish_reason": "length", "seed": None, **counts}
    assert ids(prefill) == tokenizer.encode(PROMPT)
    assert [token["logprob"] is None for token in prefill] == [True, False, False, False, False]
    assert reply["generated_text"] == tokenizer.decode(ids(prefill + tokens))
    assert reply["generated_text"] == "".join(token["text"] for token in prefill + tokens)
    for token in tokens:
        best, second, third = token["alternative_tokens"]
        assert best == {key: token[key] for key in ("id", "text", "logprob")}
        assert best["logprob"] > second["logprob"] > third["logprob"]


def test_filtered_alternatives_are_left_out_rather_than_null(smollm):
    reply = smollm.generate(PROMPT, max_new_tokens=1, top_k=2, return_k_alternatives=5, details=True)
    alternatives = reply["details"]["tokens"][0]["alternative_tokens"]
    assert [type(each["logprob"]) for each in alternatives] == [float, float]


def test_headers_give_counts_and_times(smollm):
    body = {"inputs": "Ünï " + PROMPT, "parameters": {"max_new_tokens": 3, "details": True}}
    response = smollm.post("/generate", body)
    headers, prompt_tokens = response.headers, response.json()["details"]["prompt_tokens"]
    common = {"x-compute-type": "gpu+optimized", "x-compute-characters": "28", "x-model-id": MODEL}
    assert {name: headers[name] for name in common} == common and "x-adapter-id" not in headers
    counts = [int(headers[f"x-{kind}-tokens"]) for kind in ("prompt", "generated", "skipped", "total")]
    assert counts == [prompt_tokens, 3, 0, prompt_tokens + 3]
    parts = sum(int(headers[f"x-{kind}-time"]) for kind in ("validation", "queue", "inference"))
    assert int(headers["x-total-time"]) == int(headers["x-compute-time"]) == pytest.approx(parts, abs=3)
    for name in ("per-token", "to-first-token", "per-output-token"):
        assert int(headers[f"x-time-{name}"]) <= int(headers["x-total-time"])
    headers = smollm.post("/generate_stream", body).headers
    assert {name: headers[name] for name in common} == common and headers["x-accel-buffering"] == "no"


def test_the_end_token_is_counted_but_not_written_and_the_limit_comes_first(smollm):
    options = {"apply_chat_template": True, "details": True}
    reply = smollm.generate(QUESTION, max_new_tokens=60, **options)
    *words, end = reply["details"]["tokens"]
    assert (reply["details"]["finish_reason"], end["text"], end["special"]) == (
        "eos_token",
        "<|im_end|>",
        True,
    )
    assert reply["generated_text"] == "".join(token["text"] for token in words)

    length = len(words) + 1
    assert smollm.generate(QUESTION, max_new_tokens=length, **options)["details"]["finish_reason"] == "length"
    longer = smollm.generate(QUESTION, max_new_tokens=length + 2, ignore_eos_token=True, **options)
    assert longer["details"]["generated_tokens"] == length + 2
    stopped = smollm.generate(
        QUESTION, max_new_tokens=99, ignore_eos_token=True, stop=["<|im_end|>"], **options
    )
    assert (stopped["details"]["finish_reason"], stopped["generated_text"]) == (
        "stop_sequence",
        reply["generated_text"],
    )


@pytest.mark.parametrize(("stop", "text"), [("Par", " Par"), ("is.", " Paris."), (". Pa", " Paris. Pa")])
def test_a_stop_string_ends_the_text_even_inside_a_token(smollm, stop, text):
    options = {"stop": ["never seen", stop], "max_new_tokens": 20, "details": True}
    reply = smollm.generate(PROMPT, **options)
    assert (reply["generated_text"], reply["details"]["finish_reason"]) == (text, "stop_sequence")
    streamed = list(stream(smollm, PROMPT, **options))
    assert "".join(event["token"]["text"] for event in streamed) == streamed[-1]["generated_text"] == text
    assert streamed[-1]["details"]["generated_tokens"] == len(reply["details"]["tokens"]) == len(streamed)


def test_characters_split_over_tokens_are_streamed_whole(smollm, tokenizer):
    options = {"response_format": {"type": "regex", "regex": "ok 🦀語𝄞"}, "details": True}
    tokens = [event["token"] for event in stream(smollm, PROMPT, **options)][:-1]
    assert "".join(token["text"] for token in tokens) == "ok 🦀語𝄞"
    unfinished = [token["text"] for token in tokens].index("")
    cut = smollm.generate(PROMPT, max_new_tokens=unfinished + 1, **options)["generated_text"]
    assert cut == tokenizer.decode(ids(tokens[: unfinished + 1])) == "ok \N{REPLACEMENT CHARACTER}"


def test_truncate_saves_a_prompt_that_is_over_the_limit(smollm):
    prompt = "word " * 5000 + "\n" + PROMPT
    assert smollm.post("/generate", {"inputs": prompt}).status_code == 422
    assert smollm.generate(prompt, truncate=5, max_new_tokens=3) == smollm.generate(PROMPT, max_new_tokens=3)


def test_the_reported_seed_repeats_a_sample(smollm):
    options = {"temperature": 2.0, "max_new_tokens": 8, "ignore_eos_token": True, "details": True}
    first = smollm.generate(PROMPT, **options)
    seed = first["details"]["seed"]
    assert smollm.generate(PROMPT, seed=seed, **options) == first
    assert smollm.generate(PROMPT, seed=seed + 1, **options)["generated_text"] != first["generated_text"]


@pytest.mark.parametrize(
    ("parameters", "samples"),
    [
        ({"temperature": 1}, False),
        ({"top_p": 1, "seed": 1}, False),
        ({"temperature": 0, "do_sample": True, "top_k": 5, "top_p": 0.9}, False),
        ({"do_sample": True}, True),
        ({"temperature": 0.5}, True),
        ({"top_k": 5}, True),
        ({"top_p": 0.5}, True),
        ({"typical_p": 0.5}, True),
    ],
)
def test_which_parameters_turn_sampling_on(smollm, parameters, samples):
    details = smollm.generate(PROMPT, max_new_tokens=1, details=True, **parameters)["details"]
    assert (details["seed"] is not None) == samples


def test_best_of_returns_the_likelier_sequence_and_lists_the_other(smollm):
    for _ in range(4):
        details = smollm.generate(PROMPT, best_of=2, temperature=2.0, max_new_tokens=3, details=True)[
            "details"
        ]
        (other,) = details["best_of_sequences"]
        best, worse = (statistics.mean(token["logprob"] for token in it["tokens"]) for it in (details, other))
        assert best >= worse and details["seed"] != other["seed"]


def test_apply_chat_template_takes_a_message_or_a_list_of_them(smollm, tokenizer):
    chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    for inputs, messages in [(QUESTION, chat[1:]), (json.dumps(chat), chat)]:
        reply = smollm.generate(
            inputs, apply_chat_template=True, decoder_input_details=True, max_new_tokens=1
        )
        expected = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ids(reply["details"]["prefill"]) == expected


def test_tokenize_gives_pieces_and_character_offsets(smollm, tokenizer):
    text = "Crème brûlée 🦀 <|im_end|>"
    expected = tokenizer(text, return_offsets_mapping=True)
    rows = zip(expected["input_ids"], expected.tokens(), expected["offset_mapping"], strict=True)
    assert smollm.post("/tokenize", {"inputs": text}).json() == [
        {"id": token, "text": piece, "start": start, "stop": stop} for token, piece, (start, stop) in rows
    ]


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"max_new_tokens": 0}, "at least 1"),
        ({"max_new_tokens": -3}, "at least 1"),
        ({"max_new_tokens": 4092}, "at most 4091"),
        ({"temperature": -0.1}, "at least 0"),
        ({"top_k": 0}, "at least 1"),
        ({"top_p": 0}, "above 0 and at most 1"),
        ({"typical_p": 1}, "above 0 and below 1"),
        ({"repetition_penalty": 0}, "above 0"),
        ({"frequency_penalty": 2.5}, "at least -2 and at most 2"),
        ({"presence_penalty": -2.5}, "at least -2 and at most 2"),
        ({"return_k_alternatives": 0}, "at least 1 and at most 128"),
        ({"truncate": 4096}, "at least 1 and at most 4095"),
        ({"best_of": 3, "do_sample": True}, "at most 2"),
        ({"best_of": 2}, "do_sample"),
        ({"best_of": 2, "do_sample": True, "seed": 1}, "seed"),
        ({"stop": ["a"] * 65}, "at most 64"),
        ({"stop": [""]}, "1 to 1024 bytes"),
        ({"merged_adapters": {"ids": ["a"], "weights": [1], "merge_strategy": "odd"}}, "one of linear, ties"),
    ],
)
def test_a_broken_rule_names_the_field_and_what_is_allowed(smollm, parameters, words):
    response = smollm.post("/generate", {"inputs": PROMPT, "parameters": parameters})
    error = response.json()
    assert (response.status_code, error["error_type"]) == (422, "validation")
    assert error["error"].startswith(f"`{next(iter(parameters))}") and words in error["error"]
    (event,) = stream(smollm, PROMPT, **parameters)
    assert event["error_type"] == "validation"


@pytest.mark.parametrize("parameters", [{"best_of": 2, "do_sample": True}, {"decoder_input_details": True}])
def test_what_a_stream_cannot_do_is_its_only_event(smollm, parameters):
    (event,) = stream(smollm, PROMPT, **parameters)
    assert event["error"].startswith(f"`{next(iter(parameters))}`") and "in a stream" in event["error"]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        ("{", 400, "not JSON"),
        pytest.param("[" * 100_000, 400, "at most 127", id="deep"),
        pytest.param(json.dumps({"inputs": "a" * 2**21}), 413, "2097152 bytes", id="large"),
        ("[]", 422, "must be a JSON object"),
        ("{}", 422, "`inputs` is required"),
        ('{"inputs": ""}', 422, "`inputs` must not be empty"),
        ('{"inputs": 1}', 422, "`inputs`"),
        ('{"inputs": "a", "parameters": {"top_k": 1.5}}', 422, "`parameters.top_k`"),
        ('{"inputs": "a", "parameters": {"adapter_id": 1}}', 422, "`parameters.adapter_id`"),
        ('{"inputs": "a", "parameters": {"seed": -1}}', 422, "an integer from 0 to"),
        ('{"inputs": "a", "parameters": {"stop": [1]}}', 422, "`parameters.stop[0]`"),
        ('{"inputs": "a", "parameters": {"response_format": {"type": "xml"}}}', 422, "`json_object`"),
    ],
)
def test_a_malformed_body_is_explained(smollm, body, status, words):
    headers = {"content-type": "application/json"}
    response = requests.post(f"{smollm.url}/generate", body, headers=headers, timeout=60)
    assert response.status_code == status and words in response.json()["error"]


def test_a_body_must_say_that_it_is_json(smollm):
    assert requests.post(f"{smollm.url}/generate", '{"inputs": "a"}', timeout=60).status_code == 415


@pytest.mark.parametrize("source", ["local", "LOCAL", "floppy"])
def test_an_unknown_adapter_is_named_and_never_answered_by_the_base_model(smollm, source, tmp_path):
    parameters = {"adapter_id": str(tmp_path / "absent"), "adapter_source": source}
    response = smollm.post("/generate", {"inputs": PROMPT, "parameters": parameters})
    assert (response.status_code, response.json()["error_type"]) == (424, "generation")
    assert parameters["adapter_id"] in response.json()["error"]
    assert list(stream(smollm, PROMPT, **parameters)) == [response.json()]


@pytest.mark.parametrize("path", ["/embed", "/classify"])
def test_another_task_is_refused_with_the_routes_that_work(smollm, path):
    response = smollm.post(path, {"inputs": PROMPT})
    assert response.status_code == 424 and "/generate" in response.json()["error"]


def test_status_routes(smollm):
    for path in ("/", "/health", "/ping", "/ready", "/startup"):
        response = smollm.get(path, headers={"origin": "http://page.test"})
        assert (response.status_code, response.text) == (200, "")
        assert response.headers["access-control-allow-origin"] == "*"
    info = smollm.get("/info").json()
    assert (info["model_id"], info["model_dtype"], info["max_total_tokens"]) == (MODEL, "torch.float32", 4096)
    assert info["kernels"].startswith("cpu") and info["max_batch_total_tokens"] >= 4096


def test_metrics_count_requests_as_text_and_as_json(smollm):
    series = [
        "lorax_request_count",
        "lorax_request_success",
        'lorax_request_failure{err="validation"}',
        "lorax_request_generated_tokens_sum",
        'lorax_batch_inference_count{method="decode"}',
        'lorax_request_duration_bucket{le="+Inf"}',
    ]
    before = [metric(smollm, name) for name in series]
    smollm.generate(PROMPT, max_new_tokens=3)
    smollm.post("/generate", {"inputs": ""})
    after = [metric(smollm, name) for name in series]
    assert [new - old for old, new in zip(before, after, strict=True)] == [2, 1, 1, 3, 2, 1]

    for options in ({"params": {"format": "json"}}, {"headers": {"accept": "application/json"}}):
        families = smollm.get("/metrics", **options).json()
        assert families["lorax_request_count"] == {
            "type": "counter",
            "data": [{"key": "", "value": after[0]}],
        }
        assert {"key": series[2], "value": after[2]} in families["lorax_request_failure"]["data"]
        assert {"key": "sum", "value": after[3]} in families["lorax_request_generated_tokens"]["data"]


def test_replies_fit_the_openapi_document_and_its_page_is_served_locally(smollm):
    document = smollm.get("/api-doc/openapi.json").json()
    chat = {"model": "", "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 2, "logprobs": True}
    bodies = {
        "/generate": {"inputs": PROMPT, "parameters": {"max_new_tokens": 2, "decoder_input_details": True}},
        "/v1/completions": {"model": "", "prompt": PROMPT, "max_tokens": 2, "echo": True, "logprobs": 1},
        "/v1/chat/completions": chat,
    }
    for path, body in bodies.items():
        operation = document["paths"][path]["post"]
        parts = [
            (operation["requestBody"], body),
            (operation["responses"]["200"], smollm.post(path, body).json()),
        ]
        for part, value in parts:
            schema = part["content"]["application/json"]["schema"] | {"components": document["components"]}
            jsonschema.validate(value, schema)
            assert not jsonschema.Draft202012Validator(schema).is_valid({})
    assert 'src="./swagger-ui-bundle.js"' in smollm.get("/docs").text
    assert smollm.get("/docs/swagger-ui-bundle.js").status_code == 200


def test_huggingface_hubs_client_generates_streams_and_chats(smollm):
    client = InferenceClient(smollm.url, api_key="-")
    reply = client.text_generation(PROMPT, max_new_tokens=4, details=True)
    assert reply.generated_text.startswith(" Paris") and reply.details.generated_tokens == 4
    assert "".join(client.text_generation(PROMPT, max_new_tokens=4, stream=True)) == reply.generated_text
    assert client.text_generation(PROMPT, grammar={"type": "regex", "value": "[0-9]{3}"}).isdigit()

    options = {
        "messages": [{"role": "user", "content": "Hi"}],
        "model": MODEL,
        "max_tokens": 4,
        "temperature": 0,
    }
    client = InferenceClient(base_url=smollm.url, api_key="-")
    chunks = client.chat_completion(stream=True, **options)
    streamed = "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert streamed == client.chat_completion(**options).choices[0].message.content != ""


def test_an_inline_image_is_refused_and_a_link_to_one_is_text(smollm):
    response = smollm.post("/generate", {"inputs": "![](data:image/png;base64,AAAA) What is this?"})
    assert response.status_code == 422 and "has an image" in response.json()["error"]
    assert "--max-images" in response.json()["error"]
    smollm.generate("![](https://example.com/cat.png)", max_new_tokens=1)


def test_a_wrong_method_is_refused_in_each_apis_shape(smollm):
    native, openai = smollm.get("/generate"), smollm.get("/v1/completions")
    assert (native.status_code, native.headers["allow"]) == (405, "POST")
    assert "does not take GET" in native.json()["error"]
    assert "does not take GET" in openai.json()["error"]["message"]
