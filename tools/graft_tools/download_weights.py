"""`graft-server download-weights`: fills the Hub cache. It needs no torch."""

import logging
from dataclasses import replace
from typing import Annotated, Literal

import typer

from graft_common.errors import LaunchError
from graft_common.logs import LEVELS, configure_logging, exit_on_failure, set_level
from graft_store.downloads import download_ahead
from graft_store.models.name import ModelName
from graft_store.settings import Source
from graft_store.sources.hub_access import hub_cache_folder, server_token

logger = logging.getLogger(__name__)


def download_weights(
    model_id: Annotated[str, typer.Argument(help="A Hub id, id@revision, a folder or an S3 id.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit.")] = None,
    extension: Annotated[
        str, typer.Option(help=".safetensors or .bin; the first is preferred.")
    ] = ".safetensors",
    auto_convert: Annotated[
        bool | None, typer.Option(help="No effect: pickled base weights are read as they are.")
    ] = None,
    source: Annotated[Literal["hub", "local", "s3"], typer.Option(help="Where the model is.")] = "hub",
    adapter_id: Annotated[str | None, typer.Option(help="An adapter to download too.")] = None,
    adapter_source: Annotated[Source, typer.Option(help="Where the adapter is.")] = "hub",
    api_token: Annotated[str | None, typer.Option(help="A Hub token. HF_TOKEN is safer.")] = None,
    embedding_dim: Annotated[
        int | None, typer.Option(help="Fetch the layer in 2_Dense_N too.", min=1)
    ] = None,
    logger_level: Annotated[str | None, typer.Option(help="debug, info, warning or error.")] = None,
    json_output: Annotated[bool, typer.Option("--json-output", help="Write logs as JSON lines.")] = False,
) -> None:
    """Download a model, and an adapter if one is named, into the Hub cache."""
    configure_logging(json_output)
    with exit_on_failure():
        if logger_level:
            if logger_level.lower() not in LEVELS:
                raise LaunchError(f"--logger-level must be one of {', '.join(LEVELS)}.")
            set_level(LEVELS[logger_level.lower()])
        if extension not in (".safetensors", ".bin"):
            raise LaunchError(f"--extension {extension} is refused: base weights are .safetensors or .bin.")
        if extension == ".bin":
            logger.warning("--extension .bin has no effect. Pickles are fetched only if there is no other.")
        if auto_convert:
            logger.warning("--auto-convert has no effect. Pickled base weights are read as they are.")
        adapters = [(adapter_source, adapter_id)] if adapter_id else []
        name = replace(ModelName.parse(model_id, revision, source), embedding_dim=embedding_dim)
        download_ahead(name, adapters, hub_cache_folder(None), api_token or server_token(), with_code=False)
