"""The folder that stands for a GGUF file: its config and its tokenizer, and links to its parts."""

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from graft_common.errors import LaunchError, RefusalError, first_line
from graft_common.gguf.header import Header
from graft_common.weight_files import GGUF_LINK
from graft_store.models.files import CONFIG
from graft_store.models.gguf.config import model_config
from graft_store.models.gguf.tokenizer import tokenizer_files


class GgufFolder:
    """In the cache it is named by what it holds, so it is never stale. The parts need not be there yet."""

    def __init__(self, parts: Mapping[Path, Header], rope_factors: Sequence[float], cache: Path) -> None:
        self._parts = list(parts)
        self._texts = _describe(parts, rope_factors)
        digest = hashlib.sha256(repr((self._parts, self._texts)).encode()).hexdigest()
        self.path = cache / "graft-gguf-models" / digest[:40]
        try:
            self._write()
        except OSError:  # A cache may be read-only.
            self._temporary = tempfile.TemporaryDirectory(prefix="graft-gguf-")
            self.path = Path(self._temporary.name) / "model"
            self._write()

    def _write(self) -> None:
        if self.path.exists():
            return
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self.path.parent) as scratch:
            (staged := Path(scratch) / "model").mkdir()
            for name, text in self._texts.items():
                (staged / name).write_text(text, encoding="utf-8")
            for number, part in enumerate(self._parts):
                (staged / f"{number:05}{GGUF_LINK}").symlink_to(part)
            try:
                staged.rename(self.path)
            except OSError:
                if not self.path.exists():  # Or else another server was faster.
                    raise


def _describe(parts: Mapping[Path, Header], rope_factors: Sequence[float]) -> dict[str, str]:
    file, first = next(iter(parts.items()))
    tensors = {name: each for part in parts.values() for name, each in part.tensors.items()}
    if first.metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise LaunchError(
            f"{file.name} is one part of a split model. Keep all of its parts in one folder, under their "
            "own names, such as model-00001-of-00002.gguf."
        )
    try:
        config = model_config(Header(first.metadata, tensors), rope_factors)
        return {CONFIG: json.dumps(config), **tokenizer_files(first.metadata)}
    except (LookupError, TypeError, ValueError, AttributeError, ZeroDivisionError) as error:
        raise RefusalError(
            f"The metadata of {file.name} is incomplete or damaged ({first_line(error)}). Convert the "
            "model again."
        ) from None
