"""Images through every API of a real server, with a tiny model. URLs lead to the tests' own host."""

import base64
import io
import json
import re
import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import anthropic
import openai
import pytest
from PIL import Image
from selenium.webdriver.common.by import By

from harness.browser import chromium
from harness.checkpoints import write_adapter
from harness.expected import assert_details_agree, reference_model
from harness.image_files import data_url, files_as_people_send_them, noise, saved
from harness.image_host import image_host
from harness.processes import find
from harness.replies import metric, stream
from harness.server import GRAFT, serve, wait_until
from harness.vision import processor_of, with_images, write_vision_model

FILES = files_as_people_send_them()
FIRST, SECOND = saved(noise(seed=1)), saved(noise(20, 40, seed=2), "JPEG")
GREEDY = {"temperature": 0, "max_tokens": 6}
PUBLISHED_PYTHON = Path(sys.prefix) / "published-client/bin/python"
LORAX_USER = """
import json, sys, lorax
client, options = lorax.Client(sys.argv[1]), {"adapter_id": "tuned", "max_new_tokens": 6}
*_, last = client.generate_stream(sys.argv[2], **options)
print(json.dumps([client.generate(sys.argv[2], **options).generated_text, last.generated_text]))
"""
LIMITS = "--max-images 3 --max-image-size 3MB --max-image-pixels 1000000 --max-total-tokens 512"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    write_adapter(folder / "adapter", write_vision_model(folder / "model", "idefics3"))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = ["--image-urls", "none", "--image-network", "127.0.0.1", "--log-prompts", *LIMITS.split()]
    flags += ["--lora-modules", f"tuned={folder / 'adapter'}"]
    with image_host() as host, serve(folder / "model", *flags, env={"FAULTS": folder}) as server:
        server.host = host
        yield server


@pytest.fixture(scope="module")
def expected(folder):
    """Gives a prompt's ids and its reference, from transformers and PEFT with the adapter."""
    model, processor = reference_model(folder / "model", folder / "adapter"), processor_of(folder / "model")

    def expected(text, *files, **options):
        return with_images(model, processor, text, [Image.open(io.BytesIO(it)) for it in files], **options)

    return expected


def inline(file):
    return f"![]({data_url(file)})"


def part(url):
    return {"type": "image_url", "image_url": {"url": url, "detail": "auto"}}


def text(words, kind="text"):
    return {"type": kind, "text": words}


def block(file):
    source = {"type": "base64", "media_type": "image/png", "data": base64.b64encode(file).decode()}
    return {"type": "image", "source": source}


def chat(server, messages, headers=None, **fields):
    body = {"model": "tuned", "messages": messages, "return_token_ids": True} | GREEDY | fields
    response = server.post("/v1/chat/completions", body, headers=headers)
    assert response.ok, response.text
    return response.json()


def ask(*parts):
    return [{"role": "user", "content": list(parts)}]


def answer(reply):
    return reply["choices"][0]["message"]["content"]


def cached(reply):
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def kept_files(server):
    (flag,) = [it for it in find(server, "graft-router")[0].cmdline() if it.startswith("--image-folder=")]
    return list(Path(flag.partition("=")[2]).glob("*"))


@pytest.mark.parametrize("kind", FILES)
def test_each_kind_of_file_gives_what_transformers_gives(server, expected, kind):
    parameters = {"adapter_id": "tuned", "max_new_tokens": 3, "decoder_input_details": True}
    details = server.generate(f"See {inline(FILES[kind])} and ![a](data:text)", **parameters)["details"]
    prompt, reference = expected("See <image> and ![a](data:text)", FILES[kind])
    assert [token["id"] for token in details["prefill"]] == prompt
    assert_details_agree(reference, details)


def test_every_api_gives_the_same_answer_to_two_images(server, expected, folder):
    url = server.host.publish("/second?token=hush", SECOND)
    messages = ask(text("Is"), part(data_url(FIRST)), text("like"), part(url))
    reply = chat(server, messages, return_prompt_text=True)
    prompt, _ = expected(reply["prompt_text"], FIRST, SECOND, add_special_tokens=False)
    assert reply["prompt_token_ids"] == prompt and "Is<image>like<image>" in reply["prompt_text"]
    swapped = chat(server, ask(text("Is"), part(url), text("like"), part(data_url(FIRST))))
    assert answer(swapped) != answer(reply) != answer(chat(server, messages, model=""))

    markdown = f"Is{inline(FIRST)}like![]({url})"
    native = {"adapter_id": "tuned", "max_new_tokens": 6, "apply_chat_template": True}
    answers = [server.generate(it, **native)["generated_text"] for it in (markdown, json.dumps(messages))]

    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
    raw = reply["prompt_text"].replace("Is<image>like<image>", markdown)
    completion = client.completions.create(
        model="tuned", prompt=raw, **GREEDY, extra_body={"add_special_tokens": False}
    )
    first, second = ({"type": "input_image", "image_url": it} for it in (data_url(FIRST), url))
    items = ask(text("Is", "input_text"), first, text("like", "input_text"), second)
    response = client.responses.create(model="tuned", input=items, temperature=0, max_output_tokens=6)
    answers += [completion.choices[0].text, response.output_text]

    claude = anthropic.Anthropic(base_url=server.url, api_key="unused").messages
    blocks = ask(
        text("Is"), block(FIRST), text("like"), {"type": "image", "source": {"type": "url", "url": url}}
    )
    message = claude.create(model="tuned", messages=blocks, max_tokens=6, extra_body={"temperature": 0})
    assert [*answers, message.content[0].text] == [answer(reply)] * 5

    assert claude.count_tokens(model="", messages=blocks).input_tokens == len(prompt)
    assert server.post("/tokenize", {"messages": messages}).json()["tokens"] == prompt
    spans = server.post("/tokenize", {"inputs": raw, "add_special_tokens": False}).json()
    assert [span["id"] for span in spans] == prompt
    wait_until(lambda: not kept_files(server), "the files to be removed")
    assert "hush" not in server.log() and data_url(FIRST)[-40:] not in server.log()


@pytest.mark.parametrize("python", [sys.executable, PUBLISHED_PYTHON], ids=["ours", "published"])
def test_the_lorax_clients_send_images(server, python):
    inputs = f"{inline(FIRST)} or ![]({server.host.publish('/linked', SECOND)})?"
    texts = json.loads(subprocess.check_output([python, "-I", "-c", LORAX_USER, server.url, inputs]))
    assert texts == [server.generate(inputs, adapter_id="tuned", max_new_tokens=6)["generated_text"]] * 2


def test_a_batch_sends_images_and_a_broken_one_fails_its_line_alone(server, tmp_path):
    whole, cut = (ask(part(data_url(FIRST)), part(data_url(file))) for file in (SECOND, SECOND[:-200]))
    given, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    with given.open("w") as file:
        for name, messages in [("cut", cut), ("whole", whole)]:
            body = {"model": "tuned", "messages": messages} | GREEDY
            print(json.dumps({"custom_id": name, "url": "/v1/chat/completions", "body": body}), file=file)
    subprocess.run([GRAFT, "batch", given, output, "--url", server.url], check=True, capture_output=True)
    results = {each["custom_id"]: each for each in map(json.loads, output.read_text().splitlines())}
    assert answer(results["whole"]["response"]["body"]) == answer(chat(server, whole))
    assert "image 2, in `messages[0].content[1].image_url`, is damaged" in results["cut"]["error"]["message"]


def test_an_echo_has_each_tokens_offset_after_an_image_too(server):
    body = {"model": "", "prompt": f"See {inline(FIRST)} now", "echo": True, "max_tokens": 0, "logprobs": 0}
    (choice,) = server.post("/v1/completions", body).json()["choices"]
    offsets, echo = choice["logprobs"]["text_offset"], choice["text"]
    pieces = [echo[start:end] for start, end in pairwise([*offsets, None])]
    assert pieces == choice["logprobs"]["tokens"] and pieces.count("<image>") > 1 and echo.endswith(" now")


def test_images_in_tool_results_keep_their_places_when_messages_are_reordered(server):
    call = {"id": "call00001", "function": {"name": "look", "arguments": "{}"}}
    messages = [
        *ask(text("Look")),
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": [part(data_url(SECOND))]},
        *ask(part(data_url(FIRST))),
    ]
    reply = chat(server, messages)
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": [block(SECOND)]}
    use = {"type": "tool_use", "id": call["id"], "name": "look", "input": {}}
    turns = [*ask(text("Look")), {"role": "assistant", "content": [use]}, *ask(block(FIRST), result)]
    message = server.post("/v1/messages", {"model": "tuned", "messages": turns} | GREEDY).json()
    first, second = ([{"type": "input_image", "image_url": data_url(it)}] for it in (FIRST, SECOND))
    items = [
        {"role": "user", "content": "Look"},
        {"type": "function_call", "call_id": call["id"], **call["function"]},
        {"type": "function_call_output", "call_id": call["id"], "output": second},
        *ask(*first),
    ]
    response = server.post("/v1/responses", {"model": "tuned", "input": items} | GREEDY).json()
    assert message["content"][0]["text"] == response["output"][0]["content"][0]["text"] == answer(reply)
    # The cache knows each image by its content and its position.
    whole_blocks = (reply["usage"]["prompt_tokens"] - 1) // 16 * 16
    assert message["usage"]["cache_read_input_tokens"] == whole_blocks


def test_the_prefix_cache_tells_images_and_callers_apart(server):
    one, other = (ask(part(data_url(saved(noise(seed=seed)))), text("x" * 40)) for seed in (10, 11))
    first, second, again = chat(server, one), chat(server, other), chat(server, one)
    assert first["prompt_token_ids"] == second["prompt_token_ids"] and answer(first) != answer(second)
    assert cached(again) - cached(second) > 40 and answer(again) == answer(first)
    assert cached(chat(server, one, cache_salt="mine")) == 0
    copies = chat(server, other, n=2, cache_salt="copies")["choices"]
    assert [choice["message"]["content"] for choice in copies] == [answer(second)] * 2


REFUSED = {
    "cut": (inline(FIRST) + inline(SECOND[:-200]), "image 2, in `inputs`, is damaged: .*truncated"),
    "no image": (inline(b"%PDF-1.7"), "image 1, in `inputs`, is not a JPEG, PNG"),
    "no base64": ("![](data:image/png;base64,b'AAAA')", "not valid base64"),
    "bytes": (inline(bytes(3_000_001)), "3000001 bytes, but may have 3000000"),
    "pixels": (inline(saved(Image.new("1", (1001, 1000)))), "1001 x 1000 pixels, but may have 1000000"),
    "count": (inline(b"") * 4, r"at most 3 images \(--max-images\), but has 4"),
    "tokens": (inline(FIRST) * 3 + "x" * 400, r"511 tokens, but has \d+, of which images take \d+"),
    "placeholder": ("<image>" + inline(FIRST), "has the text <image>"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_refusal_names_its_cause_and_leaves_no_file(server, case):
    inputs, cause = REFUSED[case]
    response = server.post("/generate", {"inputs": inputs})
    assert response.status_code == 422 and re.search(cause, response.json()["error"]), response.text
    wait_until(lambda: not kept_files(server), "the files to be removed")


def test_other_apis_name_the_field_of_a_bad_image(server):
    for url, cause in [(server.host.publish("/gone", status=404), "status 404"), ("cat.png", "https://")]:
        response = server.post("/v1/chat/completions", {"messages": ask(text("a"), part(url))})
        error = response.json()["error"]
        assert (response.status_code, error["param"]) == (400, "messages[0].content[1].image_url")
        assert cause in error["message"]


def test_only_images_make_a_body_larger(server):
    large = saved(noise(900, 900), "BMP")
    assert len(large) > 2**21 and chat(server, ask(part(data_url(large))))
    assert server.post("/v1/messages", {"messages": ask(block(large))} | GREEDY).ok
    assert server.post("/generate", {"inputs": "a", "padding": [0] * 2**20}).status_code == 413


def test_truncation_never_cuts_an_image(server):
    inputs = f"{inline(FIRST)} Hello"
    whole = server.generate(inputs, max_new_tokens=4, details=True)
    length = whole["details"]["prompt_tokens"]
    longer = "Hello " * 9 + inputs
    assert (
        server.generate(longer, max_new_tokens=4, truncate=length, details=True)["details"]["prompt_tokens"]
        == length
    )
    response = server.post("/generate", {"inputs": longer, "parameters": {"truncate": 10}})
    assert response.status_code == 422 and "would cut an image" in response.text


def test_the_playground_sends_images_and_its_code_does_too(server, tmp_path):
    # Longer than a command's argument may be.
    file = saved(noise(300, 200))
    (tmp_path / "<b>.png").write_bytes(file)
    with chromium() as browser:
        browser.get(f"{server.url}/playground?adapter=tuned")

        def one(selector):
            return browser.find_element(By.CSS_SELECTOR, selector)

        wait_until(one("#attach").is_displayed, "the button for images")
        browser.execute_script("composer.elements.max_tokens.value = 6")
        one("#files").send_keys(str(tmp_path / "<b>.png"))
        wait_until(one("#attached").is_displayed, "the image to be read")
        one("#text").send_keys("What is it?\n")
        wait_until(one("#send").is_enabled, "the answer")
        expected = answer(chat(server, ask(part(data_url(file)), text("What is it?"))))
        assert one(".output").get_property("textContent") == expected
        assert one(".shown img").get_property("naturalWidth") == 300 and not one("#attached").is_displayed()
        one(".curl").click()
        code = one("#code").get_property("value")
        assert browser.get_log("browser") == []
    assert answer(json.loads(subprocess.check_output(["sh"], input=code.encode()))) == expected


def test_a_stream_with_images_survives_its_shards_death_and_its_urls_end(server, folder):
    url = server.host.publish("/brief", SECOND)
    inputs = f"{inline(FIRST)} or ![]({url})?"
    parameters = {"adapter_id": "tuned", "max_new_tokens": 40, "ignore_eos_token": True, "details": True}
    undisturbed = list(stream(server, inputs, **parameters))
    after = undisturbed[-1]["details"]["prompt_tokens"] + 20
    (folder / "rank 0").write_text(json.dumps({"fault": "SIGKILL", "after": after}))
    events = stream(server, inputs, **parameters)
    first = next(events)
    server.host.publish("/brief", status=410)
    assert [first, *events] == undisturbed
    assert metric(server, "graft_shard_restarts") == 1
