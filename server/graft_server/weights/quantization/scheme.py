"""Settles how a model is quantized, from its config and --quantize, before any weight is fetched."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from graft_server.errors import RefusalError
from graft_server.files import read_json
from graft_server.kernels.quantized import GROUP_UNIT
from graft_server.weights.quantization.bitsandbytes import USUAL_BLOCK, Bitsandbytes
from graft_server.weights.quantization.coded import run_bytes
from graft_server.weights.quantization.format import Format, unserved
from graft_server.weights.quantization.gptq import Awq, Gptq
from graft_server.weights.quantization.rounding import Rounding
from graft_server.weights.quantization.scaled import Scaled

FORMATS: dict[str, Callable[[dict[str, Any]], Format]] = {
    "gptq": Gptq.parse,
    "awq": Awq.parse,
    "fp8": Scaled.parse_fp8,
    "fbgemm_fp8": Scaled.parse_fp8,
    "modelopt": Scaled.parse_modelopt,
    "compressed-tensors": Scaled.parse_compressed,
    "bitsandbytes": Bitsandbytes.parse,
}
# Where early quantizers wrote their settings, and whose they are.
OWN_CONFIG_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
ROUNDINGS = {
    "fp8": Rounding("fp8"),
    "fp8-kv": Rounding("fp8"),
    "eetq": Rounding("int8"),
    "bitsandbytes": Rounding("int8"),
    "bitsandbytes-nf4": Rounding("nf4", USUAL_BLOCK),
    "bitsandbytes-fp4": Rounding("fp4", USUAL_BLOCK),
    **{f"hqq-{bits}bit": Rounding("int4", 64) for bits in (4, 3, 2)},
}
# Scales for activations and the cache, which stay unquantized or unscaled, and a shape that the config gives.
IDLE_TENSORS = (
    r"\.(input|output|q|k|v|kv|prob)_(scale|zero_point)$|activation_scale$|_shape$|\.input_scale_ub$"
)


@dataclass(frozen=True)
class Scheme:
    # Empty if nothing is quantized.
    name: str = ""
    # The checkpoint's own, or else what is done to it at load.
    format: Format | None = None
    rounding: Rounding | None = None
    fp8_cache: bool = False
    notices: tuple[str, ...] = ()

    def packed_bytes(self, shapes: Mapping[tuple[int, int], int]) -> int:
        """Of so many matrices of each shape; zero if they are not quantized."""
        if not (source := self.format or self.rounding):
            return 0
        kind, group = source.layout
        total = 0
        for (outputs, inputs), count in shapes.items():
            size = min(group or inputs, inputs)
            total += (
                count * outputs * -(-inputs // size) * run_bytes(kind, -(-size // GROUP_UNIT) * GROUP_UNIT)
            )
        return total


def read_scheme(folder: Path, stated: Any, asked: str) -> Scheme:
    """`stated` is the config's quantization_config, and `asked` the value of --quantize."""
    fp8_cache = asked == "fp8-kv"
    if own := _read_format(folder, stated):
        agrees = asked in ("", own.name) or (asked.startswith("fp8") and own.layout[0] == "fp8")
        notices = () if agrees else (f"--quantize {asked} leaves the weights as they are: in {own.name}.",)
        return Scheme(own.name, own, None, fp8_cache, notices)
    if not asked:
        return Scheme()
    if asked not in ROUNDINGS:
        raise RefusalError(
            f"--quantize {asked} needs a checkpoint in that format, and this one is not quantized. "
            "Serve one that is, or quantize at load with --quantize bitsandbytes-nf4 or eetq."
        )
    if asked.startswith("hqq"):
        notice = (
            f"--quantize {asked} is served as 4-bit integers in groups of 64, rounded without HQQ's search."
        )
        return Scheme("int4", None, ROUNDINGS[asked], notices=(notice,))
    return Scheme(asked, None, ROUNDINGS[asked], fp8_cache)


def _read_format(folder: Path, stated: Any) -> Format | None:
    try:
        for file, method in OWN_CONFIG_FILES.items():
            if not stated and (folder / file).exists():
                stated = {"quant_method": method} | read_json(folder / file)
        if not stated:
            return None
        method = stated.get("quant_method") or (
            "bitsandbytes" if "load_in_8bit" in stated else "an unnamed method"
        )
        if method.lower() not in FORMATS:
            raise unserved(f"by {method}")
        return FORMATS[method.lower()](stated)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RefusalError(
            f"The quantization_config cannot be read ({error!r:.100}). Save the model again."
        ) from error
