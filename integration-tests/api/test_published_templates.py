"""Every chat template that TRL has collected, judged by transformers' own rendering of it."""

import itertools
import json
import re

import pytest
from jinja2 import TemplateError

from harness.scripted import published_templates, scripted_server

TEMPLATES = published_templates()
# DeepSeek V4 has a token inside its tags, which no format describes yet.
UNREADABLE = {name for name, source in TEMPLATES.items() if "DSML" in source}
PROPERTIES = {
    "path": {"type": "string", "description": "Where"},
    "limit": {"type": "integer", "description": "How much"},
    "follow": {"type": "boolean", "description": "Whether"},
    "where": {"type": "object", "description": "Which", "properties": {"tags": {"type": "array"}}},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": "Reads",
            "parameters": {"type": "object", "properties": it},
        },
    }
    for name, it in {"read": PROPERTIES, "read_all": {}}.items()
]
# Not in the schema's order. The path would be a number if its type were guessed.
CALLS = [
    ("read", {"where": {"tags": [1.5, "é, b", True]}, "follow": False, "path": "12", "limit": 5}),
    ("read_all", {}),
]
# A model's end token stands for these.
END_OF_TURN = re.compile(
    r"(<\|(im_end|eot|eot_id|call|content_model_end_sampling)\|>|<\|tool_response>|<turn\|>|</assistant>|</s>)\n?$"
)
QUESTION = [{"role": "user", "content": "Open it."}]


@pytest.fixture(scope="module")
def scripted(tmp_path_factory):
    with scripted_server(tmp_path_factory.mktemp("scripted")) as server:
        yield server


def calling(calls, write=lambda arguments: arguments, id_prefix="abcdefgh", **more):
    calls = [
        {"type": "function", "function": {"name": name, "arguments": write(it)}, "id": f"{id_prefix}{index}"}
        for index, (name, it) in enumerate(calls)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls} | more


def rendered(scripted, name, messages, **options):
    """Empty if the template rejects the messages."""
    # transformers drops a null content, without which DeepSeek R1's template writes no calls.
    template = re.sub(r"(\['content'] is (not )?)none", r"\1undefined", TEMPLATES[name])
    try:
        return scripted.tokenizer.apply_chat_template(
            messages, tools=TOOLS, chat_template=template, tokenize=False, **options
        )
    except (TemplateError, TypeError):
        return ""


def tools_for(name):
    return {} if name in UNREADABLE else {"tools": TOOLS}


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_model_sees_the_whole_conversation(scripted, name):
    def history(write, id_prefix):
        calls = [("read", {"path": "first.txt"}), ("read", {"path": "second.txt"})]
        return [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Compare them."},
            calling(calls, write, id_prefix),
            {"role": "tool", "content": "alpha-one", "tool_call_id": f"{id_prefix}0"},
            {"role": "tool", "content": "beta-two", "tool_call_id": f"{id_prefix}1"},
            {"role": "assistant", "content": "They differ."},
            {"role": "user", "content": "How so?"},
        ]

    texts = [
        "Be brief.",
        "Compare them.",
        "first.txt",
        "second.txt",
        "alpha-one",
        "beta-two",
        "They differ.",
        "How so?",
    ]
    prompt = scripted.prompt(TEMPLATES[name], history(json.dumps, "call_a1b2c3d4e5f6"), **tools_for(name))
    assert [text for text in texts if text not in prompt] == [], prompt
    assert name in UNREADABLE or "read_all" in prompt

    # Where the template needs no help, it gets none.
    expected = rendered(scripted, name, history(dict, "abcdefgh"), add_generation_prompt=True)
    if name not in UNREADABLE and all(text in expected for text in [*texts, "read_all"]):
        assert scripted.prompt(TEMPLATES[name], history(json.dumps, "abcdefgh"), tools=TOOLS) == expected


UNUSUAL_HISTORIES = [
    "system system user",
    "system assistant user",
    "user assistant assistant user",
    "user call tool user",
    "user call tool system call tool",
    "user tool user",
    "user explained-call tool assistant user system",
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_message_is_lost_from_an_unusual_history(scripted, name):
    for roles in UNUSUAL_HISTORIES:
        messages = []
        for index, role in enumerate(roles.split()):
            if role.endswith("call"):
                # Templates with channels take such text for reasoning, which they drop later.
                has_channels = re.search(r"<\|(message|content_text)\|>", TEMPLATES[name])
                content = "" if role == "call" or has_channels else f"text{index}"
                messages.append(
                    calling([("read", {"path": f"text{index}.txt"})], json.dumps, content=content)
                )
            else:
                answered = {"tool_call_id": "abcdefgh0"} if role == "tool" else {}
                messages.append({"role": role, "content": f"text{index}"} | answered)
        prompt = scripted.prompt(TEMPLATES[name], messages)
        given = re.findall(r"text\d", json.dumps(messages))
        assert isinstance(prompt, str), (roles, prompt)
        assert [text for text in given if prompt.count(text) < given.count(text)] == [], (roles, prompt)


def test_a_later_system_message_stays_one_where_the_template_takes_it(scripted):
    messages = [{"role": role, "content": role} for role in ["system", "user"] * 2]
    expected = rendered(scripted, "mistral_large_4", messages, add_generation_prompt=True)
    assert scripted.prompt(TEMPLATES["mistral_large_4"], messages, tools=TOOLS) == expected


def as_the_model_would_write(scripted, name, message):
    """The text that follows the prompt in a finished turn, and whether that has the reasoning."""
    prompt = rendered(scripted, name, QUESTION, add_generation_prompt=True)
    turns = [
        rendered(scripted, name, [*QUESTION, message | more]) for more in ({"reasoning": "Let me see."}, {})
    ]
    turn = next((turn for turn in turns if turn.startswith(prompt)), turns[1])
    text = turn.removeprefix(prompt)
    if not turn.startswith(prompt):
        # The prompt opens or closes reasoning that a finished turn leaves out.
        opening = max(prompt.rfind("<think>"), prompt.rfind("<|channel>"))
        text = "Let me see.</think>" * prompt.rstrip().endswith("<think>") + turn[opening:]
    return END_OF_TURN.sub("", text), "Let me see." if "Let me see." in text else None


@pytest.mark.parametrize("name", TEMPLATES)
def test_calls_in_the_templates_own_format_come_back_whole(scripted, name):
    if name in UNREADABLE:
        error = scripted.prompt(TEMPLATES[name], QUESTION, tools=TOOLS)
        assert (error["param"], error["code"]) == ("tools", "tool_error")
        return
    for calls, write, content in itertools.product([CALLS, CALLS[:1]], [dict, json.dumps], ["", None]):
        message = calling(calls, write, content=content)
        turn = rendered(scripted, name, [*QUESTION, message]).rpartition("Open it.")[2]
        if "follow" in turn and (len(calls) == 1 or "read_all" in turn):
            text, reasoning = as_the_model_would_write(scripted, name, message)
            break
    else:
        # The template writes no calls, so the model is told to write JSON.
        calls, opened = CALLS[:1], scripted.prompt(TEMPLATES[name], QUESTION).rstrip().endswith("<think>")
        text = "Let me see.</think>" * opened + json.dumps({"name": "read", "arguments": calls[0][1]})
        reasoning = "Let me see." if opened else None
    # A family has several templates, which take turns at the ways to write and to ask.
    turn = list(TEMPLATES).index(name)
    scripted.will_write(text, spelled=turn % 3 == 2 and "<|end_message|>" not in text)
    reply = scripted.reply(TEMPLATES[name], QUESTION, tools=TOOLS, tool_choice=["auto", "required"][turn % 2])
    assert reply == (reasoning, None, calls), text


@pytest.mark.parametrize(
    "name", [name for name, source in TEMPLATES.items() if "reasoning" in source or "think" in source]
)
def test_reasoning_is_split_from_an_answer_that_fits_its_schema(scripted, name):
    answer = '{"size": 3}'
    text, reasoning = as_the_model_would_write(scripted, name, {"role": "assistant", "content": answer})
    schema = {"properties": {"size": {"type": "integer"}}, "additionalProperties": False}
    for fields in [{}, {"response_format": {"type": "json_object", "schema": schema}}]:
        scripted.will_write(text[: text.index(answer)] + answer)
        assert scripted.reply(TEMPLATES[name], QUESTION, **fields) == (reasoning, answer, []), text
