"""One program against the real server, under the published lorax-client 0.6.3 and under ours."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from lorax import Client

PROGRAM = Path(__file__).parents[1] / "harness/lorax_user.py"
ADAPTER = Path(__file__).parents[2] / "examples/adapters/pirate"
PUBLISHED_PYTHON = Path(sys.prefix) / "published-client/bin/python"


def run_under(python, server):
    return json.loads(subprocess.check_output([python, "-I", PROGRAM, server.url, ADAPTER]))


@pytest.fixture(scope="module")
def published(smollm):
    assert PUBLISHED_PYTHON.exists(), "`make test` installs the published client."
    return run_under(PUBLISHED_PYTHON, smollm)


@pytest.fixture(scope="module")
def ours(smollm):
    return run_under(sys.executable, smollm)


def test_the_published_client_generates_and_streams_with_an_adapter(published):
    seen = published["seen"]
    assert seen["reply"]["generated_text"].startswith("Arrr")
    assert [event["token"] for event in seen["events"]] == seen["reply"]["details"]["tokens"]
    assert seen["events"][-1]["generated_text"] == seen["reply"]["generated_text"]
    assert (seen["async_reply"], seen["async_events"]) == (seen["reply"], seen["events"])


def test_the_published_client_gets_every_kind_of_detail(published):
    seen = published["seen"]
    sampled = seen["sampled"]["details"]
    assert (sampled["seed"], len(sampled["prefill"])) == (7, sampled["prompt_tokens"])
    assert all(1 <= len(token["alternative_tokens"]) <= 3 for token in sampled["tokens"])
    assert seen["stopped"]["details"]["finish_reason"] == "stop_sequence"
    assert seen["stopped"]["generated_text"].endswith("assistant\nThe capital of")
    assert isinstance(json.loads(seen["structured"]["generated_text"])["ok"], bool)
    assert seen["losers"] == 1


def test_the_published_client_raises_the_errors_that_its_users_catch(published):
    assert published["seen"]["failures"] == ["ValidationError", "GenerationError"] * 2


def test_our_client_sees_what_the_published_one_sees(published, ours):
    assert ours["package"] != published["package"]
    assert ours["seen"] == published["seen"]


def test_our_client_has_the_published_ones_whole_surface(published, ours):
    assert len(published["surface"]) > 20
    for name, entries in published["surface"].items():
        # Ours may add to the end, where that moves no positional argument.
        assert ours["surface"][name][: len(entries)] == entries, name


def test_our_client_asks_for_a_regular_expression(smollm):
    reply = Client(smollm.url).generate("The year", response_format={"type": "regex", "regex": "[0-9]{4}"})
    assert len(reply.generated_text) == 4
    assert reply.generated_text.isdigit()
