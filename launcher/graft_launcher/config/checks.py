"""What can be decided from the flags alone, before anything is started or downloaded."""

import contextlib
import errno
import ipaddress
import re
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

from graft_common.errors import LaunchError
from graft_launcher.config.flags import Flags, Group, flag_name, help_of_group

SHORTEST_SECRET = 16
DEFAULT_OTLP_PORTS = {"http": 4317, "https": 443}
# Beside those of the groups "Model" and "Across nodes".
READ_ON_EVERY_NODE = (
    "json_output",
    "otlp_endpoint",
    "env",
    "adapter_cache",
    "adapter_disk",
    "adapter_timeout_s",
    "quantize",
)
READ_ON_NODE_0 = ("kernels", "moe_kernel", "tokenizer_config_path")


def check_flags(flags: Flags) -> None:
    _refuse_unserved(flags)
    _refuse_contradictions(flags)
    _check_keys(flags)
    _check_adapter_flags(flags)
    _check_node_flags(flags)
    collector_url(flags)
    if flags.tokenizer_config_path and not flags.tokenizer_config_path.is_file():
        raise LaunchError(f"--tokenizer-config-path {flags.tokenizer_config_path} is not a file.")
    if flags.weights_cache_override and not any(flags.weights_cache_override.glob("*.safetensors")):
        raise LaunchError(
            f"--weights-cache-override {flags.weights_cache_override} holds no safetensors files."
        )


def flag_notices(flags: Flags) -> list[str]:
    """A line for each flag that was given and does not do what it did in LoRAX, or what its name suggests."""
    notices = [f"{name} has no effect. {reason}" for name, reason in _given(flags, Group.NO_EFFECT).items()]
    if flags.preloaded_adapter_source and not flags.preloaded_adapter_ids:
        notices.append("--preloaded-adapter-source has no effect without --preloaded-adapter-ids.")
    if flags.merge_adapter_weights:
        notices.append(
            "--merge-adapter-weights gives the merged model's answers, though the weights are not folded."
        )
    if flags.speculation_max_batch_size != Flags.speculation_max_batch_size and not flags.speculative_tokens:
        notices.append("--speculation-max-batch-size has no effect. It needs --speculative-tokens.")
    return notices + _node_notices(flags)


def _node_notices(flags: Flags) -> list[str]:
    given = [field for field in Flags.__annotations__ if getattr(flags, field) != getattr(Flags, field)]
    if flags.nnodes == 1:
        unused = (field for field in given if field in ("master_addr", "master_port", "node_secret"))
        return [f"{flag_name(field)} has no effect. It is for --nnodes 2 or more." for field in unused]
    own = {*help_of_group(Group.MODEL), *help_of_group(Group.NODES), *READ_ON_EVERY_NODE} - {*READ_ON_NODE_0}
    names = ", ".join(flag_name(field) for field in given if field not in own)
    return [f"Only node 0's values count for: {names}."] if flags.node_rank and names else []


def shard_count(flags: Flags, environment: Mapping[str, str]) -> int:
    if flags.sharded == "false":
        return 1
    devices = environment.get("CUDA_VISIBLE_DEVICES", environment.get("NVIDIA_VISIBLE_DEVICES", ""))
    count = flags.num_shard or len(devices.strip(", ").split(","))
    if flags.sharded == "true" and count < 2:
        raise LaunchError("--sharded true needs two or more shards: set --num-shard, or drop --sharded.")
    return count


def listen_address(flags: Flags) -> str:
    if is_ip_address(flags.hostname):
        return flags.hostname
    if flags.hostname.lower() == "localhost":  # Whatever a resolver says.
        return "127.0.0.1"
    try:
        found = socket.getaddrinfo(flags.hostname, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise LaunchError(
            f"--hostname {flags.hostname!r} is neither an IP address nor a known name: "
            "use localhost for this machine alone, or 0.0.0.0 for every interface."
        ) from None
    return str(min(found, key=lambda each: each[0] != socket.AF_INET)[4][0])


def collector_url(flags: Flags) -> str | None:
    """With its scheme and port, since the Rust and Python exporters have different defaults for them."""
    if not (given := flags.otlp_endpoint):
        return None
    with contextlib.suppress(ValueError):
        url = urlsplit(given if "://" in given else f"http://{given}")
        is_bare = (
            re.fullmatch(r"[\w.:\[\]-]+", url.netloc, re.ASCII) and url.path in ("", "/") and not url.query
        )
        if url.scheme in ("http", "https") and url.hostname and is_bare:
            host = f"[{url.hostname}]" if ":" in url.hostname else url.hostname
            return f"{url.scheme}://{host}:{url.port or DEFAULT_OTLP_PORTS[url.scheme]}"
    # Without the value, which may hold a password.
    raise LaunchError(
        "--otlp-endpoint must be HOST:PORT, http://HOST:PORT or https://HOST:PORT, with no path: it takes "
        "OTLP over gRPC, usually on port 4317. Credentials go in OTEL_EXPORTER_OTLP_HEADERS."
    )


def check_port(address: str, port: int) -> None:
    """The router binds only after warm-up, which is too late to learn that the port is taken."""
    try:
        socket.create_server(
            (address, port), family=socket.AF_INET6 if ":" in address else socket.AF_INET
        ).close()
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise LaunchError(
                f"Port {port} is already in use on {address}: stop what is using it, "
                "or choose another with --port."
            ) from None
        raise LaunchError(
            f"Cannot listen on {address} port {port}: {error.strerror}. Choose another --hostname or --port."
        ) from None


def is_ip_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def _given(flags: Flags, group: Group) -> dict[str, str]:
    return {
        flag_name(field): help_text
        for field, help_text in help_of_group(group).items()
        if getattr(flags, field) is not getattr(Flags, field)
    }


def _refuse_unserved(flags: Flags) -> None:
    for name, reason in _given(flags, Group.REFUSED).items():
        raise LaunchError(f"{name} is refused. {reason}")


def _check_keys(flags: Flags) -> None:
    for field, without in {"api_key": "let anyone call", "admin_key": "close the admin routes"}.items():
        for key in map(str.strip, getattr(flags, field) or ()):
            if not key or not key.isprintable():
                fault = "has a control character" if key else "is empty"
                raise LaunchError(
                    f"{flag_name(field)} or {field.upper()} {fault}: "
                    f"give a secret, or set neither to {without}."
                )


def _check_adapter_flags(flags: Flags) -> None:
    if flags.adapter_memory is not None and flags.adapter_memory_fraction is not None:
        raise LaunchError("--adapter-memory and --adapter-memory-fraction set the same thing: drop one.")
    for root in flags.adapter_root or ():
        if not root.is_dir():
            raise LaunchError(f"--adapter-root {root} is not a folder.")
    for place in flags.adapter_bucket or ():
        if not re.fullmatch(r"(s3://)?\w[\w.-]+(/[^*]*)?", place):
            raise LaunchError(f"--adapter-bucket {place!r} must be a bucket's name, or bucket/prefix.")
    if flags.adapter_names and not flags.adapter_names.is_file():
        raise LaunchError(f"--adapter-names {flags.adapter_names} is not a file.")
    if flags.merge_adapter_weights:
        if not flags.adapter_id:
            raise LaunchError("--merge-adapter-weights needs the adapter to merge: add --adapter-id.")
        others = {
            "--preloaded-adapter-ids": flags.preloaded_adapter_ids,
            "--adapter-names": flags.adapter_names,
            "--dynamic-adapters true": flags.dynamic_adapters == "true",
        }
        for name in filter(others.get, others):
            raise LaunchError(f"--merge-adapter-weights serves one adapter and {name} others: drop one.")


def _check_node_flags(flags: Flags) -> None:
    if flags.node_rank >= flags.nnodes:
        raise LaunchError(
            f"--node-rank {flags.node_rank} must be less than --nnodes, which is {flags.nnodes}."
        )
    if flags.nnodes == 1 or flags.dry_run or flags.download_only:
        return
    if not flags.master_addr:
        raise LaunchError(f"--nnodes {flags.nnodes} needs node 0's address: add --master-addr.")
    if len(flags.node_secret or "") < SHORTEST_SECRET:
        raise LaunchError(
            f"--nnodes {flags.nnodes} with --master-addr needs a --node-secret of {SHORTEST_SECRET} or more "
            "characters: set NODE_SECRET on every node to one result of `openssl rand -hex 32`."
        )


def _refuse_contradictions(flags: Flags) -> None:
    if flags.compile and flags.eager:
        raise LaunchError("--compile and --eager contradict each other: drop one.")
    if flags.device_memory is not None and not flags.dry_run:
        raise LaunchError(
            "--device-memory is for --dry-run. To leave room on a GPU, use --cuda-memory-fraction."
        )
    if flags.sharded == "false" and (flags.num_shard or 1) > 1:
        raise LaunchError(f"--sharded false contradicts --num-shard {flags.num_shard}: drop one.")
    if flags.max_input_length and flags.max_total_tokens and flags.max_input_length >= flags.max_total_tokens:
        raise LaunchError(
            f"--max-input-length {flags.max_input_length} leaves no room for an answer: "
            f"it must be less than --max-total-tokens {flags.max_total_tokens}."
        )
    pool = flags.max_batch_total_tokens
    for field in ("max_total_tokens", "max_input_length"):
        if pool and pool < (getattr(flags, field) or 0):
            raise LaunchError(
                f"--max-batch-total-tokens {pool} cannot hold one request: "
                f"it must be at least {flag_name(field)} {getattr(flags, field)}."
            )
    preloaded = len(set(flags.preloaded_adapter_ids or ()))
    if preloaded > flags.max_active_adapters:
        raise LaunchError(
            f"--max-active-adapters {flags.max_active_adapters} is less than the {preloaded} adapters of "
            "--preloaded-adapter-ids: raise it, or preload fewer."
        )
    if flags.cors_allow_credentials == "true" and "*" in (flags.cors_allow_origin or ["*"]):
        raise LaunchError(
            "--cors-allow-credentials true does not work in browsers while any origin is allowed: "
            "name the origins with --cors-allow-origin."
        )
