"""A tool's grammar forbids what is invalid and nothing else. The model here follows a script."""

import json

import jsonschema
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from harness.scripted import published_templates, scripted_server

PUBLISHED = published_templates()
TAGGED, XML, BARE, THINKING = (PUBLISHED[it] for it in ("qwen3", "qwen3_coder", "llama3_2", "qwen3_5_think"))
QUESTION = [{"role": "user", "content": "Go on."}]
READ = {"type": "object", "properties": {"offset": {"type": "integer"}, "limit": {"type": "integer"}}}


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("scripted")) as server:
        yield server


def tools(parameters=READ, **more):
    return [{"type": "function", "function": {"name": "read", "parameters": parameters} | more}]


def tagged(arguments):
    return f'<tool_call>\n{{"name": "read", "arguments": {arguments}}}\n</tool_call>'


def as_xml(arguments):
    texts = {key: it if isinstance(it, str) else json.dumps(it) for key, it in arguments.items()}
    parameters = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function=read>\n{parameters}</function>\n</tool_call>"


def one(schema, **more):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"]} | more


@pytest.mark.parametrize(
    ("template", "text", "content"),
    [
        (TAGGED, tagged('{"limit": 5, "offset": 7}'), None),
        (TAGGED, "One <moment.\n" + tagged('{\n  "offset": 7,\n  "limit": 5\n}'), "One <moment."),
        (TAGGED, '<tool_call>{"arguments":{"limit":5,"offset":7},"name":"read"}</tool_call>', None),
        (BARE, '{"name":"read","parameters":{"limit":5,"offset":7}}', None),
        (
            BARE,
            '<|python_tag|>{"type": "function", "name": "read", "parameters": {"limit": 5, "offset": 7}}',
            None,
        ),
        (
            BARE,
            'So {"a": 1}: {\n  "name": "read",\n  "arguments": {"limit": 5, "offset": 7}\n}',
            'So {"a": 1}: ',
        ),
        (BARE, '```json\n{"name": "read", "parameters": {"limit": 5, "offset": 7}}\n```', None),
        (BARE, '```\na\n```\n{"name": "read", "parameters": {"limit": 5, "offset": 7}}', "```\na\n```"),
        (BARE, '[a]\n[{"name": "read", "parameters": {"limit": 5, "offset": 7}}]', "[a]"),
        (
            PUBLISHED["mistral_large_4"],
            '[TOOL_CALLS]read[CALL_ID]a1b2c3d4e[ARGS]{"limit": 5, "offset": 7}',
            None,
        ),
        (
            PUBLISHED["gptoss"],
            '<|channel|>commentary to=functions.read <|constrain|>json<|message|>{"limit":5,"offset":7}',
            None,
        ),
    ],
    ids=range(11),
)
def test_a_valid_call_is_taken_however_it_is_laid_out(scripted, template, text, content):
    scripted.will_write(text)
    reply = scripted.reply(template, QUESTION, tools=tools())
    assert reply == (None, content, [("read", {"limit": 5, "offset": 7})])


@pytest.mark.parametrize("choice", ["auto", "required"])
@pytest.mark.parametrize("between", ["\n", "; ", ", ", "<|python_tag|>", "\n```\n```json\n"])
def test_several_calls_with_no_marker_all_come_back(scripted, between, choice):
    calls = [("read", {"limit": 1}), ("read", {"limit": 2})]
    scripted.will_write(between.join(json.dumps({"name": name, "parameters": it}) for name, it in calls))
    assert scripted.reply(BARE, QUESTION, tools=tools(), tool_choice=choice) == (None, None, calls)
    alone = scripted.reply(BARE, QUESTION, tools=tools(), tool_choice=choice, parallel_tool_calls=False)
    assert alone[2] == calls[:1]


def test_a_stop_sequence_ends_only_the_answer_unless_it_names_a_marker(scripted):
    scripted.will_write("One; two.</think>Three; four.", spelled=True)
    assert scripted.reply(THINKING, QUESTION, stop=";") == ("One; two.", "Three", [])
    assert scripted.reply(THINKING, QUESTION, stop=";", include_stop_str_in_output=True)[1] == "Three;"
    assert scripted.reply(THINKING, QUESTION, stop="</think>") == ("One; two.", "", [])
    scripted.will_write("</think>One<|eom|>Two")
    assert scripted.reply(THINKING, QUESTION, stop="<|eom|>")[1] == "One"
    scripted.will_write("So e" + tagged('{"a": "the end"}'), spelled=True)
    for stop in ["end", "</tool_call>"]:
        reply = scripted.reply(TAGGED, QUESTION, tools=tools(one({"type": "string"})), stop=stop)
        assert reply == (None, "So e", [("read", {"a": "the end"})])


@pytest.mark.parametrize(
    "bounds",
    [
        {"exclusiveMinimum": 1e-9, "maximum": 0.00225},
        {"minimum": 1.25e-5, "exclusiveMaximum": 500},
        {"minimum": -2e-3, "maximum": 0},
    ],
    ids=range(3),
)
def test_a_number_with_an_exponent_is_written_just_if_it_is_within_its_bounds(scripted, bounds):
    schema = one({"type": "number"} | bounds, additionalProperties=False)
    for wanted in [
        "2.25e-3",
        "2.251e-3",
        "1.250e-05",
        "1.24e-5",
        "1e-9",
        "1.01e-9",
        "5E+2",
        "4.9e2",
        "-2.0e-3",
        "-2.1e-3",
        "-1e-35",
    ]:
        text = f'{{"a": {wanted}}}'
        scripted.will_write(text)
        written = json.loads(scripted.reply(BARE, QUESTION, guided_json=schema)[1])
        jsonschema.validate(written, schema)
        assert (written == json.loads(text)) == jsonschema.Draft202012Validator(schema).is_valid(
            json.loads(text)
        )


def test_a_template_that_only_describes_its_format_gets_it_and_sees_past_calls_in_it(scripted):
    template = (
        "Call with <|tool_call|> and a list. {{ tools }}{% for it in messages %}{{ it.content }}{% endfor %}"
    )
    scripted.will_write(
        '<tool_call>[{"name": "read", "arguments": {}}, {"name": "read", "arguments": {"limit": 1}}]'
    )
    assert scripted.reply(template, QUESTION, tools=tools())[2] == [("read", {}), ("read", {"limit": 1})]
    past = {"role": "assistant", "tool_calls": [{"function": {"name": "read", "arguments": "{}"}}]}
    prompt = scripted.prompt(template, [*QUESTION, past], tools=tools())
    assert prompt.endswith('<|tool_call|>[{"name": "read", "arguments": {}}]')


@pytest.mark.parametrize("text", ['{"name": "Ada", "parameters": {}}', "No <tool\n\n", '{"name": "re'])
@pytest.mark.parametrize("template", [BARE, TAGGED], ids=["bare", "tagged"])
def test_text_that_only_looks_like_a_call_is_the_answer(scripted, template, text):
    scripted.will_write(text)
    assert scripted.reply(template, QUESTION, tools=tools()) == (None, text, [])


NODE = {
    "properties": {
        "next": {"anyOf": [{"$ref": "#/$defs/a%20node"}, {"type": "null"}]},
        "id": {"type": "integer"},
    }
}
WIDE = {f"p{index}": {"type": "integer"} for index in range(500)}
VALID = [
    (one({"type": "array", "uniqueItems": True}), {"a": [1, "b"]}),
    (one({"type": "string", "pattern": "^(?!x)"}), {"a": "yes"}),
    (one({"type": "number", "minimum": 0, "maximum": 1}), {"a": 1.25e-05}),
    (one({"type": "number", "minimum": 0, "maximum": 1}), {"a": 1.0}),
    (one({"type": "number", "maximum": -2.5e20}), {"a": -2.5e20}),
    (one({"type": "feline"}), {"a": {"b": None}}),
    (one({"enum": [9007199254740993, "é"]}), {"a": 9007199254740993}),
    (one({"const": {"x": [1, {}], "y": ""}}), {"a": {"y": "", "x": [1, {}]}}),
    (
        one({"$ref": "#/$defs/a%20node"}, **{"$defs": {"a node": NODE}}),
        {"a": {"id": 1, "next": {"id": 2, "next": None}}},
    ),
    (one({"allOf": [one({"type": "boolean"}), READ]}), {"a": {"limit": 1, "a": True, "more": []}}),
    (one({"oneOf": [{"type": "integer"}, {"type": "number", "maximum": 2}]}), {"a": 1.5}),
    (one({"anyOf": [{"type": "string"}, {"type": "null"}]}), {"a": 'two\nlines, "quoted" </param \\ é'}),
    (one({"type": ["string", "null"], "maxLength": 5}), {"a": None}),
    (one({"type": "string", "minLength": 2, "maxLength": 5}), {"a": "a\n<b"}),
    (
        one({"type": "array", "prefixItems": [{"type": "string"}], "maxItems": 3}),
        {"a": ["</parameter>", 2, 3]},
    ),
    ({"type": "object", "additionalProperties": {"type": "integer"}}, {"b": 1, "c": 2}),
    (
        {"properties": dict(list(WIDE.items())[:80]), "required": ["p79"]},
        {"p70": 1, "p2": 2, "p79": 3, "p1": 4},
    ),
]


@pytest.mark.parametrize(("parameters", "arguments"), VALID, ids=range(len(VALID)))
def test_arguments_that_fit_their_schema_come_back_unchanged(scripted, parameters, arguments):
    for template, text in [
        (TAGGED, tagged(json.dumps(arguments, ensure_ascii=False))),
        (XML, as_xml(arguments)),
    ]:
        scripted.will_write(text, spelled=True)
        assert scripted.reply(template, QUESTION, tools=tools(parameters))[2] == [("read", arguments)]


BOUNDED = {
    "type": "object",
    "properties": {
        "size": {"type": "integer", "minimum": 1, "maximum": 9},
        "kind": {"enum": ["cat", "dog", None]},
        "name": {"type": "string", "maxLength": 3},
        "tags": {"type": "array", "items": {"type": "boolean"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["size", "tags"],
    "additionalProperties": False,
}
VALUES = st.sampled_from([0, 5, 77, "cat", "", "horse", None, [], [True], [True, False, True], {"size": 1}])


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4moe", "gemma4_v5", "lfm2_2_5"])
@settings(max_examples=5, deadline=None, derandomize=True, database=None)
@given(st.dictionaries(st.sampled_from([*BOUNDED["properties"], "other"]), VALUES))
def test_arguments_fit_their_schema_whatever_the_model_would_write(scripted, name, arguments):
    message = {"role": "assistant", "tool_calls": [{"function": {"name": "read", "arguments": arguments}}]}
    turn = scripted.tokenizer.apply_chat_template(
        [*QUESTION, message | {"content": ""}], chat_template=PUBLISHED[name], tokenize=False
    )
    scripted.will_write(turn[turn.rindex("<", 0, turn.rindex("tool_call", 0, turn.index("read"))) :])
    strict = tools(BOUNDED, strict=True)
    ((_, written),) = scripted.reply(
        PUBLISHED[name], QUESTION, tools=strict, tool_choice="read", max_tokens=1500
    )[2]
    jsonschema.validate(written, BOUNDED)


@pytest.mark.parametrize(
    ("template", "schema", "keyword"),
    [
        (TAGGED, {"type": "array", "uniqueItems": True}, "uniqueItems"),
        (TAGGED, {"type": "string", "pattern": "^(?!x)"}, "look-around"),
        (TAGGED, {"type": "feline"}, "feline"),
        (XML, {"type": "string", "pattern": "^a"}, "pattern"),
    ],
    ids=range(4),
)
def test_only_a_strict_tool_is_refused_for_what_cannot_be_enforced(scripted, template, schema, keyword):
    error = scripted.prompt(template, QUESTION, tools=tools(one(schema), strict=True))
    assert error["param"] == "tools[0].function.parameters" and keyword in error["message"]


@pytest.mark.parametrize("template", [TAGGED, BARE], ids=["tagged", "bare"])
def test_with_a_response_format_the_model_calls_or_answers_in_it(scripted, template):
    fields = {"tools": tools(), "response_format": {"type": "json_object"}}
    scripted.will_write(tagged("{}") if template == TAGGED else '{"name": "read", "parameters": {}}')
    assert scripted.reply(template, QUESTION, **fields) == (None, None, [("read", {})])
    answer = '{"name": "Ada", "tag": "<tool_call>"}'
    scripted.will_write(answer, spelled=True)
    assert scripted.reply(template, QUESTION, **fields) == (None, answer, [])


def test_a_stream_has_the_reasoning_and_then_a_long_argument_piece_by_piece(scripted):
    scripted.will_write("Why <tool_call>?\n</think>\n\nSo.\n\n" + as_xml({"a": "a long text"}))
    deltas = scripted.deltas(THINKING, QUESTION, tools=tools(one({"type": "string"})))
    pieces = [call["function"]["arguments"] for delta in deltas for call in delta.get("tool_calls", [])]
    assert json.loads("".join(pieces)) == {"a": "a long text"} and len(pieces) > 10
    assert "".join(delta.get("reasoning_content", "") for delta in deltas) == "Why ?"
    assert "".join(delta["content"] or "" for delta in deltas) == "So."


def test_the_native_api_has_no_place_for_reasoning_so_its_prompt_ends_it_before_a_schema(scripted):
    scripted.will_write("{}")
    options = {
        "adapter_id": scripted.adapter(THINKING),
        "apply_chat_template": True,
        "decoder_input_details": True,
    }
    reply = scripted.generate("Go on.", response_format={"type": "json_object"}, **options)
    assert reply["generated_text"] == "{}" and reply["details"]["prefill"][-1]["text"] == "</think>"


def test_reasoning_effort_and_documents_reach_the_template_or_are_refused(scripted):
    assert scripted.prompt(TAGGED, QUESTION, reasoning_effort="none").endswith("</think>\n\n")
    assert "Reasoning: high" in scripted.prompt(PUBLISHED["gptoss"], QUESTION, reasoning_effort="high")
    assert scripted.prompt(BARE, QUESTION, reasoning_effort="high")["param"] == "reasoning_effort"
    for template, effort in [(TAGGED, "off"), (PUBLISHED["gptoss"], "none")]:
        assert scripted.prompt(template, QUESTION, reasoning_effort=effort)["param"] == "reasoning_effort"
    documents = [{"title": "Cats", "text": "They purr."}]
    assert (
        scripted.prompt("{{ documents[0].text if documents }}.", QUESTION, documents=documents)
        == "They purr.."
    )
    assert scripted.prompt(BARE, QUESTION, documents=documents)["param"] == "documents"


@pytest.mark.parametrize(
    ("schema", "wanted", "written"),
    [
        ({"enum": [9007199254740993]}, "9007199254740992", "9007199254740993"),
        (one({"const": -(2**63) + 1}, additionalProperties=False), '{"a": -', '{"a": -9223372036854775807}'),
        (
            {"type": "integer", "minimum": 2**53 + 1, "maximum": 2**53 + 2},
            "9007199254740992",
            "9007199254740994",
        ),
        ({"type": "object", "properties": WIDE}, *['{"p1": 1, "p250": 2, "p499": 3, "more": 4}'] * 2),
    ],
    ids=range(4),
)
def test_large_numbers_are_exact_and_wide_objects_are_served(scripted, schema, wanted, written):
    scripted.will_write(wanted)
    assert scripted.reply(BARE, QUESTION, guided_json=schema)[1] == written


def test_a_schema_in_openais_wrapper_is_enforced_wherever_it_stands(scripted):
    scripted.will_write("1")
    wrapped = {"name": "answer", "schema": {"const": 7}}
    for fields in [{"json_schema": wrapped}, {"response_format": {"type": "json_object", "schema": wrapped}}]:
        assert scripted.reply(BARE, QUESTION, **fields)[1] == "7"
    unwrapped = {"type": "json_object", "json_schema": {"const": 7}}
    error = scripted.prompt(BARE, QUESTION, response_format=unwrapped)
    assert error["param"] == "response_format.json_schema.schema"


def test_a_message_that_the_template_cannot_be_made_to_show_is_refused(scripted):
    messages = [{"role": "assistant", "content": "Hello."}, *QUESTION]
    assert scripted.prompt("{{ messages[-1].content }}", messages)["param"] == "messages[0]"
