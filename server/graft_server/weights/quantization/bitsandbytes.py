"""bitsandbytes: NF4 and FP4 in blocks of the flattened matrix, and 8 bits with a scale for each row."""

import json
import math
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from graft_server.kernels.quantized import CODE_VALUES, QuantType
from graft_server.weights.quantization.format import StoredMatrix
from graft_server.weights.quantization.unpacked import UnpackedMatrix, groups_of

USUAL_BLOCK = 64


@dataclass(frozen=True)
class Bitsandbytes:
    kind: QuantType

    @classmethod
    def parse(cls, stated: dict[str, Any]) -> Self:
        if not (stated.get("load_in_4bit") or stated.get("_load_in_4bit")):
            return cls("int8")
        return cls("nf4" if stated.get("bnb_4bit_quant_type") == "nf4" else "fp4")

    @property
    def name(self) -> str:
        return "bitsandbytes" if self.kind == "int8" else f"bitsandbytes-{self.kind}"

    @property
    def layout(self) -> tuple[QuantType, int | None]:
        return self.kind, None if self.kind == "int8" else USUAL_BLOCK

    def holds(self, stored: StoredMatrix) -> bool:
        return (stored.sibling("SCB") if self.kind == "int8" else stored.name(".absmax")) in stored.files

    def read(self, stored: StoredMatrix) -> UnpackedMatrix:
        return _eight_bits(stored) if self.kind == "int8" else self._four_bits(stored)

    def _four_bits(self, stored: StoredMatrix) -> UnpackedMatrix:
        (outputs, inputs), state_name = stored.shape, stored.name(f".quant_state.bitsandbytes__{self.kind}")
        state = json.loads(bytes(stored.files.read(state_name).tolist()))
        stored.require(
            tuple(state["shape"]) == stored.shape and stored.weight_name.expert is None, state_name
        )
        values = stored.read(stored.name(".quant_map"), torch.float32, [16])
        stored.require(torch.allclose(values, CODE_VALUES[self.kind]), stored.name(".quant_map"))
        # For FSDP's sake, the bytes may be dressed as any type.
        pairs = stored.read(stored.name("")).flatten().view(torch.uint8)
        stored.require(len(pairs) == -(-outputs * inputs // 2), stored.name(""))
        codes = torch.stack([pairs >> 4, pairs & 15], dim=1).flatten()[: outputs * inputs]

        # Blocks run on from one row into the next, so only runs of this size never straddle two.
        block = state["blocksize"]
        size = math.gcd(block, inputs)
        scales = _block_scales(stored, state, -(-outputs * inputs // block))[
            torch.arange(0, outputs * inputs, size) // block
        ]
        return UnpackedMatrix(
            self.kind, codes.view(outputs, inputs), scales.view(outputs, -1), None, groups_of(size, inputs)
        )


def _block_scales(stored: StoredMatrix, state: dict[str, Any], count: int) -> Tensor:
    if "nested_blocksize" not in state:
        return stored.read(stored.name(".absmax"), torch.float32, [count])
    # Double quantization: the scales are 8-bit codes themselves, in blocks of their own.
    codes, block = stored.read(stored.name(".absmax"), torch.uint8, [count]), state["nested_blocksize"]
    values = stored.read(stored.name(".nested_quant_map"), torch.float32, [256])
    scales = stored.read(stored.name(".nested_absmax"), torch.float32, [-(-count // block)])
    return values[codes.int()] * scales[groups_of(block, count)] + float(state["nested_offset"])


def _eight_bits(stored: StoredMatrix) -> UnpackedMatrix:
    outputs, inputs = stored.shape
    if stored.sibling("weight_format") in stored.files:
        # Any but zero is an order of tiles for one generation of GPU.
        stored.require(
            not stored.read(stored.sibling("weight_format")).any(), stored.sibling("weight_format")
        )
    codes = stored.read(stored.name(""), torch.int8, stored.shape).view(torch.uint8) + 128
    scales = stored.read(stored.sibling("SCB"), shape=[outputs])[:, None].float() / 127
    return UnpackedMatrix("int8", codes, scales, torch.full_like(scales, 128), groups_of(None, inputs))
