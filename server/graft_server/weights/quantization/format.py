"""What every format of quantized checkpoint provides."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from graft_common.errors import RefusalError
from graft_server.kernels.quantized import QuantType
from graft_server.weights.files import BELONGING, TensorFiles
from graft_server.weights.layout import WeightName
from graft_server.weights.quantization.unpacked import UnpackedMatrix

SERVED = "FP8, MXFP4, GPTQ, AWQ, compressed-tensors and bitsandbytes are; see docs/reference/models.md."


@dataclass(frozen=True)
class StoredMatrix:
    """The tensors of one matrix. Their names are its parameter's with an ending, or its module's."""

    files: TensorFiles
    weight_name: WeightName

    @property
    def shape(self) -> tuple[int, int]:
        return self.weight_name.shape[-2], self.weight_name.shape[-1]

    def name(self, ending: str) -> str:
        return self.weight_name.parameter + ending

    def sibling(self, name: str) -> str:
        return f"{self.weight_name.parameter.removesuffix('.weight')}.{name}"

    def read(self, name: str, dtype: torch.dtype | None = None, shape: Sequence[int] | None = None) -> Tensor:
        """Of this matrix's expert alone, where experts are stacked."""
        tensor, expert = self.files.read(name), self.weight_name.expert
        if expert is not None:
            self.require(tensor.shape[:1] == self.weight_name.shape[:1], name)
            tensor = tensor[expert]
        self.require(dtype in (None, tensor.dtype) and (shape is None or tensor.shape == tuple(shape)), name)
        return tensor

    def require(self, fits: bool, name: str) -> None:
        if not fits:
            tensor = self.files.read(name)
            raise RefusalError(
                f"The checkpoint's {name} ({tensor.dtype} {list(tensor.shape)}) does not fit a quantized "
                f"matrix of shape {list(self.weight_name.shape)}. {BELONGING}"
            )


class CheckpointFormat(Protocol):
    @property
    def name(self) -> str:
        """For people, and for --quantize where that has it."""

    @property
    def layout(self) -> tuple[QuantType, int | None]:
        """The kind and the size of a group that the memory plan counts on. None is a whole row."""

    def holds(self, stored: StoredMatrix) -> bool:
        """Quantizers leave some matrices as they were."""

    def read(self, stored: StoredMatrix) -> UnpackedMatrix: ...


def unserved(what: str) -> RefusalError:
    return RefusalError(f"A checkpoint quantized {what} is not served. {SERVED}")
