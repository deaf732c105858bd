"""Processes die, freeze and fail, and clients get what they would have got anyway."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from harness.checkpoints import LENGTH_DEPENDENT, byte_tokenizer, write_adapter, write_model
from harness.processes import find, is_ready
from harness.replies import events, metric, stream
from harness.server import serve, wait_until
from harness.shard_hooks.shard_faults import POISONED_RANK

PROMPT = "Hello"
LONG = {"max_new_tokens": 80, "ignore_eos_token": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("recovery")
    write_model(folder / "model", "llama")
    for seed, name in enumerate(["first", "second"]):
        write_adapter(folder / name, folder / "model", seed=seed)
    return folder


def faulty(folder, cues, *flags):
    return serve(folder / "model", "--default-adapter-source", "local", *flags, env={"FAULTS": cues})


@pytest.fixture(scope="module", params=[1, 2])
def server(request, folder, tmp_path_factory):
    cues = tmp_path_factory.mktemp("cues")
    with faulty(folder, cues, "--num-shard", request.param, "--step-timeout-s", 12) as server:
        server.cues, server.last_rank = cues, request.param - 1
        yield server


def arm(cues, rank, fault):
    (cues / "next").write_text(json.dumps({"fault": fault, "after": 40}))
    return (cues / "next").rename(cues / f"rank {rank}")


def variety(adapter):
    return [
        LONG,
        LONG | {"do_sample": True, "seed": 3, "repetition_penalty": 1.2, "adapter_id": str(adapter)},
        LONG
        | {"do_sample": True, "seed": 4, "response_format": {"type": "regex", "regex": "([a-f]{3}-){18}"}},
    ]


@pytest.mark.parametrize(
    ("fault", "logged"),
    [
        ("SIGKILL", "was killed by signal 9"),
        ("SIGSTOP", "has not answered for 10s"),
        ("stuck", "A step has run for 12s"),
        ("device error", "an illegal memory access"),
        ("no memory", "MemoryError"),
    ],
)
def test_streams_resume_with_exactly_their_tokens(server, folder, tmp_path, fault, logged):
    shutil.copytree(folder / "first", tmp_path, dirs_exist_ok=True)
    expected = [list(stream(server, PROMPT, **each)) for each in variety(tmp_path)]
    restarts = metric(server, "graft_shard_restarts")
    cue = arm(server.cues, server.last_rank, fault)
    streams = [stream(server, PROMPT, **each) for each in variety(tmp_path)]
    wait_until(lambda: not cue.exists(), "the fault")
    shutil.copytree(folder / "second", tmp_path, dirs_exist_ok=True)

    wait_until(lambda: not is_ready(server), "the loss to show")
    assert server.get("/health").status_code == 200
    # One that arrives meanwhile is held, and gets the folder's new weights.
    meanwhile = server.generate(PROMPT, adapter_id=str(tmp_path), **LONG)
    assert [list(each) for each in streams] == expected
    assert meanwhile == server.generate(PROMPT, adapter_id=str(folder / "second"), **LONG)
    assert (metric(server, "graft_shard_restarts"), is_ready(server)) == (restarts + 1, True)
    assert logged in server.log()


def test_spares_take_over_and_are_replaced_and_a_dead_one_does_no_harm(folder, tmp_path):
    def shards_and_spares():
        def all_four():
            found = sorted(find(server, "graft_server"), key=lambda each: (each.create_time(), each.pid))
            return len(found) == 4 and is_ready(server) and (set(found[:2]), set(found[2:]))

        return wait_until(all_four, "two shards and their spares")

    def crash_in_a_stream():
        arm(tmp_path, 1, "SIGKILL")
        assert list(stream(server, PROMPT, **LONG)) == expected

    with faulty(folder, tmp_path, "--num-shard", 2, "--spare-shards", "true") as server:
        expected, (_, spares) = list(stream(server, PROMPT, **LONG)), shards_and_spares()
        crash_in_a_stream()
        shards, next_spares = shards_and_spares()
        assert shards == spares
        (dead := next_spares.pop()).kill()
        wait_until(lambda: not dead.is_running(), "the spare to end")
        crash_in_a_stream()
        assert next_spares < shards_and_spares()[0] and metric(server, "graft_shard_restarts") == 2


def test_a_request_that_crashes_the_shards_is_refused_alone(server, folder):
    bodies = [each | {"max_new_tokens": 400} for each in variety(folder / "first")]
    expected = [list(stream(server, PROMPT, **each)) for each in bodies]
    (server.cues / "poison").write_text(json.dumps(byte_tokenizer().encode("Die")[1:]))
    streams = [stream(server, PROMPT, **each) for each in bodies]
    refused = server.post("/generate", {"inputs": "Die, shard", "parameters": LONG})
    (server.cues / "poison").unlink()
    assert (refused.status_code, "crashed or stalled the model" in refused.text) == (424, True)
    assert [list(each) for each in streams] == expected


def test_an_adapter_that_crashes_the_shards_is_refused_alone(server, folder, tmp_path):
    bodies = [each | {"max_new_tokens": 400} for each in variety(folder / "first")]
    expected = [list(stream(server, PROMPT, **each)) for each in bodies]
    write_adapter(tmp_path, folder / "model", r=POISONED_RANK)
    streams = [stream(server, PROMPT, **each) for each in bodies]
    refused = server.post("/generate", {"inputs": PROMPT, "parameters": {"adapter_id": str(tmp_path)}})
    assert (refused.status_code, "crashed each time that they read it" in refused.text) == (424, True)
    assert [list(each) for each in streams] == expected


def test_a_stuck_reading_does_not_hold_up_the_trial_of_a_suspect(server, folder, tmp_path):
    write_adapter(tmp_path, folder / "model", seed=9)
    (server.cues / "slow disk").touch()
    with ThreadPoolExecutor() as pool:
        try:
            pool.submit(
                server.post, "/generate", {"inputs": PROMPT, "parameters": {"adapter_id": str(tmp_path)}}
            )
            wait_until((server.cues / "reading").exists, "the reading")
            (server.cues / "poison").write_text(json.dumps(byte_tokenizer().encode("Die")[1:]))
            refused = server.post("/generate", {"inputs": "Die, shard", "parameters": LONG})
        finally:
            for cue in ["slow disk", "poison"]:
                (server.cues / cue).unlink(missing_ok=True)
    assert (refused.status_code, "crashed or stalled the model" in refused.text) == (424, True)


def test_a_request_whose_logits_are_not_finite_fails_alone(server, folder, tmp_path):
    expected, restarts = list(stream(server, PROMPT, **LONG)), metric(server, "graft_shard_restarts")
    write_adapter(tmp_path, folder / "model", spread=1e34)
    broken, sound = stream(server, PROMPT, adapter_id=str(tmp_path)), stream(server, PROMPT, **LONG)
    assert "not finite" in next(broken)["error"]
    assert (list(sound), metric(server, "graft_shard_restarts")) == (expected, restarts)


def test_a_dead_store_is_replaced_unnoticed(server, folder):
    expected = server.generate(PROMPT, adapter_id=str(folder / "first"), **LONG)
    (store,) = find(server, "graft_store")
    store.kill()
    assert server.generate(PROMPT, adapter_id=str(folder / "first"), **LONG) == expected


def test_a_dead_router_is_replaced_on_the_same_port(server, folder):
    expected = server.generate(PROMPT, adapter_id=str(folder / "first"), **LONG)
    (router,) = find(server, "graft-router")
    router.kill()
    wait_until(
        lambda: find(server, "graft-router") not in ([], [router]) and is_ready(server), "a new router", 120
    )
    assert server.generate(PROMPT, adapter_id=str(folder / "first"), **LONG) == expected


def test_rope_that_depends_on_the_length_is_the_same_after_a_restart_and_a_preemption(tmp_path):
    """A sequence that is computed again takes its prompt's frequencies, not those of its length by then."""
    write_model(tmp_path / "model", **LENGTH_DEPENDENT["dynamic"])
    # One prompt is within the trained length and one past it. The pool holds only one whole answer.
    prompts, flags = ["a" * 30, "b" * 50], "--max-total-tokens 160 --max-batch-total-tokens 160"
    with faulty(tmp_path, tmp_path, *flags.split(), "--prefix-caching", "false") as server:
        expected = [list(stream(server, each, **LONG)) for each in prompts]
        arm(tmp_path, 0, "SIGKILL")
        streams = [stream(server, each, **LONG) for each in prompts]
        assert [list(each) for each in streams] == expected
        assert metric(server, "graft_shard_restarts") == 1 and metric(server, "graft_preemptions") > 0


@pytest.mark.parametrize("shards", [1, 2])
def test_held_requests_fail_at_the_deadline_and_a_crash_loop_ends(folder, tmp_path, shards):
    with faulty(folder, tmp_path, "--num-shard", shards, "--recovery-timeout-s", 1) as server:
        (tmp_path / "no start").touch()
        arm(tmp_path, 0, "SIGABRT")
        body = {"inputs": PROMPT, "parameters": LONG}
        with ThreadPoolExecutor(2) as pool:
            whole, streamed = pool.map(
                lambda path: server.post(path, body), ["/generate", "/generate_stream"]
            )
        assert (whole.status_code, "Retry once the server is ready" in whole.text) == (500, True)
        assert list(events(streamed))[-1]["error_type"] == "incomplete_generation"
        assert [server.get(path).status_code for path in ("/health", "/ready")] == [503, 503]
        assert server.post("/generate", body).status_code == 500

        assert server.process.wait(120) == 1
        assert (
            "error: Giving up after 5 restarts in a row. The first cause: Shard 0 was killed by signal 6"
            in server.log()
        )
