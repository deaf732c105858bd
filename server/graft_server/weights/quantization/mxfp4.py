"""MXFP4, in which gpt-oss has its experts: 4-bit floats, and a power of two for each 32 of them."""

from dataclasses import dataclass
from typing import Any

import torch

from graft_server.kernels.quantized import E2M1_LARGEST, QuantType, unpack
from graft_server.weights.quantization.format import StoredMatrix
from graft_server.weights.quantization.unpacked import UnpackedMatrix, groups_of

BLOCK = 32
EXPONENT_BIAS = 127


@dataclass(frozen=True)
class Mxfp4:
    name: str = "mxfp4"
    layout: tuple[QuantType, int | None] = ("mxfp4", BLOCK)

    @staticmethod
    def parse(stated: dict[str, Any]) -> "Mxfp4":
        return Mxfp4()

    def holds(self, stored: StoredMatrix) -> bool:
        return stored.name("_blocks") in stored.files

    def read(self, stored: StoredMatrix) -> UnpackedMatrix:
        outputs, inputs = stored.shape
        blocks = stored.read(stored.name("_blocks"), torch.uint8, (outputs, inputs // BLOCK, BLOCK // 2))
        exponents = stored.read(stored.name("_scales"), torch.uint8, (outputs, inputs // BLOCK))
        stored.require(inputs % BLOCK == 0, stored.name("_blocks"))
        scales = (exponents.float() - EXPONENT_BIAS).exp2() * E2M1_LARGEST
        return UnpackedMatrix(
            "mxfp4", unpack(blocks.flatten(1), 4, inputs), scales, None, groups_of(BLOCK, inputs)
        )
