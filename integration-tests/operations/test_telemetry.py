"""Metrics, log lines and traces, as Prometheus, a log reader and a collector get them."""

import json
import multiprocessing
import re
import secrets
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.checkpoints import write_adapter, write_model
from harness.collector import collector
from harness.mock_hub import mock_hub
from harness.programs import require_program
from harness.prometheus import prometheus
from harness.replies import events, metric
from harness.server import serve, wait_until

ROOT = Path(__file__).parents[2]
LONG_CONTEXT = ["--max-total-tokens", 2**18, "--max-batch-total-tokens", 2**18]
# Far more than can be made while a test runs.
ENDLESS = 200_000
PROMPT, TOKEN = "The password is swordfish.", "hf_private"
CALLERS_SPAN = "00f067aa0ba902b7"
HOSTILE = 'a\\",b\n# TYPE x gauge\u2028\x1b[2J\x9b'
QUICK_EXPORTS = {"OTEL_BSP_SCHEDULE_DELAY": 50}
# Their names were released before, or are other projects'.
NAMES_THAT_BREAK_CONVENTIONS = (
    r"lorax_\w+|vllm:\w+|graft_(preemptions|shard_restarts|prefix_cache_hit_tokens|(accepted_)?draft_tokens)"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"), "llama", max_position_embeddings=2**18)


@pytest.fixture(scope="module")
def new_adapter(model, tmp_path_factory):
    """Makes adapters that no server has seen."""
    original = write_adapter(tmp_path_factory.mktemp("adapter"), model)

    def new(name="adapter", **changes):
        folder = shutil.copytree(original, tmp_path_factory.mktemp("copy") / name)
        config = json.loads((folder / "adapter_config.json").read_text())
        config["lora_alpha"] = 1 + secrets.randbits(40) / 2**40
        (folder / "adapter_config.json").write_text(json.dumps(config | changes))
        return folder

    return new


@pytest.fixture(scope="module")
def hub():
    with mock_hub() as hub:
        yield hub


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return tmp_path_factory.mktemp("tls") / "authority.pem"


@pytest.fixture(scope="module")
def spans(authority):
    with collector(authority_file=authority) as receiver:
        yield receiver


@pytest.fixture(scope="module")
def watched(model, new_adapter, hub, spans, authority, tmp_path_factory):
    """Two shards with all telemetry on, and room for two adapters. The first two to be used are labelled."""
    flags = [*LONG_CONTEXT, "--num-shard", 2, "--max-active-adapters", 2, "--json-output"]
    flags += ["--adapter-metrics", 2, "--gateway-adapters", "all"]
    flags += ["--otlp-endpoint", f"https://127.0.0.1:{spans.port}"]
    env = QUICK_EXPORTS | hub.environment(tmp_path_factory.mktemp("home"))
    env |= {"OTEL_EXPORTER_OTLP_CERTIFICATE": authority, "OTEL_EXPORTER_OTLP_HEADERS": "tenant=one"}
    with serve(model, *flags, env=env) as server:
        server.labelled = [str(new_adapter()), str(new_adapter('a\\",b'))]
        for adapter in ["/no/such/adapter", *server.labelled]:
            ask(server, adapter)
        yield server
    assert PROMPT not in spans.all_text and TOKEN not in spans.all_text


@pytest.fixture(scope="module")
def plain(model, new_adapter, tmp_path_factory):
    """It has no collector, logs prompts as text, and has one adapter that anyone may know of."""
    names = tmp_path_factory.mktemp("names") / "names.json"
    names.write_text(json.dumps({"public": str(new_adapter())}))
    with serve(model, "--log-prompts", "--adapter-names", names) as server:
        yield server


def ask(server, adapter=None, *, path="/generate", prompt=PROMPT, tokens=3, sampled=True, **parameters):
    """Returns the reply, and the id that the request and its trace were given."""
    name = secrets.token_hex(16)
    headers = {"x-request-id": name, "traceparent": f"00-{name}-{CALLERS_SPAN}-0{sampled:d}"}
    if adapter:
        parameters = {"adapter_id": str(adapter), "adapter_source": "local"} | parameters
    parameters |= {"max_new_tokens": tokens, "ignore_eos_token": True}
    body = {"inputs": prompt, "parameters": parameters}
    return server.post(path, body, headers=headers, stream=path != "/generate"), name


def line_of(server, name):
    lines = wait_until(lambda: [line for line in server.log().split("\n")[:-1] if name in line], "its line")
    assert len(lines) == 1
    return json.loads(lines[0]) if lines[0].startswith("{") else lines[0]


def samples(server, name):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return [sample for family in families for sample in family.samples if sample.name == name]


def gateways_view(server):
    [(_, labels, value, *_)] = samples(server, "vllm:lora_requests_info")
    assert abs(value - time.time()) < 3600
    return [set(filter(None, labels[f"{kind}_lora_adapters"].split(","))) for kind in ("running", "waiting")]


def growth(server, series, action):
    before = [metric(server, name) for name in series]
    action()
    return {name: metric(server, name) - old for name, old in zip(series, before, strict=True)}


def test_promtool_objects_only_to_inherited_names(watched):
    promtool, text = require_program("promtool"), watched.get("/metrics").text
    checked = subprocess.run([promtool, "check", "metrics"], input=text, capture_output=True, text=True)
    # 3 means advice, and 1 a text that does not parse.
    assert checked.returncode == 3, checked.stderr
    for advice in checked.stderr.splitlines():
        assert re.fullmatch(NAMES_THAT_BREAK_CONVENTIONS, advice.split()[0]) and "help" not in advice, advice


def test_every_metric_is_in_the_manual(watched):
    manual = (ROOT / "docs/reference/telemetry.md").read_text()
    names = re.findall(r"^# TYPE (\S+)", watched.get("/metrics").text, re.MULTILINE)
    assert len(names) > 40
    assert [name for name in names if not re.search(rf"`{name}[`{{]", manual)] == []


def test_every_query_of_the_dashboard_finds_series_in_prometheus(watched, tmp_path):
    dashboard = json.loads((ROOT / "deploy/grafana/graft.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel.get("targets", ())]
    queries = [query.replace("$__rate_interval", "1m").replace("$instance", ".*") for query in queries]
    queries += re.findall(r"label_values\((\w+),", json.dumps(dashboard))
    assert len(queries) > 30
    with prometheus(watched, tmp_path) as ask_prometheus:
        # A rate needs two scrapes, and one that comes late hides every series until the next.
        for query in queries:
            wait_until(partial(ask_prometheus, query), f"a series from {query}")


def test_tokens_and_the_prefix_cache_are_counted(watched):
    expected = {
        "graft_prompt_tokens_total": 2 * 41,
        "graft_generated_tokens_total": 2 * 3,
        "graft_first_token_seconds_count": 2,
        "graft_token_gap_seconds_count": 2 * 2,
        "graft_prefix_cache_lookup_tokens_total": 2 * 41,
        "graft_prefix_cache_hit_tokens": 32,
        "lorax_request_skipped_tokens_count": 2,
    }
    assert growth(watched, expected, lambda: [ask(watched, prompt="x" * 40) for _ in range(2)]) == expected


def test_adapters_loads_hits_evictions_and_failures_are_counted(watched, new_adapter):
    fresh, broken = new_adapter(), new_adapter(r=5)
    expected = {
        'graft_adapter_lookups_total{found="nowhere"}': 2,
        'graft_adapter_lookups_total{found="device"}': 1,
        'graft_adapter_loads_total{outcome="ok"}': 1,
        'graft_adapter_loads_total{outcome="failed"}': 1,
        'graft_adapter_evictions_total{tier="device"}': 1,
        "graft_adapter_load_seconds_count": 1,
        "graft_adapter_wait_seconds_count": 2,
        'lorax_request_failure{err="load_adapter"}': 1,
        'lorax_request_failure{err="download_adapter"}': 1,
    }
    asked = [fresh, fresh, broken, "/no/such/adapter"]
    assert growth(watched, expected, lambda: [ask(watched, adapter) for adapter in asked]) == expected
    assert metric(watched, 'graft_adapters{tier="device"}') == 2


def test_only_so_many_adapters_get_series_and_only_if_asked_for(watched, plain, new_adapter):
    for server in (watched, plain):
        assert ask(server)[0].ok and ask(server, new_adapter())[0].ok
    labels = {sample.labels["adapter"] for sample in samples(watched, "graft_per_adapter_requests_total")}
    first, odd = watched.labelled
    assert labels == {first, odd.replace('\\",', "%5C%22%2C"), "__base_model__", "__other__"}
    assert "per_adapter" not in plain.get("/metrics").text


def test_a_gateway_sees_an_adapter_wait_and_then_run(watched, hub, new_adapter):
    repository = hub.publish("org/slow", new_adapter())
    repository.may_download.clear()
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(
            ask, watched, "org/slow", adapter_source="hub", path="/generate_stream", tokens=ENDLESS
        )
        assert repository.download_began.wait(60)
        while_waiting = gateways_view(watched)[1], metric(watched, "vllm:num_requests_waiting")
        repository.may_download.set()
    assert while_waiting == ({"org/slow"}, 1)
    with asking.result()[0] as reply:
        stream = events(reply)
        next(stream)
        running, waiting = gateways_view(watched)
        assert "org/slow" in running and len(running) == 2 and not waiting
        assert [metric(watched, f"vllm:num_requests_{state}") for state in ("running", "waiting")] == [1, 0]
        assert 0 < metric(watched, "vllm:kv_cache_usage_perc") < 1
    assert samples(watched, "vllm:lora_requests_info")[0].labels["max_lora"] == "2"
    assert samples(watched, "vllm:cache_config_info")[0].labels == {
        "block_size": "16",
        "num_gpu_blocks": "16384",
    }
    wait_until(lambda: metric(watched, "vllm:kv_cache_usage_perc") == 0, "the pool to be free")


def test_by_default_a_gateway_sees_only_public_adapters(plain, new_adapter):
    private = new_adapter()
    assert ask(plain, "public")[0].ok and ask(plain, private)[0].ok
    assert gateways_view(plain) == [{"public"}, set()]
    assert str(private) not in plain.get("/metrics").text


def test_a_requests_line_has_its_id_adapter_counts_and_times_and_no_secret(watched, hub, new_adapter):
    hub.publish("org/private", new_adapter(), token=TOKEN)
    reply, name = ask(watched, "org/private", adapter_source="hub", api_token=TOKEN)
    line = line_of(watched, name)
    expected = {
        "level": "INFO",
        "id": reply.headers["x-request-id"],
        "trace_id": name,
        "path": "/generate",
        "status": 200,
        "outcome": "ok",
        "adapter": "org/private",
        "digest": reply.headers["x-adapter-digest"],
        "prompt_tokens": len(PROMPT) + 1,
        "cached_tokens": 0,
        "generated_tokens": 3,
        "finish": "length",
    }
    assert expected.items() <= line.items()
    stages = [line[f"{stage}_ms"] for stage in ("adapter", "validation", "queue", "prefill", "decode")]
    assert sum(stages) - 1 < line["total_ms"] >= line["first_token_ms"] > 0
    ask(watched, response_format={"type": PROMPT})
    line_of(watched, ask(watched)[1])
    assert PROMPT not in watched.log() and TOKEN not in watched.log()


@pytest.mark.parametrize(("path", "status"), [("/generate", 422), ("/generate_stream", 200)])
def test_a_refused_request_has_a_line(watched, path, status):
    line = line_of(watched, ask(watched, path=path, tokens=0)[1])
    expected = {"status": status, "outcome": "refused", "error": "validation", "field": "max_new_tokens"}
    assert expected.items() <= line.items()


def test_a_key_that_the_caller_chose_is_not_logged_as_the_field(watched):
    reply = watched.post("/v1/completions", {"model": "", "prompt": "a", "logit_bias": {"swordfish": "up"}})
    line = line_of(watched, reply.headers["x-request-id"])
    assert "swordfish" in reply.text
    assert line["field"] == "logit_bias" and "swordfish" not in str(line)


def test_a_cancelled_request_has_a_line_wherever_it_was(watched, hub, new_adapter):
    reply, name = ask(watched, path="/generate_stream", tokens=ENDLESS)
    next(events(reply))
    reply.close()
    line = line_of(watched, name)
    assert line["outcome"] == "cancelled" and line["generated_tokens"] > 0 and "finish" not in line

    repository = hub.publish("org/abandoned", new_adapter())
    repository.may_download.clear()
    dropped = metric(watched, 'lorax_request_failure{err="dropped"}')
    connection = HTTPConnection(watched.url.removeprefix("http://"))
    body = json.dumps({"model": "org/abandoned", "prompt": PROMPT})
    connection.request("POST", "/v1/completions", body, {"content-type": "application/json"})
    assert repository.download_began.wait(60)
    connection.close()
    line = line_of(watched, "org/abandoned")
    repository.may_download.set()
    assert line["outcome"] == "cancelled" and "adapter_ms" in line and "status" not in line
    assert metric(watched, 'lorax_request_failure{err="dropped"}') == dropped + 1


def test_a_failed_request_has_a_warning_and_a_failed_span(watched, spans, model, tmp_path):
    reply, name = ask(watched, write_adapter(tmp_path, model, spread=1e34))
    line = line_of(watched, name)
    assert (line["level"], line["outcome"], line["cause"]) == ("WARN", "failed", reply.json()["error"])
    failed = {span.name for span in spans.wait_for(name, 13) if span.has_failed}
    assert failed == {"POST /generate", "steps"}


def test_probes_are_not_logged_and_a_missing_or_overlong_id_is_replaced(plain):
    probe = plain.get("/health").headers["x-request-id"]
    lost = plain.get("/nowhere?key=opensesame", headers={"x-request-id": "x" * 129}).headers["x-request-id"]
    assert 'path="/nowhere" status=404 outcome="refused"' in line_of(plain, lost)
    assert len(lost) == 16 and probe not in plain.log()


def test_prompts_and_outputs_are_logged_if_asked_for(plain):
    reply, name = ask(plain, tokens=4, response_format={"type": "regex", "value": "yes"})
    assert reply.ok and line_of(plain, name).endswith(f'prompt="{PROMPT}" output="yes"')


def test_a_callers_text_cannot_forge_a_line_or_command_a_terminal(watched, plain):
    for server in (watched, plain):
        line_of(server, ask(server, prompt=HOSTILE)[1])
        line = line_of(server, ask(server, HOSTILE, adapter_source=HOSTILE)[1])
        assert not re.search("^# TYPE|[\u2028\x1b\x9b]", server.log(), re.MULTILINE | re.IGNORECASE)
        assert line["adapter"] == HOSTILE if server is watched else "gauge" in line


def test_with_json_output_every_process_writes_only_json(watched):
    lines = [json.loads(line) for line in watched.log().split("\n")[:-1]]
    assert all({"timestamp", "level", "target", "message"} <= line.keys() for line in lines)
    summary = [line["message"].split()[0] for line in lines if line["target"] == "graft_launcher.supervisor"]
    assert summary == ["Starting", "Model", "Kernels", "Memory", "Tokens", "Keys", "Pages", "Traces"]


def test_one_trace_runs_from_the_caller_through_the_store_and_every_shard(watched, spans, new_adapter):
    reply, name = ask(watched, new_adapter())
    trace = spans.wait_for(name, 14)
    names = {CALLERS_SPAN: "the caller"} | {span.id: span.name for span in trace}
    request, load = "POST /generate", "/graft.v1.Shard/PrepareAdapter"
    assert sorted((names[span.parent], span.name, span.service) for span in trace) == sorted(
        [
            ("the caller", request, "graft-router"),
            *[
                (request, it, "graft-router")
                for it in ("adapter", "validation", "queue", "prefill", "decode")
            ],
            ("adapter", "fetch adapter", "graft-router"),
            ("fetch adapter", "/graft.v1.Store/FetchAdapter", "graft-store"),
            ("adapter", "install adapter", "graft-router"),
            ("install adapter", "read adapter", "graft-router"),
            *[("read adapter", load, "graft-shard"), (request, "steps", "graft-shard")] * 2,
        ]
    )
    by_name = {span.name: span for span in trace}
    starts = [by_name[it].start for it in (request, "adapter", "validation", "prefill", "decode")]
    assert starts == sorted(starts) and by_name["decode"].start < by_name[request].end
    assert by_name[request].attributes["graft.adapter.digest"] == reply.headers["x-adapter-digest"]
    steps = [span.attributes for span in trace if span.name == "steps"]
    assert sorted((it["graft.rank"], it["graft.steps"], it["graft.computed_tokens"]) for it in steps) == [
        (rank, 3, len(PROMPT) + 3) for rank in (0, 1)
    ]
    assert {it["host.name"] for it in steps} == {socket.gethostname()}
    assert not any(span.has_failed for span in trace)
    assert all(headers["tenant"] == "one" for headers in spans.headers)


def test_the_caller_decides_on_sampling_and_a_bad_header_starts_a_new_trace(watched, spans, new_adapter):
    unsampled = ask(watched, new_adapter(), sampled=False)[1]
    body = {"inputs": "a", "parameters": {"max_new_tokens": 1}}
    reply = watched.post("/generate", body, headers={"traceparent": "nonsense"})
    trace = spans.wait_for(line_of(watched, reply.headers["x-request-id"])["trace_id"], 7)
    assert [span.name for span in trace if not span.parent] == ["POST /generate"]
    # Health checks and the like would show as traces with other roots.
    assert all(span.name.startswith("POST /") for span in spans.spans if not span.parent)
    assert not any(span.trace == unsampled for span in spans.spans)


def test_a_collector_that_is_absent_refusing_or_stuck_harms_nothing(model, new_adapter):
    with collector() as gone:
        port = gone.port
    adapter = new_adapter()
    with serve(model, "--otlp-endpoint", f"127.0.0.1:{port}", env=QUICK_EXPORTS) as server:

        def exported(outcome):
            assert ask(server, adapter)[0].ok
            return metric(server, f'graft_exported_spans_total{{outcome="{outcome}"}}')

        wait_until(lambda: exported("failed"), "an export to fail")
        with collector(port) as late:
            wait_until(lambda: exported("ok"), "an export to work")
            late.refuses = True
            wait_until(lambda: exported("ok") and "spans of graft-store are" in server.log(), "a notice")
            late.may_answer.clear()
            assert exported("ok")
            server.process.terminate()
            assert server.process.wait(60) == 0
        # Three processes, and two outages.
        assert server.log().count("are dropped until") <= 3 * 2 and "Traceback" not in server.log()


def test_the_last_spans_are_sent_at_a_stop(model, new_adapter):
    with collector() as receiver:
        flags = ["--otlp-endpoint", f"127.0.0.1:{receiver.port}"]
        with serve(model, *flags, env={"OTEL_BSP_SCHEDULE_DELAY": 3_600_000}) as server:
            ask(server, new_adapter())
            assert not receiver.spans
        assert {span.service for span in receiver.spans} >= {"graft-router", "graft-store"}


def test_without_an_endpoint_a_shard_imports_no_tracing(plain, tmp_path):
    code = f"""
import sys
from graft_server.service.servicer import start_server
start_server({str(tmp_path / "s")!r}, 0, "cpu", None).stop(None)
sys.exit(any(name.startswith("opentelemetry") for name in sys.modules))
"""
    # Since `plain` has started, these forks have torch imported already.
    shard = multiprocessing.get_context("forkserver").Process(target=exec, args=[code, {}])
    shard.start()
    shard.join()
    assert shard.exitcode == 0
