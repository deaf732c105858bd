"""Images as the router names them. The protocol documents the fields."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class ImageFile:
    path: Path
    cache_key: str
    width: int
    height: int


@dataclass(frozen=True)
class ImageSpan:
    image: ImageFile
    start: int
    length: int

    @property
    def end(self) -> int:
        return self.start + self.length
