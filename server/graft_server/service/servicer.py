"""Answers the calls of `shard.proto`."""

import gc
import logging
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import grpc
from grpc_interceptor import ExceptionToStatusInterceptor
from grpc_interceptor.exceptions import FailedPrecondition, GrpcException

from graft_proto import shard_pb2 as pb
from graft_proto import shard_pb2_grpc
from graft_server.device import device_name, free_memory, pick_device
from graft_server.errors import RefusalError, first_line
from graft_server.kernels.interface import BLOCK_TOKENS
from graft_server.models.config import read_config
from graft_server.models.footprint import step_bytes_per_token, step_fixed_bytes
from graft_server.service.messages import read_adapter_files, read_plan, read_step, write_adapter, write_reply
from graft_server.shard import Shard, dtype_name
from graft_server.text.export import export_tokenizer
from graft_server.text.own_tokenizers import OwnTokenizers

logger = logging.getLogger(__name__)

TASKS = {"generate": pb.TASK_GENERATE, "embed": pb.TASK_EMBED, "classify": pb.TASK_CLASSIFY_TOKENS}


class ShardServicer(shard_pb2_grpc.ShardServicer):
    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._loaded: Shard | None = None
        self._tokenizers: OwnTokenizers | None = None
        self._epoch = 0
        self._warm = False
        self._stepping = threading.Lock()

    @property
    def _shard(self) -> Shard:
        if self._loaded is None:
            raise FailedPrecondition("The model is not loaded yet.")
        return self._loaded

    def Describe(self, request: pb.DescribeRequest, context: object) -> pb.Description:
        device, config = pick_device(self._rank), read_config(Path(request.model_folder))
        spec = config.spec
        return pb.Description(
            version=version("graft"),
            device_type=device.type,
            device_name=device_name(device),
            free_memory_bytes=free_memory(device),
            task=TASKS[spec.task],
            model_type=config.model_type,
            dtype=dtype_name(config.dtype),
            parameters=spec.parameters,
            layers=spec.layers,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_size=spec.head_size,
            max_positions=spec.max_positions,
            block_tokens=BLOCK_TOKENS,
            step_bytes_per_token=step_bytes_per_token(spec),
            step_fixed_bytes=step_fixed_bytes(spec),
            adapter_parameters=spec.adapter_parameters,
        )

    def ExportTokenizer(self, request: pb.ExportTokenizerRequest, context: object) -> pb.ExportTokenizerReply:
        override = Path(request.tokenizer_config_path) if request.tokenizer_config_path else None
        export_tokenizer(
            Path(request.model_folder), Path(request.output_folder), override, request.trust_remote_code
        )
        return pb.ExportTokenizerReply()

    def Load(self, request: pb.LoadRequest, context: object) -> pb.ShardState:
        plan, device = read_plan(request.plan), pick_device(self._rank)
        self._epoch = request.epoch
        if request.rank == 0:
            self._tokenizers = OwnTokenizers(Path(request.model_folder), Path(request.tokenizer_folder))
        self._loaded = Shard(plan, Path(request.model_folder), device, request.rank, request.rendezvous)
        return self._state()

    def Warmup(self, request: pb.WarmupRequest, context: object) -> pb.ShardState:
        with self._stepping:
            self._shard.warm_up()
        # Otherwise a full collection walks torch's million objects in the middle of some step.
        gc.freeze()
        self._warm = True
        return self._state()

    def Health(self, request: pb.HealthRequest, context: object) -> pb.ShardState:
        if not self._warm:
            raise FailedPrecondition("The model has not warmed up yet.")
        return self._state()

    def PrepareAdapter(self, request: pb.PrepareAdapterRequest, context: object) -> pb.PreparedAdapter:
        files = read_adapter_files(request)
        return write_adapter(self._shard.prepare_adapter(request.handle, files, self._tokenizers))

    def Run(self, request_iterator: Iterator[pb.Step], context: object) -> Iterator[pb.StepReply]:
        runner = self._shard.runner
        with self._stepping:
            try:
                for step in request_iterator:
                    results = runner.run(read_step(step))
                    yield write_reply(step, results if self._rank == 0 else ())
            finally:
                runner.forget()

    def _state(self) -> pb.ShardState:
        shard = self._shard
        return pb.ShardState(
            version=version("graft"),
            plan_digest=shard.plan_digest,
            plan=pb.Plan(**asdict(shard.plan)),
            device_type=pick_device(self._rank).type,
            task=TASKS[shard.spec.task],
            block_tokens=BLOCK_TOKENS,
            vocab_size=shard.spec.vocab_size,
            steps_in_flight=1,
            weight_bytes=shard.weight_bytes,
            kv_bytes=shard.kv_bytes,
            threads=shard.threads,
            notices=shard.notices,
            labels=shard.spec.labels,
            epoch=self._epoch,
        )


class StatusFromError(ExceptionToStatusInterceptor):
    """A refusal is the user's to read; anything else is ours, and is logged in full."""

    def handle_exception(
        self, ex: Exception, request_or_iterator: Any, context: grpc.ServicerContext, method_name: str
    ) -> Any:
        if isinstance(ex, RefusalError):
            # Names from users' files can be of any length, and a status travels in a header.
            context.abort(
                grpc.StatusCode.INVALID_ARGUMENT,
                str(ex).encode(errors="replace")[:2000].decode(errors="ignore"),
            )
        if isinstance(ex, GrpcException):
            context.abort(ex.status_code, ex.details)
        if context.is_active():
            logger.error("%s failed", method_name, exc_info=ex)
        context.abort(grpc.StatusCode.INTERNAL, f"{type(ex).__name__}: {first_line(ex)}")


def start_server(socket: Path, rank: int) -> grpc.Server:
    server = grpc.server(
        ThreadPoolExecutor(max_workers=32),
        interceptors=[StatusFromError()],
        options=[("grpc.max_receive_message_length", -1)],
    )
    register: Callable[[ShardServicer, grpc.Server], None] = shard_pb2_grpc.add_ShardServicer_to_server
    register(ShardServicer(rank), server)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server
