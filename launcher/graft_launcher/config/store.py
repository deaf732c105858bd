"""The store's settings, from the flags."""

from pathlib import Path

from graft_launcher.config.cache_folders import cache_folder
from graft_launcher.config.flags.adapters import AdapterFlags
from graft_launcher.config.flags.telemetry import TelemetryFlags
from graft_launcher.config.network import collector_url
from graft_store.settings import StoreSettings
from graft_store.sources.hub_access import hub_cache_folder


def store_settings(
    adapters: AdapterFlags,
    telemetry: TelemetryFlags,
    given_hub_cache: Path | None,
    socket: Path,
    upstream_socket: Path | None = None,
) -> StoreSettings:
    flags, hub_cache = adapters.store, hub_cache_folder(given_hub_cache)
    return StoreSettings(
        socket=socket,
        adapter_cache=cache_folder("adapters", flags.adapter_cache, given_hub_cache),
        hub_cache=hub_cache,
        adapter_roots=tuple(flags.adapter_root or ()),
        adapter_buckets=tuple(flags.adapter_bucket or ()),
        startup_s3_ids=tuple(each for source, each in adapters.loaded_at_start() if source == "s3"),
        disk_bytes=flags.adapter_disk,
        max_adapter_bytes=min(flags.adapter_max_size, flags.adapter_disk),
        recheck_seconds=flags.adapter_recheck_s,
        grace_seconds=flags.adapter_grace_s,
        timeout_seconds=flags.adapter_timeout_s,
        json_output=telemetry.json_output,
        otlp_endpoint=collector_url(telemetry),
        upstream_socket=upstream_socket,
    )
