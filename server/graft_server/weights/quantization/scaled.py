"""FP8 and compressed-tensors: weights with a grid of scales, one for each tensor, row, group or block."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.kernels.quantized import QuantType, unpack
from graft_server.weights.quantization.format import StoredMatrix, unserved
from graft_server.weights.quantization.unpacked import UnpackedMatrix, groups_of, integer_kind

COMPRESSORS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
# Despite its name, the second multiplies too.
SCALE_ENDINGS = ("_scale", "_scale_inv")


@dataclass(frozen=True)
class ScaledFormat:
    name: str
    layout: tuple[QuantType, int | None]
    # The rows and columns that share a scale, and the widths of packed integers, that the config names.
    blocks: tuple[tuple[int, int], ...]
    widths: tuple[int, ...] = ()
    # Whether the config promises zero points for every matrix.
    asymmetric: bool = False

    @classmethod
    def parse_fp8(cls, stated: dict[str, Any]) -> Self:
        block = stated.get("weight_block_size")
        if stated.get("expert_dtype", "fp8") != "fp8":
            raise unserved(f"with experts in {stated['expert_dtype']}")
        return cls("fp8", ("fp8", block[1] if block else None), ((block[0], block[1]),) if block else ())

    @classmethod
    def parse_modelopt(cls, stated: dict[str, Any]) -> Self:
        # Its own file nests what config.json states flat.
        algorithm = stated.get("quantization", stated)["quant_algo"]
        if algorithm != "FP8":
            raise unserved(f"by ModelOpt as {algorithm}")
        return cls.parse_fp8({})

    @classmethod
    def parse_compressed(cls, stated: dict[str, Any]) -> Self | None:
        """None if no weights are quantized, as where only the cache is."""
        if (
            stated.get("transform_config")
            or (stated.get("sparsity_config") or {}).get("format", "dense") != "dense"
        ):
            raise unserved("by compressed-tensors with transforms or sparse storage")
        groups = [group for group in (stated["config_groups"] or {}).values() if group["weights"]]
        if not groups:
            return None
        for compressor in [stated["format"], *(group.get("format") or stated["format"] for group in groups)]:
            if compressor not in COMPRESSORS:
                raise unserved(f"by compressed-tensors as {compressor}")
        layouts: list[tuple[QuantType, int | None]] = []
        blocks = []
        for weights in (group["weights"] for group in groups):
            is_integer, bits = weights["type"] == "int", weights["num_bits"]
            if bits > 8 or not (is_integer or (weights["type"], bits) == ("float", 8)):
                raise unserved(f"by compressed-tensors to {weights['type']} of {bits} bits")
            rows, columns = weights.get("block_structure") or (1, max(0, weights.get("group_size") or 0))
            blocks += [(rows, columns)] * bool(columns)
            layouts.append((integer_kind(bits) if is_integer else "fp8", columns or None))
        widths = tuple(group["weights"]["num_bits"] for group in groups)
        asymmetric = not any(group["weights"].get("symmetric", True) for group in groups)
        return cls(
            "compressed-tensors", layouts[widths.index(max(widths))], tuple(blocks), widths, asymmetric
        )

    def holds(self, stored: StoredMatrix) -> bool:
        return any(stored.name(ending) in stored.files for ending in SCALE_ENDINGS)

    def read(self, stored: StoredMatrix) -> UnpackedMatrix:
        outputs, inputs = stored.shape
        scales, (rows, columns) = self._scales(stored)
        groups = groups_of(columns, inputs)
        if stored.name("_g_idx") in stored.files:
            ordered = stored.read(stored.name("_g_idx"), shape=[inputs])
            stored.require(int(ordered.max()) < scales.shape[1], stored.name("_g_idx"))
            # Negative where it was never filled in.
            groups = ordered if ordered.min() >= 0 else groups
        kind, codes, bits = self._codes(stored)
        by_row = torch.arange(outputs) // rows
        zeros = _zeros(stored, bits, scales.shape, required=self.asymmetric)
        if kind != "fp8":
            return UnpackedMatrix(kind, codes, scales[by_row], (zeros + 2 ** (bits - 1))[by_row], groups)
        if zeros.any() or (codes & 0x7F).max() == 0x7F:
            raise RefusalError(
                f"The FP8 weights {stored.name('')} have zero points or NaN. Quantize the model again."
            )
        return UnpackedMatrix(kind, codes, scales[by_row], None, groups)

    def _scales(self, stored: StoredMatrix) -> tuple[Tensor, tuple[int, int]]:
        """The grid, and the rows and columns that share each of its scales."""
        outputs, inputs = stored.shape
        name = next(name for name in map(stored.name, SCALE_ENDINGS) if name in stored.files)
        scales = stored.read(name)
        # As bytes they are bare exponents.
        scales = (scales.float() - 127).exp2() if scales.dtype == torch.uint8 else scales.float()
        scales = scales if scales.dim() == 2 else scales.reshape(-1, 1)
        blocks = (*self.blocks, (1, inputs), (outputs, inputs))
        fitting = [each for each in blocks if scales.shape == (-(-outputs // each[0]), -(-inputs // each[1]))]
        stored.require(bool(fitting), name)
        return scales, fitting[0]

    def _codes(self, stored: StoredMatrix) -> tuple[QuantType, Tensor, int]:
        """With their width. Integers are raised by half their range, so that none is negative."""
        outputs, inputs = stored.shape
        if stored.name("_packed") in stored.files:
            words = stored.read(stored.name("_packed"), torch.int32)
            widths = [bits for bits in self.widths if words.shape == (outputs, -(-inputs * bits // 32))]
            stored.require(bool(widths), stored.name("_packed"))
            return integer_kind(widths[0]), unpack(words, widths[0], inputs), widths[0]
        weight = stored.read(stored.name(""), shape=stored.shape)
        if weight.dtype == torch.int8 and self.widths:
            bits = max(self.widths)
            return integer_kind(bits), weight.view(torch.uint8) + 2 ** (bits - 1), bits
        stored.require(weight.dtype == torch.float8_e4m3fn, stored.name(""))
        return "fp8", weight.view(torch.uint8), 8


def _zeros(stored: StoredMatrix, bits: int, grid: torch.Size, required: bool) -> Tensor:
    """Signed, as the format defines them."""
    name = stored.name("_zero_point")
    if name not in stored.files and not required:
        return torch.zeros(grid)
    zeros = stored.read(name)
    if zeros.dtype == torch.int32 and zeros.shape == (-(-grid[0] * bits // 32), grid[1]):
        return unpack(zeros.T, bits, grid[0]).T.float().sub(2 ** (bits - 1))
    stored.require(zeros.numel() == grid.numel(), name)
    return zeros.float().reshape(grid)
