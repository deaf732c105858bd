"""Reads a rank's slices of a model's parameters."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from graft_server.kernels.quantized import INTEGER_KINDS, Quantized
from graft_server.weights.files import TensorFiles, lacking
from graft_server.weights.layout import WeightName, WeightSlice, bias_name
from graft_server.weights.quantization.cache_scales import read_cache_scales
from graft_server.weights.quantization.config import IGNORED_TENSORS, QuantizationConfig, Quantizer
from graft_server.weights.quantization.format import StoredMatrix
from graft_server.weights.weight_cache import WeightCache


class Checkpoint:
    def __init__(
        self,
        folder: Path,
        quantization: QuantizationConfig,
        files: TensorFiles | None = None,
        cache: WeightCache | None = None,
    ) -> None:
        self.files = files or TensorFiles(folder)
        self.quantization = quantization
        self._cache = cache

    def has(self, part: WeightSlice) -> bool:
        return any(map(self._holds, part.weight_names))

    def packed(self, part: WeightSlice) -> Tensor | Quantized:
        """As the kernels take it."""
        weight_name = next(filter(self._holds, part.weight_names), None)
        if not weight_name:
            raise lacking(part.weight_names[0].parameter)
        rows, columns = part.index(weight_name)
        own, quantizer = self.quantization.format, self.quantization.quantizer
        if own and own.holds(stored := StoredMatrix(self.files, weight_name)):
            return own.read(stored).shard(rows, columns)
        if quantizer and part.quantizable:
            return self._quantized(quantizer, part, self._floats(weight_name), rows, columns)
        return self._floats(weight_name)[rows, columns]

    def table(self, part: WeightSlice) -> Tensor | Quantized:
        """The embedding or the head, as the kernels take it."""
        packed, quantizer = self.packed(part), self.quantization.table_quantizer
        if isinstance(packed, Quantized) and packed.kind in INTEGER_KINDS:
            return packed
        rows = packed if isinstance(packed, Tensor) else packed.dequantize()
        return self._quantized(quantizer, part, rows, slice(None), slice(None)) if quantizer else rows

    def matrix(self, part: WeightSlice) -> Tensor:
        """The values that the kernels compute with."""
        packed = self.packed(part)
        return packed if isinstance(packed, Tensor) else packed.dequantize()

    def bias(self, part: WeightSlice) -> Tensor:
        for weight_name in part.weight_names:
            if bias_name(weight_name.parameter) in self.files:
                whole = self.files.floats(bias_name(weight_name.parameter), weight_name.shape[:-1])
                own = whole if weight_name.expert is None else whole[weight_name.expert]
                return own[part.index(weight_name)[0]]
        raise lacking(bias_name(part.weight_names[0].parameter))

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
        self.files.require_all_read(f"{harmless}|{IGNORED_TENSORS}" if is_quantized else harmless)
        if self._cache:
            self._cache.close()

    def _quantized(
        self, quantizer: Quantizer, part: WeightSlice, matrix: Tensor, rows: slice, columns: slice
    ) -> Quantized:
        quantize = partial(quantizer.shard, matrix, rows, columns)
        if not self._cache:
            return quantize()
        # Some file systems keep no times, so a sample of the weights is part of the key too.
        recipe = quantizer, part, matrix[-1, -64:].tolist()
        return self._cache.quantized(recipe, len(part.rows) * len(part.columns), quantize)

    def _floats(self, weight_name: WeightName) -> Tensor:
        *experts, outputs, inputs = weight_name.shape
        if weight_name.convolution_shape:
            return self.files.floats(weight_name.parameter, weight_name.convolution_shape).flatten(1)
        if weight_name.transposed:
            whole = self.files.floats(weight_name.parameter, (*experts, inputs, outputs)).mT
        else:
            whole = self.files.floats(weight_name.parameter, weight_name.shape)
        return whole if weight_name.expert is None else whole[weight_name.expert]

    def _holds(self, weight_name: WeightName) -> bool:
        own = self.quantization.format
        return weight_name.parameter in self.files or bool(
            own and own.holds(StoredMatrix(self.files, weight_name))
        )
