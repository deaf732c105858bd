"""The store's real process, against an S3 server and a mock Predibase gateway."""

import re

import pytest

from harness.s3_server import mock_gateway, s3_server
from harness.store import adapter_files, contents, run_store

BUCKETS = ["bucket", "first", "second", "s3://moved/", "guarded", "models/team"]


@pytest.fixture(scope="module")
def s3():
    with s3_server() as s3:
        yield s3


@pytest.fixture(scope="module")
def gateway():
    with mock_gateway() as gateway:
        yield gateway


@pytest.fixture(scope="module")
def store(s3, tmp_path_factory):
    with run_store(tmp_path_factory.mktemp("home"), s3.environment(), adapter_buckets=BUCKETS) as store:
        yield store


@pytest.fixture(scope="module")
def predibase_store(s3, gateway, tmp_path_factory):
    variables = {
        "PREDIBASE_GATEWAY_ENDPOINT": gateway.url,
        "PREDIBASE_API_TOKEN": "servers",
        "PREDIBASE_MODEL_BUCKET": "models",
        "PREDIBASE_MODEL_FOLDER": "team",
    }
    with run_store(tmp_path_factory.mktemp("home"), s3.environment() | variables) as store:
        yield store


def test_every_form_of_id_finds_the_adapter_and_not_its_neighbour(s3, store, predibase_store):
    files = adapter_files() | {"additional_chat_templates/tool_use.jinja": b"j"}
    s3.upload("models/team/a b+é", files | {"optimizer.pt": b"o"})
    s3.upload("models/team/a b+é2", adapter_files(b"neighbour") | {"tokenizer.json": b"t"})
    for adapter_id in ("s3://models/team/a b+é", "s3://models/team/a b+é/", "models/team/a b+é"):
        assert contents(store.fetch("s3", adapter_id)) == files
    for adapter_id in ("a b+é", "s3://models/team/a b+é"):
        assert contents(predibase_store.fetch("s3", adapter_id)) == files
    assert "not an S3 id" in predibase_store.refusal("s3", "../other")


def test_sentence_transformers_files_come_with_an_adapter(s3, store):
    files = adapter_files() | {"modules.json": b"m", "1_Pooling/config.json": b"p"}
    s3.upload("models/team/sentences", files | {"checkpoint-1/config.json": b"c"})
    assert contents(store.fetch("s3", "s3://models/team/sentences")) == files


def test_callers_reach_only_the_buckets_and_prefixes_that_the_operator_named(
    s3, store, predibase_store, monkeypatch
):
    closed = ["payroll/one", "bucket-two/one", "models/teammates/one", "models/other"]
    for path in closed:
        s3.upload(path, adapter_files(b"closed"))
    asked = []
    monkeypatch.setattr(s3, "intercept", asked.append)
    for path in closed:
        assert "--adapter-bucket" in store.refusal("s3", path)
        assert "--adapter-bucket" in predibase_store.refusal("s3", f"s3://{path}")
    assert not asked
    assert contents(store.fetch("s3", "payroll/one", by_operator=True)) == adapter_files(b"closed")
    assert "--adapter-bucket" in store.refusal("s3", "payroll/one")


def test_with_no_flag_only_the_buckets_of_start_up_adapters_are_open(s3, tmp_path):
    for path in ("started/other", "unnamed/one"):
        s3.upload(path, adapter_files())
    with run_store(tmp_path, s3.environment(), startup_s3_ids=["s3://started/one"]) as store:
        assert contents(store.fetch("s3", "started/other")) == adapter_files()
        assert "--adapter-bucket" in store.refusal("s3", "s3://unnamed/one")


def test_a_prefix_is_another_adapter_in_another_bucket(s3, store):
    for bucket in ("first", "second"):
        s3.upload(f"{bucket}/same", adapter_files(bucket.encode()))
    first = store.fetch("s3", "first/same")
    assert contents(store.fetch("s3", "second/same")) == adapter_files(b"second")
    assert "has no version" in store.refusal("s3", "second/same", digest=first.digest)


def test_an_id_is_another_adapter_at_another_endpoint(s3, tmp_path):
    s3.upload("moved/one", adapter_files(b"old"))
    with run_store(tmp_path, s3.environment(), adapter_buckets=BUCKETS) as store:
        old = store.fetch("s3", "moved/one")
    s3.upload("moved/one", adapter_files(b"new"))
    with s3_server() as other, run_store(tmp_path, other.environment(), adapter_buckets=BUCKETS) as store:
        other.upload("moved/one", adapter_files(b"new"))
        assert "has no version" in store.refusal("s3", "moved/one", digest=old.digest)


def test_new_objects_are_served_and_unchanged_ones_are_not_downloaded(s3, store, monkeypatch):
    for weights in (b"one", b"two"):
        s3.upload("bucket/moving", adapter_files(weights))
        assert contents(store.fetch("s3", "bucket/moving")) == adapter_files(weights)
    paths = []
    monkeypatch.setattr(s3, "intercept", lambda request: paths.append(request.path))
    store.fetch("s3", "bucket/moving")
    assert set(paths) == {"/bucket"}


@pytest.mark.parametrize("changed", [["adapter_config.json"], list(adapter_files())])
def test_objects_that_change_during_a_download_are_never_mixed(s3, store, monkeypatch, changed):
    path = f"bucket/racing-{len(changed)}"
    s3.upload(path, adapter_files())
    uploads = [dict.fromkeys(changed, b"new")]

    def upload_between_files(request):
        if request.method == "GET" and request.path.endswith(".safetensors") and uploads:
            s3.upload(path, uploads.pop())

    monkeypatch.setattr(s3, "intercept", upload_between_files)
    assert contents(store.fetch("s3", path)) == adapter_files() | dict.fromkeys(changed, b"new")


def test_an_outage_is_outlasted_and_a_denial_looks_like_a_missing_adapter(s3, store, monkeypatch):
    as_missing = store.refusal("s3", "guarded/one")
    s3.upload("guarded/one", adapter_files())
    adapter = store.fetch("s3", "guarded/one")
    monkeypatch.setattr(s3, "intercept", lambda request: 503)
    assert store.fetch("s3", "guarded/one") == adapter
    monkeypatch.setattr(s3, "intercept", lambda request: 403)
    assert store.refusal("s3", "guarded/one") == as_missing
    monkeypatch.setattr(s3, "intercept", lambda request: 503)
    assert "status 503" in store.outage("s3", "guarded/one")


def test_a_trainers_prefix_lists_its_checkpoints_as_ids_that_work(s3, store):
    for step in (1000, 500):
        s3.upload(f"bucket/run/checkpoint-{step}", adapter_files(b"%d" % step))
    _, *offered = re.findall("'(.+?)'", store.refusal("s3", "s3://bucket/run/"))
    served = [contents(store.fetch("s3", each)) for each in offered]
    assert served == [adapter_files(b"500"), adapter_files(b"1000")]


def test_a_server_without_credentials_says_so(s3, tmp_path):
    with run_store(
        tmp_path,
        s3.environment() | {"AWS_ACCESS_KEY_ID": "", "AWS_SECRET_ACCESS_KEY": ""},
        adapter_buckets=BUCKETS,
    ) as store:
        assert "no AWS credentials" in store.outage("s3", "bucket/one")


def test_the_gateway_is_asked_for_each_caller(s3, gateway, predibase_store):
    as_missing = predibase_store.refusal("pbase", "private/1", "owner")
    s3.upload("models/team/private", adapter_files(b"private"))
    route = "/v2/repos/private/version/1"
    gateway.replies["owner", route] = {"status": "completed", "adapterPath": "private"}
    gateway.replies["stranger", route] = 403
    adapter = predibase_store.fetch("pbase", "private/1", "owner")
    assert contents(adapter) == adapter_files(b"private")
    for token in (None, "stranger", "not\na header"):
        assert predibase_store.refusal("pbase", "private/1", token) == as_missing
    gateway.replies["owner", route] = 502
    assert predibase_store.fetch("pbase", "private/1", "owner") == adapter


@pytest.mark.parametrize(("adapter_id", "route"), [("a?b", "a?b"), ("old/3", "old?version=3")])
def test_the_older_route_and_the_servers_token_are_the_fallbacks(
    s3, gateway, predibase_store, adapter_id, route
):
    s3.upload("models/team/uuid/run/artifacts/model/model_weights", adapter_files(b"older"))
    gateway.replies["servers", f"/v1/models/version/name/{route}"] = {"uuid": "uuid", "bestRunID": "run"}
    assert contents(predibase_store.fetch("pbase", adapter_id)) == adapter_files(b"older")


@pytest.mark.parametrize(
    ("reply", "message"), [({"status": "queued"}, "is queued"), (429, "status 429"), ([], "no adapter")]
)
def test_the_gateways_failures_are_explained(gateway, predibase_store, reply, message):
    gateway.replies["servers", "/v2/repos/failing/version/1"] = reply
    assert message in predibase_store.begin("pbase", "failing/1").details()
