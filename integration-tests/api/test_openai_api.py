"""OpenAI's routes on the real model, through OpenAI's own package."""

import time
from functools import partial
from pathlib import Path

import openai
import pytest
from transformers import AutoTokenizer

from harness.expected import TOLERANCE, distributions, reference_model
from harness.replies import events

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ADAPTER = str(Path(__file__).parents[2] / "examples/adapters/pirate")
PROMPT = "The capital of France is"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]

# The package warns at every use of the completions route.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def client(smollm):
    # Strict validation holds every reply to OpenAI's own types.
    options = {"api_key": "EMPTY", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{smollm.url}/v1", **options) as client:
        yield client


@pytest.fixture(scope="module")
def lenient(smollm):
    """OpenAI's types for completions forbid nulls that OpenAI itself sends, in streams and with `echo`."""
    with openai.OpenAI(base_url=f"{smollm.url}/v1", api_key="EMPTY", max_retries=0) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture(scope="module")
def reference():
    return reference_model(MODEL)


def chat(client, **options):
    defaults = {"model": MODEL, "messages": MESSAGES, "max_tokens": 8, "temperature": 0}
    return client.chat.completions.create(**defaults | options)


def complete(client, **options):
    return client.completions.create(**{"model": MODEL, "prompt": PROMPT, "max_tokens": 4} | options)


def test_replies_have_real_ids_and_name_their_model(client):
    first, second, completion = chat(client), chat(client, model=""), complete(client)
    assert (first.object, completion.object) == ("chat.completion", "text_completion")
    assert first.id != second.id and first.id.startswith("chatcmpl-") and completion.id.startswith("cmpl-")
    assert first.model == second.model == completion.model == MODEL
    assert first.created == pytest.approx(time.time(), abs=3600)
    assert first.choices[0].message.content.startswith("The capital of France is Paris")
    assert (first.choices[0].finish_reason, first.usage.completion_tokens) == ("stop", 8)
    assert (completion.choices[0].finish_reason, completion.usage.completion_tokens) == ("length", 4)


def test_model_names_the_adapter_which_is_not_listed_to_others(client, lenient):
    options = {"model": ADAPTER, "extra_body": {"adapter_source": "local"}}
    reply = chat(client, **options)
    assert reply.choices[0].message.content != chat(client).choices[0].message.content
    chunks = [*chat(client, stream=True, **options), *complete(lenient, stream=True, **options)]
    assert {each.model for each in [reply, complete(client, **options), *chunks]} == {ADAPTER}
    assert [model.id for model in client.models.list()] == [client.models.retrieve(MODEL).id] == [MODEL]


@pytest.mark.parametrize("stream", [False, True])
def test_an_unknown_model_is_not_found(client, tmp_path, stream):
    with pytest.raises(openai.NotFoundError, match="absent") as caught:
        chat(client, model=str(tmp_path / "absent"), stream=stream, extra_body={"adapter_source": "local"})
    assert caught.value.code == "model_not_found"


def test_a_chat_stream_adds_up_to_the_whole_reply(client):
    whole = chat(client, max_tokens=40)
    options = {"model": MODEL, "messages": MESSAGES, "max_completion_tokens": 40, "temperature": 0}
    with client.chat.completions.stream(stream_options={"include_usage": True}, **options) as stream:
        streamed = stream.get_final_completion()
    message = streamed.choices[0].message
    assert (message.role, message.content) == ("assistant", whole.choices[0].message.content)
    assert (streamed.choices[0].finish_reason, streamed.usage.total_tokens) == (
        "stop",
        whole.usage.total_tokens,
    )


@pytest.mark.parametrize("include_usage", [False, True])
def test_usage_comes_last_and_then_the_stream_is_done(smollm, include_usage):
    body = {"model": "", "prompt": PROMPT, "max_tokens": 2, "stream": True}
    *early, last, done = events(
        smollm.post("/v1/completions", body | {"stream_options": {"include_usage": include_usage}})
    )
    assert {chunk["usage"] for chunk in early} == {None} and {chunk["id"] for chunk in early} == {last["id"]}
    counts = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
    assert last["usage"] == counts | {"prompt_tokens_details": {"cached_tokens": 0}}
    assert (len(last["choices"]), done) == (0 if include_usage else 1, "[DONE]")


@pytest.mark.parametrize("stream", [False, True])
def test_cached_tokens_count_each_prompt_once(client, lenient, stream):
    def cached(ask, **options):
        reply = ask(max_tokens=1, stream=stream, extra_body={"cache_salt": f"usage {stream}"}, **options)
        return ([*reply][-1] if stream else reply).usage.prompt_tokens_details.cached_tokens

    # What one copy computes for the others was not in the cache.
    assert [cached(partial(chat, client), n=3) for _ in range(2)] == [0, 32]
    prompts = [[7] * 17, [8] * 33, [9] * 17]
    assert cached(partial(complete, lenient), prompt=prompts[:2], n=2) == 0
    assert cached(partial(complete, lenient), prompt=prompts, n=2) == 16 + 32


@pytest.mark.parametrize(
    ("stop", "text"), [("ris", " Pa"), ([". Pa"], " Paris"), ([". Pig", "s i"], " Paris. Pari")]
)
def test_a_stop_string_is_left_out_and_never_streamed(client, lenient, stop, text):
    (choice,) = complete(client, stop=stop, max_tokens=9).choices
    assert (choice.text, choice.finish_reason) == (text, "stop")
    assert (
        "".join(chunk.choices[0].text for chunk in complete(lenient, stop=stop, max_tokens=9, stream=True))
        == text
    )


def test_text_held_back_for_a_stop_string_is_released_at_the_end(client):
    assert complete(client, stop=" Paris. Never", max_tokens=2).choices[0].text == " Paris."


def test_n_choices_differ_and_a_seed_repeats_them(client):
    options = {"n": 3, "seed": -7, "temperature": 2, "max_tokens": 5, "extra_body": {"ignore_eos": True}}
    reply = chat(client, **options)
    texts = [choice.message.content for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == [0, 1, 2] and len(set(texts)) == 3
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        chat(client).usage.prompt_tokens,
        15,
    )
    streamed = ["", "", ""]
    for chunk in chat(client, stream=True, **options):
        streamed[chunk.choices[0].index] += chunk.choices[0].delta.content
    assert sorted(streamed) == sorted(texts)


def test_best_of_keeps_the_likelier_completion(client):
    options = {"seed": 3, "temperature": 2, "logprobs": 0, "extra_body": {"ignore_eos_token": True}}
    both = complete(client, n=2, **options).choices
    (best,) = complete(client, best_of=2, **options).choices
    assert both[0].text != both[1].text
    assert best.text == max(both, key=lambda choice: sum(choice.logprobs.token_logprobs)).text


def test_prompts_may_be_lists_and_token_ids(client, tokenizer):
    prompts = [PROMPT, "One, two, three,"]
    alone = [complete(client, prompt=prompt, echo=True).choices[0].text for prompt in prompts]
    assert all(text.startswith(prompt) for text, prompt in zip(alone, prompts, strict=True))
    tokens = [tokenizer.encode(prompt) for prompt in prompts]
    assert complete(client, prompt=tokens[1], echo=True).choices[0].text == alone[1]
    for prompt in (prompts, tokens):
        choices = complete(client, prompt=prompt, echo=True, n=2, temperature=0).choices
        assert [choice.text for choice in choices] == [alone[0], alone[0], alone[1], alone[1]]


def test_echo_scores_a_prompt_as_transformers_does(lenient, tokenizer, reference):
    tokens = tokenizer.encode(PROMPT)
    expected = distributions(reference, tokens)
    reply = complete(lenient, echo=True, logprobs=2, max_tokens=0)
    (choice,) = reply.choices
    assert (choice.text, reply.usage.completion_tokens) == (PROMPT, 0)
    assert choice.logprobs.tokens == ["The", " capital", " of", " France", " is"]
    assert choice.logprobs.text_offset == [0, 3, 11, 14, 21]
    assert choice.logprobs.token_logprobs[0] is choice.logprobs.top_logprobs[0] is None
    assert choice.logprobs.token_logprobs[1:] == pytest.approx(
        expected[range(4), tokens[1:]].tolist(), abs=TOLERANCE
    )
    for position, top in enumerate(choice.logprobs.top_logprobs[1:]):
        listed = [*expected[position].topk(2).indices.tolist(), tokens[position + 1]]
        assert top == pytest.approx(
            {tokenizer.decode(id): expected[position, id].item() for id in listed}, abs=TOLERANCE
        )


def test_chat_logprobs_are_the_models_own_whatever_the_temperature(client, tokenizer, reference):
    prompt = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    expected = distributions(reference, prompt)[-1].topk(3)
    reply = chat(client, logprobs=True, top_logprobs=3, temperature=0.5, top_p=0, max_tokens=3)
    tokens = reply.choices[0].logprobs.content
    assert reply.usage.prompt_tokens == len(prompt)
    assert b"".join(bytes(token.bytes) for token in tokens).decode() == reply.choices[0].message.content
    assert [top.token for top in tokens[0].top_logprobs] == [tokenizer.decode(id) for id in expected.indices]
    assert [top.logprob for top in tokens[0].top_logprobs] == pytest.approx(
        expected.values.tolist(), abs=TOLERANCE
    )


def test_logit_bias_forces_and_forbids_tokens(client, tokenizer):
    (paris,), (cat,) = tokenizer.encode(" Paris"), tokenizer.encode(" cat")
    assert complete(client, logit_bias={cat: 100}).choices[0].text == " cat" * 4
    assert "Paris" not in complete(client, logit_bias={paris: -100}).choices[0].text


def test_penalties_follow_openais_formula(client, tokenizer, reference):
    prompt, output = tokenizer.encode("no" + " no" * 11), []
    for _ in range(6):
        logits = distributions(reference, prompt + output)[-1]
        for token in set(output):
            logits[token] -= 1.9 * output.count(token) + 0.4
        output.append(logits.argmax().item())
    reply = complete(client, prompt=prompt, max_tokens=6, frequency_penalty=1.9, presence_penalty=0.4)
    assert reply.choices[0].text == tokenizer.decode(output)
    assert reply.choices[0].text != complete(client, prompt=prompt, max_tokens=6).choices[0].text


def test_min_p_of_one_leaves_the_likeliest_token(client):
    sampled = complete(client, temperature=2, seed=1, extra_body={"min_p": 1})
    assert sampled.choices[0].text == complete(client).choices[0].text


IMAGE = {"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}


@pytest.mark.parametrize(
    ("call", "fields", "param", "words"),
    [
        (chat, {"messages": []}, "messages", "at least one"),
        (chat, {"messages": [{"content": "a"}]}, "messages[0].role", "required"),
        (chat, {"messages": [{"role": "wizard"}]}, "messages[0].role", "user, assistant"),
        (chat, {"messages": [{"role": "user", "content": 1}]}, "messages[0].content", "a string"),
        (
            chat,
            {"messages": [{"role": "user", "content": [IMAGE]}]},
            "messages[0].content[0].image_url",
            "only text",
        ),
        (chat, {"max_completion_tokens": 5000}, "max_completion_tokens", "4096"),
        (chat, {"max_tokens": 0}, "max_tokens", "at least 1"),
        (chat, {"temperature": "hot"}, "temperature", "a number"),
        (chat, {"n": 129}, "n", "at most 128"),
        (chat, {"stop": 1}, "stop", "a string or a list"),
        (chat, {"top_logprobs": 2}, "top_logprobs", "`logprobs`"),
        (chat, {"top_logprobs": 21, "logprobs": True}, "top_logprobs", "at most 20"),
        (chat, {"logit_bias": {"cat": 1}}, "logit_bias", "token ids"),
        (chat, {"logit_bias": {"49152": 1}}, "logit_bias", "below 49152"),
        (chat, {"logit_bias": {"1": 101}}, "logit_bias", "at most 100"),
        (chat, {"functions": [{"name": "f"}]}, "functions", "`tools`"),
        (complete, {"model": 1}, "model", "a string"),
        (complete, {"prompt": [49152]}, "prompt", "below 49152"),
        (complete, {"prompt": [[]]}, "prompt", "from 1 to 4095 tokens"),
        (complete, {"prompt": [1, "a"]}, "prompt", "a list of token ids"),
        (complete, {"prompt": ["a"] * 100, "n": 100}, "prompt", "at most 1024 sequences"),
        (complete, {"best_of": 2, "stream": True}, "best_of", "in a stream"),
        (complete, {"suffix": "end"}, "suffix", "not supported"),
    ],
)
def test_a_bad_field_is_named_in_openais_error_shape(client, call, fields, param, words):
    with pytest.raises(openai.BadRequestError) as caught:
        call(client, extra_body=fields)
    assert (caught.value.type, caught.value.param) == ("invalid_request_error", param)
    assert words in caught.value.body["message"]


def test_an_empty_adapter_id_leaves_the_choice_to_model(smollm):
    body = {"model": ADAPTER, "adapter_id": "", "adapter_source": "local", "prompt": "a", "max_tokens": 1}
    assert smollm.post("/v1/completions", body).json()["model"] == ADAPTER
