"""Schemas, patterns and tools on a small real model, run so hot that only the grammar keeps it right."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pydantic
import pytest

from harness.replies import stream

PROMPT = "Describe a cat as JSON:\n"
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "lives": {"type": "array", "items": {"$ref": "#/$defs/life"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["name", "lives"],
    "additionalProperties": False,
    "$defs": {"life": {"type": "integer", "minimum": 1, "maximum": 9}},
}
WEATHER = {"type": "object", "properties": {"city": {"enum": ["Paris", "Oslo"]}}, "required": ["city"]}
PARAMETERS = {"get_weather": WEATHER, "register_cat": SCHEMA}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": it}} for name, it in PARAMETERS.items()
]


@pytest.fixture(scope="module")
def client(smollm):
    options = {"api_key": "EMPTY", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{smollm.url}/v1", **options) as client:
        yield client


def request(question="What is the weather in Paris?", **options):
    return {
        "model": "",
        "messages": [{"role": "user", "content": question}],
        "max_tokens": 80,
        "seed": 1,
    } | options


def test_every_sample_fits_the_schema_beside_a_bad_schema_and_a_plain_request(smollm):
    def send(seed, schema):
        parameters = {
            "seed": seed,
            "temperature": 3.0,
            "response_format": {"type": "json_object", "schema": schema},
        }
        return smollm.post("/generate", {"inputs": PROMPT, "parameters": parameters})

    alone = smollm.generate(PROMPT, max_new_tokens=12)
    with ThreadPoolExecutor(8) as pool:
        plain = pool.submit(smollm.generate, PROMPT, max_new_tokens=12)
        *good, bad = pool.map(send, range(7), [SCHEMA] * 6 + [{"type": "feline"}])
    for response in good:
        jsonschema.validate(json.loads(response.json()["generated_text"]), SCHEMA)
    assert (bad.status_code, bad.json()["error_type"]) == (424, "generation") and "feline" in bad.json()[
        "error"
    ]
    assert plain.result() == alone


def test_a_regular_expression_holds_in_a_stream_and_ends_it_despite_ignore_eos(smollm):
    pattern = r"\d{3}/[a-f]{2} (cat|dog)"
    options = {
        "response_format": {"type": "regex", "regex": pattern},
        "ignore_eos_token": True,
        "details": True,
    }
    *_, last = stream(smollm, PROMPT, temperature=3.0, seed=1, **options)
    assert re.fullmatch(pattern, last["generated_text"]) and last["details"]["finish_reason"] == "eos_token"


@pytest.mark.parametrize(("links", "status"), [(4990, 200), (40_000, 424)])
def test_a_long_chain_of_references_does_not_overflow_the_stack(smollm, links, status):
    chain = {str(link): {"$ref": f"#/$defs/{link + 1}"} for link in range(links)}
    schema = {"$ref": "#/$defs/0", "$defs": chain | {str(links): {"const": 7}}}
    parameters = {"response_format": {"type": "json_schema", "schema": schema}}
    response = smollm.post("/generate", {"inputs": PROMPT, "parameters": parameters})
    assert response.status_code == status and ("7" if response.ok else "5000 objects") in response.text


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"choice": ["yes", "no"]}}, "yes|no"),
        ({"guided_choice": ["a.b", "ü/"]}, r"a\.b|ü/"),
        ({"structured_outputs": {"regex": r"\d\d"}}, r"\d\d"),
        ({"guided_regex": "xy"}, "xy"),
        ({"regex": "[p-q]"}, "[p-q]"),
        ({"structured_outputs": {"json": {"type": "boolean"}}}, "true|false"),
        ({"guided_json": '{"enum": ["a"]}'}, '"a"'),
        ({"json_schema": {"type": "null"}}, "null"),
    ],
)
def test_other_servers_fields_constrain_the_output_too(client, fields, pattern):
    assert re.fullmatch(
        pattern, client.chat.completions.create(**request(extra_body=fields)).choices[0].message.content
    )


def test_the_type_text_constrains_nothing(smollm):
    constrained = smollm.generate(
        "One, two,", max_new_tokens=3, response_format={"type": "text", "schema": SCHEMA}
    )
    assert constrained == smollm.generate("One, two,", max_new_tokens=3)


def test_json_object_gives_an_object(client):
    options = request('Repeat this: {"legs": [1, 2]}', response_format={"type": "json_object"}, temperature=0)
    assert isinstance(json.loads(client.chat.completions.create(**options).choices[0].message.content), dict)


def test_openais_parse_helper_gets_its_pydantic_model(client):
    class Cat(pydantic.BaseModel):
        colour: Literal["black", "ginger"]
        hungry: bool

    reply = client.chat.completions.parse(
        **request("Describe a cat.", response_format=Cat, n=2, temperature=2)
    )
    assert [type(choice.message.parsed) for choice in reply.choices] == [Cat, Cat]


def test_required_calls_fit_their_functions(client):
    options = request(tools=TOOLS, tool_choice="required", n=4, temperature=2, max_tokens=400)
    reply = client.chat.completions.create(**options, parallel_tool_calls=False)
    for choice in reply.choices:
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        jsonschema.validate(json.loads(call.function.arguments), PARAMETERS[call.function.name])
    assert len({choice.message.tool_calls[0].id for choice in reply.choices}) == 4


@pytest.mark.parametrize(
    "choice", ["register_cat", {"type": "function", "function": {"name": "register_cat"}}]
)
def test_a_named_function_is_called_and_streamed(client, choice):
    options = request(tools=TOOLS, tool_choice=choice)
    (whole,) = client.chat.completions.create(**options).choices[0].message.tool_calls
    with client.chat.completions.stream(**options) as events:
        deltas = [event for event in events if event.type == "tool_calls.function.arguments.delta"]
        (streamed,) = events.get_final_completion().choices
    (call,) = streamed.message.tool_calls
    assert (streamed.finish_reason, call.type, call.function.name) == (
        "tool_calls",
        "function",
        "register_cat",
    )
    assert call.function.arguments == whole.function.arguments and len(deltas) > 2
    jsonschema.validate(json.loads(call.function.arguments), SCHEMA)


def test_auto_lets_the_model_answer_or_call(smollm, client):
    call = {
        "id": "1",
        "type": "function",
        "function": {"name": "get_weather", "arguments": '{"city": "Oslo"}'},
    }
    asked = {"role": "user", "content": "Weather in Oslo?"}
    example = [asked, {"role": "assistant", "content": None, "tool_calls": [call]}]
    options = request(tools=TOOLS[:1], temperature=0, max_tokens=24)
    (called,) = client.chat.completions.create(**options | {"messages": [*example, *example, asked]}).choices
    assert json.loads(called.message.tool_calls[0].function.arguments) == {"city": "Oslo"}

    (word,) = smollm.post("/tokenize", {"inputs": " cat"}).json()
    (answered,) = client.chat.completions.create(
        **options | {"logit_bias": {word["id"]: 100}, "max_tokens": 2}
    ).choices
    assert (answered.message.content, answered.message.tool_calls) == (" cat cat", None)


def test_none_is_a_chat_without_tools(client):
    without = client.chat.completions.create(**request(max_tokens=4))
    refused = client.chat.completions.create(**request(max_tokens=4, tools=TOOLS, tool_choice="none"))
    assert (refused.choices, refused.usage.total_tokens) == (without.choices, without.usage.total_tokens)


def test_a_call_that_is_cut_short_says_so(client):
    reply = client.chat.completions.create(**request(tools=TOOLS, tool_choice="register_cat", max_tokens=14))
    assert reply.choices[0].finish_reason == "length"


def tool(**function):
    return {"type": "function", "function": {"name": "f"} | function}


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS, "tool_choice": "absent"}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"guided_choice": ["a"], "response_format": {"type": "json_object"}}, "guided_choice"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"grammar": "root ::= 'a'"}}, "structured_outputs.grammar"),
        ({"guided_regex": "a", "min_tokens": 2}, "min_tokens"),
        ({"tools": [tool(), tool()]}, "tools[1].function.name"),
        ({"tools": [tool(parameters={"type": "string"})]}, "tools[0].function.parameters"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "json_object", "schema": {"$ref": "#/absent"}}}, "response_format"),
        ({"response_format": {"type": "regex", "regex": "(a"}}, "response_format"),
    ],
)
def test_what_cannot_be_enforced_is_refused(client, fields, param):
    with pytest.raises(openai.BadRequestError) as caught:
        client.chat.completions.create(**request(extra_body=fields))
    assert caught.value.param == param


def test_unknown_formats_are_annotations_and_a_keyword_that_cannot_be_enforced_is_named(smollm):
    def send(*schemas):
        tools = [
            tool(name=f"f{index}", parameters={"properties": {"a": it}}, strict=True)
            for index, it in enumerate(schemas)
        ]
        return smollm.post("/v1/chat/completions", request(tools=tools, max_tokens=1))

    assert send(*({"type": "string", "format": it} for it in ("path", "password", "binary"))).ok
    error = send({"type": "string"}, {"type": "array", "uniqueItems": True}).json()["error"]
    assert error["message"] == "`tools[1].function.parameters` cannot be enforced: uniqueItems"


@pytest.mark.parametrize(("parameters", "is_free"), [({"type": "object"}, True), ({}, False)])
def test_an_object_without_properties_takes_any_and_no_schema_takes_none(smollm, parameters, is_free):
    # The bias puts off the object's end for as long as the grammar allows.
    (brace,) = smollm.post("/tokenize", {"inputs": "{"}).json()
    (quote,) = smollm.post("/tokenize", {"inputs": '"'}).json()
    bias = {brace["id"]: 100, quote["id"]: 90}
    body = request(tools=[tool(parameters=parameters)], tool_choice="f", logit_bias=bias, max_tokens=24)
    (call,) = smollm.post("/v1/chat/completions", body).json()["choices"][0]["message"]["tool_calls"]
    assert "".join(call["function"]["arguments"].split()).startswith('{"' if is_free else "{}")


@pytest.mark.parametrize(("properties", "prompts", "most"), [(1, 2, 128), (2000, 1, 40)])
def test_copies_of_a_grammar_are_bounded(smollm, properties, prompts, most):
    schema = {"properties": {f"p{index:04}": {"type": "string"} for index in range(properties)}}
    body = {"model": "", "prompt": ["a"] * prompts, "n": 128}
    response = smollm.post("/v1/completions", body | {"response_format": {"type": "json", "schema": schema}})
    assert response.status_code == 400 and f"at most {most} sequences" in response.text


def test_a_schema_that_panics_the_library_gets_no_backtrace(smollm):
    wanted = {"type": "json_object", "schema": {"minItems": "é" * 70}}
    response = smollm.post("/generate", {"inputs": PROMPT, "parameters": {"response_format": wanted}})
    assert response.status_code == 424 and "backtrace" not in response.text
