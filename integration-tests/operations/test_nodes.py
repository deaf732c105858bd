"""Nodes with their own networks and disks give a single node's answers."""

import contextlib
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from safetensors.torch import load_file, save_file

from harness.checkpoints import write_adapter, write_model
from harness.machines import machines
from harness.processes import find, is_ready, remove_private_folder
from harness.replies import metric, stream
from harness.server import START_SECONDS, launch, serve, wait_until

SECRET = "known to these nodes only"
PROMPT = "A prompt that takes several steps, and outgrows the window. " * 2
SHORT = {"max_new_tokens": 24, "ignore_eos_token": True, "decoder_input_details": True}
LONG = {"max_new_tokens": 300, "ignore_eos_token": True, "do_sample": True, "seed": 5}
FLAGS = ("--default-adapter-source", "local", "--max-step-tokens", 48)
GRPC_LOG_LINE = re.compile(r"^[IWE]\d{4} .*", re.MULTILINE)

slow = pytest.mark.skipif(not os.environ.get("ALL_NODE_SHAPES"), reason="make test-nodes runs it")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    files = tmp_path_factory.mktemp("files")
    model = write_model(files / "model", "mistral", num_hidden_layers=5, tie_word_embeddings=True)
    write_adapter(files / "plain", model, seed=1)
    write_adapter(files / "other", model, seed=2)
    ends = {"target_modules": ["embed_tokens", "v_proj", "lm_head"], "modules_to_save": ["input_layernorm"]}
    write_adapter(files / "ends", model, seed=3, **ends)
    return files


def variety(folder):
    merge = {"ids": [str(folder / "plain"), str(folder / "other")], "weights": [0.7, 0.5]}
    return [
        SHORT,
        SHORT
        | {"adapter_id": str(folder / "plain"), "do_sample": True, "seed": 3, "repetition_penalty": 1.2},
        SHORT | {"adapter_id": str(folder / "ends")},
        SHORT | {"merged_adapters": merge},
        SHORT | {"response_format": {"type": "regex", "regex": "([a-f]{3}-){5}"}},
        SHORT | {"decoder_input_details": False},
    ]


def answers(server, folder):
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda each: server.generate(PROMPT, details=True, **each), variety(folder))
        return [scores([*reply["details"]["prefill"][1:], *reply["details"]["tokens"]]) for reply in replies]


def scores(tokens):
    return [token["id"] for token in tokens], [token["logprob"] for token in tokens]


def long_streams(server, folder):
    return [stream(server, PROMPT, **LONG, adapter_id=adapter) for adapter in (None, str(folder / "plain"))]


def drained(streams):
    return [scores([event["token"] for event in each]) for each in streams]


@pytest.fixture(scope="module")
def alone(files):
    with serve(files / "model", *FLAGS) as server:
        return answers(server, files), drained(long_streams(server, files))


class Cluster:
    def __init__(self, hosts, count, files, flags, stack):
        self.hosts, self._stack = hosts, stack
        address, port = hosts.master
        self._flags = ["--nnodes", count, "--master-addr", address, "--master-port", port, *FLAGS, *flags]
        # Only node 0 has the adapters.
        shutil.copytree(files, hosts.disk_from_outside(0), dirs_exist_ok=True)
        for rank in range(1, count):
            shutil.copytree(files / "model", hosts.disk_from_outside(rank) / "model")
        self.adapters = hosts.disk(0)
        self.nodes = [self.start(rank) for rank in range(count)]

    def start(self, rank, *flags, model="model", secret=SECRET):
        disk = self.hosts.disk(rank)
        flags = [*self._flags, "--node-rank", rank, "--adapter-cache", disk / "cache", *flags]
        started = launch(
            disk / model, *flags, env={"NODE_SECRET": secret}, prefix=self.hosts.prefix(rank), cold=True
        )
        return self._stack.enter_context(started)

    def refusal(self, rank, *flags, **options):
        node = self.start(rank, *flags, **options)
        assert node.process.wait(START_SECONDS) == 1
        return node.log()

    def assert_resumes(self, lose, bring_back, expected, tolerance):
        server = self.nodes[0]
        streams = long_streams(server, self.adapters)
        begun = [[next(each)] for each in streams]
        lose()
        wait_until(lambda: metric(server, "lorax_queue_length") == 2, "both streams to be held")
        assert (server.get("/health").status_code, is_ready(server)) == (200, False)
        bring_back()
        assert_same(
            drained([*start, *rest] for start, rest in zip(begun, streams, strict=True)), expected, tolerance
        )


@contextlib.contextmanager
def cluster(count, files, folder, *flags):
    with machines(count, folder) as hosts, contextlib.ExitStack() as stack:
        started = Cluster(hosts, count, files, flags, stack)
        started.nodes[0].wait_until_ready()
        yield started
        assert not any(SECRET in node.log() for node in started.nodes)
        assert not any(GRPC_LOG_LINE.search(node.log()) for node in started.nodes)


def assert_same(got, expected, tolerance):
    for (tokens, logprobs), (own_tokens, own_logprobs) in zip(got, expected, strict=True):
        assert (tokens, logprobs) == (own_tokens, pytest.approx(own_logprobs, abs=tolerance, rel=0))


def test_three_stages_give_the_same_bits_and_outlive_a_cut_link(files, tmp_path, alone):
    with cluster(3, files, tmp_path, "--speculative-tokens", 3) as three:
        server, hosts, last = three.nodes[0], three.hosts, three.nodes[2]
        assert_same(answers(server, three.adapters), alone[0], tolerance=0)
        copies = [
            {each.name for each in hosts.disk_from_outside(rank).glob("cache/v1/adapters/*")}
            for rank in range(3)
        ]
        assert (len(copies[0]), copies[1], copies[2]) == (3, copies[0], copies[0])

        three.assert_resumes(lambda: hosts.cut(2, last), lambda: hosts.mend(2, last), alone[1], tolerance=0)
        assert metric(server, "graft_shard_restarts") == 1
        assert "Node 2 is lost. The link has closed, or been silent for 8 s." in server.log()
        assert "Only node 0's values count for: --hostname, --port" in last.log()


def test_two_nodes_split_each_layer_and_refuse_a_node_with_other_weights_and_type(files, tmp_path, alone):
    with cluster(2, files, tmp_path, "--pipeline-stages", 1) as two:
        server, disk = two.nodes[0], two.hosts.disk_from_outside(1)
        weights = shutil.copytree(files / "model", disk / "tuned") / "model.safetensors"
        original = load_file(files / "model/model.safetensors")
        save_file({name: 1.01 * each for name, each in original.items()}, weights, {"format": "pt"})
        refused = two.refusal(1, "--dtype", "bfloat16", model="tuned")
        views = (
            r"it has revision files \w+, --dtype bfloat16, but node 0 has revision files \w+, --dtype float32"
        )
        assert re.search(views, refused) and re.search(views, server.log())

        assert_same(answers(server, two.adapters), alone[0], tolerance=1e-3)
        assert metric(server, "graft_shard_restarts") == 0


@slow
@pytest.mark.parametrize(("count", "shards", "stages"), [(2, 1, 2), (3, 1, 1), (2, 2, 2), (2, 2, 4)])
def test_a_lost_node_returns_in_any_shape(files, tmp_path, alone, count, shards, stages):
    tolerance = 0 if stages == count * shards else 1e-3
    with cluster(count, files, tmp_path, "--num-shard", shards, "--pipeline-stages", stages) as nodes:
        assert_same(answers(nodes.nodes[0], nodes.adapters), alone[0], tolerance)

        def return_elsewhere_with_an_empty_disk():
            shutil.rmtree(nodes.hosts.disk_from_outside(1) / "cache")
            nodes.hosts.change_address(1)
            nodes.start(1)

        nodes.assert_resumes(
            nodes.nodes[1].process.kill, return_elsewhere_with_an_empty_disk, alone[1], tolerance
        )


@slow
def test_nodes_outlive_the_removal_of_their_private_folders(files, tmp_path, alone):
    with cluster(2, files, tmp_path) as two:
        server = two.nodes[0]
        for node in two.nodes:
            remove_private_folder(node)
        assert_same(answers(server, two.adapters), alone[0], tolerance=0)
        find(two.nodes[1], "graft_server")[0].kill()
        wait_until(lambda: metric(server, "graft_shard_restarts") == 1, "the restart", START_SECONDS)
        assert_same(answers(server, two.adapters), alone[0], tolerance=0)


@slow
def test_split_layers_outlive_a_cut_link_a_dead_shard_and_a_new_node_0(files, tmp_path, alone):
    with cluster(2, files, tmp_path, "--pipeline-stages", 1) as two:
        hosts, other = two.hosts, two.nodes[1]
        two.assert_resumes(lambda: hosts.cut(1, other), lambda: hosts.mend(1, other), alone[1], 1e-3)
        two.assert_resumes(find(other, "graft_server")[0].kill, lambda: None, alone[1], 1e-3)
        assert "Node 1 is lost. Shard 0 was killed by signal 9" in two.nodes[0].log()

        two.nodes[0].process.kill()
        two.nodes[0].process.wait()
        successor = two.start(0)
        successor.wait_until_ready()
        assert_same(answers(successor, two.adapters), alone[0], 1e-3)


@slow
def test_a_wrong_secret_and_a_taken_rank_are_refused_while_the_server_goes_on(files, tmp_path, alone):
    with cluster(2, files, tmp_path) as two:
        refused = two.refusal(1, secret=SECRET.upper())
        assert "has another --node-secret" in refused and not GRPC_LOG_LINE.search(refused)
        assert "has that --node-rank" in two.refusal(1)
        assert_same(answers(two.nodes[0], two.adapters), alone[0], tolerance=0)
        assert metric(two.nodes[0], "graft_shard_restarts") == 0
