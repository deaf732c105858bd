"""A tiny Mistral with 32,768 positions: the longest prompt, its window, and work that requests share."""

import contextlib

import psutil
import pytest
import torch

from harness.checkpoints import byte_tokenizer, write_adapter, write_model
from harness.driver import random_tokens
from harness.expected import TOLERANCE, assert_details_agree, reference_model
from harness.processes import find
from harness.replies import metric
from harness.server import serve, wait_until

WINDOW, LAYERS, CONTEXT = 100, 2, 32768
# Keys and values of 3 heads, whose 20 features the kernels pad to 32.
KV_BYTES_PER_TOKEN = LAYERS * 2 * 3 * 32 * 4
HITS = "graft_prefix_cache_hit_tokens"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("long")
    return write_model(folder, "mistral", sliding_window=WINDOW, max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def server(model):
    lorax_flags = f"--compile --max-input-length {CONTEXT - 1} --max-total-tokens {CONTEXT}"
    lorax_flags += " --max-batch-prefill-tokens 60000 --speculative-tokens 4 --speculation-max-batch-size 1"
    own_flags = f"--max-batch-total-tokens {CONTEXT} --max-token-gap-s 1 --default-adapter-source local"
    with serve(model, *lorax_flags.split(), *own_flags.split(), cold=True) as server:
        yield server


def complete(server, prompt, **fields):
    body = {"model": "", "prompt": prompt, "max_tokens": 1, "temperature": 0, "logprobs": 0} | fields
    reply = server.post("/v1/completions", body)
    assert reply.status_code == 200, reply.text
    return reply.json()["choices"]


@contextlib.contextmanager
def counting(server, series):
    before, grown = metric(server, series), []
    yield grown
    grown.append(metric(server, series) - before)


@contextlib.contextmanager
def another_stream(server):
    body = {"inputs": "Go on", "parameters": {"max_new_tokens": CONTEXT - 9, "ignore_eos_token": True}}
    with server.post("/generate_stream", body, stream=True) as response:
        lines = response.iter_lines()
        next(lines)
        yield lines
    wait_until(lambda: metric(server, "lorax_batch_current_size") == 0, "the stream to be dropped")


def test_the_longest_prompt_runs_in_memory_that_is_linear_and_is_cached(server, model):
    (shard,) = find(server, "graft_server")
    prompt, before = random_tokens(CONTEXT - 1), psutil.Process(shard.pid).memory_info().rss
    (cold,) = complete(server, prompt)
    # One head's scores for one step of 512 tokens would take 64 MiB.
    assert shard.memory_info().rss - before < CONTEXT * KV_BYTES_PER_TOKEN + 32 * 2**20

    # No earlier token reaches the last through two windows.
    seen = torch.arange(CONTEXT - 1)[-LAYERS * WINDOW :]
    with torch.no_grad():
        logits = reference_model(model)(torch.tensor(prompt)[None, seen], position_ids=seen[None]).logits
    best = logits[0, -1].log_softmax(-1).max().item()
    assert cold["logprobs"]["token_logprobs"] == pytest.approx([best], abs=TOLERANCE)

    with counting(server, HITS) as hits:
        assert complete(server, prompt) == [cold]
    assert hits == [CONTEXT - 16]


def test_a_stream_holds_only_its_window(server):
    with another_stream(server) as lines:
        for _ in range(20 * WINDOW):
            next(lines)
        assert WINDOW <= metric(server, "lorax_batch_current_max_tokens") <= WINDOW + 3 * 16


def test_a_long_request_of_gemma_3_holds_about_a_sixth_of_its_tokens_cache(tmp_path):
    layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
    model, prompt = write_model(tmp_path, "gemma3_text", **layers), "A long prompt. " * 120
    with serve(model) as server:
        body = {"inputs": prompt, "parameters": {"ignore_eos_token": True}}
        with server.post("/generate_stream", body, stream=True) as response:
            lines = response.iter_lines()
            next(lines)
            held = metric(server, "lorax_batch_current_max_tokens")
        # The stream runs on meanwhile, at most to the model's 4,096 positions.
        assert len(prompt) / 6 < held < 4096 / 6 + 64
        cold = server.generate(prompt, max_new_tokens=20, decoder_input_details=True)["details"]
        assert_details_agree(reference_model(model), cold)
        with counting(server, HITS) as hits:
            cached = server.generate(prompt, max_new_tokens=20, details=True)["details"]
        assert (hits, cached["tokens"]) == ([len(prompt) // 16 * 16], cold["tokens"])


def test_copies_compute_their_prompt_once(server):
    prompt, sampled = random_tokens(1000, seed=1), {"temperature": 1, "max_tokens": 8}
    with counting(server, HITS) as hits:
        copies = complete(server, prompt, n=2, seed=7, **sampled)
    assert hits == [992]
    for copy, seed in zip(copies, (7, 8), strict=True):
        (alone,) = complete(server, prompt, seed=seed, cache_salt=str(seed), **sampled)
        assert copy["logprobs"] == alone["logprobs"]


def test_an_activated_adapter_takes_the_base_models_blocks_up_to_its_invocation(server, model, tmp_path):
    invocation = byte_tokenizer().encode("<judge>", add_special_tokens=False)
    write_adapter(tmp_path, model, alora_invocation_tokens=invocation, task_type="CAUSAL_LM")
    text = "A long conversation. " * 10
    server.generate(text + "<judge> and more than a block after it")
    asked = {"adapter_id": str(tmp_path), "max_new_tokens": 8, "details": True}
    with counting(server, HITS) as hits:
        shared = server.generate(text + "<judge> and more than a block after it", **asked)
    assert hits == [(1 + len(text)) // 16 * 16]
    cold = server.generate(text + "<judge> and more than a block after it", cache_salt="cold", **asked)
    assert shared == cold


@pytest.mark.parametrize("adapted", [False, True])
@pytest.mark.parametrize("controls", [{}, {"seed": 1, "temperature": 0.7, "frequency_penalty": 0.02}])
def test_guesses_change_no_token_and_no_bit(server, model, tmp_path, adapted, controls):
    # A random model repeats itself only if it has few tokens to choose from.
    asked = {"max_tokens": 150, "logit_bias": {"50": 30, "60": 30}, "logprobs": 2} | controls
    asked |= {"model": str(write_adapter(tmp_path, model))} if adapted else {}
    with (
        counting(server, "graft_draft_tokens") as drafts,
        counting(server, "graft_accepted_draft_tokens") as accepted,
    ):
        guessed = complete(server, "Hello", **asked)
    with another_stream(server):
        reply = server.post("/v1/completions", {"prompt": "Hello", "temperature": 0, "model": ""} | asked)
    assert (reply.headers["x-skipped-tokens"], reply.json()["choices"]) == ("0", guessed)
    assert accepted[0] > 0
    assert accepted[0] < drafts[0] or not controls, "no draw went against a guess"


def test_a_guessed_answer_is_transformers(server, model):
    asked = {"max_new_tokens": 300, "ignore_eos_token": True, "decoder_input_details": True}
    details = server.generate("ab" * 80, **asked)["details"]
    assert_details_agree(reference_model(model), details)
    assert details["skipped_tokens"] == sum(token["skipped"] for token in details["tokens"]) > 0
