"""Reads a rank's slices of a model's parameters."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from graft_server.kernels.quantized import Quantized
from graft_server.weights.files import TensorFiles, lacking
from graft_server.weights.layout import Slice, Spelling, bias_name
from graft_server.weights.quantization.cache_scales import read_cache_scales
from graft_server.weights.quantization.config import IDLE_TENSORS, Scheme
from graft_server.weights.quantization.format import Stored


class Checkpoint:
    def __init__(self, folder: Path, quantization: Scheme) -> None:
        self.files = TensorFiles(folder)
        self.quantization = quantization

    def has(self, part: Slice) -> bool:
        return any(map(self._holds, part.spellings))

    def packed(self, part: Slice) -> Tensor | Quantized:
        """As the kernels take it."""
        spelling = next(filter(self._holds, part.spellings), None)
        if not spelling:
            raise lacking(part.spellings[0].parameter)
        rows, columns = part.index(spelling)
        own, rounding = self.quantization.format, self.quantization.rounding
        if own and own.holds(stored := Stored(self.files, spelling)):
            return own.read(stored).share(rows, columns)
        if rounding and part.quantizable:
            return rounding.share(self._floats(spelling), rows, columns)
        return self._floats(spelling)[rows, columns]

    def matrix(self, part: Slice) -> Tensor:
        """The values that the kernels compute with."""
        packed = self.packed(part)
        return packed if isinstance(packed, Tensor) else packed.dense()

    def bias(self, part: Slice) -> Tensor:
        for spelling in part.spellings:
            if bias_name(spelling.parameter) in self.files:
                return self.files.floats(bias_name(spelling.parameter), spelling.shape[:1])[
                    part.index(spelling)[0]
                ]
        raise lacking(bias_name(part.spellings[0].parameter))

    def parameter(self, modules: Sequence[str], name: str, shape: tuple[int, ...]) -> Tensor:
        """Whole, of a module that goes by any of these names."""
        names = [f"{module}.{name}" for module in modules]
        return self.files.floats(next(filter(self.files.__contains__, names), names[0]), shape)

    def cache_scales(self, keys: list[str], values: list[str], kv_heads: int) -> Tensor | None:
        if not self.quantization.fp8_cache or self.quantization.cache_format == "other":
            return None
        return read_cache_scales(self.files, keys, values, kv_heads)

    def require_all_read(self, harmless: str) -> None:
        is_quantized = self.quantization.format or self.quantization.cache_format
        self.files.require_all_read(f"{harmless}|{IDLE_TENSORS}" if is_quantized else harmless)

    def _floats(self, spelling: Spelling) -> Tensor:
        if spelling.transposed:
            return self.files.floats(spelling.parameter, spelling.shape[::-1]).T
        whole = self.files.floats(spelling.parameter, spelling.shape)
        return whole if spelling.expert is None else whole[spelling.expert]

    def _holds(self, spelling: Spelling) -> bool:
        own = self.quantization.format
        return spelling.parameter in self.files or bool(own and own.holds(Stored(self.files, spelling)))
