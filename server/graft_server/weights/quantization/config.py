"""Settles how a model is quantized, from its config and --quantize, before any weight is fetched."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeAlias

from graft_common.errors import RefusalError
from graft_common.files import read_json
from graft_server.kernels.quantized import GROUP_UNIT, HQQ_KINDS, SYMMETRIC_KINDS
from graft_server.weights.quantization.bitsandbytes import USUAL_BLOCK, Bitsandbytes
from graft_server.weights.quantization.cache_scales import CacheFormat, stated_cache_format
from graft_server.weights.quantization.format import CheckpointFormat, unserved
from graft_server.weights.quantization.gguf import Gguf
from graft_server.weights.quantization.gptq import Awq, Gptq
from graft_server.weights.quantization.hqq import Hqq
from graft_server.weights.quantization.integer import IntegerRounding
from graft_server.weights.quantization.mxfp4 import Mxfp4
from graft_server.weights.quantization.rtn import RoundToNearest
from graft_server.weights.quantization.scaled import ScaledFormat
from graft_server.weights.quantization.unpacked import run_bytes

FORMATS: dict[str, Callable[[dict[str, Any]], CheckpointFormat | None]] = {
    "gptq": Gptq.parse,
    "awq": Awq.parse,
    "fp8": ScaledFormat.parse_fp8,
    "fbgemm_fp8": ScaledFormat.parse_fp8,
    "modelopt": ScaledFormat.parse_modelopt,
    "compressed-tensors": ScaledFormat.parse_compressed,
    "bitsandbytes": Bitsandbytes.parse,
    "mxfp4": Mxfp4.parse,
    "gguf": Gguf.parse,
}
# Where early quantizers wrote their settings, and whose they are.
OWN_CONFIG_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "hf_quant_config.json": "modelopt",
}
Quantizer: TypeAlias = RoundToNearest | Hqq | IntegerRounding
QUANTIZERS: dict[str, Quantizer] = {
    **{kind: IntegerRounding(kind) for kind in SYMMETRIC_KINDS},
    "fp8": RoundToNearest("fp8"),
    "fp8-kv": RoundToNearest("fp8"),
    "eetq": RoundToNearest("int8"),
    "bitsandbytes": RoundToNearest("int8"),
    "bitsandbytes-nf4": RoundToNearest("nf4", USUAL_BLOCK),
    "bitsandbytes-fp4": RoundToNearest("fp4", USUAL_BLOCK),
    **{f"hqq-{bits}bit": Hqq(kind) for kind, bits in HQQ_KINDS.items()},
}
# Scales for activations and for a cache that stay unquantized, and a shape that the config gives.
IGNORED_TENSORS = (
    r"\.(input|output|q|k|v|kv|prob)_(scale|zero_point)$|activation_scale$|_shape$|\.input_scale_ub$"
)


@dataclass(frozen=True)
class QuantizationConfig:
    # Empty if nothing is quantized.
    name: str = ""
    # The checkpoint's own, or else what is done to it at load.
    format: CheckpointFormat | None = None
    quantizer: Quantizer | None = None
    fp8_cache: bool = False
    # What the checkpoint's scales for the cache were calibrated for, if its config says.
    cache_format: CacheFormat | None = None
    notices: tuple[str, ...] = ()

    @property
    def table_quantizer(self) -> Quantizer | None:
        """For the embedding and the head, which are too sensitive for 4 bits."""
        return IntegerRounding("q8") if isinstance(self.quantizer, IntegerRounding) else None

    def packed_parameters(self, in_projections: int) -> int:
        if isinstance(self.format, Gguf):
            return sum(self.format.parameters.values())
        return in_projections if self.name else 0

    def packed_bytes(self, shapes: Mapping[tuple[int, int], int]) -> int:
        """Of so many matrices of each shape, or of all that a GGUF file lists; zero if none is quantized."""
        if isinstance(self.format, Gguf):
            return self.format.packed_bytes
        if not (source := self.format or self.quantizer):
            return 0
        kind, group = source.layout
        total = 0
        for (outputs, inputs), count in shapes.items():
            size = min(group or inputs, inputs)
            total += (
                count * outputs * -(-inputs // size) * run_bytes(kind, -(-size // GROUP_UNIT) * GROUP_UNIT)
            )
        return total


def read_quantization_config(folder: Path, stated: Any, asked: str) -> QuantizationConfig:
    """`stated` is the config's quantization_config, and `asked` the value of --quantize."""
    own, cache_format = _read_formats(folder, stated)
    # --quantize fp8 differs from fp8-kv in the cache alone, so it is the way to an unquantized one.
    fp8_cache = asked == "fp8-kv" or (cache_format == "fp8" and asked != "fp8")
    scheme = QuantizationConfig(fp8_cache=fp8_cache, cache_format=cache_format)
    if own:
        agrees = asked in ("", own.name) or (asked.startswith("fp8") and own.layout[0] == "fp8")
        notices = () if agrees else (f"--quantize {asked} leaves the weights as they are: in {own.name}.",)
        return replace(scheme, name=own.name, format=own, notices=notices)
    if asked and asked not in QUANTIZERS:
        raise RefusalError(
            f"--quantize {asked} needs a checkpoint in that format, and this one is not quantized. "
            "Serve one that is, or quantize at load with --quantize bitsandbytes-nf4 or eetq."
        )
    return replace(scheme, name=asked, quantizer=QUANTIZERS.get(asked))


def _read_formats(folder: Path, stated: Any) -> tuple[CheckpointFormat | None, CacheFormat | None]:
    """Of the weights and of the cache."""
    try:
        for file, method in OWN_CONFIG_FILES.items():
            if not stated and (folder / file).exists():
                stated = {"quant_method": method} | read_json(folder / file)
        if not stated:
            return None, None
        method = stated.get("quant_method") or (
            "bitsandbytes" if "load_in_8bit" in stated else "an unnamed method"
        )
        if method.lower() not in FORMATS:
            raise unserved(f"by {method}")
        return FORMATS[method.lower()](stated), stated_cache_format(stated)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise RefusalError(
            f"The quantization_config cannot be read ({error!r:.100}). Save the model again."
        ) from error
