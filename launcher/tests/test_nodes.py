import asyncio
import contextlib
import json
import socket

import grpc
import pytest

from graft_common.errors import LaunchError
from graft_launcher.cluster.addresses import free_port, host_of_peer
from graft_launcher.cluster.certificates import NODE_NAME, derive_identity
from graft_launcher.cluster.leader import Leader
from graft_launcher.cluster.session import Session
from graft_launcher.cluster.transport import WrongSecretError, new_channel, new_server, ping
from graft_launcher.cluster.tunnel import Peer, open_entrance
from graft_launcher.config.flags.model import ExecutionFlags
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.planning.node_view import disagreement, own_view
from graft_proto.node_pb2 import JoinRequest, NodeMessage, PingNodeRequest
from graft_proto.node_pb2_grpc import ClusterStub
from graft_proto.shard_pb2 import Description

HOST, SECRET = "127.0.0.1", "sixteen characters"


@pytest.fixture(scope="module")
def identity():
    return derive_identity(SECRET)


@pytest.fixture(scope="module")
def stranger():
    return derive_identity("some other secret")


@pytest.fixture
def folder(tmp_path_factory):
    """Short enough for a socket's path."""
    return tmp_path_factory.mktemp("n")


def run(work):
    return asyncio.run(asyncio.wait_for(work, 60))


@contextlib.asynccontextmanager
async def node_0(folder, port=None):
    port = port or free_port(HOST)
    flags = NodeFlags(nnodes=2, master_addr=HOST, master_port=port, node_secret=SECRET)
    leader = Leader(flags, 1, folder, folder / "store")
    try:
        await leader.listen({})
        yield leader, port
    finally:
        await leader.close()


async def copy(reader, writer, heard):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(2**16):
            heard.extend(data)
            writer.write(data)


def test_only_a_caller_with_the_secret_gets_through(folder, identity, stranger, monkeypatch):
    monkeypatch.setenv("https_proxy", f"http://{HOST}:{free_port(HOST)}")
    monkeypatch.setenv("no_proxy", "")

    async def check():
        async with node_0(folder) as (_, port):
            address, options = f"{HOST}:{port}", [("grpc.enable_http_proxy", 0)]
            options.append(("grpc.ssl_target_name_override", NODE_NAME))

            async def is_served(channel):
                async with channel:
                    return await ClusterStub(channel).Ping(PingNodeRequest()).code() == grpc.StatusCode.OK

            def trusting(*key_and_certificate):
                credentials = grpc.ssl_channel_credentials(identity.authority, *key_and_certificate)
                return grpc.aio.secure_channel(address, credentials, options)

            assert not await is_served(grpc.aio.insecure_channel(address, options))
            assert not await is_served(trusting())
            assert not await is_served(trusting(stranger.key, stranger.certificate))
            assert await is_served(trusting(identity.key, identity.certificate))
            await ping(HOST, port, identity)

    run(check())


def test_a_server_without_the_secret_is_not_trusted_and_an_absent_one_is_not_blamed(identity, stranger):
    async def check():
        impostor, port = new_server(HOST, 0, stranger)
        await impostor.start()
        with pytest.raises(WrongSecretError):
            await ping(HOST, port, identity)
        await impostor.stop(None)
        with pytest.raises(ConnectionError, match="refused"):
            await ping(HOST, port, identity)

    run(check())


def test_a_taken_port_is_refused_even_if_its_owner_would_share_it(folder):
    async def check(port):
        async with node_0(folder, port):
            pass

    with (
        socket.create_server((HOST, 0), reuse_port=True) as owner,
        pytest.raises(LaunchError, match="in use"),
    ):
        run(check(owner.getsockname()[1]))


def test_a_tunnel_carries_encrypted_bytes_and_ends_with_its_session(folder, identity):
    # More than one gRPC message may hold.
    data, heard = b"a private prompt" * 2**19, bytearray()

    async def check():
        async def record(reader, writer):
            far_reader, far_writer = await asyncio.open_connection(HOST, port)
            await asyncio.gather(copy(reader, far_writer, heard), copy(far_reader, writer, heard))

        async with (
            node_0(folder) as (leader, port),
            await asyncio.start_unix_server(lambda *ends: copy(*ends, bytearray()), folder / "store"),
            await asyncio.start_server(record, HOST) as recorder,
            new_channel(HOST, recorder.sockets[0].getsockname()[1], identity) as channel,
            await open_entrance(folder / "near", "store-1", lambda: Peer(session, channel)),
        ):
            session = Session(ClusterStub(channel).Join())
            running = asyncio.create_task(session.run())
            session.send(NodeMessage(join=JoinRequest(rank=1, port=1, shards=[Description(version="7")])))
            assert not (await session.receive()).reply.refusal
            assert await leader.wait_for_nodes() == [Description(version="7")]
            reader, writer = await asyncio.open_unix_connection(folder / "near")
            writer.write(data)
            assert await reader.readexactly(len(data)) == data
            leader.end_sessions()
            assert await session.wait_for_end() == "Node 0 has ended this group of shards."
            assert await reader.read() == b""
            writer.close()
            await running

    run(check())
    assert len(heard) > 2 * len(data) and b"private prompt" not in heard and SECRET.encode() not in heard


def test_a_callers_address_is_read_in_both_families():
    assert [host_of_peer(it) for it in ("ipv4:10.0.0.2:41000", "ipv6:%5B::1%5D:41000")] == ["10.0.0.2", "::1"]


def test_both_views_are_named_and_a_flag_may_be_left_to_node_0():
    first = {"version": "0.1.0", "revision": "aaa", "--dtype": "float32"}
    assert disagreement(first, {"version": "0.1.0", "revision": "aaa"}, 1) is None
    refusal = disagreement(first, {"revision": "bbb", "version": "0.2.0"}, 1)
    assert refusal.startswith(
        "it has version 0.2.0, revision bbb, but node 0 has version 0.1.0, revision aaa."
    )


def test_a_node_runs_a_models_own_code_only_if_it_trusts_it_itself(tmp_path):
    def refusal(model_impl):
        first, other = (
            own_view(ExecutionFlags(trust_remote_code=trusts), NodeFlags(), 1, model, tmp_path, "commit")
            for trusts in (True, False)
            for model in [Description(model_impl=model_impl)]
        )
        return disagreement(first, other, 1)

    (tmp_path / "config.json").write_text("{}")
    assert refusal("native") is None
    assert refusal("transformers").startswith("it has --trust-remote-code false, but node 0 has")


def test_a_folders_revision_is_that_of_the_files_that_are_loaded(tmp_path):
    def revision():
        return own_view(ExecutionFlags(), NodeFlags(), 1, Description(), tmp_path, None)["revision"]

    (tmp_path / "config.json").write_text("{}")
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": {"a": "part.bin"}}))
    (tmp_path / "part.bin").write_text("one")
    first = revision()
    (tmp_path / "consolidated.safetensors").write_text("a copy that only some nodes have")
    assert revision() == first
    (tmp_path / "part.bin").write_text("two")
    assert revision() != first
