"""Faults beside the model: in a named adapter, the store, the router, the logs and the private folder."""

import contextlib
import json
import os
import shutil
from pathlib import Path

import pytest
from werkzeug import Request, Response

from harness.checkpoints import write_adapter, write_model
from harness.processes import find, is_ready, remove_private_folder
from harness.replies import metric
from harness.s3_server import serving
from harness.server import serve, wait_until

ADMIN = {"Authorization": "Bearer admin"}
WEIGHTS = "adapter_model.safetensors"
STORE, ROUTER, SHARD = "graft_store", "graft-router", "graft_server"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    files = tmp_path_factory.mktemp("faults")
    write_model(files / "model", "llama")
    for seed, name in enumerate(["first", "second", "preloaded", "listed"]):
        write_adapter(files / name, files / "model", seed=seed)
    names = {"listed": str(files / "listed"), "absent": str(files / "absent")}
    (files / "names.json").write_text(json.dumps(names))
    return files


@pytest.fixture(scope="module")
def server(files):
    flags = ["--adapter-source", "local", "--preloaded-adapter-ids", files / "preloaded"]
    flags += ["--dynamic-adapters", "true", "--adapter-names", files / "names.json", "--admin-key", "admin"]
    # With this, the shards load a folder of links that lies in the private folder.
    with serve(files / "model", *flags, "--weights-cache-override", files / "model") as server:
        yield server


def answer(server, adapter_id=None):
    options = {"max_new_tokens": 3, "ignore_eos_token": True, "details": True}
    return server.generate("Hello", adapter_id=adapter_id and str(adapter_id), **options)


def give_name(server, name, folder):
    reply = server.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, headers=ADMIN)
    return reply.json()["adapter_digest"]


def cut_in_half(folder):
    whole = (folder / WEIGHTS).read_bytes()
    (folder / WEIGHTS).write_bytes(whole[: len(whole) // 2])


def replace(server, word):
    [old] = find(server, word)
    old.kill()
    wait_until(lambda: find(server, word) not in ([], [old]) and is_ready(server), f"a new {word}", 120)


@pytest.mark.parametrize("damage", [cut_in_half, lambda folder: (folder / WEIGHTS).unlink(), shutil.rmtree])
def test_a_name_keeps_its_last_good_version_until_there_is_another(server, files, tmp_path, damage):
    name, folder = tmp_path.name, shutil.copytree(files / "first", tmp_path / "adapter")
    expected = [answer(server, files / each) for each in ("first", "second")]
    digest = give_name(server, name, folder)
    series = ["graft_adapter_fallbacks_total", 'graft_adapter_loads_total{outcome="failed"}']
    fallbacks, failed_loads = (metric(server, each) for each in series)

    damage(folder)
    assert [answer(server, name) for _ in range(3)] == [expected[0]] * 3
    listed = server.get("/adapters", headers=ADMIN).json()["names"][name]
    assert listed["served"] == digest and listed["error"]
    assert metric(server, series[0]) == fallbacks + 3 and metric(server, series[1]) <= failed_loads + 1
    wait_until(lambda: f'last good version name="{name}"' in server.log(), "the warning")

    shutil.copytree(files / "second", folder, dirs_exist_ok=True)
    assert answer(server, name) == expected[1]
    assert server.get("/adapters", headers=ADMIN).json()["names"][name]["error"] is None
    assert server.log().count(f'last good version name="{name}"') == 1


def test_a_name_that_never_loaded_is_not_the_callers_fault(server):
    reply = server.post("/v1/completions", {"model": "absent", "prompt": "Hello"})
    assert (reply.status_code, reply.json()["error"]["type"]) == (424, "server_error")


def test_a_frozen_store_shows_and_is_replaced(server, files):
    expected = [answer(server, each) for each in ("listed", files / "first")]
    [store] = find(server, STORE)
    store.suspend()
    wait_until(lambda: not is_ready(server), "the silence to show")
    assert server.get("/health").status_code == 200
    assert [answer(server, each) for each in ("listed", files / "first")] == expected
    assert "The store has not answered" in server.log()
    wait_until(lambda: is_ready(server), "the new store")


def test_the_store_is_replaced_however_often_it_is_killed(server, files):
    expected = answer(server, files / "first")
    for _ in range(6):
        replace(server, STORE)
        assert answer(server, files / "first") == expected


def test_the_router_is_replaced_however_often_and_keeps_what_it_served(server, files, tmp_path):
    folder = shutil.copytree(files / "second", tmp_path / "adapter")
    give_name(server, "given", folder)
    give_name(server, "taken", folder)
    server.post("/v1/unload_lora_adapter", {"lora_name": "taken"}, headers=ADMIN)
    adapters = ["given", "listed", files / "preloaded"]
    expected, models = [answer(server, each) for each in adapters], server.get("/v1/models").json()["data"]
    for each in (folder, files / "listed", files / "preloaded"):
        cut_in_half(each)
    (files / "names.json").write_text("{")
    for _ in range(6):
        replace(server, ROUTER)
        assert [answer(server, each) for each in adapters] == expected
    assert [each["id"] for each in server.get("/v1/models").json()["data"]] == [each["id"] for each in models]


@pytest.mark.parametrize("word", [SHARD, ROUTER])
def test_a_process_restarts_after_the_private_folder_was_removed(server, files, word):
    expected = answer(server, files / "first")
    [process] = find(server, word)
    folder = remove_private_folder(server)
    process.kill()
    wait_until(lambda: find(server, word) not in ([], [process]) and is_ready(server), "the restart", 120)
    assert answer(server, files / "first") == expected
    assert folder.stat().st_mode & 0o777 == 0o700


def test_a_record_outlasts_a_busy_request_logger_and_the_servers_stop(files):
    statuses, records = [204, 503], []

    @Request.application
    def logger(request):
        records.append(request.json)
        return Response(status=statuses.pop())

    with serving(logger) as url, serve(files / "model", env={"REQUEST_LOGGER_URL": url}) as server:
        answer(server)
    assert [record["input"] for record in records] == ["Hello"] * 2


@contextlib.contextmanager
def full_disk():
    with Path("/dev/full").open("wb") as log:
        yield log


@contextlib.contextmanager
def pipe_without_reader():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as log:
        yield log


@contextlib.contextmanager
def full_pipe():
    reading, writing = os.pipe()
    os.set_blocking(writing, False)
    with contextlib.suppress(BlockingIOError):
        while True:
            os.write(writing, bytes(4096))
    os.set_blocking(writing, True)
    with os.fdopen(reading, "rb"), os.fdopen(writing, "wb") as log:
        yield log


@pytest.mark.parametrize(
    ("broken_log", "flags"), [(full_disk, []), (pipe_without_reader, ["--json-output"]), (full_pipe, [])]
)
def test_a_log_that_cannot_be_written_stops_no_start_restart_or_stop(files, broken_log, flags):
    if broken_log is full_disk and not Path("/dev/full").exists():
        pytest.skip("This system has no /dev/full.")
    flags = [*flags, "--default-adapter-source", "local"]
    with broken_log() as log, serve(files / "model", *flags, stderr=log) as server:
        expected = answer(server, files / "first")
        replace(server, SHARD)
        assert answer(server, files / "first") == expected
        if broken_log is not full_pipe:
            wait_until(lambda: metric(server, "graft_dropped_log_lines_total"), "the lost lines to count")
        server.process.terminate()
        assert server.process.wait(60) == 0
