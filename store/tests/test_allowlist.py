"""Which local folders callers can name, with the store's real process."""

from pathlib import Path

import huggingface_hub
import pytest

from harness.mock_hub import mock_hub
from harness.store import adapter_files, contents, run_store, write


@pytest.fixture(scope="module")
def hub():
    with mock_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def store(hub, tmp_path_factory):
    """Started with no flag. It has a token of its own, which callers must not get the use of."""
    home = tmp_path_factory.mktemp("home")
    (home / "work").mkdir()
    variables = hub.environment(home) | {"HF_TOKEN": "owner"}
    with run_store(home, variables, cwd=home / "work", adapter_roots=[]) as store:
        yield store


def cached(hub, name, cache, **access):
    """The snapshot that huggingface_hub leaves in a cache."""
    files = adapter_files(name.encode())
    hub.publish(name, files | {f"sub/{file}": body + b" " for file, body in files.items()}, **access)
    options = {"cache_dir": cache, "endpoint": hub.environment(cache)["HF_ENDPOINT"]}
    for file in hub.repositories[name].files:
        huggingface_hub.hf_hub_download(name, file, token=access.get("token", False), **options)
    return Path(huggingface_hub.try_to_load_from_cache(name, "adapter_config.json", cache)).parent


def test_the_working_folder_and_the_hub_cache_are_open(store):
    for start in ("work", "hub"):
        folder = write(store.home / start / f"in-{start}/one", adapter_files(start.encode()))
        for adapter_id in (folder, f"in-{start}/one"):
            assert contents(store.fetch("local", adapter_id)) == adapter_files(start.encode())


def test_any_other_folder_is_refused_as_if_it_did_not_exist_but_the_operator_may_name_it(store):
    outside = store.home / "work-outside"
    (store.home / "work/link").symlink_to(outside)
    ids = (outside, "../work-outside", "link", f"/proc/self/root{outside}")
    while_absent = [store.refusal("local", each) for each in ids]
    write(outside, adapter_files(b"outside"))
    adapter = store.fetch("local", outside, by_operator=True)
    assert contents(adapter) == adapter_files(b"outside")
    assert [store.refusal("local", each) for each in ids] == while_absent
    assert store.refusal("local", outside, digest=adapter.digest) == while_absent[0]
    assert all("--adapter-root" in message for message in while_absent)


def test_a_server_that_starts_in_the_top_folder_does_not_open_the_whole_disk(tmp_path):
    folder = write(tmp_path / "elsewhere", adapter_files())
    with run_store(tmp_path, cwd="/", adapter_roots=[]) as store:
        for adapter_id in (folder, folder.relative_to("/")):
            assert "--adapter-root" in store.refusal("local", adapter_id)


def test_roots_take_the_place_of_the_usual_folders_and_bound_the_links_in_them(tmp_path):
    for name in ("first/a", "second/b", "hub/c", "elsewhere"):
        write(tmp_path / name, adapter_files(name.encode()))
    (tmp_path / "first/upload").symlink_to(tmp_path / "elsewhere")
    with run_store(tmp_path, adapter_roots=[tmp_path / "first", tmp_path / "second"]) as store:
        assert contents(store.fetch("local", "a")) == adapter_files(b"first/a")
        assert contents(store.fetch("local", "b")) == adapter_files(b"second/b")
        assert "--adapter-root" in store.refusal("local", tmp_path / "hub/c")
        assert store.fetch("local", tmp_path / "elsewhere", by_operator=True)
        assert "was not found" in store.refusal("local", "upload", by_operator=True)


@pytest.mark.parametrize(("cache", "gated"), [("hub", False), ("hub", True), ("work/.cache/hub", False)])
def test_a_private_snapshot_needs_the_token_that_its_id_needs(store, hub, cache, gated):
    name = f"org/private-{len(cache)}-{gated}"
    snapshot = cached(hub, name, store.home / cache, token="owner", gated=gated)
    alias = store.home / "work" / name.replace("/", "-")
    alias.symlink_to(snapshot)
    for adapter_id, by_id in ((snapshot, name), (alias, name), (snapshot / "sub", f"{name}/sub")):
        adapter = store.fetch("local", adapter_id, "owner")
        assert adapter == store.fetch("hub", by_id, "owner")
        for token in (None, "wrong"):
            assert "not found on the Hub" in store.refusal("local", adapter_id, token, digest=adapter.digest)
    assert store.fetch("local", snapshot, by_operator=True) == store.fetch("hub", name, "owner")


def test_a_public_snapshot_serves_from_its_files(store, hub):
    snapshot = cached(hub, "org/public", store.home / "hub")
    hub.repositories["org/public"].downloads.clear()
    relative = snapshot.relative_to(store.home / "hub")
    assert contents(store.fetch("local", relative)) == adapter_files(b"org/public")
    assert not hub.repositories["org/public"].downloads


def test_a_folder_that_is_only_named_like_a_hub_cache_is_open(store):
    folder = write(store.home / "work/models--v2/pirate", adapter_files())
    assert contents(store.fetch("local", folder)) == adapter_files()


def test_nothing_else_that_was_fetched_with_credentials_is_open(store, hub):
    snapshot = cached(hub, "org/linked", store.home / "hub", token="owner")
    (links := store.home / "work/links").mkdir()
    for name in adapter_files():
        (links / name).symlink_to(snapshot / name)
    assert "is a link" in store.refusal("local", links)
    # As LoRAX keeps an adapter from S3, and as another Graft keeps any.
    for copy in ("models--bucket--prefix/snapshots", f"graft-adapters/v1/adapters/{'a' * 64}"):
        assert "was not found" in store.refusal("local", write(store.home / "hub" / copy, adapter_files()))
    assert snapshot.name not in store.refusal("local", snapshot.parent)
