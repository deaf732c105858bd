"""Writes docs/reference/flags.md to stdout: `make docs`."""

from pathlib import Path

from typer.core import TyperOption

from graft_common.sizes import format_bytes
from graft_launcher.config.command_line import build_command
from graft_launcher.config.flags.declaration import (
    Section,
)

INTRODUCTION = """\
# Flags

<!-- Generated from launcher/graft_launcher/config/flags/ by `make docs`. -->

`graft`, also installed as `lorax-launcher`, takes these flags. All but `--env` and `--version` can also be
set in the environment, in upper snake case: `MODEL_ID` for `--model-id`. The flag wins. A flag with no value
is `true` or `false` there. A repeatable flag is given once for each value. In the environment, colons
separate folders, new lines separate keys, and spaces separate other values; commas never do. The start lists
the variables that it took. A size is a number of bytes, or has a unit: `950MiB`, `2GB`.
"""

VARIABLES = {
    "`HF_API_TOKEN`, `HUGGING_FACE_HUB_TOKEN`, `HF_TOKEN`": "The server's Hub token: the first that is "
    "set, else that of `hf auth login`. It fetches the base model and the start-up and preloaded adapters.",
    "`LORAX_USE_GLOBAL_HF_TOKEN`": "With `1`, requests that bring no token use the server's.",
    "`HF_HUB_OFFLINE`": "With `1`, Hub models and adapters come from the Hub cache, for every caller. Fill "
    "it with `--download-only` or `graft-server download-weights`.",
    "`HF_ENDPOINT`": "Another address for the Hub.",
    "`AWS_*`, `S3_ENDPOINT_URL`, `R2_ACCOUNT_ID`, `PREDIBASE_*`": "For the `s3` and `pbase` sources: see "
    "[adapter sources](adapter-sources.md).",
    "`LOG_LEVEL`": "`debug`, `info` (the default), `warn` or `error`. Most of the lines for "
    "[requests](telemetry.md#logs) are at `info`.",
    "`OTEL_*`": "Sampling, headers and names for [traces](telemetry.md#traces).",
    "`REQUEST_LOGGER_URL`": "Each successful generation is posted to this URL.",
    "`ROPE_SCALING`, `ROPE_FACTOR`": "`linear` or `dynamic`, and a factor, in place of the model's own RoPE "
    "scaling. The context grows by that factor.",
}


def render() -> str:
    command = build_command()
    lines = [INTRODUCTION]
    for section in Section:
        lines += [f"## {section.value}\n", "| Flag | Value | Meaning |", "|-|-|-|"]
        lines += [*map(_row, command.options_in(section)), ""]
    lines += ["## Other environment variables\n", "| Variable | Meaning |", "|-|-|"]
    lines += [f"| {names} | {meaning} |" for names, meaning in VARIABLES.items()]
    return "\n".join(lines) + "\n"


def _row(option: TyperOption) -> str:
    names = ", ".join(f"`{name}`" for name in option.opts)
    choices = option.type_descriptor.choices
    value = ", ".join(f"`{choice}`" for choice in choices) if choices else _value_kind(option)
    shown = (
        format_bytes(option.default)
        if value == "size" and isinstance(option.default, int)
        else option.default
    )
    default = "" if option.is_flag or shown is None else f" Default: `{shown}`."
    return f"| {names} | {value} | {option.help}{default} |"


def _value_kind(option: TyperOption) -> str:
    if option.is_flag:
        return ""
    if option.metavar == "SIZE":
        return "size"
    if option.multiple:
        return "path, repeatable" if option.type_descriptor.annotation == list[Path] else "text, repeatable"
    kind = {"str": "text", "int": "integer", "float": "number", "Path": "path"}[
        option.type_descriptor.annotation.__name__
    ]
    if option.min is None:
        return kind
    return f"{kind} from {option.min}" + ("" if option.max is None else f" to {option.max}")


if __name__ == "__main__":
    print(render(), end="")
