"""What can be decided from the flags alone, before anything is started or downloaded."""

import ipaddress
import re
from collections.abc import Mapping

from graft_common.errors import LaunchError
from graft_launcher.config.all_flags import Flags
from graft_launcher.config.flags.adapters import AdapterFlags
from graft_launcher.config.flags.declaration import (
    changed_flags,
    flag_name,
    help_text,
)
from graft_launcher.config.flags.lorax import RefusedFlags
from graft_launcher.config.flags.model import ExecutionFlags, ModelFlags
from graft_launcher.config.flags.nodes import NodeFlags
from graft_launcher.config.network import collector_url, listen_address
from graft_launcher.config.sampling_defaults import read_overrides
from graft_launcher.config.store import image_settings

SHORTEST_SECRET = 16


def check_flags(flags: Flags) -> None:
    refuse_unserved(flags.refused)
    _refuse_contradictions(flags)
    _check_keys("api_key", flags.server.api_key, without="let anyone call")
    _check_keys("admin_key", flags.adapters.admin_key, without="close the admin routes")
    _check_adapter_flags(flags.adapters)
    _check_access(flags)
    read_overrides(flags.openai)
    image_settings(flags.images)
    _check_node_flags(flags.nodes, will_serve=not (flags.model.dry_run or flags.model.download_only))
    collector_url(flags.telemetry)
    _check_model_files(flags.model)


def refuse_unserved(flags: RefusedFlags) -> None:
    for field in changed_flags(flags):
        raise LaunchError(f"{flag_name(field)} is refused. {help_text(RefusedFlags, field)}")


def shard_count(flags: ExecutionFlags, environment: Mapping[str, str]) -> int:
    if flags.sharded == "false":
        return 1
    devices = environment.get("CUDA_VISIBLE_DEVICES", environment.get("NVIDIA_VISIBLE_DEVICES", ""))
    count = flags.num_shard or len(devices.strip(", ").split(","))
    if flags.sharded == "true" and count < 2:
        raise LaunchError("--sharded true needs two or more shards: set --num-shard, or drop --sharded.")
    return count


def _check_model_files(flags: ModelFlags) -> None:
    if flags.tokenizer_config_path and not flags.tokenizer_config_path.is_file():
        raise LaunchError(f"--tokenizer-config-path {flags.tokenizer_config_path} is not a file.")
    if flags.weights_cache_override and not any(flags.weights_cache_override.glob("*.safetensors")):
        raise LaunchError(
            f"--weights-cache-override {flags.weights_cache_override} holds no safetensors files."
        )


def _check_keys(field: str, keys: list[str] | None, without: str) -> None:
    for key in map(str.strip, keys or ()):
        if not key or not key.isprintable():
            fault = "has a control character" if key else "is empty"
            raise LaunchError(
                f"{flag_name(field)} or {field.upper()} {fault}: give a secret, or set neither to {without}."
            )


def _check_access(flags: Flags) -> None:
    tenants, roots = flags.server.tenants, flags.adapters.store.adapter_root or ()
    if tenants and not tenants.is_file():
        raise LaunchError(
            f"--tenants {tenants} is not a file. Make one with `graft key NAME --tenants FILE`."
        )
    if not flags.adapters.open_admin:
        return
    if tenants:
        raise LaunchError("--open-admin would let each tenant change the others' adapters: use --admin-key.")
    is_confined = roots and all(root.resolve() != root.resolve().parent for root in roots)
    if not (is_confined or ipaddress.ip_address(listen_address(flags.server)).is_loopback):
        raise LaunchError(
            "--open-admin would let anyone on the network load any folder: listen on 127.0.0.1, or name the "
            "trainer's folder with --adapter-root."
        )


def _check_adapter_flags(flags: AdapterFlags) -> None:
    if flags.memory.adapter_memory is not None and flags.memory.adapter_memory_fraction is not None:
        raise LaunchError("--adapter-memory and --adapter-memory-fraction set the same thing: drop one.")
    for root in flags.store.adapter_root or ():
        if not root.is_dir():
            raise LaunchError(f"--adapter-root {root} is not a folder.")
    for place in flags.store.adapter_bucket or ():
        if not re.fullmatch(r"(s3://)?\w[\w.-]+(/[^*]*)?", place):
            raise LaunchError(f"--adapter-bucket {place!r} must be a bucket's name, or bucket/prefix.")
    if flags.adapter_names and not flags.adapter_names.is_file():
        raise LaunchError(f"--adapter-names {flags.adapter_names} is not a file.")
    names = [module.partition("=")[0] for module in flags.lora_modules or ()]
    for module in flags.lora_modules or ():
        name, _, adapter_id = module.partition("=")
        if not (name and adapter_id) or names.count(name) > 1:
            raise LaunchError(f"--lora-modules {module!r} must be NAME=ID, with a name of its own.")
    if flags.merge_adapter_weights:
        if not flags.adapter_id:
            raise LaunchError("--merge-adapter-weights needs the adapter to merge: add --adapter-id.")
        others = {
            "--preloaded-adapter-ids": flags.preloaded_adapter_ids,
            "--adapter-names": flags.adapter_names,
            "--lora-modules": flags.lora_modules,
            "--dynamic-adapters true": flags.dynamic_adapters == "true",
        }
        for name in filter(others.get, others):
            raise LaunchError(f"--merge-adapter-weights serves one adapter and {name} others: drop one.")


def _check_node_flags(flags: NodeFlags, will_serve: bool) -> None:
    if flags.node_rank >= flags.nnodes:
        raise LaunchError(
            f"--node-rank {flags.node_rank} must be less than --nnodes, which is {flags.nnodes}."
        )
    if flags.nnodes == 1 or not will_serve:
        return
    if not flags.master_addr:
        raise LaunchError(f"--nnodes {flags.nnodes} needs node 0's address: add --master-addr.")
    if len(flags.node_secret or "") < SHORTEST_SECRET:
        raise LaunchError(
            f"--nnodes {flags.nnodes} with --master-addr needs a --node-secret of {SHORTEST_SECRET} or more "
            "characters: set NODE_SECRET on every node to one result of `openssl rand -hex 32`."
        )


def _refuse_contradictions(flags: Flags) -> None:
    model, limits, batching = flags.model, flags.limits, flags.batching
    adapters, cors = flags.adapters, flags.cors
    if batching.graphs.compile and batching.graphs.eager:
        raise LaunchError("--compile and --eager contradict each other: drop one.")
    if model.device_memory is not None and not model.dry_run:
        raise LaunchError(
            "--device-memory is for --dry-run. To leave room on a GPU, use --cuda-memory-fraction."
        )
    if model.execution.sharded == "false" and (model.execution.num_shard or 1) > 1:
        raise LaunchError(f"--sharded false contradicts --num-shard {model.execution.num_shard}: drop one.")
    if (
        limits.max_input_length
        and limits.max_total_tokens
        and limits.max_input_length >= limits.max_total_tokens
    ):
        raise LaunchError(
            f"--max-input-length {limits.max_input_length} leaves no room for output: "
            f"it must be less than --max-total-tokens {limits.max_total_tokens}."
        )
    kv_tokens = batching.max_batch_total_tokens
    for field in ("max_total_tokens", "max_input_length"):
        if kv_tokens and kv_tokens < (getattr(limits, field) or 0):
            raise LaunchError(
                f"--max-batch-total-tokens {kv_tokens} cannot hold one request: "
                f"it must be at least {flag_name(field)} {getattr(limits, field)}."
            )
    preloaded = len(set(adapters.preloaded_adapter_ids or ()))
    if preloaded > adapters.max_active_adapters:
        raise LaunchError(
            f"--max-active-adapters {adapters.max_active_adapters} is less than the {preloaded} adapters of "
            "--preloaded-adapter-ids: raise it, or preload fewer."
        )
    if cors.cors_allow_credentials == "true" and "*" in (cors.cors_allow_origin or ["*"]):
        raise LaunchError(
            "--cors-allow-credentials true does not work in browsers while any origin is allowed: "
            "name the origins with --cors-allow-origin."
        )
