"""Changes a file so that a reader, or a run after a kill, finds all of the old text or all of the new."""

import shutil
from pathlib import Path


def replace_text(file: Path, text: str) -> None:
    file = file.resolve()
    partial = file.with_name(f".{file.name}.partial")
    partial.touch()
    if file.exists():
        shutil.copymode(file, partial)
    partial.write_text(text, encoding="utf-8", newline="")
    partial.replace(file)
