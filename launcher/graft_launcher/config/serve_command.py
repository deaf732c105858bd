"""`graft serve`: turns the command line of `vllm serve` into Graft's own."""

import argparse
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from typer.core import TyperOption

from graft_common.errors import LaunchError
from graft_launcher.config.flags import vllm

DESCRIPTION = """\
Serve one base model with many LoRA adapters, with the flags and the defaults of `vllm serve`.

examples:
  graft serve HuggingFaceTB/SmolLM2-135M-Instruct --host 127.0.0.1
  graft serve MODEL --enable-lora --lora-modules sql=./sql chat=org/chat --max-model-len 8k
  graft serve MODEL --host 127.0.0.1 --open-admin --logprobs-mode processed_logprobs

Every flag that `graft --help` lists works here too."""
# Each gives way to its flag and to its environment variable.
DEFAULTS = {
    "port": "8000",
    "generation-config": "auto",
    "exclude-tools-when-tool-choice-none": "false",
}


@dataclass
class Translation:
    arguments: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        # Only the flags, since a stray value may be a key.
        if message.startswith("unrecognized arguments:"):
            flags = re.findall(r" (--?[a-z][\w-]*)", message)
            message = f"{flags[0]} is not among its flags" if flags else "it takes one model, and got more"
        raise LaunchError(f"graft serve: {message}. See graft serve --help.")


def translate(
    words: Sequence[str], own_flags: Sequence[TyperOption], environment: Mapping[str, str]
) -> Translation:
    # vLLM takes underscores for dashes.
    words = [re.sub(r"^--[^=]*", lambda name: name[0].replace("_", "-"), word) for word in words]
    result = Translation()
    given = _build_parser(own_flags, result).parse_args(words)
    if bool(given.model) == bool(given.model_flag):
        raise LaunchError("graft serve needs one model: graft serve MODEL.")
    result.arguments += [f"--model-id={given.model or given.model_flag}", *_values(given, environment)]
    is_set = {word.partition("=")[0].removeprefix("--") for word in result.arguments}
    defaults = DEFAULTS | _parallel_sizes(given, is_set, environment)
    for name, value in defaults.items():
        if name not in is_set and not environment.get(name.upper().replace("-", "_")):
            result.arguments.append(f"--{name}={value}")
    if environment.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING") and not is_set & {"open-admin", "admin-key"}:
        result.notices.append(
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING has no effect. Use --open-admin or --admin-key."
        )
    return result


def _build_parser(own_flags: Sequence[TyperOption], result: Translation) -> argparse.ArgumentParser:
    parser = _Parser(
        "graft serve",
        usage="graft serve MODEL [flags]",
        description=DESCRIPTION,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
        conflict_handler="resolve",
    )

    def forward(
        group: Any, names: Sequence[str], into: list[str], form: Sequence[str], nargs: Any, text: str
    ) -> None:
        """Each use of the flag adds the texts of `form`, with `{}` standing for its value."""

        class Forward(argparse.Action):
            def __call__(self, parser: Any, namespace: Any, values: Any, option_string: Any = None) -> None:
                for value in values or [""]:
                    into.extend(each.replace("{}", value) for each in form)

        group.add_argument(*names, action=Forward, nargs=nargs, help=text, metavar="VALUE", dest="forwarded")

    for flag in own_flags:
        form = flag.opts[0] + ("" if flag.is_flag else "={}")
        forward(parser, flag.opts, result.arguments, [form], int(not flag.is_flag), argparse.SUPPRESS)
    _add_converted_flags(parser)
    renamed = parser.add_argument_group("flags that Graft has under another name")
    for name, own in vllm.RENAMED.items():
        forward(renamed, [name], result.arguments, [own + "={}"], 1, own)
    for name, words in vllm.SWITCHES.items():
        forward(renamed, [name], result.arguments, words, 0, " ".join(words) or "This is always on.")
    unneeded = parser.add_argument_group("flags that are accepted, with a notice and no effect")
    for name, reason in (vllm.UNNEEDED | vllm.UNNEEDED_SWITCHES).items():
        notice = f"{name} has no effect. {reason}"
        forward(unneeded, [name], result.notices, [notice], int(name in vllm.UNNEEDED), reason)
    refused = parser.add_argument_group("flags that are refused")
    for name, way_out in vllm.REFUSED.items():
        refused.add_argument(name, dest=name, metavar="VALUE", help=way_out)
    return parser


def _add_converted_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("model", nargs="?", metavar="MODEL", help="A Hub id, a folder, s3://bucket/prefix or a GGUF file.")
    add("--model", dest="model_flag", help=argparse.SUPPRESS)
    add("--dtype", help="auto, bfloat16, float16, half, float32 or float.")
    add("--quantization", "-q", metavar="METHOD", help="vLLM's name for it, or any that --quantize takes.")
    add("--kv-cache-dtype", metavar="DTYPE", default="auto", help="auto, or fp8 with --quantization fp8.")
    add("--model-impl", metavar="NAME", help="auto, vllm or transformers.")
    add("--max-model-len", metavar="TOKENS", help="Such as 8192 or 8K. Default: the model's context.")
    add("--chat-template", metavar="FILE", help="A .jinja file that replaces the model's template.")
    add("--limit-mm-per-prompt", metavar="JSON", type=json.loads, help="Only the count of images is read.")
    add("--speculative-config", metavar="JSON", type=json.loads, help="Only the method ngram is served.")
    add = parser.add_argument_group("parallelism").add_argument
    add("--tensor-parallel-size", "-tp", metavar="N", type=int, help="Shards in each stage. Default: 1.")
    add("--pipeline-parallel-size", "-pp", metavar="N", type=int, help="Stages. Default: 1.")
    add("--data-parallel-size", "-dp", metavar="N", type=int, default=1, help="Only 1 is served.")
    add = parser.add_argument_group("the server").add_argument
    several: dict[str, Any] = {"nargs": "+", "action": "extend", "default": []}
    add("--lora-modules", metavar="NAME=PATH", help="Adapters to load and name at start.", **several)
    add("--served-model-name", metavar="NAME", help="Names for the base model.", **several)
    add("--api-key", metavar="KEY", help="Callers must send one. Default: VLLM_API_KEY.", **several)
    add("--allowed-origins", metavar="JSON", type=json.loads, default=[], help="A list of origins, for CORS.")


def _values(given: argparse.Namespace, environment: Mapping[str, str]) -> Iterator[str]:
    for name, way_out in vllm.REFUSED.items():
        if getattr(given, name) is not None:
            raise LaunchError(f"{name} is refused. {way_out}")
    if given.data_parallel_size != 1:
        raise LaunchError(
            "--data-parallel-size must be 1. Start one server for each replica, behind a proxy."
        )
    if given.chat_template and not given.chat_template.endswith(".jinja"):
        raise LaunchError("--chat-template must be a file whose name ends in .jinja.")
    if not isinstance(given.allowed_origins, list):
        raise LaunchError("--allowed-origins must be a JSON list.")
    length = _token_count(given.max_model_len)
    values = {
        "dtype": [vllm.DTYPES.get(given.dtype, given.dtype)],
        "quantize": [_quantization(given)],
        "model-impl": ["native" if given.model_impl == "vllm" else given.model_impl],
        "max-total-tokens": [length],
        "tokenizer-config-path": [given.chat_template],
        "speculative-tokens": [_draft_tokens(given.speculative_config)],
        "max-images": [_image_count(given.limit_mm_per_prompt)],
        "lora-modules": list(map(_lora_module, given.lora_modules)),
        "served-model-name": given.served_model_name,
        "api-key": given.api_key or [environment.get("VLLM_API_KEY")],
        "cors-allow-origin": given.allowed_origins,
    }
    yield from (f"--{name}={value}" for name, each in values.items() for value in each if value is not None)
    if length is None:
        yield "--full-context"


def _parallel_sizes(
    given: argparse.Namespace, is_set: set[str], environment: Mapping[str, str]
) -> dict[str, str]:
    """vLLM's sizes count all nodes, and it takes one GPU however many are visible."""
    if not (given.tensor_parallel_size or given.pipeline_parallel_size):
        has_own = "sharded" in is_set or environment.get("SHARDED")
        return {} if has_own else {"num-shard": "1"}
    if is_set & {"nnodes", "num-shard", "pipeline-stages"} or environment.keys() & {"NNODES", "NUM_SHARD"}:
        raise LaunchError(
            "--tensor-parallel-size and --pipeline-parallel-size are for one node, in place of --num-shard. "
            "With --nnodes, use --num-shard for each node's shards, and --pipeline-stages."
        )
    stages = given.pipeline_parallel_size or 1
    return {"num-shard": str(stages * (given.tensor_parallel_size or 1)), "pipeline-stages": str(stages)}


def _token_count(text: str | None) -> int | None:
    if text in (None, "auto", "-1"):
        return None
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?)([kKmM]?)", text or "")):
        raise LaunchError(f"--max-model-len {text} must be a number of tokens, such as 8192 or 8K.")
    return round(float(match[1]) * {"": 1, "k": 10**3, "K": 2**10, "m": 10**6, "M": 2**20}[match[2]])


def _quantization(given: argparse.Namespace) -> str | None:
    method: str | None = vllm.QUANTIZATIONS.get(given.quantization, given.quantization)
    if given.kv_cache_dtype == "auto":
        return method
    if given.kv_cache_dtype not in ("fp8", "fp8_e4m3") or method != "fp8":
        raise LaunchError("--kv-cache-dtype must be auto, or else fp8 together with --quantization fp8.")
    return "fp8-kv"


def _draft_tokens(config: Any) -> int | None:
    match config:
        case None:
            return None
        case {"method": "ngram", "num_speculative_tokens": int(count)}:
            return count
    raise LaunchError('--speculative-config must be like {"method": "ngram", "num_speculative_tokens": 5}.')


def _image_count(limits: Any) -> int | None:
    match limits:
        case {"image": int(count) | {"count": int(count)}}:
            return count
        case None | {} if "image" not in (limits or ()):
            return None
    raise LaunchError('--limit-mm-per-prompt must be like {"image": 4}.')


def _lora_module(text: str) -> str:
    if not text.lstrip().startswith("{"):
        return text
    try:
        module = json.loads(text)
        return f"{module['name']}={module['path']}"
    except (ValueError, KeyError):
        raise LaunchError(
            f"--lora-modules {text} must be NAME=PATH, or JSON with a name and a path."
        ) from None
