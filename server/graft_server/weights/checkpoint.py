"""Reads a rank's slices of a model's parameters."""

from collections.abc import Sequence
from pathlib import Path

from torch import Tensor

from graft_server.weights.files import TensorFiles, lacking
from graft_server.weights.layout import Slice, Spelling, bias_name


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.files = TensorFiles(folder)

    def matrix(self, part: Slice) -> Tensor:
        spelling = self._spelling(part)
        return self._floats(spelling)[part.index(spelling)]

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

    def require_all_read(self, harmless: str) -> None:
        self.files.require_all_read(harmless)

    def _floats(self, spelling: Spelling) -> Tensor:
        if spelling.transposed:
            return self.files.floats(spelling.parameter, spelling.shape[::-1]).T
        whole = self.files.floats(spelling.parameter, spelling.shape)
        return whole if spelling.expert is None else whole[spelling.expert]

    def _spelling(self, part: Slice) -> Spelling:
        for spelling in part.spellings:
            if spelling.parameter in self.files:
                return spelling
        raise lacking(part.spellings[0].parameter)
