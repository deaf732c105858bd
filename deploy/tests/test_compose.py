"""deploy/compose.yaml with the real images. `make test-docker` builds them first."""

import contextlib
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests
import yaml
from deploy.compose_project import DEPLOY, REPLICAS, ComposeProject, compose_up

from harness.checkpoints import write_adapter, write_model
from harness.containers import leave_as_lorax
from harness.replies import events
from harness.server import REQUEST_SECONDS

MODEL = "graft-tests/tiny"
ADAPTERS = [f"adapters/{number}" for number in range(6)]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    data, model = tmp_path_factory.mktemp("data"), write_model(tmp_path_factory.mktemp("model"), "llama")
    leave_as_lorax(data, MODEL, "0" * 40, model.iterdir())
    for seed, adapter in enumerate(ADAPTERS):
        write_adapter(data / adapter, model, seed=seed)
    return data


@pytest.fixture(scope="module")
def project(data):
    settings = {"HF_HUB_OFFLINE": 1, "OMP_NUM_THREADS": 1, "DEFAULT_ADAPTER_SOURCE": "local"}
    with compose_up(MODEL, data, settings) as project:
        yield project


def generate(url, adapter, tokens=1):
    """The replica that answered, and the ids that it streamed."""
    parameters = {"adapter_id": adapter, "max_new_tokens": tokens, "ignore_eos_token": True}
    body = {"inputs": "Once", "parameters": parameters}
    response = requests.post(f"{url}/generate_stream", json=body, stream=True, timeout=REQUEST_SECONDS)
    return response.headers.get("x-replica"), [each["token"]["id"] for each in events(response)]


def one_adapter_of_each(url):
    adapters = {generate(url, adapter)[0]: adapter for adapter in ADAPTERS}
    assert set(adapters) == set(REPLICAS)
    return adapters


@contextlib.contextmanager
def streaming(url, adapters):
    """Two clients for each adapter stream without a pause. Gives the replicas that each adapter has used."""
    enough, used = threading.Event(), {adapter: set() for adapter in adapters}
    expected = {adapter: generate(url, adapter, 2000)[1] for adapter in adapters}

    def keep_streaming(adapter):
        while not enough.is_set():
            replica, tokens = generate(url, adapter, 2000)
            assert tokens == expected[adapter]
            used[adapter].add(replica)

    with ThreadPoolExecutor(2 * len(adapters)) as pool:
        clients = [pool.submit(keep_streaming, adapter) for adapter in 2 * adapters]
        try:
            yield used
        finally:
            enough.set()
    for client in clients:
        client.result()


def test_each_adapter_is_loaded_on_one_replica_from_one_cache(project, data):
    url = project.url()
    for adapter in ADAPTERS:
        home, _ = generate(url, adapter)
        chat = {"messages": [{"role": "user", "content": "Hi"}], "model": adapter, "max_tokens": 1}
        response = requests.post(f"{url}/v1/chat/completions", json=chat, timeout=REQUEST_SECONDS)
        assert (response.status_code, response.headers["x-replica"]) == (200, home)
    assert project.total("graft_adapter_loads_total") == len(ADAPTERS)
    assert len(list(data.glob("graft-adapters/v1/adapters/*"))) == len(ADAPTERS)


def test_both_restart_in_turn_and_no_stream_loses_a_token(project):
    url, before = project.url(), set(project.run("ps", "--quiet", *REPLICAS).split())
    homes = one_adapter_of_each(url)
    with streaming(url, list(homes.values())) as used:
        subprocess.run([DEPLOY / "restart-in-turn.sh"], env=project.environment, check=True)
    assert not before & set(project.run("ps", "--quiet", *REPLICAS).split())
    assert list(used.values()) == [set(REPLICAS)] * 2
    assert one_adapter_of_each(url) == homes


def test_the_other_replica_answers_for_one_that_is_killed(project):
    url = project.url()
    adapter = one_adapter_of_each(url)["replica-1"]
    _, tokens = generate(url, adapter, 20)
    project.run("kill", "replica-1")
    assert generate(url, adapter, 20) == ("replica-2", tokens)

    project.wait_for_replicas(1)
    impatient = project.environment | {"WAIT_SECONDS": "0"}
    restart = subprocess.run([DEPLOY / "restart-in-turn.sh"], env=impatient, capture_output=True, text=True)
    assert restart.returncode == 1 and "no other is stopped" in restart.stderr

    project.run("start", "replica-1")
    project.wait_for_replicas()
    assert generate(url, adapter, 20) == ("replica-1", tokens)


def test_a_key_reaches_the_replicas_from_the_shell_or_from_their_file(tmp_path):
    file = tmp_path / "replica.env"
    file.write_text("API_KEY=from-file")
    project = ComposeProject({"MODEL_ID": MODEL, "REPLICA_ENV": str(file), "ADMIN_KEY": "from-shell"})
    environment = yaml.safe_load(project.run("config"))["services"]["replica-1"]["environment"]
    assert (environment["API_KEY"], environment["ADMIN_KEY"]) == ("from-file", "from-shell")


@pytest.mark.parametrize(
    ("variable", "value"),
    [("API_KEY", "secret"), ("COMPOSE_FILE", f"{DEPLOY}/compose.yaml:{DEPLOY}/compose.gpu.yaml")],
)
def test_a_restart_from_a_shell_without_a_variable_takes_no_key_or_gpu_away(tmp_path, variable, value):
    forgetful = ComposeProject({"MODEL_ID": MODEL, "GRAFT_DATA": str(tmp_path)}).environment
    project = ComposeProject(forgetful | {variable: value})
    project.run("create", *REPLICAS)
    try:
        forgotten, remembered = (
            subprocess.run([DEPLOY / "restart-in-turn.sh"], env=each, capture_output=True, text=True)
            for each in (forgetful, project.environment)
        )
    finally:
        project.run("down")
    assert forgotten.returncode == 1 and f"Set {variable}" in forgotten.stderr
    assert "would have none" not in remembered.stderr


def test_the_file_for_gpus_gives_each_replica_its_own():
    project = ComposeProject({"MODEL_ID": MODEL})
    files = ["--file", str(DEPLOY / "compose.yaml"), "--file", str(DEPLOY / "compose.gpu.yaml")]
    services = yaml.safe_load(project.run(*files, "config"))["services"]
    devices = [services[each]["deploy"]["resources"]["reservations"]["devices"] for each in REPLICAS]
    assert [each["device_ids"] for (each,) in devices] == [["0"], ["1"]]
