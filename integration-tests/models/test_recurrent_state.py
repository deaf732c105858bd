"""A hybrid model keeps Graft's promises, though its recurrent state cannot be cut back to a prefix."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from harness.checkpoints import byte_tokenizer, write_adapter, write_model
from harness.expected import TOLERANCE
from harness.replies import metric, stream
from harness.server import serve, wait_until

# A token for each character.
TEXT = "Rain had washed out the lower road, so the post went round by the quarry and came in late. " * 14
INVOCATION = "<judge>"
LIMITS = ("--max-total-tokens", 1312, "--default-adapter-source", "local")
# Two long requests do not fit, and there are fewer slots than requests.
CRAMPED = ("--max-step-tokens", 23, "--max-batch-total-tokens", 1312, "--state-slots", 9)

# The package warns at every use of the completions route.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hybrid")
    model = write_model(folder / "model", "qwen3_5_text")
    write_adapter(folder / "plain", model)
    invocation = byte_tokenizer().encode(INVOCATION, add_special_tokens=False)
    write_adapter(folder / "activated", model, alora_invocation_tokens=invocation, task_type="CAUSAL_LM")
    return folder


@pytest.fixture(scope="module")
def requests(folder):
    """The prompts share their start, and the activated adapter begins in the middle of a block."""
    return [
        (prompt, {"adapter_id": adapter, "max_new_tokens": 60, "ignore_eos_token": True} | controls)
        for adapter in [None, str(folder / "plain"), str(folder / "activated")]
        for prompt, controls in [
            (TEXT[:33], {"decoder_input_details": True}),
            (TEXT[:150] + INVOCATION + TEXT[:90], {"do_sample": True, "seed": 5}),
            (TEXT[:560] + INVOCATION, {}),
        ]
    ]


def ask(server, request):
    prompt, parameters = request
    return server.generate(prompt, details=True, **parameters)


def ask_at_once(server, requests):
    with ThreadPoolExecutor(len(requests)) as pool:
        return list(pool.map(lambda request: ask(server, request), requests))


@pytest.fixture(scope="module")
def alone(folder, requests):
    """Each request's reply when it has a server to itself, and its prompt is computed in one piece."""
    with serve(folder / "model", *LIMITS, "--prefix-caching", "false", "--max-step-tokens", 1024) as server:
        return [ask(server, request) for request in requests]


@pytest.fixture(scope="module")
def server(folder):
    with serve(
        folder / "model", *LIMITS, *CRAMPED, "--speculative-tokens", 4, env={"FAULTS": folder}
    ) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="EMPTY", max_retries=0) as client:
        yield client


def chat_usage(client, messages, **options):
    reply = client.chat.completions.create(model="", messages=messages, max_tokens=2, **options)
    return reply.usage.prompt_tokens, reply.usage.prompt_tokens_details.cached_tokens


def test_a_third_prompt_reuses_what_two_have_shared(client):
    shared = TEXT[: 1200 - len("_[user] ")]
    hits = [chat_usage(client, [{"role": "user", "content": shared + own * 90}])[1] for own in "123"]
    assert (hits[0], hits[2]) == (0, 1200)


def test_copies_share_their_prompt_and_a_chats_next_turn_goes_on_from_it(server, client):
    messages = [{"role": "user", "content": "Again. " * 30}]
    restored = metric(server, "graft_state_snapshots_restored_total")
    length, cached = chat_usage(client, messages, n=3)
    assert (cached, metric(server, "graft_state_snapshots_restored_total") - restored) == (0, 2)
    messages += [{"role": "assistant", "content": "No."}, {"role": "user", "content": "Why?"}]
    assert length - 24 < chat_usage(client, messages)[1] <= length


def test_batch_chunks_and_cache_change_nothing(server, requests, alone):
    hits = metric(server, "graft_prefix_cache_hit_tokens")
    assert [ask(server, request) for request in requests * 2] == alone * 2
    assert metric(server, "graft_prefix_cache_hit_tokens") - hits > 3 * 512
    assert ask_at_once(server, requests) == alone


def test_a_preempted_request_goes_on_with_the_same_bits(server, client):
    preemptions = metric(server, "graft_preemptions")
    # The two copies cannot both grow to their end.
    options = {
        "n": 2,
        "max_tokens": 400,
        "logprobs": 0,
        "extra_body": {"ignore_eos": True, "do_sample": False},
    }
    reply = client.completions.create(model="", prompt=TEXT[5:570], **options)
    assert metric(server, "graft_preemptions") > preemptions
    assert reply.choices[0].logprobs == reply.choices[1].logprobs
    assert len(reply.choices[0].logprobs.token_logprobs) == 400
    assert reply.usage.prompt_tokens_details.cached_tokens == 0

    wait_until(lambda: metric(server, 'graft_state_slots{holder="sequence"}') == 0, "the slots to be free")
    assert 0 < metric(server, 'graft_state_slots{holder="snapshot"}') <= 9
    assert metric(server, "graft_state_capacity_slots") == 9


def test_streams_survive_a_shards_death(server, folder, requests):
    def streams():
        return [stream(server, prompt, **parameters) for prompt, parameters in requests[1::3]]

    expected = [list(each) for each in streams()]
    (folder / "next").write_text(json.dumps({"fault": "SIGKILL", "after": 40}))
    (folder / "next").rename(folder / "rank 0")
    assert [list(each) for each in streams()] == expected
    assert metric(server, "graft_shard_restarts") == 1


def test_the_start_up_log_has_the_slots_and_says_that_speculation_is_off(server):
    assert "(9 slots)" in server.log() and "notice: --speculative-tokens has no effect" in server.log()


@pytest.mark.parametrize("stages", [1, 2])
def test_two_shards_restore_their_own_parts_of_a_state(folder, requests, alone, stages):
    with serve(folder / "model", *LIMITS, "--num-shard", 2, "--pipeline-stages", stages) as server:
        replies = ask_at_once(server, requests)
        restored = metric(server, "graft_state_snapshots_restored_total")
        assert ask_at_once(server, requests) == replies
        assert metric(server, "graft_state_snapshots_restored_total") - restored == 6
    # Tensor parallel ranks sum in another order, which may change a late token.
    for reply, expected in zip(replies, alone, strict=True):
        found, wanted = (
            [it["logprob"] for it in each["details"]["tokens"][:5]] for each in (reply, expected)
        )
        assert found == pytest.approx(wanted, abs=TOLERANCE)
