"""Mixed traffic through kills, stalls, disconnects, bad requests and adapter churn.

`make soak` runs it for ten minutes with twenty faults. By default it is short.
"""

import os
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from harness.checkpoints import write_adapter, write_model
from harness.processes import find, is_ready
from harness.replies import events, metric
from harness.server import serve, wait_until

FAULTS = int(os.environ.get("SOAK_FAULTS", 2))
SECONDS_BETWEEN_FAULTS = float(os.environ.get("SOAK_SECONDS_BETWEEN_FAULTS", 2))
CLIENTS, VERSIONS, MOST_REQUESTS = 8, 8, 100_000
ADMIN = {"Authorization": "Bearer soak"}
TEXT = "The ferry leaves at six, weather permitting, and does not wait for anyone. " * 4
CONTROLS = [
    {},
    {"do_sample": True, "seed": 1, "top_p": 0.9, "frequency_penalty": 0.5},
    {"do_sample": True, "seed": 2, "response_format": {"type": "regex", "regex": "[a-z ]{50}"}},
]
BAD = [
    ({"temperature": -1}, 422),
    ({"adapter_id": "/absent/adapter"}, 424),
    ({"response_format": {"type": "regex", "regex": "("}}, 424),
]


class Traffic:
    def __init__(self, server, folder, versions):
        self.server, self.versions, self.moving = server, versions, folder / "moving"
        self.requests = [(TEXT[:length], controls) for length in (9, 280) for controls in CONTROLS]
        self.done, self.counts, self.expected = threading.Event(), Counter(), {}
        self.move(0)
        for adapter in [None, *versions]:
            for index in range(len(self.requests)):
                response = self.send(index, adapter)
                self.expected[index, response.headers.get("x-adapter-digest")] = response.json()["details"][
                    "tokens"
                ]

    def move(self, version):
        """The same id, with other weights."""
        link = self.moving.with_name(f"link {threading.get_ident()}")
        link.symlink_to(self.versions[version])
        link.replace(self.moving)

    def send(self, index, adapter, route="/generate", **changes):
        prompt, controls = self.requests[index]
        common = {"adapter_id": adapter and str(adapter), "max_new_tokens": 60, "details": True}
        return self.server.post(
            route, {"inputs": prompt, "parameters": common | controls | changes}, stream=True
        )

    def one(self, generator):
        kind = generator.choice(["whole", "whole", "stream", "stream", "leave", "bad", "move"])
        index, adapter = (
            generator.randrange(len(self.requests)),
            generator.choice([None, self.moving, *self.versions]),
        )
        if kind == "move":
            self.move(generator.randrange(VERSIONS))
        elif kind == "bad":
            changes, status = generator.choice(BAD)
            with self.send(index, None, **changes) as response:
                assert response.status_code == status
        elif kind == "leave":
            with self.send(
                index, adapter, "/generate_stream", max_new_tokens=200, ignore_eos_token=True
            ) as response:
                assert "token" in next(events(response))
        else:
            response = self.send(index, adapter, "/generate" if kind == "whole" else "/generate_stream")
            assert response.status_code == 200, response.text
            tokens = (
                response.json()["details"]["tokens"]
                if kind == "whole"
                else [each["token"] for each in events(response)]
            )
            # A stream that waited long for its adapter starts without the digest.
            digests = (
                [response.headers["x-adapter-digest"]] if "x-adapter-digest" in response.headers else None
            )
            assert tokens in [
                each
                for (i, digest), each in self.expected.items()
                if i == index and digest in (digests or [digest])
            ]
        self.counts[kind] += 1

    def keep_sending(self, seed):
        generator = random.Random(seed)
        try:
            while not self.done.is_set() and self.counts.total() < MOST_REQUESTS * FAULTS:
                self.one(generator)
        finally:
            self.done.set()


def holdings(server):
    """Once nothing is held for any request: the descriptors and mebibytes of each kind of process."""

    def is_idle():
        pins = sum(
            each["running"] + each["waiting"]
            for each in server.get("/adapters", headers=ADMIN).json()["adapters"]
        )
        return is_ready(server) and pins == metric(server, "lorax_batch_current_max_tokens") == 0

    wait_until(is_idle, "every block and pin to be released")
    kinds = {word: find(server, word) for word in ("graft-router", "graft_store", "graft_server")}
    kinds["launcher"] = [psutil.Process(server.process.pid)]
    return {
        kind: (sum(each.num_fds() for each in found), sum(each.memory_info().rss for each in found) // 2**20)
        for kind, found in kinds.items()
    }


def test_every_valid_request_gets_its_quiet_answer_and_nothing_leaks(tmp_path):
    model = write_model(tmp_path / "model", "mixtral")
    versions = [write_adapter(tmp_path / str(seed), model, seed=seed) for seed in range(VERSIONS)]
    flags = ["--default-adapter-source", "local", "--max-active-adapters", 4, "--admin-key", "soak"]
    flags += ["--max-total-tokens", 512, "--max-batch-total-tokens", 1024, "--max-step-tokens", 64]
    with serve(model, *flags, cold=True) as server, ThreadPoolExecutor(CLIENTS) as pool:
        traffic, generator = Traffic(server, tmp_path, versions), random.Random(0)
        before = holdings(server)
        clients = pool.map(traffic.keep_sending, range(CLIENTS))
        try:
            for fault in range(FAULTS):
                if traffic.done.wait(SECONDS_BETWEEN_FAULTS):
                    break
                shard = generator.choice(find(server, "graft_server"))
                shard.suspend() if fault % 2 else shard.kill()
                wait_until(lambda: metric(server, "graft_shard_restarts") > fault, "a restart", 180)  # noqa: B023
            traffic.done.wait(SECONDS_BETWEEN_FAULTS)
        finally:
            traffic.done.set()
        list(clients)

        after = holdings(server)
        print(f"\n{dict(traffic.counts)}\nDescriptors and MiB before: {before}\nAnd after: {after}")
        assert metric(server, "graft_shard_restarts") == FAULTS
        assert len(traffic.counts) == 5
        for kind, (descriptors, mebibytes) in before.items():
            assert after[kind][0] <= descriptors + 2 and after[kind][1] <= mebibytes + 30, kind
