"""Answers the calls of `shard.proto`."""

import gc
import logging
import math
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import grpc
import torch
from grpc_interceptor import ExceptionToStatusInterceptor
from grpc_interceptor.exceptions import FailedPrecondition, GrpcException

from graft_common.errors import RefusalError, first_line
from graft_proto import shard_pb2 as pb
from graft_proto import shard_pb2_grpc
from graft_server.distributed.parallel_state import Rendezvous
from graft_server.kernels.interface import BLOCK_SIZE
from graft_server.kernels.selection.candidates import default_dtype
from graft_server.kernels.selection.selector import read_traits
from graft_server.models.config import read_config
from graft_server.multimodal.footprint import vision_footprint
from graft_server.platforms.device import device_name, free_memory, select_device, use_device
from graft_server.service.messages import (
    TASKS,
    read_adapter_files,
    read_image,
    read_plan,
    read_step,
    write_adapter,
    write_cache_groups,
    write_heads,
    write_reply,
    write_span,
)
from graft_server.service.mirror import Mirror
from graft_server.service.overlap import prefetched
from graft_server.spec.cache_groups import cache_groups
from graft_server.text.export import export_tokenizer
from graft_server.weights.weight_cache import WeightCacheSettings
from graft_server.worker.async_output import AsyncStepOutput
from graft_server.worker.shard import Shard, dtype_name

logger = logging.getLogger(__name__)


class ShardServicer(shard_pb2_grpc.ShardServicer):
    def __init__(self, rank: int, device: str, weight_cache: WeightCacheSettings | None) -> None:
        self._weight_cache = weight_cache
        self._rank = rank
        self._wanted_device = device
        self._loaded: Shard | None = None
        self._mirror: Mirror | None = None
        self._epoch = 0
        self._warm = False
        self._stepping = threading.Lock()

    @cached_property
    def _device(self) -> torch.device:
        return select_device(self._rank, self._wanted_device)

    @property
    def _shard(self) -> Shard:
        """Calls come on any thread, so this also points the thread at the shard's device."""
        if self._loaded is None:
            raise FailedPrecondition("The model is not loaded yet.")
        use_device(self._device)
        return self._loaded

    def Describe(self, request: pb.DescribeRequest, context: object) -> pb.Description:
        device, folder = self._device, Path(request.model_folder)
        config = read_config(folder, request.quantize, request.model_impl, request.trust_remote_code)
        spec, quantization = config.spec, config.quantization
        packed = spec.expert_projections if quantization.name == "mxfp4" else spec.projections
        vision = vision_footprint(folder, config)
        return pb.Description(
            version=version("graft"),
            device_type=device.type,
            device_name=device_name(device),
            free_memory_bytes=free_memory(device),
            task=TASKS[spec.task],
            is_encoder=spec.is_encoder,
            model_type=config.model_type,
            model_impl=config.model_impl,
            dtype=dtype_name(default_dtype(config.dtype, config.model_type, read_traits(device))),
            parameters=spec.parameters,
            quantization=quantization.name,
            packed_parameters=quantization.packed_parameters(
                sum(math.prod(shape) * n for shape, n in packed.items())
            ),
            packed_bytes=quantization.packed_bytes(packed),
            fp8_cache=quantization.fp8_cache,
            layers=spec.num_layers,
            heads=spec.num_heads,
            kv_shapes=[
                pb.KvShape(heads=heads, head_size=size)
                for heads, size in sorted(set(spec.kv_shapes.values()))
            ],
            state_bytes=torch.float32.itemsize * sum(spec.state_sizes.values()),
            state_layers=list(spec.state_sizes),
            max_positions=spec.max_positions,
            block_size=BLOCK_SIZE,
            step_bytes_per_token=config.step_bytes[0],
            step_fixed_bytes=config.step_bytes[1],
            vision=pb.VisionFootprint(**asdict(vision)) if vision else None,
            adapter_parameters=spec.adapter_parameters,
            layer_parameters=sum(math.prod(shape) * n for shape, n in spec.projections.items())
            // spec.num_layers,
            table_parameters=spec.vocab_size * spec.hidden_size,
            cache_groups=write_cache_groups(cache_groups(spec)),
            lacks_bfloat16=read_traits(device).lacks_bfloat16,
        )

    def ExportTokenizer(self, request: pb.ExportTokenizerRequest, context: object) -> pb.ExportTokenizerReply:
        override = Path(request.tokenizer_config_path) if request.tokenizer_config_path else None
        folder = Path(request.model_folder)
        options = read_config(folder, "", request.model_impl, request.trust_remote_code).export_options
        export_tokenizer(folder, Path(request.output_folder), options, override, request.trust_remote_code)
        return pb.ExportTokenizerReply()

    def Load(self, request: pb.LoadRequest, context: object) -> pb.ShardState:
        plan, device = read_plan(request.plan), self._device
        self._epoch = request.epoch
        tokenizer_folder = Path(request.tokenizer_folder) if request.rank == 0 else None
        if request.mirror_socket:
            self._mirror = Mirror(request.mirror_socket)
        rendezvous = Rendezvous(request.rendezvous, request.interface)
        self._loaded = Shard(
            plan,
            Path(request.model_folder),
            device,
            request.rank,
            rendezvous,
            tokenizer_folder,
            request.ranks_on_node,
            self._weight_cache,
        )
        return self._state()

    def ProfileRun(self, request: pb.ProfileRunRequest, context: object) -> pb.Measurement:
        with self._stepping:
            self._shard.profile_run()
        return pb.Measurement(free_memory_bytes=free_memory(self._device))

    def Warmup(self, request: pb.WarmupRequest, context: object) -> pb.ShardState:
        with self._stepping:
            if request.kv_blocks:
                self._shard.resize_kv_cache(request.kv_blocks)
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
        if self._mirror:
            files = self._mirror.own_copy(files)
        return write_adapter(self._shard.prepare_adapter(request.handle, files))

    def ExpandPrompt(self, request: pb.ExpandPromptRequest, context: object) -> pb.ExpandedPrompt:
        tokens, spans = self._shard.expand_prompt(
            request.text,
            list(map(read_image, request.images)),
            request.add_special_tokens,
            Path(request.tokenizer_file) if request.tokenizer_file else None,
        )
        return pb.ExpandedPrompt(tokens=tokens, spans=map(write_span, spans))

    def Run(self, request_iterator: Iterator[pb.Step], context: object) -> Iterator[pb.StepReply]:
        def start_steps() -> Iterator[tuple[pb.Step, AsyncStepOutput]]:
            runner = self._shard.runner
            with self._stepping:
                try:
                    for step in prefetched(lambda: request_iterator):
                        yield step, runner.start(read_step(step))
                finally:
                    runner.reset()

        for step, started in prefetched(start_steps):
            results = started.results()
            yield write_reply(step, results if self._shard.has_results else (), started.encoding)

    def _state(self) -> pb.ShardState:
        shard, vision = self._shard, None
        if shard.vision:
            vision = pb.Vision(
                placeholder=shard.vision.placeholder,
                bidirectional=bool(shard.vision.spec.bidirectional_layers),
                cross_attention=bool(shard.vision.spec.cross_attention_layers),
            )
        return pb.ShardState(
            version=version("graft"),
            plan_digest=shard.plan_digest,
            plan=pb.Plan(**asdict(shard.plan)),
            device_type=self._device.type,
            heads=write_heads(shard.heads),
            block_size=BLOCK_SIZE,
            vocab_size=shard.spec.vocab_size,
            rope_fixed_until=shard.rope_fixed_until,
            rope_has_two_regimes=shard.rope_has_two_regimes,
            steps_in_flight=shard.steps_in_flight,
            weight_bytes=shard.weight_bytes,
            kv_bytes=shard.kv_bytes,
            threads=shard.threads,
            notices=shard.notices,
            epoch=self._epoch,
            cache_groups=write_cache_groups(shard.cache_groups),
            copies_states=shard.copies_states,
            vision=vision,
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


def start_server(
    socket: Path,
    rank: int,
    device: str,
    otlp_endpoint: str | None,
    weight_cache: WeightCacheSettings | None = None,
) -> grpc.Server:
    tracing = []
    if otlp_endpoint:
        from graft_server.service.traces import tracing_interceptors

        tracing = tracing_interceptors(otlp_endpoint, rank)
    server = grpc.server(
        ThreadPoolExecutor(max_workers=32),
        interceptors=[*tracing, StatusFromError()],
        options=[("grpc.max_receive_message_length", -1)],
    )
    register: Callable[[ShardServicer, grpc.Server], None] = shard_pb2_grpc.add_ShardServicer_to_server
    register(ShardServicer(rank, device, weight_cache), server)
    server.add_insecure_port(f"unix:{socket}")
    server.start()
    return server
