"""The command: finds the adapters, fetches each as the store would, and reports."""

import asyncio
import logging
import os
import shutil
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from graft_common.errors import LaunchError, RefusalError
from graft_common.logs import configure_logging
from graft_store.cache.adapters import AdapterCache
from graft_store.errors import AdapterError
from graft_store.models.name import ModelName
from graft_store.models.sources import open_model
from graft_store.settings import Source, SourceSettings
from graft_store.sources.hub_access import hub_cache_folder, server_token
from graft_store.sources.registry import Sources
from graft_tools.check.report import print_json, print_table
from graft_tools.check.verdict import Verdict

if TYPE_CHECKING:
    from graft_tools.check.trial import Trial

logger = logging.getLogger(__name__)

SOME_REFUSED, NOT_CHECKED = 1, 2


def check(
    adapters: Annotated[list[str], typer.Argument(help="An adapter, or a folder or S3 prefix of many.")],
    model_id: Annotated[str, typer.Option(envvar="MODEL_ID", help="The base model, as for serving.")],
    revision: Annotated[str | None, typer.Option(help="A branch, tag or commit of the base model.")] = None,
    adapter_source: Annotated[
        Source | None,
        typer.Option(case_sensitive=False, help="Default: s3 for s3://, local for a path, else hub."),
    ] = None,
    huggingface_hub_cache: Annotated[
        Path | None, typer.Option(envvar="HUGGINGFACE_HUB_CACHE", help="Where Hub models are kept.")
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the Python code in the base model's folder.")
    ] = False,
    as_json: Annotated[bool, typer.Option("--json", "--json-output", help="Print JSON.")] = False,
) -> None:
    """Say whether adapters will load, what they change, and whether LoRAX served them differently.

    Exits with 0 if all will load, 1 if some will not, and 2 if the check could not be made.
    """
    configure_logging(json_output=False)
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    hub_cache = hub_cache_folder(huggingface_hub_cache)
    try:
        model = open_model(
            ModelName.parse(model_id, revision, "hub"), hub_cache, server_token(), with_code=trust_remote_code
        )
        from graft_tools.check.trial import Trial

        with tempfile.TemporaryDirectory(prefix="graft-check-") as scratch:
            sources = Sources(AdapterCache(Path(scratch)), SourceSettings(hub_cache=hub_cache))
            located = [(adapter_source or _likely_source(each), each) for each in adapters]
            verdicts = asyncio.run(_judge_all(located, sources, Trial(model, trust_remote_code)))
    except (LaunchError, RefusalError, OSError) as error:
        logger.error("%s", error)
        raise typer.Exit(NOT_CHECKED) from None
    if as_json:
        print_json(model_id, verdicts)
    else:
        print_table(verdicts)
    if not all(verdict.loads for verdict in verdicts):
        raise typer.Exit(SOME_REFUSED)


def _likely_source(adapter_id: str) -> str:
    if adapter_id.startswith("s3://"):
        return "s3"
    return "local" if adapter_id.startswith(("/", ".")) or os.path.isdir(adapter_id) else "hub"  # noqa: PTH112


async def _judge_all(located: list[tuple[str, str]], sources: Sources, trial: "Trial") -> list[Verdict]:
    verdicts = []
    for source, given in located:
        token = server_token() if source == "hub" else None
        # A store looks for a relative path in the Hub cache first, but a shell's user means this folder.
        start = str(Path(given).absolute()) if source == "local" and Path(given).exists() else given
        try:
            adapter_ids = sources.ids_within(source, start, token) or [start]
        except AdapterError as error:
            verdicts.append(Verdict(start, loads=False, refusal=str(error)))
            continue
        for number, adapter_id in enumerate(adapter_ids, start=1):
            if number % 100 == 0:
                logger.info("Checking adapter %d of %d", number, len(adapter_ids))
            try:
                adapter = await sources.fetch(source, adapter_id, token)
            except AdapterError as error:
                verdicts.append(Verdict(adapter_id, loads=False, refusal=str(error)))
                continue
            verdicts.append(trial.judge(adapter_id, adapter))
            shutil.rmtree(adapter.folder)  # Thousands need no more room than one.
    return verdicts
