"""The store's settings, from the flags."""

from ipaddress import ip_network
from pathlib import Path

from graft_common.errors import LaunchError
from graft_launcher.config.cache_folders import cache_folder
from graft_launcher.config.flags.adapters import AdapterFlags
from graft_launcher.config.flags.images import ImageFlags
from graft_launcher.config.flags.telemetry import TelemetryFlags
from graft_launcher.config.network import collector_url
from graft_store.settings import ImageSettings, StoreSettings
from graft_store.sources.hub_access import hub_cache_folder


def store_settings(
    adapters: AdapterFlags,
    images: ImageFlags,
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
        images=image_settings(images),
        json_output=telemetry.json_output,
        otlp_endpoint=collector_url(telemetry),
        upstream_socket=upstream_socket,
    )


def image_settings(flags: ImageFlags) -> ImageSettings:
    try:
        networks = tuple(ip_network(network.strip()) for network in flags.image_network or ())
    except ValueError as error:
        raise LaunchError(
            f"--image-network must be an address or a network such as 10.1.0.0/16, not a name: {error}."
        ) from None
    # The router lets a body have three of the largest images, which base64 makes a third larger.
    if flags.image_space < 5 * flags.max_image_size:
        raise LaunchError("--image-space must be at least five times --max-image-size.")
    return ImageSettings(
        max_bytes=flags.max_image_size,
        max_pixels=flags.max_image_pixels,
        from_public_addresses=flags.image_urls == "public",
        networks=networks,
        timeout_seconds=flags.image_timeout_s,
    )
