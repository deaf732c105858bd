"""Parses the command line and the environment into flags, and writes the help."""

from inspect import Parameter, Signature
from typing import Any

import typer
from typer.core import TyperCommand, TyperOption

from graft_launcher.config.all_flags import Flags
from graft_launcher.config.environment import read_flag_variables
from graft_launcher.config.flags.declaration import (
    Section,
    declared_flags,
)
from graft_launcher.config.flags.server import ServerFlags

WITHOUT_VARIABLE = ("env", "version")


class GroupedCommand(TyperCommand):
    """Plain help in sections. Typer's own tables cut long flag names short in a narrow terminal."""

    # The fields that the last run took from the environment.
    from_environment: tuple[str, ...] = ()

    def invoke(self, ctx: Any) -> Any:
        values = {field: ctx.params[field] for field in ctx.params if field not in WITHOUT_VARIABLE}
        given = [field for field in values if ctx.get_parameter_source(field).name == "COMMANDLINE"]
        taken = read_flag_variables(values, given)
        if "hostname" not in given:
            ctx.params["hostname"] = ServerFlags.hostname
        ctx.params.update(taken)
        self.from_environment = tuple(taken)
        return super().invoke(ctx)

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for section in Section:
            with formatter.section(section.value):
                records = [option.get_help_record(ctx) for option in self.options_in(section)]
                formatter.write_dl(records, col_max=26)

    def options_in(self, section: Section) -> list[TyperOption]:
        return [option for option in self.options if option.rich_help_panel == section]

    @property
    def options(self) -> list[TyperOption]:
        return [parameter for parameter in self.params if isinstance(parameter, TyperOption)]


def build_command() -> GroupedCommand:
    """A command that takes every flag, and returns them as one Flags."""

    def collect(**values: Any) -> Flags:
        """Serve one base model with many LoRA adapters, chosen per request.

        \b
        Examples:
          graft --model-id HuggingFaceTB/SmolLM2-135M-Instruct --hostname 127.0.0.1
          graft --model-id MODEL --quantize q4 --adapter-root ./adapters
          graft --model-id MODEL --lora-modules sql=./sql --tenants tenants.json

        \b
        Other commands, each with a --help of its own:
          graft serve MODEL    The same server, with the flags of `vllm serve`.
          graft check ADAPTER  Try adapters without starting a server.
          graft batch IN OUT   Run a file of requests in OpenAI's batch format.
          graft key TENANT     Make a key for a tenant.
          graft bench URL      Measure a running server.

        Each flag can also be set in the environment: --model-id as MODEL_ID, and so on.
        """
        return Flags.from_values(**values)

    declared = declared_flags(Flags)
    parameters = [
        Parameter(name, Parameter.KEYWORD_ONLY, default=field.default, annotation=field.type)
        for name, field in declared.items()
    ]
    collect.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    collect.__annotations__ = {name: field.type for name, field in declared.items()}
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(cls=GroupedCommand, context_settings={"help_option_names": ["-h", "--help"]})(collect)
    command = typer.main.get_command(app)
    assert isinstance(command, GroupedCommand)
    for parameter in command.params:
        if parameter.name and parameter.name not in WITHOUT_VARIABLE:
            parameter.envvar = parameter.name.upper()
    return command
