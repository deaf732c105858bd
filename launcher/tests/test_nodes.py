import asyncio
import json

import pytest

from graft_launcher.cluster.gate import WORD_BYTES, WrongSecretError, closing_after, dial, open_gate
from graft_launcher.cluster.session import Session, exit_to, open_entrance
from graft_launcher.config.flags.model import ExecutionFlags
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.planning.node_view import disagreement, own_view
from graft_proto.shard_pb2 import Description

HOST, SECRET = "127.0.0.1", "sixteen characters"


def run(work):
    return asyncio.run(asyncio.wait_for(work, 30))


def port_of(server):
    return server.sockets[0].getsockname()[1]


def test_only_a_caller_with_the_secret_gets_through_and_its_words_do_not_work_twice():
    reached, heard = [], bytearray()

    async def greet(connection):
        reached.append(connection)
        connection.writer.write(b"hello")

    async def check():
        async with await open_gate(HOST, 0, SECRET, {"greet": greet}) as gate:
            with pytest.raises(WrongSecretError):
                await dial(HOST, port_of(gate), "some other secret", "greet")

            async def record(near):
                reader, writer = await asyncio.open_connection(HOST, port_of(gate))
                for size in (2 * WORD_BYTES, len("greet\n")):
                    near.writer.write(await reader.readexactly(WORD_BYTES))
                    heard.extend(said := await near.reader.readexactly(size))
                    writer.write(said)
                near.writer.write(await reader.read())
                writer.close()

            async with await asyncio.start_server(closing_after(record), HOST) as recorder:
                connection = await dial(HOST, port_of(recorder), SECRET, "greet")
                assert await connection.reader.read() == b"hello"
                connection.writer.close()
            reader, writer = await asyncio.open_connection(HOST, port_of(gate))
            writer.write(heard)
            assert (await reader.read())[WORD_BYTES:] == bytes(WORD_BYTES)
            writer.close()

    run(check())
    assert len(reached) == 1 and SECRET.encode() not in heard


def test_a_gate_without_the_secret_is_not_trusted():
    async def pretend(connection):
        connection.writer.write(b"x" * 2 * WORD_BYTES)
        await connection.reader.read()

    async def check():
        async with await asyncio.start_server(closing_after(pretend), HOST) as impostor:
            with pytest.raises(WrongSecretError):
                await dial(HOST, port_of(impostor), SECRET, "join")

    run(check())


def test_a_tunnel_carries_bytes_and_ends_with_its_session(tmp_path_factory):
    folder, sessions, data = tmp_path_factory.mktemp("t"), [], bytes(range(256)) * 4096

    async def echo(connection):
        while said := await connection.reader.read(4096):
            connection.writer.write(said)

    async def join(connection):
        sessions.append(Session(connection, SECRET))
        sessions[0].send(welcome=True)
        await sessions[0].wait_for_end()

    async def check():
        targets = {"join": join, "echo": exit_to(folder / "far", lambda: sessions[0])}
        async with (
            await asyncio.start_unix_server(closing_after(echo), folder / "far"),
            await open_gate(HOST, 0, SECRET, targets) as gate,
            await open_entrance(folder / "near", "echo", lambda: own),
        ):
            own = Session(await dial(HOST, port_of(gate), SECRET, "join"), SECRET, port_of(gate))
            assert await own.receive() == {"welcome": True}
            reader, writer = await asyncio.open_unix_connection(folder / "near")
            writer.write(data)
            assert await reader.readexactly(len(data)) == data
            sessions[0].end("Its shard died.")
            assert (await own.wait_for_end(), await reader.read()) == ("Its shard died.", b"")
            writer.close()

    run(check())


def test_both_views_are_named_and_a_flag_may_be_left_to_node_0():
    first = {"version": "0.1.0", "revision": "aaa", "--dtype": "float32"}
    assert disagreement(first, {"version": "0.1.0", "revision": "aaa"}, 1) is None
    refusal = disagreement(first, first | {"version": "0.2.0", "revision": "bbb"}, 1)
    assert refusal.startswith(
        "it has version 0.2.0, revision bbb, but node 0 has version 0.1.0, revision aaa."
    )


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
