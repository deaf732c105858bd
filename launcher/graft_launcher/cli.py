"""The `graft` command, also installed as `lorax-launcher`."""

import logging
import os
import sys
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version

import typer

from graft_common.log_stream import lossy_output
from graft_common.logs import configure_logging, exit_on_failure
from graft_launcher.config.all_flags import Flags
from graft_launcher.config.checks import check_flags, shard_count
from graft_launcher.config.command_line import build_command
from graft_launcher.config.environment import variables_in_effect
from graft_launcher.config.network import check_port, listen_address
from graft_launcher.config.notices import flag_notices
from graft_launcher.config.serve_command import Translation, translate
from graft_launcher.reports.bug_report import bug_report
from graft_launcher.reports.dry_run import dry_run
from graft_launcher.supervisor.server import run_server
from graft_store.downloads import download_ahead
from graft_store.models.name import ModelName
from graft_store.sources.hub_access import hub_cache_folder, server_token

logger = logging.getLogger(__name__)

USAGE_ERROR_STATUS = 2


def main() -> None:
    if sys.argv[1:2] in (["batch"], ["bench"], ["check"], ["key"]):
        # The tools may import torch, which the launcher never does.
        os.execv(sys.executable, [sys.executable, "-P", "-m", "graft_tools", *sys.argv[1:]])
    # gRPC writes a line of its own to stderr for every closed connection and failed handshake.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    command = build_command()
    line = Translation(sys.argv[1:])
    if sys.argv[1:2] == ["serve"]:
        configure_logging(json_output="--json-output" in sys.argv)
        with exit_on_failure():
            line = translate(sys.argv[2:], command.options, os.environ)
    try:
        flags = command.main(line.arguments, prog_name="graft", standalone_mode=False)
    except typer.TyperException as error:
        configure_logging(json_output="--json-output" in sys.argv)
        logger.error("%s\nSee graft --help.", _usage_message(error))
        sys.exit(USAGE_ERROR_STATUS)
    if isinstance(flags, Flags):  # Not so after --help.
        configure_logging(flags.telemetry.json_output)
        for notice in line.notices:
            logger.warning("%s", notice)
        try:
            with exit_on_failure():
                launch(flags, variables_in_effect(command.from_environment))
        except KeyboardInterrupt:
            sys.exit(130)


def _is_given(flag: str) -> bool:
    return any(word.partition("=")[0] == f"--{flag}" for word in sys.argv)


def _usage_message(error: typer.TyperException) -> str:
    """Containers set variables such as PORT for reasons of their own, so a bad one is named."""
    variable = getattr(getattr(error, "param", None), "envvar", None) or ""
    from_environment = variable in os.environ and not _is_given(variable.lower().replace("_", "-"))
    return error.format_message() + f" It comes from the environment variable {variable}." * from_environment


def launch(flags: Flags, variables: Sequence[str]) -> None:
    if flags.server.version:
        print(f"graft {version('graft')}")
        return
    if flags.server.env:
        print(bug_report(), flush=True)
        if not _is_given("model-id") and "MODEL_ID" not in os.environ:
            return
    if flags.model.download_only or flags.model.dry_run:
        _prepare(flags, *_check(flags, variables))
        return
    # The failure is logged inside, so that a log which is stuck cannot hold up the exit either.
    with lossy_output(), exit_on_failure():
        _serve(flags, *_check(flags, variables))


def _check(flags: Flags, variables: Sequence[str]) -> tuple[ModelName, int]:
    """Returns the model, and the number of shards."""
    if variables:
        logger.info("From the environment: %s", ", ".join(variables))
    check_flags(flags)
    shards = shard_count(flags.model.execution, os.environ)
    name = ModelName.parse(flags.model.model_id, flags.model.revision, flags.model.source)
    return replace(name, embedding_dim=flags.model.embedding_dim), shards


def _prepare(flags: Flags, name: ModelName, shards: int) -> None:
    if flags.model.download_only:
        hub_cache = hub_cache_folder(flags.model.huggingface_hub_cache)
        download_ahead(
            name,
            flags.adapters.loaded_at_start(),
            hub_cache,
            server_token(),
            flags.model.execution.trust_remote_code,
        )
    else:
        print("\n".join(dry_run(flags, name, shards)))


def _serve(flags: Flags, name: ModelName, shards: int) -> None:
    if flags.nodes.node_rank == 0:
        check_port(listen_address(flags.server), flags.server.port)
    for notice in flag_notices(flags):
        logger.warning("%s", notice)
    run_server(flags, name, shards)
