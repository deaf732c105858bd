"""deploy/haproxy.cfg in the real HAProxy, before replicas that only note what reaches them."""

import contextlib
import json
import socket
import subprocess
import threading
from collections import Counter
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import requests

from harness.programs import require_program
from harness.server import wait_until

CONFIG = Path(__file__).parents[2] / "deploy" / "haproxy.cfg"
SPILL_AFTER = 4
ADAPTERS = [f"org/adapter-{number}" for number in range(40)]
BOTH = {"replica-1", "replica-2"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.answer(200 if self.server.is_ready or self.path != "/ready" else 503)

    def do_POST(self):
        self.server.bodies.append(self.rfile.read(int(self.headers["content-length"])))
        if self.path == "/hold":
            self.server.held.add(self)
            with contextlib.suppress(ConnectionError):
                self.rfile.read()
            self.server.held.remove(self)
        elif not self.server.hangs_up:
            self.answer(200)

    def answer(self, status):
        with contextlib.suppress(ConnectionError):
            self.send_response_only(status)
            self.send_header("content-length", "0")
            self.end_headers()


class Replica(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.is_ready, self.hangs_up, self.bodies, self.held = True, False, [], set()
        threading.Thread(target=self.serve_forever, args=(0.01,)).start()

    def stop(self):
        self.shutdown()
        self.server_close()


class Proxy:
    def __init__(self, address, replicas):
        self.address, self.url, self.replicas = address, f"http://{address}", replicas

    def replica_for(self, body):
        response = requests.post(self.url, json=body, timeout=60)
        assert response.status_code == 200
        return response.headers["x-replica"]

    def homes(self):
        return [self.replica_for(native(adapter)) for adapter in ADAPTERS]

    def wait_for_ready(self, count):
        url = f"{self.url}/ready-replicas"
        wait_until(lambda: int(requests.get(url, timeout=60).text) == count, f"{count} ready replicas")

    @contextlib.contextmanager
    def holding(self, body, count):
        """Keeps this many requests open, and gives the number on each replica."""

        def spread():
            return Counter({name: len(replica.held) for name, replica in self.replicas.items()})

        with contextlib.ExitStack() as stack:
            for number in range(1, count + 1):
                connection = stack.enter_context(contextlib.closing(HTTPConnection(self.address)))
                connection.request("POST", "/hold", json.dumps(body))
                wait_until(lambda number=number: spread().total() == number, "the request")
            yield spread()
        wait_until(lambda: not spread().total(), "the proxy to pass on that the clients have left")


def native(adapter, prompt="Hi"):
    return {"inputs": prompt, "parameters": {"adapter_id": adapter, "merged_adapters": None}}


@pytest.fixture
def proxy():
    haproxy = require_program("haproxy")
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        replicas = {"replica-1": Replica(), "replica-2": Replica()}
        settings = {
            "LISTEN": f"fd@{listener.fileno()}",
            "MODEL_ID": "org/base",
            "SPILL_AFTER": str(SPILL_AFTER),
        }
        for number, replica in enumerate(replicas.values(), start=1):
            stack.callback(replica.stop)
            settings[f"REPLICA_{number}"] = f"127.0.0.1:{replica.server_port}"
        process = subprocess.Popen([haproxy, "-db", "-f", CONFIG], env=settings, pass_fds=[listener.fileno()])
        stack.enter_context(process)
        stack.callback(process.kill)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        listener.close()
        yield Proxy(address, replicas)


def test_an_adapter_has_one_home_in_every_kind_of_request(proxy):
    homes = proxy.homes()
    assert min(homes.count(name) for name in BOTH) >= len(ADAPTERS) / 3
    for adapter, home in zip(ADAPTERS[:12], homes, strict=False):
        merge = {"ids": [adapter, "org/other"], "weights": [1, 1]}
        bodies = [
            native(adapter, prompt='"adapter_id": "org/decoy" ' * 15_000),
            {"inputs": "Hi", "parameters": {"adapter_id": None, "merged_adapters": merge}},
            {"messages": [{"role": "user", "content": "Hi", "model": "org/decoy"}], "model": adapter},
            {"prompt": "Hi", "model": "org/base", "adapter_id": adapter},
            {"prompt": "Hi", "model": adapter, "adapter_id": ""},
            {"prompt": "Hi", "model": "", "merged_adapters": merge},
        ]
        assert [proxy.replica_for(body) for body in bodies] == [home] * len(bodies)


def test_requests_without_an_adapter_go_to_both(proxy):
    for body in (native(None), native(""), native("__base_model__"), {"model": "org/base"}, "not an object"):
        assert {proxy.replica_for(body) for _ in range(20)} == BOTH


def test_a_body_beyond_the_buffer_arrives_whole(proxy):
    replica = proxy.replica_for(native(ADAPTERS[0], prompt="~" * 2_000_000))
    assert proxy.replicas[replica].bodies[0].count(b"~") == 2_000_000


def test_a_busy_adapter_spills_over_only_under_load(proxy):
    body = native(ADAPTERS[0])
    home = proxy.replica_for(body)
    with proxy.holding(body, SPILL_AFTER) as spread:
        assert spread[home] == SPILL_AFTER
    with proxy.holding(body, SPILL_AFTER + 24) as spread:
        assert 8 <= spread.total() - spread[home] < spread[home]


def test_further_requests_keep_their_home_while_the_load_is_even(proxy):
    homes = proxy.homes()
    with proxy.holding(native(ADAPTERS[0]), SPILL_AFTER):
        assert proxy.homes() == homes


@pytest.mark.parametrize("fault", [Replica.stop, lambda replica: setattr(replica, "hangs_up", True)])
def test_no_request_fails_before_a_loss_is_noticed(proxy, fault):
    fault(proxy.replicas["replica-1"])
    assert set(proxy.homes()) == {"replica-2"}


def test_a_replica_that_is_not_ready_gets_its_adapters_back_later(proxy):
    homes = proxy.homes()
    proxy.replicas["replica-2"].is_ready = False
    proxy.wait_for_ready(1)
    assert set(proxy.homes()) == {"replica-1"}
    proxy.replicas["replica-2"].is_ready = True
    proxy.wait_for_ready(2)
    assert proxy.homes() == homes


def test_routes_about_one_replica_are_refused(proxy):
    response = requests.post(f"{proxy.url}/v1/load_lora_adapter", json={}, timeout=60)
    assert response.status_code == 404
    assert "--adapter-names" in response.json()["error"]
