"""The playground in a real browser, against a tiny model on a server with an API key."""

import json
import math
import re
import subprocess
from urllib.parse import urlencode

import pytest
from selenium.webdriver import Keys
from selenium.webdriver.common.by import By

from harness.browser import chromium, emulate
from harness.checkpoints import write_adapter, write_model
from harness.mock_hub import mock_hub
from harness.programs import require_program
from harness.replies import metric
from harness.server import serve, wait_until

API_KEY, ADAPTER_TOKEN = "opensesame", "hf_private"
KEY = {"Authorization": f"Bearer {API_KEY}"}
MARKUP = '<img src=x onerror="document.title=1"><b>é'
TOKENS = 6
# Stands in for the server, with a reply that arrives byte by byte.
CANNED_REPLY = """
const bytes = new TextEncoder().encode(arguments[0]);
function start(stream) {
  for (const byte of bytes) stream.enqueue(Uint8Array.of(byte));
  stream.close();
}
window.fetch = async () => new Response(new ReadableStream({ start }));
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("playground")
    model = write_model(folder / "model", "llama")
    adapter = write_adapter(folder / "adapter", model)
    (folder / "names.json").write_text(json.dumps({"named": str(adapter)}))
    flags = ["--api-key", API_KEY, "--adapter-names", folder / "names.json"]
    with mock_hub() as hub, serve(model, *flags, env=hub.environment(folder)) as server:
        hub.publish("org/private", adapter, token=ADAPTER_TOKEN)
        server.hub, server.adapter = hub, adapter
        yield server


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        emulate(browser, 1280, 800)
        browser.get(url)
        wait_until(self.one("#key").is_displayed, "the page to ask for the key")

    def one(self, selector):
        return self.browser.find_element(By.CSS_SELECTOR, selector)

    def all(self, selector, value="textContent"):
        script = "return [...document.querySelectorAll(arguments[0])].map((each) => each[arguments[1]])"
        return self.browser.execute_script(script, selector, value)

    def press(self, *keys):
        self.browser.switch_to.active_element.send_keys(*keys)

    def unlock(self):
        self.press(API_KEY, Keys.ENTER)
        wait_until(lambda: self.all(".column"), "the columns")
        self.set(max_tokens=TOKENS)
        return self

    def set(self, **settings):
        script = "for (const name in arguments[0]) composer.elements[name].value = arguments[0][name]"
        self.browser.execute_script(script, settings)

    def send(self, text):
        self.one("#text").send_keys(text, Keys.CONTROL, Keys.ENTER)
        self.wait_until_idle()

    def wait_until_idle(self):
        wait_until(self.one("#send").is_enabled, "the answers to end")


@pytest.fixture
def open_page(browser, server):
    def open_with(*adapters):
        return Page(browser, f"{server.url}/playground?{urlencode({'adapter': adapters}, doseq=True)}")

    yield open_with
    # A refused request is logged too, but a script's error or a breach of the page's policy is a fault.
    assert [entry for entry in browser.get_log("browser") if entry["source"] != "network"] == []


def chat(server, model, *turns):
    messages = [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(turns)]
    body = {"model": model, "messages": messages, "max_tokens": TOKENS, "temperature": 0, "logprobs": True}
    return server.post("/v1/chat/completions", body, headers=KEY).json()["choices"][0]


def test_by_keyboard_alone_each_column_holds_its_own_chat(open_page, server):
    assert server.get("/playground/").url == f"{server.url}/playground"
    page = open_page()
    page.press("wrong", Keys.ENTER)
    wait_until(lambda: "not this server's API key" in page.one("#problem").text, "the complaint")
    page.unlock()
    assert page.all(".adapter", "value") == ["", "named"]
    for text in ("Hi", "More"):
        page.press(text, Keys.ENTER)
        page.wait_until_idle()
    expected = []
    for model in ("", "named"):
        first = chat(server, model, "Hi")["message"]["content"]
        expected += [first, chat(server, model, "Hi", first, "More")["message"]["content"]]
    assert page.all(".output") == expected and expected[0] != expected[2]
    assert all(re.match(rf"{TOKENS} tokens · first in \d+ ms", speed) for speed in page.all(".speed"))

    page.one(".output").send_keys(Keys.END)
    logprob = chat(server, "", "Hi")["logprobs"]["content"][-1]["logprob"]
    assert page.all(".rivals .chosen span") == [f"{math.exp(logprob):.1%}"]
    assert len(page.all(".rivals code")) == 5


def test_a_prompt_is_continued_and_a_bad_adapter_fails_alone(open_page, server):
    page = open_page(str(server.adapter), f"/{MARKUP}").unlock()
    page.one("[value=prompt]").click()
    page.send("Once")
    body = {"model": "named", "prompt": "Once", "max_tokens": TOKENS}
    expected = server.post("/v1/completions", body, headers=KEY).json()["choices"][0]["text"]
    assert page.all(".output") == ["Once" + expected, "Once"]
    sound, broken = page.all(".answer .error")
    assert sound == "" and broken.startswith("404: ") and "<img" in broken
    assert page.all("img, b") == []


def test_markup_in_an_output_stays_text_and_a_cut_stream_is_reported(open_page):
    page = open_page("").unlock()
    scores = {"token": MARKUP, "logprob": -1, "top_logprobs": []}
    chunk = {"choices": [{"delta": {"content": MARKUP}, "logprobs": {"content": [scores]}}]}
    page.browser.execute_script(
        CANNED_REPLY, f": waiting\n\ndata: {json.dumps(chunk, ensure_ascii=False)}\n\n"
    )
    page.send(MARKUP)
    page.one(".output").send_keys(Keys.ARROW_RIGHT)
    assert page.all(".asked, .output, .rivals code") == [
        MARKUP,
        MARKUP,
        json.dumps(MARKUP, ensure_ascii=False),
    ]
    assert page.all("img, b") == []
    assert "connection was lost" in page.one(".answer .error").text


@pytest.mark.parametrize("how", ["button", "key"])
def test_stopping_cancels_the_request_and_gives_the_message_back(open_page, server, how):
    repository = server.hub.publish(f"org/slow-{how}", server.adapter)
    repository.may_download.clear()
    page = open_page(f"org/slow-{how}").unlock()
    page.press("Hi", Keys.ENTER)
    assert repository.download_began.wait(60)
    assert metric(server, "lorax_queue_length", headers=KEY) == 1
    page.one("#stop").click() if how == "button" else page.press(Keys.ESCAPE)
    page.wait_until_idle()
    wait_until(lambda: metric(server, "lorax_queue_length", headers=KEY) == 0, "the request to be cancelled")
    repository.may_download.set()
    assert (page.all(".speed"), page.all("#text", "value")) == (["stopped"], ["Hi"])


def test_the_copied_code_holds_no_secret_and_gives_the_same_answer(open_page, monkeypatch, capsys):
    require_program("curl")
    page = open_page("org/private").unlock()
    page.set(api_token=ADAPTER_TOKEN, system="one\nline more")
    page.send("""it's "$(exit 1)" \\ `false`""")
    [answer], code = page.all(".output"), {}
    page.browser.set_permissions("clipboard-read", "granted")
    for kind in ("curl", "python"):
        page.one(f".{kind}").click()
        page.press(Keys.ENTER)
        wait_until(lambda: page.one("#copy").text == "Copied", "the copy")
        code[kind] = page.browser.execute_script("return navigator.clipboard.readText()")
        page.press(Keys.ESCAPE)
    kept = page.browser.execute_script("return [location.href, localStorage.length, sessionStorage.length]")
    assert not re.search(f"{API_KEY}|{ADAPTER_TOKEN}", str([code, kept])) and kept[1:] == [0, 0]

    monkeypatch.setenv("API_KEY", API_KEY)
    monkeypatch.setenv("ADAPTER_TOKEN", ADAPTER_TOKEN)
    reply = json.loads(subprocess.check_output(["sh", "-c", code["curl"]]))
    assert reply["choices"][0]["message"]["content"] == answer != ""
    exec(code["python"], {})
    assert capsys.readouterr().out == answer + "\n"


def test_columns_stack_in_a_narrow_window_and_colours_follow_the_system(open_page):
    page = open_page("", "named").unlock()
    page.one("#add").click()
    page.send("x" * 200)
    colours = set()
    for width, scheme, rows in [(1280, "light", 1), (320, "dark", 3)]:
        emulate(page.browser, width, 800, scheme)
        assert len(set(page.all(".column", "offsetTop"))) == rows
        assert page.all("html, .turns", "scrollWidth") == page.all("html, .turns", "clientWidth")
        colours.add(page.one("body").value_of_css_property("background-color"))
    assert len(colours) == 2
    page.one(".remove").click()
    assert page.browser.current_url.endswith("/playground?adapter=named&adapter=")
