"""The router's command line and environment, from the flags and the plan."""

from collections.abc import Sequence
from pathlib import Path

from graft_launcher.config.all_flags import Flags
from graft_launcher.config.flags.adapters import AdapterFlags
from graft_launcher.config.flags.batching import BatchingFlags
from graft_launcher.config.flags.images import ImageFlags
from graft_launcher.config.flags.lorax import IgnoredFlags
from graft_launcher.config.flags.openai import OpenAiFlags
from graft_launcher.config.flags.server import CorsFlags, LimitFlags, ServerFlags
from graft_launcher.config.flags.telemetry import TelemetryFlags
from graft_launcher.config.network import collector_url, listen_address
from graft_launcher.config.sampling_defaults import sampling_defaults
from graft_launcher.planning.plan import ServingPlan
from graft_store.models.sources import ModelFiles

# By the router's name for each. A list repeats the option, and None leaves it out.
Options = dict[str, object]


def router_arguments(
    flags: Flags,
    plan: ServingPlan,
    model: ModelFiles,
    shard_sockets: Sequence[Path],
    store_socket: Path,
    tokenizer_folder: Path,
    image_folder: Path,
) -> list[str]:
    settings: Options = {
        "shard-socket": list(shard_sockets),
        "store-socket": store_socket,
        "tokenizer-folder": tokenizer_folder,
        "image-folder": image_folder,
        "model-id": model.id,
        "model-sha": model.commit,
        "model-pipeline-tag": model.pipeline_tag,
        "max-input-length": plan.limits.input,
        "max-total-tokens": plan.limits.total,
        "adapter-memory-bytes": plan.adapter_bytes_per_rank,
        "adapter-host-memory-bytes": plan.host_adapter_bytes_per_rank or None,
        **_server_options(flags.server),
        **_limit_options(flags.limits),
        **_image_options(flags.images),
        **_batching_options(flags.batching),
        **_adapter_options(flags.adapters),
        **_openai_options(flags.openai, model.folder),
        **_telemetry_options(flags.telemetry),
        **_cors_options(flags.cors),
        **_ignored_options(flags.ignored),
    }
    # With "=", a value that starts with a dash is not taken for a flag.
    arguments = [
        f"--{name}={value}"
        for name, setting in settings.items()
        for value in (setting if isinstance(setting, list) else [setting])
        if value is not None
    ]
    switches = {
        "--json-output": flags.telemetry.json_output,
        "--log-prompts": flags.telemetry.log_prompts,
        "--gateway-lists-all-adapters": flags.telemetry.gateway_adapters == "all",
    }
    return [*arguments, *filter(switches.get, switches)]


def router_environment(flags: Flags, hub_token: str | None) -> dict[str, str]:
    """Secrets, which any user of the machine could read on a command line."""
    secrets = {
        "GRAFT_STARTUP_HUB_TOKEN": hub_token,
        "GRAFT_ADMIN_KEYS": "\n".join(map(str.strip, flags.adapters.admin_key or ())),
        "GRAFT_API_KEYS": "\n".join(map(str.strip, flags.server.api_key or ())),
    }
    return {name: value for name, value in secrets.items() if value}


def _server_options(flags: ServerFlags) -> Options:
    return {
        "hostname": listen_address(flags),
        "tenants-file": flags.tenants,
        "step-timeout-s": flags.step_timeout_s,
        "recovery-timeout-s": flags.recovery_timeout_s,
        "validation-workers": flags.validation_workers,
    }


def _limit_options(flags: LimitFlags) -> Options:
    return {
        "max-concurrent-requests": flags.max_concurrent_requests,
        "max-requests-per-adapter": flags.max_requests_per_adapter,
        "max-queue-time-s": flags.max_queue_time_s,
        "client-timeout-s": flags.client_timeout_s,
        "max-best-of": flags.max_best_of,
        "max-stop-sequences": flags.max_stop_sequences,
    }


def _image_options(flags: ImageFlags) -> Options:
    return {
        "max-images": flags.max_images,
        "max-image-bytes": flags.max_image_size,
        "image-space-bytes": flags.image_space,
    }


def _batching_options(flags: BatchingFlags) -> Options:
    return {
        "prefix-caching": flags.prefix_caching,
        "speculative-tokens": flags.speculative_tokens,
        "speculation-max-batch-size": flags.speculation_max_batch_size,
        "max-token-gap-s": flags.max_token_gap_s,
    }


def _adapter_options(flags: AdapterFlags) -> Options:
    preloaded = flags.preloaded_adapter_ids
    admin_scope = "confined" if flags.store.adapter_root else "any-adapter"
    return {
        "adapter-names-file": flags.adapter_names,
        "lora-module": flags.lora_modules,
        "open-admin": admin_scope if flags.open_admin else None,
        "max-active-adapters": flags.max_active_adapters,
        "adapter-cycle-time-s": flags.adapter_cycle_time_s,
        "default-adapter-source": flags.default_adapter_source or flags.adapter_source,
        "default-adapter-id": flags.adapter_id or None,
        "startup-adapter-source": flags.adapter_source if flags.adapter_id else None,
        "preloaded-adapter-id": preloaded,
        "preloaded-adapter-source": (flags.preloaded_adapter_source or flags.adapter_source)
        if preloaded
        else None,
        "dynamic-adapters": flags.dynamic_adapters
        or ("false" if preloaded or flags.merge_adapter_weights else "true"),
    }


def _openai_options(flags: OpenAiFlags, model_folder: Path) -> Options:
    return {
        "served-model-name": flags.served_model_name,
        "sampling-defaults": sampling_defaults(flags, model_folder),
        "logprobs-mode": flags.logprobs_mode,
        "max-logprobs": flags.max_logprobs,
        "exclude-tools-when-tool-choice-none": flags.exclude_tools_when_tool_choice_none,
    }


def _telemetry_options(flags: TelemetryFlags) -> Options:
    return {
        "otlp-endpoint": collector_url(flags),
        "adapter-metrics": flags.adapter_metrics or None,
    }


def _cors_options(flags: CorsFlags) -> Options:
    return {
        "cors-allow-origin": flags.cors_allow_origin,
        "cors-allow-method": flags.cors_allow_method,
        "cors-allow-header": flags.cors_allow_header,
        "cors-expose-header": flags.cors_expose_header,
        "cors-allow-credentials": flags.cors_allow_credentials,
    }


def _ignored_options(flags: IgnoredFlags) -> Options:
    return {
        # Only echoed in /info, where LoRAX's clients expect its defaults.
        "waiting-served-ratio": 1.2 if flags.waiting_served_ratio is None else flags.waiting_served_ratio,
        "max-waiting-tokens": 20 if flags.max_waiting_tokens is None else flags.max_waiting_tokens,
        "eager-prefill": flags.eager_prefill or "true",
    }
