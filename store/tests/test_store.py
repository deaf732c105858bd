"""The store's real process, against folders and a mock Hub."""

import os
import re
import resource
import shutil
import subprocess
import sys
from pathlib import Path

import grpc
import pytest

from graft_proto.store_pb2 import CacheUse
from graft_store.errors import FilesChangedError
from graft_store.sources.allowlist import PathAllowlist
from graft_store.sources.local import _open_within
from harness.mock_hub import mock_hub
from harness.server import GRAFT, wait_until
from harness.store import adapter_files, contents, run_store, write


@pytest.fixture(scope="module")
def hub():
    with mock_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def store(hub, tmp_path_factory):
    """Remembers no access, and has a token of its own that callers must not get the use of."""
    home = tmp_path_factory.mktemp("home")
    with run_store(home, hub.environment(home) | {"HF_TOKEN": "owner"}) as store:
        yield store


def test_only_an_adapters_files_are_taken_and_the_source_does_not_change_its_digest(store, hub, tmp_path):
    wanted = {
        **adapter_files(),
        "tokenizer.json": b"t",
        "generation_config.json": b"g",
        "additional_chat_templates/tool_use.jinja": b"j",
    }
    files = {
        **wanted,
        "adapter_model.bin": b"b",
        "optimizer.pt": b"o",
        "checkpoint-1/adapter_config.json": b"c",
    }
    repository = hub.publish("org/cluttered", files)
    from_folder = store.fetch("local", write(tmp_path, files))
    assert contents(from_folder) == wanted
    assert store.fetch("hub", "org/cluttered") == from_folder
    assert sorted(repository.downloads) == sorted(wanted)


def test_sentence_transformers_files_come_with_an_adapter(store, hub, tmp_path):
    wanted = adapter_files() | {
        "modules.json": b"m",
        "sentence_bert_config.json": b"s",
        "1_Pooling/config.json": b"p",
        "2_Dense/model.safetensors": b"d",
    }
    files = wanted | {"2_Dense/optimizer.pt": b"o", "checkpoint-1/config.json": b"c"}
    hub.publish("org/sentences", files)
    assert contents(store.fetch("local", write(tmp_path, files))) == wanted
    assert contents(store.fetch("hub", "org/sentences")) == wanted


@pytest.mark.parametrize("lora", [{}, adapter_files()], ids=["alone", "with LoRA"])
def test_medusa_heads_come_with_their_config(store, hub, tmp_path, lora):
    wanted = lora | {"config.json": b"c", "medusa_lm_head.safetensors": b"m"}
    files = wanted | {"medusa_lm_head.pt": b"p", "model.safetensors": b"w"}
    hub.publish(f"org/medusa{len(lora)}", files)
    assert contents(store.fetch("local", write(tmp_path, files))) == wanted
    assert contents(store.fetch("hub", f"org/medusa{len(lora)}")) == wanted


def test_one_file_of_weights_is_taken_by_preference(store, tmp_path):
    preferred = [
        "adapter_model.bin",
        "adapters.safetensors",
        "adapter_model.pt",
        "adapter_10.pt",
        "adapter_9.pt",
    ]
    write(tmp_path, dict.fromkeys(["adapter_config.json", *preferred], b""))
    for name in preferred:
        assert contents(store.fetch("local", tmp_path)).keys() == {"adapter_config.json", name}
        (tmp_path / name).unlink()


def test_new_weights_are_served_at_once_and_the_old_copy_stays(store, tmp_path):
    old = store.fetch("local", write(tmp_path, adapter_files(b"old")))
    weights = tmp_path / "adapter_model.safetensors"
    before = weights.stat()
    weights.write_bytes(b"new")
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert contents(store.fetch("local", tmp_path)) == adapter_files(b"new")
    assert contents(old) == adapter_files(b"old")


def test_a_relative_path_is_found_in_the_hub_cache(store):
    write(store.home / "hub/team/one", adapter_files(b"relative"))
    assert contents(store.fetch("local", "team/one")) == adapter_files(b"relative")


def test_a_cache_that_is_cleared_fills_again(store, tmp_path):
    store.fetch("local", write(tmp_path, adapter_files()))
    shutil.rmtree(store.home / "adapters")
    assert contents(store.fetch("local", tmp_path)) == adapter_files()


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"README.md": b""}, "has no adapter_config.json"),
        ({"adapter_config.json": b"{}"}, "has no weights"),
        ({"config.json": b'{"medusa_num_heads": 3}'}, "Medusa"),
        ({"config.json": b"{}"}, "--model-id"),
    ],
)
def test_what_is_no_adapter_is_explained(store, hub, tmp_path, files, message):
    hub.publish("org/other", files)
    assert message in store.refusal("local", write(tmp_path, files))
    assert message in store.refusal("hub", "org/other")


@pytest.mark.parametrize(
    ("source", "adapter_id", "message"),
    [
        ("hub", "/adapters/one", "set adapter_source to local"),
        ("hub", "org/missing", "'org/missing' was not found on the Hub"),
        ("local", "/no/such/folder", "'/no/such/folder' was not found"),
        ("local", "x" * 1000, "was not found"),
        ("local", "x" * 2000, "1024 bytes"),
        ("local", "a\0b", "printable"),
        ("hub", "org/name/../other", "not a Hub id"),
        ("hub", "org/name@", "not a Hub id"),
        ("ftp", "bucket/one", "'ftp' is not served"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_bad_locations_are_explained(store, source, adapter_id, message):
    assert message in store.refusal(source, adapter_id)


@pytest.mark.parametrize("gated", [False, True])
def test_a_cached_private_adapter_is_refused_to_others_as_if_it_did_not_exist(store, hub, gated):
    hub.repositories.pop("org/private", None)
    as_missing = store.refusal("hub", "org/private")
    hub.publish("org/private", adapter_files(b"private"), token="owner", gated=gated)
    adapter = store.fetch("hub", "org/private", "owner")
    for token in (None, "wrong", "not\na header"):
        assert store.refusal("hub", "org/private", token) == as_missing
    assert "was not found" in store.refusal("local", adapter.folder)
    assert not list(store.home.glob("hub/models--*"))


def test_a_placeholder_key_does_not_hide_a_public_adapter(store, hub):
    hub.publish("org/public", adapter_files(b"public"))
    assert contents(store.fetch("hub", "org/public", "EMPTY")) == adapter_files(b"public")


def test_a_new_commit_is_served_and_an_old_one_is_not_downloaded_again(store, hub):
    for weights, downloads in ((b"first", 2), (b"second", 2), (b"first", 0)):
        repository = hub.publish("org/moving", adapter_files(weights))
        assert contents(store.fetch("hub", "org/moving")) == adapter_files(weights)
        assert len(repository.downloads) == downloads


def test_a_slow_download_is_shared_and_blocks_nobody_else(store, hub, tmp_path):
    slow = hub.publish("org/slow", adapter_files(b"slow"))
    slow.may_download.clear()
    leaver = store.begin("hub", "org/slow")
    wait_until(slow.download_began.is_set, "the download")
    waiters = [store.begin("hub", "org/slow") for _ in range(100)]
    leaver.cancel()
    hub.publish("org/quick", adapter_files(b"quick"))
    assert store.fetch("hub", "org/quick") == store.fetch("local", write(tmp_path, adapter_files(b"quick")))
    assert not any(waiter.done() for waiter in waiters)
    slow.may_download.set()
    assert len({waiter.result().digest for waiter in waiters}) == 1
    assert slow.downloads.count("adapter_model.safetensors") == 1


def test_a_hub_that_is_down_is_not_taken_for_a_missing_adapter(store, hub, monkeypatch):
    monkeypatch.setattr(hub, "is_down", True)
    assert "status 503" in store.outage("hub", "org/any")


def test_a_trainers_folder_lists_its_checkpoints_as_ids_that_work(store, hub, tmp_path):
    files = {
        f"run/checkpoint-{step}/{name}": body
        for step in (1000, 500)
        for name, body in adapter_files(b"%d" % step).items()
    }
    hub.publish("org/trained", {"README.md": b""})
    hub.publish("org/trained", files, "refs/pr/1")
    for source, adapter_id in (
        ("hub", "org/trained/run@refs/pr/1"),
        ("local", write(tmp_path, files) / "run"),
    ):
        _, *offered = re.findall("'(.+?)'", store.refusal(source, adapter_id))
        served = [contents(store.fetch(source, each)) for each in offered]
        assert served == [adapter_files(b"500"), adapter_files(b"1000")]
    for absent in ("org/trained/run/checkpoint-500", "org/trained@v9"):
        assert f"{absent!r} was not found" in store.refusal("hub", absent)


def test_passing_faults_are_retried_and_a_cut_file_is_never_kept(store, hub):
    repository = hub.publish("org/flaky", adapter_files(b"flaky"))
    hub.failures, repository.cut_downloads = 2, 3
    assert "arrived incomplete" in store.outage("hub", "org/flaky")
    repository.cut_downloads = 2
    assert contents(store.fetch("hub", "org/flaky")) == adapter_files(b"flaky")


def test_allowed_callers_outlast_an_outage_unless_they_have_been_denied(store, hub, monkeypatch):
    repository = hub.publish("org/graced", adapter_files(b"graced"), token="leaver")
    adapter = store.fetch("hub", "org/graced", "leaver")
    repository.token = "stayer"
    store.fetch("hub", "org/graced", "stayer")
    assert "was not found" in store.refusal("hub", "org/graced", "leaver")
    monkeypatch.setattr(hub, "is_down", True)
    assert store.fetch("hub", "org/graced", "stayer") == adapter
    for token in ("leaver", None):
        assert "status 503" in store.outage("hub", "org/graced", token, digest=adapter.digest)


def test_a_version_that_does_not_download_is_covered_for_the_grace_period_only(hub, tmp_path):
    hub.publish("org/halting", adapter_files(b"old"))
    with run_store(tmp_path, hub.environment(tmp_path), grace_seconds=8, timeout_seconds=2) as store:
        old = store.fetch("hub", "org/halting")
        stuck = hub.publish("org/halting", adapter_files(b"new"))
        stuck.may_download.clear()
        try:
            assert store.fetch("hub", "org/halting") == old
            with pytest.raises(grpc.RpcError, match="adapter-timeout-s"):
                wait_until(lambda: store.fetch("hub", "org/halting") != old, "the grace to end")
        finally:
            stuck.may_download.set()


def test_a_refusal_lists_checkpoints_and_no_other_adapters(store, tmp_path):
    write(tmp_path / "secret-tenant", adapter_files())
    assert "secret" not in store.refusal("local", tmp_path)


def test_a_silent_hub_does_not_hold_up_an_allowed_caller(store, hub):
    repository = hub.publish("org/silent", adapter_files(b"silent"), token="owner")
    adapter = store.fetch("hub", "org/silent", "owner")
    hub.may_answer.clear()
    try:
        assert store.fetch("hub", "org/silent", "owner") == adapter
        repository.token = "another"
    finally:
        hub.may_answer.set()
    assert "was not found" in store.refusal("hub", "org/silent", "owner")


def test_grace_size_and_time_have_their_bounds(hub, tmp_path, monkeypatch):
    hub.publish("org/small", adapter_files())
    large = hub.publish("org/large", adapter_files(bytes(2048)))
    stuck = hub.publish("org/stuck", adapter_files(b"stuck"))
    stuck.may_download.clear()
    bounds = {"grace_seconds": 0, "max_adapter_bytes": 1024, "timeout_seconds": 3}
    with run_store(tmp_path, hub.environment(tmp_path), **bounds) as store:
        assert "larger than the 1 KiB" in store.refusal("hub", "org/large")
        assert "larger than the 1 KiB" in store.refusal("local", write(tmp_path / "large", large.files))
        assert not large.downloads
        assert "--adapter-timeout-s" in store.outage("hub", "org/stuck")
        stuck.may_download.set()
        store.fetch("hub", "org/small")
        monkeypatch.setattr(hub, "is_down", True)
        assert "status 503" in store.outage("hub", "org/small")


def test_a_digest_pins_only_a_version_of_the_same_id_even_after_a_restart(hub, tmp_path):
    folder = tmp_path / "folder"
    places = [("hub", "org/pinned", "owner"), ("local", folder, None)]
    with run_store(tmp_path, hub.environment(tmp_path)) as store:
        versions = []
        for weights in (b"old", b"new"):
            hub.publish("org/pinned", write(folder, adapter_files(weights)), token="owner")
            versions += {store.fetch(*place).digest for place in places}
    hub.publish("org/unrelated", adapter_files())
    old = versions[0]
    with run_store(tmp_path, hub.environment(tmp_path)) as store:
        for place in places:
            assert contents(store.fetch(*place, digest=old)) == adapter_files(b"old")
            for unknown in ("0" * 64, "../adapters"):
                assert f"current version is {versions[1]}" in store.refusal(*place, digest=unknown)
        assert "has no version" in store.refusal("hub", "org/unrelated", digest=old)
        assert store.refusal("hub", "org/pinned", digest=old) == store.refusal("hub", "org/pinned")
        shutil.rmtree(tmp_path / "adapters/v1/adapters" / old)
        assert "evicted" in store.refusal("local", folder, digest=old)


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux limits another process's files.")
def test_a_full_disk_or_a_kill_leaves_a_cache_that_works(hub, tmp_path):
    files = adapter_files(os.urandom(2**20))
    repository = hub.publish("org/interrupted", files)
    with run_store(tmp_path, hub.environment(tmp_path)) as store:
        _, ceiling = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.prlimit(store.process.pid, resource.RLIMIT_FSIZE, (2**19, ceiling))
        assert "File too large" in store.begin("hub", "org/interrupted").details()
        assert store.usage().adapters == 0
        resource.prlimit(store.process.pid, resource.RLIMIT_FSIZE, (ceiling, ceiling))

        repository.may_download.clear()
        download = store.begin("hub", "org/interrupted")
        wait_until(lambda: any((tmp_path / "adapters/v1/staging").iterdir()), "the download to start")
        store.process.kill()
        download.cancel()
    repository.may_download.set()
    with run_store(tmp_path, hub.environment(tmp_path)) as store:
        assert contents(store.fetch("hub", "org/interrupted")) == files


def test_files_that_a_power_cut_left_empty_are_fetched_again(hub, tmp_path):
    hub.publish("org/durable", write(tmp_path / "folder", adapter_files(b"durable")))
    for place in (("hub", "org/durable"), ("hub", "org/durable"), ("local", tmp_path / "folder")):
        with run_store(tmp_path, hub.environment(tmp_path)) as store:
            adapter = store.fetch(*place)
        assert contents(adapter) == adapter_files(b"durable")
        weights = Path(adapter.folder, "adapter_model.safetensors")
        weights.chmod(0o644)
        weights.write_bytes(bytes(len(b"durable")))


def test_the_root_confines_folders_and_links_and_hides_what_exists_outside(tmp_path):
    root, outside = tmp_path / "root", tmp_path / "root-outside"
    write(root / "inside", adapter_files(b"inside"))
    write(root / "half", {"adapter_config.json": b"{}"})
    (root / "alias").symlink_to("inside")
    (root / "escape").symlink_to(outside)
    (root / "half/adapter_model.safetensors").symlink_to(outside / "adapter_model.safetensors")
    with run_store(tmp_path, adapter_roots=[root]) as store:
        for allowed in (root / "inside", "inside", "alias"):
            assert contents(store.fetch("local", allowed)) == adapter_files(b"inside")
        barred = (outside, root / "escape", "../root-outside", "half", root)
        while_absent = [store.refusal("local", each) for each in barred]
        write(outside, adapter_files(b"outside"))
        assert [store.refusal("local", each) for each in barred] == while_absent


def test_a_folder_that_is_swapped_for_a_link_after_its_check_leads_nowhere(tmp_path):
    write(tmp_path / "outside", adapter_files(b"outside"))
    (tmp_path / "root").mkdir()
    (tmp_path / "root/swapped").symlink_to(tmp_path / "outside")
    with pytest.raises(FilesChangedError):
        allowlist = PathAllowlist((tmp_path / "root",), tmp_path / "cache", opens_caches=False)
        _open_within(allowlist, tmp_path / "root/swapped/adapter_config.json", "swapped")


def test_a_link_does_not_lead_into_the_cache(store, hub, tmp_path):
    hub.publish("org/linked", adapter_files(b"linked"), token="owner")
    copy = Path(store.fetch("hub", "org/linked", "owner").folder)
    for file in copy.iterdir():
        (tmp_path / file.name).symlink_to(file)
    assert "is a link" in store.refusal("local", tmp_path)


def test_servers_that_share_a_cache_evict_down_to_its_size_but_not_what_either_holds(tmp_path):
    bounds = {"disk_bytes": 2500, "lease_seconds": 3}
    with run_store(tmp_path, **bounds) as holder, run_store(tmp_path, **bounds) as other:
        folders = [write(tmp_path / str(number), adapter_files(bytes([number]) * 998)) for number in range(4)]
        held = holder.fetch("local", folders[0])
        holder.hold(held)
        for folder in folders[1:]:
            other.fetch("local", folder)
        wait_until(lambda: len(list(Path(held.folder).parent.iterdir())) == 2, "the evictions")
        wait_until(lambda: holder.usage() == CacheUse(adapters=2, bytes=2000, max_bytes=2500), "the count")
        assert contents(held) == adapter_files(bytes(998))
        assert contents(other.fetch("local", folders[1])) == adapter_files(b"\1" * 998)


def test_access_is_remembered_for_each_token_apart(hub, tmp_path):
    repository = hub.publish("org/remembered", adapter_files(), token="owner")
    with run_store(tmp_path, hub.environment(tmp_path), recheck_seconds=3600) as store:
        assert store.fetch("hub", "org/remembered", "owner") == store.fetch("hub", "org/remembered", "owner")
        assert repository.listings == 1
        assert "was not found" in store.refusal("hub", "org/remembered")


def test_the_servers_token_is_shared_when_the_operator_says_so(hub, tmp_path):
    hub.publish("org/shared", adapter_files(), token="owner")
    tokens = {"HF_TOKEN": "other", "HF_API_TOKEN": "owner", "LORAX_USE_GLOBAL_HF_TOKEN": "1"}
    with run_store(tmp_path, hub.environment(tmp_path) | tokens) as store:
        assert contents(store.fetch("hub", "org/shared")) == adapter_files()


def test_an_offline_store_serves_what_was_downloaded_ahead(hub, tmp_path):
    hub.publish("org/base", {"config.json": b"{}", "model.safetensors": b"w"})
    hub.publish("org/ahead", adapter_files())
    hub.publish("org/ahead", {f"sub/{name}": body for name, body in adapter_files(b"v1").items()}, "v1")
    command = [GRAFT, "--download-only", "--model-id", "org/base", "--preloaded-adapter-ids", "org/ahead"]
    command += ["--adapter-id", "org/ahead/sub@v1", "--preloaded-adapter-ids", "org/heads"]
    heads = hub.publish("org/heads", {"config.json": b"c", "medusa_lm_head.safetensors": b"m"}).files
    subprocess.run(command, env={**os.environ, **hub.environment(tmp_path)}, check=True)
    with run_store(tmp_path, hub.environment(tmp_path) | {"HF_HUB_OFFLINE": "1"}) as store:
        assert contents(store.fetch("hub", "org/ahead")) == adapter_files()
        assert contents(store.fetch("hub", "org/ahead/sub@v1")) == adapter_files(b"v1")
        assert contents(store.fetch("hub", "org/heads")) == heads
        assert "HF_HUB_OFFLINE" in store.refusal("hub", "org/behind")
