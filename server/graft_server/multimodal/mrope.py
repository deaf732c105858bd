"""Qwen's M-RoPE: an image's tokens have a row and a column, and the text goes on from the larger of them."""

from collections.abc import Sequence
from typing import NamedTuple

from graft_server.multimodal.inputs import ImageSpan


class _Image(NamedTuple):
    start: int
    end: int
    columns: int
    # The positions of its first token, and of the token after it.
    position: int
    next_position: int


class MropePositions:
    def __init__(self, spans: Sequence[ImageSpan], grids: Sequence[tuple[int, int]]) -> None:
        self._images: list[_Image] = []
        shift = 0
        for span, (rows, columns) in zip(spans, grids, strict=True):
            position = span.start + shift
            self._images.append(
                _Image(span.start, span.end, columns, position, position + max(rows, columns))
            )
            shift += max(rows, columns) - span.length

    def of(self, place: int) -> tuple[int, int, int]:
        """The time, height and width of the token at this place, from the first image on."""
        image = next(each for each in reversed(self._images) if each.start <= place)
        if place >= image.end:
            position = image.next_position + place - image.end
            return position, position, position
        row, column = divmod(place - image.start, image.columns)
        return image.position, image.position + row, image.position + column
