"""The launcher's calls to the shards, from Describe to Warmup."""

import asyncio
import sys
from collections.abc import Awaitable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Self, TypeVar

import grpc

from graft_common.errors import LaunchError
from graft_launcher.config.cache_folders import cache_folder
from graft_launcher.config.flags.model import ModelFlags
from graft_launcher.config.flags.telemetry import TelemetryFlags
from graft_launcher.config.network import collector_url
from graft_proto import shard_pb2
from graft_proto.shard_pb2_grpc import ShardStub

Reply = TypeVar("Reply")

# A socket appears only after its process's imports, and gRPC's usual backoff would oversleep that by seconds.
EAGER_RECONNECT = (("grpc.initial_reconnect_backoff_ms", 100), ("grpc.max_reconnect_backoff_ms", 100))
EXIT_NOTICE_SECONDS = 2


def shard_command(socket: Path, rank: int, flags: ModelFlags, telemetry: TelemetryFlags) -> list[str]:
    weight_cache = cache_folder("weights", flags.weight_cache, flags.huggingface_hub_cache)
    return [
        *(sys.executable, "-P", "-m", "graft_server", "serve", "--follow-stdin"),
        *(f"--uds-path={socket}", f"--rank={rank}", f"--device={flags.execution.device}"),
        *(f"--weight-cache={weight_cache}", f"--weight-cache-bytes={flags.weight_cache_size}"),
        *(["--json-output"] if telemetry.json_output else []),
        *([f"--otlp-endpoint={collector_url(telemetry)}"] if telemetry.otlp_endpoint else []),
    ]


class ShardGroup:
    def __init__(self, sockets: Sequence[Path]) -> None:
        self._channels = [grpc.aio.insecure_channel(f"unix:{socket}", EAGER_RECONNECT) for socket in sockets]
        self._stubs = [ShardStub(channel) for channel in self._channels]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        for channel in self._channels:
            await channel.close()

    async def describe(self, request: shard_pb2.DescribeRequest) -> list[shard_pb2.Description]:
        calls = [stub.Describe(request, wait_for_ready=True) for stub in self._stubs]
        descriptions = await _replies("read the model's config", calls)
        for rank, description in enumerate(descriptions):
            if description.version != version("graft"):
                raise LaunchError(
                    f"Shard {rank} is Graft {description.version} and the launcher is {version('graft')}: "
                    "install one version for all."
                )
        return descriptions

    async def export_tokenizer(self, request: shard_pb2.ExportTokenizerRequest) -> None:
        await _replies("read the tokenizer", [self._stubs[0].ExportTokenizer(request)])

    async def load(self, requests: Sequence[shard_pb2.LoadRequest]) -> None:
        calls = [stub.Load(own, wait_for_ready=True) for stub, own in zip(self._stubs, requests, strict=True)]
        check_agreement(await _replies("load the model", calls))

    async def measure(self) -> list[shard_pb2.Measurement]:
        calls = [stub.ProfileRun(shard_pb2.ProfileRunRequest()) for stub in self._stubs]
        return await _replies("finish the profile run", calls)

    async def warm_up(self, kv_blocks: int = 0) -> list[shard_pb2.ShardState]:
        request = shard_pb2.WarmupRequest(kv_blocks=kv_blocks)
        return await _replies("warm up", [stub.Warmup(request) for stub in self._stubs])


def check_agreement(states: Sequence[shard_pb2.ShardState]) -> None:
    def view(rank: int) -> str:
        state, plan = states[rank], states[rank].plan
        return (
            f"shard {rank} is Graft {state.version} with plan {state.plan_digest[:12]} "
            f"({plan.model_id}, {plan.dtype}, {plan.kernels}, heads {list(plan.head_bounds)})"
        )

    for rank, state in enumerate(states):
        if (state.version, state.plan_digest) != (states[0].version, states[0].plan_digest):
            raise LaunchError(
                f"The shards disagree: {view(0)}, but {view(rank)}.\nGive all the same version and model "
                "files."
            )


async def _replies(action: str, calls: Sequence[Awaitable[Reply]]) -> list[Reply]:
    """Raises at the first failure, since the other ranks may wait for the failed one forever."""

    async def reply(rank: int, call: Awaitable[Reply]) -> Reply:
        try:
            return await call
        except grpc.aio.AioRpcError as error:
            if error.code() == grpc.StatusCode.INVALID_ARGUMENT:
                raise LaunchError(error.details()) from None
            # If a shard has died, the supervisor will soon know a better cause than a broken connection.
            if error.code() == grpc.StatusCode.UNAVAILABLE:
                await asyncio.sleep(EXIT_NOTICE_SECONDS)
            raise LaunchError(f"Shard {rank} could not {action}: {error.details()}") from None

    return await asyncio.gather(*(reply(rank, call) for rank, call in enumerate(calls)))
