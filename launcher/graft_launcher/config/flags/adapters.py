"""Which adapters are served, and how much memory and disk they may take."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

from graft_launcher.config.flags.declaration import SIZE, Section, Switch
from graft_store import settings
from graft_store.settings import Source

adapters = Section.ADAPTERS.flag


@dataclass(frozen=True, repr=False)
class AdapterMemoryFlags:
    adapter_memory_fraction: Annotated[
        float | None, adapters("The share of free memory that adapters may fill. Default: 0.1.", min=0, max=1)
    ] = None
    adapter_memory: Annotated[
        int | None, adapters("Device memory for adapters, over all shards, instead of a fraction.", **SIZE)
    ] = None
    adapter_host_memory: Annotated[
        int | None,
        adapters(
            "Host memory for adapters that are offloaded from the device, over all shards. Default: none on "
            "a CPU, a fifth of the host's on a GPU.",
            **SIZE,
        ),
    ] = None


@dataclass(frozen=True, repr=False)
class StoreFlags:
    """The cache on disk, and the sources that fill it."""

    adapter_disk: Annotated[int, adapters("Disk space for copies of adapters.", **SIZE)] = (
        settings.DEFAULT_DISK_BYTES
    )
    adapter_max_size: Annotated[int, adapters("The largest total size of one adapter's files.", **SIZE)] = (
        settings.DEFAULT_MAX_ADAPTER_BYTES
    )
    adapter_cache: Annotated[
        Path | None,
        adapters(
            "Where copies of adapters are kept. Default: graft-adapters in --huggingface-hub-cache if "
            "that is set, else ~/.cache/graft/adapters."
        ),
    ] = None
    adapter_root: Annotated[
        list[Path] | None,
        adapters(
            "A folder whose adapters callers may name; / allows all. Default: the working folder and the "
            "Hub cache."
        ),
    ] = None
    adapter_bucket: Annotated[
        list[str] | None,
        adapters(
            "An S3 bucket, or bucket/prefix, whose adapters callers may name. Default: "
            "PREDIBASE_MODEL_BUCKET, and those of the adapters loaded at start."
        ),
    ] = None
    adapter_recheck_s: Annotated[
        float,
        adapters(
            "Seconds for which a caller's access to a remote adapter, and its version, are cached.", min=0
        ),
    ] = settings.DEFAULT_RECHECK_SECONDS
    adapter_grace_s: Annotated[
        float,
        adapters("Further seconds for which callers keep a cached adapter while its source is down.", min=0),
    ] = settings.DEFAULT_GRACE_SECONDS
    adapter_timeout_s: Annotated[
        float, adapters("Seconds that an adapter's download or copy may take.", min=1)
    ] = settings.DEFAULT_TIMEOUT_SECONDS


@dataclass(frozen=True, repr=False)
class AdapterFlags:
    adapter_id: Annotated[str | None, adapters("The adapter for requests that name none.")] = None
    adapter_source: Annotated[Source, adapters("Where --adapter-id is.")] = "hub"
    merge_adapter_weights: Annotated[
        bool,
        adapters(
            "Serve every request with --adapter-id, and refuse other adapters.", "--merge-adapter-weights"
        ),
    ] = False
    default_adapter_source: Annotated[
        Source | None, adapters("The source for requests that name none. Default: --adapter-source.")
    ] = None
    preloaded_adapter_ids: Annotated[
        list[str] | None, adapters("An adapter to load at start and never evict.")
    ] = None
    preloaded_adapter_source: Annotated[
        Source | None, adapters("Where the preloaded adapters are. Default: --adapter-source.")
    ] = None
    dynamic_adapters: Annotated[
        Switch | None,
        adapters("Load adapters when requests name them. Default: true, unless some are preloaded."),
    ] = None
    max_active_adapters: Annotated[int, adapters("The most adapters in memory at once.", min=1)] = 1024
    adapter_cycle_time_s: Annotated[
        float,
        adapters(
            "Seconds that an adapter waits for memory before busy ones are drained to make room.", min=0
        ),
    ] = 2
    memory: AdapterMemoryFlags = field(default_factory=AdapterMemoryFlags)
    store: StoreFlags = field(default_factory=StoreFlags)
    adapter_names: Annotated[
        Path | None, adapters("A JSON file of adapters' names and versions, read again when it changes.")
    ] = None
    lora_modules: Annotated[
        list[str] | None, adapters("NAME=ID: an adapter to load at start, which requests call by that name.")
    ] = None
    admin_key: Annotated[
        list[str] | None, adapters("A bearer token for the routes that name adapters and pause the server.")
    ] = None
    open_admin: Annotated[
        bool,
        adapters(
            "Open those routes with no key, for a trainer. It needs a loopback --hostname or an "
            "--adapter-root.",
            "--open-admin",
        ),
    ] = False
    predibase_api_token: Annotated[str | None, adapters("The token for pbase requests that bring none.")] = (
        None
    )

    def loaded_at_start(self) -> list[tuple[str, str]]:
        """The source and the id of each."""
        source = self.preloaded_adapter_source or self.adapter_source
        preloaded = [(source, adapter_id) for adapter_id in self.preloaded_adapter_ids or ()]
        return [(self.adapter_source, self.adapter_id), *preloaded] if self.adapter_id else [*preloaded]
