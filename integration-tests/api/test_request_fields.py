"""A field that would change the answer is done, or refused by its name."""

import openai
import pytest
from transformers import AutoTokenizer

from harness.expected import TOLERANCE
from harness.replies import metric

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = {"role": "user", "content": "What is the capital of France?"}
BODIES = {
    "/v1/chat/completions": {"model": "", "messages": [QUESTION], "max_tokens": 1},
    "/v1/completions": {"model": "", "prompt": "1, 2, 3, 4", "max_tokens": 1},
    "/generate": {"inputs": "Hello", "parameters": {"max_new_tokens": 1}},
    "/tokenize": {"inputs": "Hello"},
    "/embed": {"inputs": "Hello"},
}
CHAT, COMPLETIONS, GENERATE, TOKENIZE, EMBED = BODIES


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


def answer(server, path, **fields):
    response = server.post(path, BODIES[path] | {"temperature": 0} | fields)
    assert response.ok, response.text
    return response.json()


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (GENERATE, {"adapter_id": "a/b"}, "`adapter_id` belongs in `parameters`"),
        (GENERATE, {"model": "a/b"}, "`model` is not supported here. Name an adapter with `adapter_id`"),
        (GENERATE, {"parameters": {"stream": True}}, "`parameters.stream` belongs at the body's top"),
        (GENERATE, {"parameters": {"max_tokens": 3}}, "`parameters.max_tokens` is not supported here"),
        (GENERATE, {"parameters": {"adapterId": "a/b"}}, "Is it `adapter_id`?"),
        (GENERATE, {"parameters": {"top_n_tokens": 3}}, "`return_k_alternatives`"),
        (GENERATE, {"paramters": {"top_k": 3}}, "Is it `parameters`?"),
        (
            GENERATE,
            {"parameters": {"merged_adapters": {"ids": ["a"], "weights": [1], "densty": 1}}},
            "`density`",
        ),
        (COMPLETIONS, {"temprature": 1}, "Is it `temperature`?"),
        (COMPLETIONS, {"parameters": {"adapter_id": "a/b"}}, "`parameters` is another route's field"),
        (COMPLETIONS, {"prompt_embeds": "AAAA"}, "`prompt_embeds` is not supported"),
        (COMPLETIONS, {"lora": [{"id": 0, "scale": 1}]}, "`lora` is not supported"),
        (COMPLETIONS, {"response_format": {"type": "json_object", "shema": {}}}, "`response_format.shema`"),
        (CHAT, {"lora_path": "a/b"}, "`lora_path` is not supported"),
        (CHAT, {"extra_body": {"top_k": 1}}, "Put its fields in the body itself"),
        (CHAT, {"chat_template": "{{ 1 }}"}, "`chat_template` is not supported"),
        (CHAT, {"functions": [{"name": "f"}]}, "Use `tools`"),
        (CHAT, {"messages": [QUESTION | {"tool_call": []}]}, "`messages[0].tool_call` is unknown"),
        (CHAT, {"messages": [QUESTION | {"function_call": {}}]}, "`messages[0].function_call`"),
        (CHAT, {"continue_final_message": True, "add_generation_prompt": True}, "must be false"),
        (CHAT, {"min_tokens": 2}, "`min_tokens` must be at most 1"),
        (CHAT, {"stop_token_ids": [10**6]}, "`stop_token_ids` must have token ids below"),
        (CHAT, {f"extra{index}": 1 for index in range(300)}, "at most 256 different fields"),
        (TOKENIZE, {"parameters": {"apply_chat_template": True}}, "`parameters.apply_chat_template`"),
        (EMBED, {"normalize": False}, "`normalize` is not supported"),
    ],
)
def test_a_field_that_would_be_ignored_is_refused(smollm, path, fields, words):
    response = smollm.post(path, BODIES[path] | fields)
    assert response.status_code in (400, 422) and words in response.text


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            CHAT,
            {"user": "ada", "metadata": {"a": "b"}, "store": False, "service_tier": "auto", "priority": 1},
        ),
        (
            CHAT,
            {
                "use_beam_search": False,
                "length_penalty": 1.0,
                "bad_words": [],
                "mirostat": None,
                "best_of": 1,
            },
        ),
        (CHAT, {"top_k": -1, "stop": list("abcdef"), "modalities": ["text"], "reasoning_effort": "none"}),
        (CHAT, {"messages": [QUESTION | {"id": "1", "annotations": [], "audio": None, "cache_control": {}}]}),
        (COMPLETIONS, {"top_k": 0, "skip_special_tokens": True, "cache_prompt": True}),
        (GENERATE, {"model": MODEL, "options": {"wait_for_model": True}}),
        (TOKENIZE, {"stream": False, "parameters": {"max_new_tokens": 5}}),
    ],
)
def test_a_field_that_changes_nothing_is_let_through(smollm, path, fields):
    response = smollm.post(path, BODIES[path] | fields)
    assert response.ok, response.text


def test_each_field_of_openais_own_client_is_read_or_refused_unless_it_is_harmless(smollm):
    harmless = {"user", "metadata", "store", "service_tier", "safety_identifier", "prediction"}
    types = {
        CHAT: openai.types.chat.completion_create_params.CompletionCreateParamsBase,
        COMPLETIONS: openai.types.completion_create_params.CompletionCreateParamsBase,
    }
    for path, request_type in types.items():
        # No field takes this value, so only one that is ignored lets it pass.
        passed = {
            name
            for name in request_type.__annotations__
            if smollm.post(path, BODIES[path] | {name: [[0.5]]}).ok
        }
        assert {name for name in passed - harmless if not name.startswith("prompt_cache")} == set()


@pytest.mark.parametrize(("include", "text"), [(False, ""), (True, ",")])
def test_a_stop_token_ends_the_output(smollm, tokenizer, include, text):
    stops = {
        "stop_token_ids": tokenizer.encode(","),
        "include_stop_str_in_output": include,
        "ignore_eos": True,
    }
    (choice,) = answer(smollm, COMPLETIONS, max_tokens=9, **stops)["choices"]
    assert (choice["text"], choice["finish_reason"]) == (text, "stop")


def test_min_tokens_puts_off_the_end_token_and_stop_strings(smollm):
    def length(**fields):
        return answer(smollm, CHAT, max_tokens=44, **fields)["usage"]["completion_tokens"]

    assert length() < 40 <= length(min_tokens=40)
    assert length(stop=" ") < 5 < length(stop=" ", min_tokens=5) < 10


def test_the_final_message_is_continued_as_in_transformers(smollm, tokenizer):
    messages = [QUESTION, {"role": "assistant", "content": "The capital of France is"}]
    reply = answer(smollm, CHAT, messages=messages, continue_final_message=True, max_tokens=2)
    expected = tokenizer.apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert (reply["choices"][0]["message"]["content"], reply["usage"]["prompt_tokens"]) == (
        " Paris.",
        len(expected),
    )
    closed = answer(smollm, CHAT, messages=messages, add_generation_prompt=False)
    assert closed["usage"]["prompt_tokens"] == len(tokenizer.apply_chat_template(messages)["input_ids"])


def test_truncate_prompt_tokens_keeps_the_end(smollm, tokenizer):
    tokens = tokenizer.encode("One, two, three, four")
    whole = answer(smollm, COMPLETIONS, prompt=tokens[-3:], logprobs=0)["choices"]
    for prompt in (tokens, tokenizer.decode(tokens)):
        assert (
            answer(smollm, COMPLETIONS, prompt=prompt, logprobs=0, truncate_prompt_tokens=3)["choices"]
            == whole
        )


@pytest.mark.parametrize("length", [5000, 5001])
def test_truncation_inside_one_long_word_gives_the_whole_texts_tokens(smollm, tokenizer, length):
    prompt = "The line: " + "=" * length
    reply = smollm.generate(prompt, truncate=2, max_new_tokens=1, decoder_input_details=True)
    assert [token["id"] for token in reply["details"]["prefill"]] == tokenizer.encode(prompt)[-2:]


def test_tokens_that_are_parts_of_characters_stay_apart_among_the_likeliest(smollm):
    (choice,) = answer(smollm, COMPLETIONS, prompt="吾輩は猫である。名前は", echo=True, logprobs=5)["choices"]
    likeliest = choice["logprobs"]["top_logprobs"][1:]
    assert min(map(len, likeliest)) >= 5 and any(
        name.startswith("bytes:\\x") for it in likeliest for name in it
    )


@pytest.mark.parametrize("fields", [{"prompt": "a " * 5000}, {"max_tokens": 5000}])
def test_too_many_tokens_are_reported_as_openai_does(smollm, fields):
    error = smollm.post(COMPLETIONS, BODIES[COMPLETIONS] | fields).json()["error"]
    assert error["code"] == "context_length_exceeded" and "maximum context length" in error["message"]


def test_copies_of_a_prompt_share_one_scoring(smollm):
    fields = {"prompt": "Once more with feeling. " * 12, "echo": True, "logprobs": 0}
    alone = answer(smollm, COMPLETIONS, **fields, cache_salt="alone")
    hits = metric(smollm, "graft_prefix_cache_hit_tokens")
    copies = answer(smollm, COMPLETIONS, **fields, cache_salt="copies", n=4)["choices"]
    expected = pytest.approx(alone["choices"][0]["logprobs"]["token_logprobs"], abs=TOLERANCE)
    assert [copy["logprobs"]["token_logprobs"] for copy in copies] == [expected] * 4
    assert metric(smollm, "graft_prefix_cache_hit_tokens") - hits >= 3 * (
        alone["usage"]["prompt_tokens"] - 16
    )


def test_callers_with_different_tokens_share_no_cached_prompt(smollm):
    def is_hit(parameters, **options):
        before = metric(smollm, "graft_prefix_cache_hit_tokens")
        body = {
            "inputs": "A secret that is long enough. " * 4,
            "parameters": {"max_new_tokens": 1} | parameters,
        }
        assert smollm.post(GENERATE, body, **options).ok
        return metric(smollm, "graft_prefix_cache_hit_tokens") > before

    bearers = [is_hit({}, headers={"Authorization": f"Bearer {token}"}) for token in "aba"]
    others = [is_hit({"api_token": "c"}), is_hit({}), is_hit({"api_token": "c"})]
    assert bearers == others == [False, False, True]


def test_tokenize_states_its_bound(smollm):
    response = smollm.post(TOKENIZE, {"inputs": "7" * 2_000_000})
    assert response.status_code == 422 and "at most 131072 tokens" in response.text


def test_other_servers_ways_to_say_off_or_random_are_understood(smollm):
    def text(**fields):
        reply = answer(
            smollm, COMPLETIONS, **{"max_tokens": 12, "temperature": 2, "ignore_eos": True} | fields
        )
        return reply["choices"][0]["text"]

    assert text(do_sample=False) == text(temperature=0)
    assert text(seed=1, typical_p=1) == text(seed=1, do_sample=True)
    assert text(seed=-1) != text(seed=-1)
