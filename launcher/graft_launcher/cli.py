"""The `graft` command, also installed as `lorax-launcher`."""

import inspect
import logging
import os
import sys
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from graft_common.log_stream import lossy_output
from graft_common.logs import configure_logging, exit_on_failure
from graft_launcher.config.checks import check_flags, check_port, flag_notices, listen_address, shard_count
from graft_launcher.config.environment import read_flag_variables, variables_in_effect
from graft_launcher.config.flags import Flags, Group, startup_adapters
from graft_launcher.reports.bug_report import bug_report
from graft_launcher.reports.dry_run import dry_run
from graft_launcher.supervisor.server import run_server
from graft_store.downloads import download_ahead
from graft_store.models.sources import ModelName
from graft_store.sources.hub_access import hub_cache_folder, server_token

logger = logging.getLogger(__name__)

WITHOUT_VARIABLE = ("env", "version")
USAGE_ERROR_STATUS = 2


class GroupedCommand(TyperCommand):
    """Plain help in sections. Typer's own tables cut long flag names short in a narrow terminal."""

    # The fields that the last run took from the environment.
    from_environment: tuple[str, ...] = ()

    def invoke(self, ctx: Any) -> Any:
        values = {field: ctx.params[field] for field in ctx.params if field not in WITHOUT_VARIABLE}
        given = [field for field in values if ctx.get_parameter_source(field).name == "COMMANDLINE"]
        taken = read_flag_variables(values, given)
        if "hostname" not in given:
            ctx.params["hostname"] = Flags.hostname
        ctx.params.update(taken)
        self.from_environment = tuple(taken)
        return super().invoke(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for group in Group:
            with formatter.section(group.value):
                records = [option.get_help_record(ctx) for option in self.options_in(group)]
                formatter.write_dl(records, col_max=26)

    def options_in(self, group: Group) -> list[TyperOption]:
        options = [parameter for parameter in self.params if isinstance(parameter, TyperOption)]
        return [option for option in options if option.rich_help_panel == group]


def build_command() -> GroupedCommand:
    """A command that takes the fields of Flags, and returns them as one."""

    def collect(**values: Any) -> Flags:
        """Serve one base model with many LoRA adapters, chosen per request.

        Each flag can also be set in the environment: --model-id as MODEL_ID, and so on.

        To try adapters without starting a server, see: graft check --help

        To measure a running server, see: graft bench --help
        """
        return Flags(**values)

    collect.__signature__ = inspect.signature(Flags)  # type: ignore[attr-defined]
    collect.__annotations__ = Flags.__annotations__
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=GroupedCommand, context_settings={"help_option_names": ["-h", "--help"]})(collect)
    command = typer.main.get_command(app)
    assert isinstance(command, GroupedCommand)
    for parameter in command.params:
        if parameter.name and parameter.name not in WITHOUT_VARIABLE:
            parameter.envvar = parameter.name.upper()
    return command


def main() -> None:
    if sys.argv[1:2] in (["bench"], ["check"]):  # The tools may import torch, which the launcher never does.
        os.execv(sys.executable, [sys.executable, "-P", "-m", "graft_tools", *sys.argv[1:]])
    command = build_command()
    try:
        flags = command.main(prog_name="graft", standalone_mode=False)
    except typer.TyperException as error:
        configure_logging(json_output="--json-output" in sys.argv)
        logger.error("%s\nSee graft --help.", _usage_message(error))
        sys.exit(USAGE_ERROR_STATUS)
    if isinstance(flags, Flags):  # Not so after --help.
        configure_logging(flags.json_output)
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
    if flags.version:
        print(f"graft {version('graft')}")
        return
    if flags.env:
        print(bug_report(), flush=True)
        if not _is_given("model-id") and "MODEL_ID" not in os.environ:
            return
    if flags.download_only or flags.dry_run:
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
    shards = shard_count(flags, os.environ)
    return ModelName.parse(flags.model_id, flags.revision, flags.source), shards


def _prepare(flags: Flags, name: ModelName, shards: int) -> None:
    if flags.download_only:
        hub_cache = hub_cache_folder(flags.huggingface_hub_cache)
        download_ahead(name, startup_adapters(flags), hub_cache, server_token(), flags.trust_remote_code)
    else:
        print("\n".join(dry_run(flags, name, shards)))


def _serve(flags: Flags, name: ModelName, shards: int) -> None:
    if flags.node_rank == 0:
        check_port(listen_address(flags), flags.port)
    for notice in flag_notices(flags):
        logger.warning("%s", notice)
    run_server(flags, name, shards)
