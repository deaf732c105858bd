"""How a flag is declared, and how a group of them is walked."""

from collections.abc import Iterator, Mapping
from dataclasses import Field, fields, is_dataclass
from enum import StrEnum
from typing import Any, Literal

import typer

from graft_common.sizes import parse_size

# LoRAX's three-state flags take a value: `--sharded true`.
Switch = Literal["true", "false"]
SIZE = {"parser": parse_size, "metavar": "SIZE"}


class Section(StrEnum):
    """A flag's section in the help. In the last two, its help text is also its notice or refusal."""

    MODEL = "Model"
    SERVER = "Server"
    ADAPTERS = "Adapters"
    OPENAI = "OpenAI's and Anthropic's APIs"
    LIMITS = "Request limits"
    IMAGES = "Images"
    MEMORY = "Batching and memory"
    NODES = "Across nodes"
    TELEMETRY = "Telemetry"
    CORS = "CORS"
    NO_EFFECT = "Accepted from LoRAX, with a notice and no effect"
    REFUSED = "Refused, since ignoring them would mislead"

    def flag(self, help_text: str, *names: str, **settings: Any) -> Any:
        return typer.Option(
            *names,
            help=help_text,
            rich_help_panel=self.value,
            case_sensitive=False,
            show_envvar=False,
            **settings,
        )


def flag_name(field: str) -> str:
    return "--" + field.replace("_", "-")


def declared_flags(group: Any) -> dict[str, Field[Any]]:
    """The flags of a group and of those within it, by field name, in order."""
    flags: dict[str, Field[Any]] = {}
    for field in fields(group):
        flags |= declared_flags(field.type) if is_dataclass(field.type) else {field.name: field}
    return flags


def changed_flags(group: Any) -> Iterator[str]:
    """The field names of the flags that differ from their defaults."""
    for field in fields(group):
        value = getattr(group, field.name)
        if is_dataclass(value):
            yield from changed_flags(value)
        elif value != field.default:
            yield field.name


def help_text(group: Any, field: str) -> str:
    annotation: Any = declared_flags(group)[field].type
    return str(annotation.__metadata__[0].help)


def build_group(group: Any, values: Mapping[str, Any]) -> Any:
    """From flat values by field name. Other groups' are passed over, and absent ones get their defaults."""
    own = {}
    for field in fields(group):
        if is_dataclass(field.type):
            own[field.name] = build_group(field.type, values)
        elif field.name in values:
            own[field.name] = values[field.name]
    return group(**own)
