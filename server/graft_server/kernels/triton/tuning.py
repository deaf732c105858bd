"""Tile sizes and thresholds that `make gpu-report` has measured on a card, in place of the defaults."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import NamedTuple

from graft_common.errors import RefusalError, first_line


class Tile(NamedTuple):
    rows: int
    columns: int
    # The length of the sum in one iteration of the loop.
    depth: int
    warps: int
    stages: int

    @property
    def options(self) -> dict[str, int]:
        shape = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth}
        return shape | {"num_warps": self.warps, "num_stages": self.stages}


@dataclass(frozen=True)
class Tuning:
    # The name of the card that it is for.
    device: str = ""
    # By the names that `Tiles` gives them. They are for 16-bit types.
    tiles: Mapping[str, Tile] = field(default_factory=dict)
    # Up to this many rows, a dense matmul goes to Triton rather than to cuBLAS.
    max_triton_rows: int = 0
    # Up to this many rows, quantized weights are multiplied as they are, and not dequantized first.
    max_fused_rows: int = 256
    # From this many rows on each expert, torch's grouped matmul serves where it can.
    min_grouped_mm_rows: int = 64

    def write(self, path: Path) -> None:
        path.write_text(json.dumps(asdict(self), indent=2) + "\n")

    @staticmethod
    def read(path: Path) -> "Tuning":
        try:
            fields = json.loads(path.read_text())
            tiles = {name: Tile(*map(int, tile)) for name, tile in fields.pop("tiles").items()}
            device = str(fields.pop("device"))
            return Tuning(device, tiles, **{name: int(rows) for name, rows in fields.items()})
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            raise RefusalError(
                f"{path} is not a tuning file ({first_line(error)}). Write one with make gpu-report."
            ) from None
