"""The Responses API and Anthropic's, through their own packages, with a model that follows a script."""

import asyncio
import json

import agents
import anthropic
import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from harness.scripted import published_templates, scripted_server

TEMPLATES = published_templates()
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
FUNCTION = {"name": "weather", "description": "Looks it up"}
OPENAI_TOOL = {"type": "function", **FUNCTION, "parameters": SCHEMA}
ANTHROPIC_TOOL = {**FUNCTION, "input_schema": SCHEMA}
QUESTION = [{"role": "user", "content": "Rain?"}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Köln"}}\n</tool_call>'
# Reasoning and then a call, as each family writes them.
SCRIPTS = {
    "qwen3": f"<think>\nHmm.\n</think>\n\n{CALL}",
    "qwen3_5_think": "Hmm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\nKöln\n"
    "</parameter>\n</function>\n</tool_call>",
    "gptoss": "<|channel|>analysis<|message|>Hmm.<|end|><|start|>assistant<|channel|>commentary "
    'to=functions.weather <|constrain|>json<|message|>{"city": "Köln"}',
    "glm4moe": "<think>Hmm.</think><tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>Köln</arg_value>\n"
    "</tool_call>",
    "gemma4": '<|channel>thought\nHmm.<channel|><|tool_call>call:weather{city:<|"|>Köln<|"|>}<tool_call|>',
}
GREEDY = {"extra_body": {"temperature": 0}}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("scripted")) as server:
        yield server


@pytest.fixture
def responses(scripted):
    with openai.OpenAI(base_url=f"{scripted.server.url}/v1", api_key="unused", max_retries=0) as client:
        yield client.responses


@pytest.fixture
def messages(scripted):
    with anthropic.Anthropic(base_url=scripted.server.url, api_key="unused", max_retries=0) as client:
        yield client.messages


def prompt_after_the_call(scripted, name, call_id):
    """By transformers."""
    call = {"id": call_id, "type": "function", "function": {"name": "weather", "arguments": {"city": "Köln"}}}
    history = [
        {"role": "system", "content": "Be brief."},
        *QUESTION,
        {
            "role": "assistant",
            "content": "",
            "reasoning_content": "Hmm.",
            "thinking": "Hmm.",
            "tool_calls": [call],
        },
        {"role": "tool", "tool_call_id": call_id, "content": "Wet."},
    ]
    return scripted.tokenizer.apply_chat_template(
        history,
        tools=[{"type": "function", "function": FUNCTION | {"parameters": SCHEMA}}],
        chat_template=TEMPLATES[name],
        add_generation_prompt=True,
        enable_thinking=True,
        tokenize=False,
    )


@pytest.mark.parametrize("name", SCRIPTS)
def test_a_responses_call_comes_back_and_goes_in_again(scripted, responses, name):
    scripted.will_write(SCRIPTS[name])
    fields = {"model": scripted.adapter(TEMPLATES[name]), "instructions": "Be brief.", "tools": [OPENAI_TOOL]}
    fields |= {"temperature": 0, "reasoning": {"effort": "medium"}}
    whole = responses.with_raw_response.create(input="Rain?", **fields)
    with responses.stream(input=QUESTION, **fields) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert scripted.last_prompt() == scripted.last_prompt()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (Response.model_validate_json(whole.text), streamed):
        reasoning, call = response.output
        assert (reasoning.content[0].text, call.name, response.status) == ("Hmm.", "weather", "completed")
        assert json.loads(call.arguments) == {"city": "Köln"}
        assert 4 <= response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens
        assert response.adapter_digest == whole.headers["x-adapter-digest"]
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == call.arguments

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet."}
    cut = responses.create(input=[*QUESTION, *streamed.output, result], max_output_tokens=1, **fields)
    assert scripted.last_prompt() == prompt_after_the_call(scripted, name, call.call_id)
    assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")


@pytest.mark.parametrize("name", SCRIPTS)
def test_an_anthropic_call_comes_back_and_goes_in_again(scripted, messages, name):
    scripted.will_write(SCRIPTS[name])
    fields = {
        "model": scripted.adapter(TEMPLATES[name]),
        "tools": [ANTHROPIC_TOOL],
        "thinking": {"type": "adaptive"},
    }
    fields["system"] = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    whole = messages.create(messages=QUESTION, max_tokens=16000, **fields, **GREEDY)
    with messages.stream(messages=QUESTION, max_tokens=500, **fields, **GREEDY) as stream:
        streamed = stream.get_final_message()
    assert scripted.last_prompt() == scripted.last_prompt()
    count = messages.count_tokens(messages=QUESTION, **fields).input_tokens
    for message in (anthropic.types.Message.model_validate(whole.to_dict()), streamed):
        thinking, call = message.content
        assert (thinking.thinking, call.name, call.input) == ("Hmm.", "weather", {"city": "Köln"})
        assert message.stop_reason == "tool_use"
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == count
    assert streamed.usage.cache_read_input_tokens > 0

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Wet."}]}
    turns = [
        *QUESTION,
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": [result]},
    ]
    assert messages.create(messages=turns, max_tokens=1, **fields).stop_reason == "max_tokens"
    assert scripted.last_prompt() == prompt_after_the_call(scripted, name, call.id)


def test_every_event_of_a_response_fits_openais_types(scripted):
    scripted.will_write(f"<think>Hmm.</think>One moment.{CALL}")
    body = {
        "model": scripted.adapter(TEMPLATES["qwen3"]),
        "input": "Rain?",
        "tools": [OPENAI_TOOL],
        "stream": True,
    }
    lines = scripted.server.post("/v1/responses", body | {"temperature": 0, "top_logprobs": 2}).content.split(
        b"\n"
    )
    scripted.last_prompt()
    read = pydantic.TypeAdapter(ResponseStreamEvent).validate_json
    events = [read(line[6:]) for line in lines if line.startswith(b"data: ")]
    assert [line[7:].decode() for line in lines if line.startswith(b"event: ")] == [
        event.type for event in events
    ]
    assert [item.type for item in events[-1].response.output] == ["reasoning", "message", "function_call"]
    (text,) = events[-1].response.output[1].content
    assert text.text == "".join(token.token for token in text.logprobs) == "One moment."


@pytest.mark.parametrize("streams", [False, True])
def test_an_agent_calls_its_tool_and_gives_a_typed_answer(scripted, streams):
    class Forecast(pydantic.BaseModel):
        wet: bool

    @agents.function_tool
    def weather(city: str) -> str:
        """Looks it up."""
        scripted.will_write('<think>So.</think>{"wet": true}')
        return f"It pours in {city}."

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{scripted.server.url}/v1", api_key="unused") as client:
            model = agents.OpenAIResponsesModel(scripted.adapter(TEMPLATES["qwen3"]), client)
            settings = agents.ModelSettings(temperature=0)
            agent = agents.Agent(
                "Forecaster", model=model, tools=[weather], output_type=Forecast, model_settings=settings
            )
            if not streams:
                return await agents.Runner.run(agent, "Rain?")
            result = agents.Runner.run_streamed(agent, "Rain?")
            assert "run_item_stream_event" in {event.type async for event in result.stream_events()}
            return result

    agents.set_tracing_disabled(True)
    scripted.will_write(SCRIPTS["qwen3"])
    assert asyncio.run(run()).final_output == Forecast(wet=True)
    assert ["It pours in Köln." in scripted.last_prompt() for _ in range(2)] == [False, True]


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss"])
def test_reasoning_ends_at_its_budget(scripted, messages, name):
    opening = {"qwen3": "<think>", "qwen3_5_think": "", "gptoss": "<|channel|>analysis<|message|>"}[name]
    scripted.will_write(opening + "a" * 80)
    thinking = {"type": "enabled", "budget_tokens": 7}
    model = scripted.adapter(TEMPLATES[name])
    reply = messages.create(model=model, messages=QUESTION, max_tokens=40, thinking=thinking, **GREEDY)
    scripted.last_prompt()
    assert [getattr(block, "thinking", None) for block in reply.content] == ["a" * 7, None]


def test_anthropics_prefill_and_stop_sequences(scripted, messages):
    scripted.will_write(" wet, and cold")
    turns = [*QUESTION, {"role": "assistant", "content": "It is"}]
    model = scripted.adapter(TEMPLATES["qwen2_5"])
    reply = messages.create(model=model, messages=turns, max_tokens=30, stop_sequences=["x", ", "], **GREEDY)
    assert scripted.last_prompt().endswith("assistant\nIt is")
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" wet", "stop_sequence", ", ")


def test_a_chat_may_hide_its_reasoning_and_keep_its_special_tokens(scripted):
    scripted.will_write("<think>Hmm.</think>a<|eom|>b")
    assert scripted.reply(TEMPLATES["qwen3"], QUESTION, include_reasoning=False) == (None, "ab", [])
    assert scripted.reply(TEMPLATES["qwen3"], QUESTION, skip_special_tokens=False) == (
        "Hmm.",
        "a<|eom|>b",
        [],
    )


def test_what_cannot_be_served_is_refused_in_each_apis_own_shape(scripted, responses, messages):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}
    with pytest.raises(anthropic.BadRequestError, match=r"messages\[0\].content\[0\].source.data.*only text"):
        messages.create(model="", max_tokens=1, messages=[{"role": "user", "content": [image]}])
    with pytest.raises(anthropic.NotFoundError) as raised:
        messages.create(model="/no/such/adapter", max_tokens=1, messages=QUESTION)
    assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", "not_found_error")
    refused = {"previous_response_id": "resp_1", "tools": [{"type": "web_search"}], "truncation": "auto"}
    for field, value in refused.items():
        with pytest.raises(openai.BadRequestError) as raised:
            responses.create(model="", input="Rain?", **{field: value})
        assert raised.value.param.startswith(field)
