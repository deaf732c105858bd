"""GPTQ and AWQ: integers packed into 32-bit words, with a scale and a zero for each group of inputs."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from graft_server.kernels.quantized import QuantType, unpack
from graft_server.weights.quantization.format import StoredMatrix, unserved
from graft_server.weights.quantization.unpacked import UnpackedMatrix, groups_of, integer_kind

# The field of a word that holds each of its eight outputs.
AWQ_FIELDS = [0, 4, 1, 5, 2, 6, 3, 7]
# A one in each field of a word, by the fields' width.
ONES = {2: 0x55555555, 4: 0x11111111, 8: 0x01010101}


@dataclass(frozen=True)
class Gptq:
    bits: int
    group_size: int | None
    # The first version of the format stores each zero less one.
    lowered_zeros: bool
    # Whether only g_idx can say which group an input is in.
    scattered: bool
    name = "gptq"

    @classmethod
    def parse(cls, stated: dict[str, Any]) -> Self:
        version = stated.get("checkpoint_format") or stated.get("format") or "gptq"
        if version not in ("gptq", "gptq_v2") or stated.get("is_marlin_format"):
            raise unserved("by GPTQ and repacked for a kernel such as Marlin")
        if stated["bits"] not in (2, 3, 4, 8):
            raise unserved(f"by GPTQ to {stated['bits']} bits")
        group_size = _group_size(stated.get("group_size", 128))
        scattered = bool(group_size and stated.get("desc_act") and not stated.get("static_groups"))
        return cls(stated["bits"], group_size, version == "gptq", scattered)

    @property
    def layout(self) -> tuple[QuantType, int | None]:
        return integer_kind(self.bits), self.group_size

    def holds(self, stored: StoredMatrix) -> bool:
        return stored.sibling("qweight") in stored.files

    def read(self, stored: StoredMatrix) -> UnpackedMatrix:
        outputs, inputs = stored.shape
        words = stored.read(stored.sibling("qweight"), torch.int32)
        # A config may give some modules bits and groups of their own.
        bits = next(
            (each for each in (self.bits, 2, 3, 4, 8) if words.shape == (-(-inputs * each // 32), outputs)), 0
        )
        stored.require(bits > 0, stored.sibling("qweight"))
        groups = groups_of(self.group_size, inputs)
        if self.scattered or stored.sibling("g_idx") in stored.files:
            groups = stored.read(stored.sibling("g_idx"), shape=[inputs])
            stored.require(int(groups.min()) >= 0, stored.sibling("g_idx"))
        count = int(groups.max()) + 1
        scales = stored.read(stored.sibling("scales"), shape=[count, outputs])
        zero_words = stored.read(stored.sibling("qzeros"), torch.int32, [count, -(-outputs * bits // 32)])
        if self.lowered_zeros and bits in ONES:
            # Word by word, which also returns what a zero of 0 borrowed from its neighbour.
            zeros = unpack(zero_words + ONES[bits], bits, outputs)
        else:
            zeros = unpack(zero_words, bits, outputs) + int(self.lowered_zeros) & (2**bits - 1)
        # AutoGPTQ once saved a bias for every module, of zeros where the model has none.
        stored.files.excuse_zeros(stored.sibling("bias"))
        return UnpackedMatrix(integer_kind(bits), unpack(words.T, bits, inputs), scales.T, zeros.T, groups)


@dataclass(frozen=True)
class Awq:
    group_size: int | None
    name = "awq"

    @classmethod
    def parse(cls, stated: dict[str, Any]) -> Self:
        version = str(stated.get("version") or stated.get("format") or "gemm").lower()
        if (
            version != "gemm"
            or stated.get("backend") == "llm-awq"
            or stated.get("bits", stated.get("w_bit", 4)) != 4
        ):
            raise unserved("by AWQ in another layout than 4-bit GEMM")
        return cls(_group_size(stated.get("group_size", stated.get("q_group_size", 128))))

    @property
    def layout(self) -> tuple[QuantType, int | None]:
        return "int4", self.group_size

    def holds(self, stored: StoredMatrix) -> bool:
        return stored.sibling("qweight") in stored.files

    def read(self, stored: StoredMatrix) -> UnpackedMatrix:
        outputs, inputs = stored.shape
        groups = groups_of(self.group_size, inputs)
        count = int(groups[-1]) + 1

        def fields(name: str, rows: int) -> torch.Tensor:
            words = stored.read(stored.sibling(name), torch.int32, [rows, outputs // 8])
            return unpack(words, 4, outputs).T.reshape(-1, 8, rows)[:, AWQ_FIELDS].flatten(0, 1)

        scales = stored.read(stored.sibling("scales"), shape=[count, outputs])
        return UnpackedMatrix("int4", fields("qweight", inputs), scales.T, fields("qzeros", count), groups)


def _group_size(stated: int) -> int | None:
    return stated if stated > 0 else None
