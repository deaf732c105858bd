"""Filling the Hub cache ahead of time, for a server that will start with HF_HUB_OFFLINE=1."""

import logging
from collections.abc import Iterable
from pathlib import Path

from graft_common.errors import LaunchError
from graft_store.errors import AdapterError
from graft_store.models.name import ModelName
from graft_store.models.sources import open_model
from graft_store.sources.hub import download_to_hub_cache

logger = logging.getLogger(__name__)


def download_ahead(
    name: ModelName, adapters: Iterable[tuple[str, str]], hub_cache: Path, token: str | None, with_code: bool
) -> None:
    """`adapters` are pairs of a source and an id."""
    model = open_model(name, hub_cache, token, with_code)
    model.fetch_weights()
    logger.info("%s is in %s", model.id, model.folder)
    for source, adapter_id in adapters:
        if source != "hub":
            logger.warning(
                "%r is not downloaded ahead: %s adapters are read when they are served.", adapter_id, source
            )
            continue
        try:
            logger.info("%s is in %s", adapter_id, download_to_hub_cache(adapter_id, token, hub_cache))
        except AdapterError as error:
            raise LaunchError(str(error)) from None
