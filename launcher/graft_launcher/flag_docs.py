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

This page lists every flag of `graft`, which is also installed as `lorax-launcher`, and the environment
variables that it reads. These two commands start the same server:

```sh
graft --model-id HuggingFaceTB/SmolLM2-135M-Instruct --hostname 127.0.0.1 --max-total-tokens 2048
MODEL_ID=HuggingFaceTB/SmolLM2-135M-Instruct MAX_TOTAL_TOKENS=2048 graft --hostname 127.0.0.1
```

- Every flag except `--env` and `--version` has an environment variable, which is its name in upper snake
  case. If both are set, the flag wins. The startup log lists the variables that were used.
- For a flag that takes no value, set the variable to `true` or `false`.
- Give a repeatable flag once for each value. In its variable, separate folders with colons, keys with new
  lines, and other values with spaces. Commas never separate values.
- A size is a number of bytes, or a number with a unit, such as `950MiB` or `2GB`.
"""

VARIABLES = {
    "`HF_API_TOKEN`, `HUGGING_FACE_HUB_TOKEN`, `HF_TOKEN`": "The server's Hub token is the first of these "
    "that is set, or else the one from `hf auth login`. It is used for the base model, and for the adapters "
    "that are loaded at startup.",
    "`LORAX_USE_GLOBAL_HF_TOKEN`": "With `1`, a request that has no token uses the server's.",
    "`HF_HUB_OFFLINE`": "With `1`, Hub models and adapters come from the Hub cache, and every caller may use "
    "them. Fill the cache with `--download-only` or `graft-server download-weights`.",
    "`HF_ENDPOINT`": "Another address for the Hub.",
    "`AWS_*`, `S3_ENDPOINT_URL`, `R2_ACCOUNT_ID`, `PREDIBASE_*`": "Settings for the `s3` and `pbase` "
    "[adapter sources](adapter-sources.md#sources).",
    "`LOG_LEVEL`": "`debug`, `info` (the default), `warn` or `error`. Most "
    "[request lines](telemetry.md#logs) are logged at `info`.",
    "`OTEL_*`": "The sampling, headers and service name for [traces](telemetry.md#traces).",
    "`REQUEST_LOGGER_URL`": "Each successful generation is "
    "[posted to this URL](telemetry.md#the-request-logger).",
    "`ROPE_SCALING`, `ROPE_FACTOR`": "A kind of RoPE scaling (`linear` or `dynamic`) and its factor, which "
    "replace the model's own. The context length grows by that factor.",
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
