"""`graft bench` against the real server. Its figures are checked for sense, never for speed."""

import json
import socket
import subprocess
import threading
from collections import Counter
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from graft_tools.bench.apis import Target
from graft_tools.bench.load import run_load
from graft_tools.bench.results import Failure, Results, Timing
from graft_tools.bench.workloads import Request, Workload, plan_requests
from harness.server import GRAFT, REQUEST_SECONDS

ADAPTERS = Path(__file__).parents[2] / "examples" / "adapters"
SMALL = ["--requests", "3", "--prompt-tokens", "20", "--new-tokens", "4"]


def bench(url, *flags):
    command = [GRAFT, "bench", url, *SMALL, *map(str, flags)]
    return subprocess.run(command, capture_output=True, text=True, timeout=REQUEST_SECONDS)


@pytest.mark.parametrize("flags", [["--api", "lorax", "--rate", 50], ["--api", "openai", "--spread", "zipf"]])
def test_it_counts_what_the_server_made(smollm, flags):
    ended = bench(smollm.url, "--adapters-in", ADAPTERS, "--json", *flags)
    assert ended.returncode == 0, ended.stderr
    report = json.loads(ended.stdout)
    assert (report["workload"], report["adapters"], report["failures"]) == ("mixed", 2, {})
    assert report["output_tokens_per_s"] * report["seconds"] == pytest.approx(12, rel=0.1)
    assert report["prompt_tokens_per_s"] * report["seconds"] == pytest.approx(60, rel=0.1)


def test_the_table_and_the_failures(smollm):
    assert "base: 3 clients, 0 adapters" in bench(smollm.url).stdout
    assert "Raise --requests" in bench(smollm.url, "--clients", 4).stderr
    assert "no server's address" in bench("http://127.0.0.1:99999").stderr
    missing = bench(smollm.url, "--adapter", "/no/such", "--adapter-source", "local")
    assert missing.returncode == 1 and "/no/such" in missing.stderr
    assert "Status 404" in bench(smollm.url, "--api", "llamacpp").stderr
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        assert "1 failed. ConnectError" in bench(f"http://127.0.0.1:{unused.getsockname()[1]}").stderr


def test_llama_cpp_is_never_left_to_choose_the_adapters():
    """The replies are those of llama.cpp f5e6915, cut to the fields that are read."""
    asked = []

    class Handler(BaseHTTPRequestHandler):
        def reply(self, text):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(text.encode())

        def do_GET(self):
            self.reply('[{"id": 0, "scale": 1.0}, {"id": 1, "scale": 1.0}]')

        def do_POST(self):
            asked.append(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["lora"])
            last = {"stop": True, "tokens_evaluated": 1, "tokens_predicted": 2}
            self.reply("".join(f"data: {json.dumps(each)}\n\n" for each in [*[{"stop": False}] * 2, last]))

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        target = Target(f"http://127.0.0.1:{server.server_port}", "llamacpp")
        failures = [
            run_load(target, [Request("a", 2, each)], 1).summary()["failures"] for each in (None, "1", "2")
        ]
        server.shutdown()
    assert failures == [{}, {}, {"The server has no adapter 2. Start it with --lora.": 1}]
    assert asked == [[{"id": 0, "scale": 0}], [{"id": 1, "scale": 1}]]


def test_percentiles_leave_failures_out():
    timings = [Timing(10, 3, index / 1000, index / 1000 + 0.5, 0.4) for index in range(1, 101)]
    summary = Results(2, [*timings, Failure("no")]).summary()
    assert summary["first_token_ms"] == {"p50": 50, "p90": 90, "p99": 99}
    assert (summary["per_token_ms"]["p50"], summary["output_tokens_per_s"]) == (250, 150)
    assert (summary["longest_gap_ms"]["p99"], summary["failures"]) == (400, {"no": 1})


def test_arrivals_follow_the_rate_and_zipfs_law():
    requests = plan_requests(Workload(3000, 1, 3, 8, 1), ["a", "b", "c"], "zipf", rate=10)
    counts = Counter(each.adapter for each in requests)
    assert [counts[name] / 3000 for name in "abc"] == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.03)
    assert requests[-1].arrival == pytest.approx(300, rel=0.1)
    assert len({each.prompt for each in requests}) == 3000
