"""Prompts are rendered as transformers renders them. The request logger shows what the router rendered."""

import json
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer

from harness.checkpoints import write_model
from harness.request_logger import request_logger
from harness.scripted import published_templates
from harness.server import serve

PUBLISHED = ["HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"]
FEATURES = {
    "json": """{{ tools | tojson }}{{ tools[0] | tojson(indent=2) }}{{ {} | tojson(indent=4) }}
        {{ messages | tojson(ensure_ascii=true, sort_keys=true, separators=(",", ":")) }}
        {{ [1.0, 1e-7, 1e22, 0.25, none, "<'&\\t"] | tojson }}""",
    "white space": """
        {% for message in messages %}
            {% if message.role == "assistant" %}
                {% generation %}
            [{{ message.content }}]
                {%- endgeneration %}
            {%+ else %}  {# a comment #}
        {{- message.content -}}  .
            {% endif %}
        {% endfor %}\r\n""",
    "python values": """{{ none }} {{ true }} {{ 1 / 2 }} {{ 4 / 2 }} {{ -7 // 2 }} {{ -7 % 3 }}
        {{ tools }}
        {{ ["a", "it's", none, false, (1, 2)] }} {{ messages[0] | string }} {{ absent }} {{ "a" ~ none }}""",
    "python methods": """{% set text = messages[-1].content %}{{ text.strip().split(" ")[::-1] | join("|") }}
        {{ text.upper().startswith(("A", " AND")) }}
        {{ text.split("a", 1) }} {{ text.lstrip(" A").title() }}
        {{ text.rsplit(" ", 2) }} {{ text.partition("in") }} {{ text.removeprefix(" And") }}
        {{ text.index("in") }} {{ text.rpartition("a") }} {{ text.removesuffix("? ") }}
        {{ text[1:-2] }} {{ text | length }} {{ "{} {}".format(1, "b") }} {{ "%s!" | format(text) }}
        {% for key, value in tools[0].function.items() %}{{ key }}={{ value is mapping }} {% endfor %}
        {{ messages[0].get("name", "nobody") }}""",
    "tests and filters": """{{ documents is none }} {{ documents is iterable }} {{ "a" is iterable }}
        {{ "a" is sequence }} {{ absent is iterable }} {{ absent | length }} {{ absent | trim }}
        {{ messages | selectattr("role", "equalto", "user") | map(attribute="content") | list | length }}
        {{ "tool_calls" in messages[2] }} {{ messages[2].tool_calls[0].function.arguments | dictsort }}""",
    "control flow": """{% macro twice(text) %}{{ text * 2 }}{% endmacro %}{% set seen = namespace(count=0) %}
        {% for message in messages %}{% if loop.first %}{% continue %}{% endif %}
        {% set seen.count = seen.count + 1 %}{{ twice(loop.previtem.role) }}
        {% if message.role == "tool" %}{% break %}{% endif %}{% endfor %}{{ seen.count }}""",
    "globals": """{{ bos_token }}{{ eos_token }}{{ pad_token }}{{ add_generation_prompt }}
        {{ strftime_now("%d %b %Y, %B %-d") | length }} {{ strftime_now("%Y") }}""",
    "calls": """{% for message in messages %}{{ message.tool_call_id }}{% for call in message.tool_calls %}
        {{ call.id }} {{ call.function.name }} {{ call.function.arguments | tojson }}
        {% endfor %}{% endfor %}""",
}
REFUSING = {"refusing": "{{ raise_exception('Roles must alternate') }}"}
CITY = {"type": "string", "description": "Zürich's <name> 🏔"}
PARAMETERS = {
    "type": "object",
    "required": ["city"],
    "properties": {"city": CITY, "days": {"type": "number"}},
}
TOOLS = [
    {"type": "function", "function": {"parameters": PARAMETERS, "name": "weather", "description": "Looks"}}
]
ARGUMENTS = {"days": 1.5, "city": "Zürich"}


def history(arguments):
    call = {"type": "function", "function": {"name": "weather", "arguments": arguments}, "id": "a1b2c3d4e"}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": 'Is it "cold" in Zürich? 🏔'},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "-3", "tool_call_id": "a1b2c3d4e"},
        {"role": "assistant", "content": "Yes."},
        {"role": "user", "content": " And in a  warmer place? "},
    ]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its one template holds all the others, and the variable `case` picks among them."""
    configs = {name: Path(hf_hub_download(name, "tokenizer_config.json")) for name in PUBLISHED}
    published = {name: json.loads(file.read_bytes())["chat_template"] for name, file in configs.items()}
    # The router's probes meet only Qwen's template, which shows every message, so none is rewritten.
    qwens = published_templates()["qwen2_5"]
    features = {
        name: f"{{% if 'warmer' in messages[-1].content %}}{source}{{% else %}}{qwens}{{% endif %}}"
        for name, source in FEATURES.items()
    }
    cases = (published | features | REFUSING).items()
    folder = write_model(tmp_path_factory.mktemp("model"), "llama")
    template = "".join(f"{{% if case == '{name}' %}}{source}{{% endif %}}" for name, source in cases)
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def render(model):
    with request_logger() as (url, records), serve(model, env={"REQUEST_LOGGER_URL": url}) as server:

        def render(case, messages, **fields):
            body = {
                "model": "",
                "messages": messages,
                "max_tokens": 1,
                "chat_template_kwargs": {"case": case},
            }
            response = server.post("/v1/chat/completions", body | fields)
            return records.get(timeout=60)["input"] if response.ok else response.json()["error"]

        yield render


def expected(model, case, messages, **options):
    tokenizer = AutoTokenizer.from_pretrained(model)
    return tokenizer.apply_chat_template(
        messages, tokenize=False, add_generation_prompt=True, case=case, **options
    )


@pytest.mark.parametrize("case", FEATURES)
def test_a_history_with_tool_calls_renders_as_in_transformers(model, render, case):
    assert render(case, history(json.dumps(ARGUMENTS)), tools=TOOLS) == expected(
        model, case, history(ARGUMENTS), tools=TOOLS
    )


@pytest.mark.parametrize("case", PUBLISHED)
def test_parts_and_the_developer_role_become_what_templates_know(model, render, case):
    parts = [{"type": "text", "text": "Hello, "}, {"type": "text", "text": "you"}]
    sent = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]
    known = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello, you"}]
    assert render(case, sent) == expected(model, case, known)


def test_granites_template_shows_tools_as_in_transformers(model, render):
    messages = [{"role": "user", "content": "Hi"}]
    assert render(PUBLISHED[1], messages, tools=TOOLS) == expected(model, PUBLISHED[1], messages, tools=TOOLS)


def test_the_tool_prompt_follows_a_plain_message(render):
    rendered = render(
        PUBLISHED[1], [{"role": "user", "content": "Hi"}], tools=TOOLS, tool_prompt="Use a tool."
    )
    assert "Hi\n\nUse a tool.<|end_of_text|>" in rendered


def test_a_templates_own_complaint_reaches_the_caller(render):
    error = render("refusing", [{"role": "user", "content": "Hi"}])
    assert error["code"] == "template_error" and error["message"].endswith("Roles must alternate")
