"""Which files make up a GGUF model."""

import re
from collections.abc import Collection

from graft_common.errors import LaunchError

PART = re.compile(r"-\d{5}-of-(\d{5})(\.gguf)$", re.IGNORECASE)


def is_gguf_name(name: str) -> bool:
    return name.lower().endswith(".gguf")


def all_parts(name: str) -> list[str]:
    """Of a split model, from the name of any of them."""
    if not (found := PART.search(name)):
        return [name]
    stem, count = name[: found.start()], max(1, int(found[1]))
    return [f"{stem}-{number:05}-of-{found[1]}{found[2]}" for number in range(1, count + 1)]


def models_among(names: Collection[str]) -> dict[str, str]:
    """A file of each model, by its name without the ending. A whole file wins over the same one in parts."""
    files = [name for name in names if is_gguf_name(name) and "mmproj" not in name.lower()]
    files.sort(key=lambda name: (not PART.search(name), name))
    return {PART.sub(r"\2", name).rpartition(".")[0]: name for name in files}


def choose_parts(repository: str, quant: str, names: Collection[str]) -> list[str]:
    """`quant` is a word of the file's name, such as Q4_K_M, or all of it."""
    models = models_among(names)
    word = re.compile(rf"(^|[-._/]){re.escape(quant)}($|[-./])", re.IGNORECASE)
    matching = {name for stem, name in models.items() if word.search(stem)}
    found = [quant] if quant in names and is_gguf_name(quant) else sorted(matching)
    if not models:
        raise LaunchError(f"{repository} has no GGUF files: leave :{quant} out, or name its GGUF repository.")
    if len(found) != 1:
        raise LaunchError(
            f"{repository} has {'several files' if found else 'no file'} for {quant}. After the colon, put "
            f"one of these names or its quantization: {', '.join(found or sorted(models.values()))}."
        )
    parts = all_parts(found[0])
    for part in parts:
        if part not in names:
            raise LaunchError(f"{repository} lacks {part}: choose another quantization.")
    return parts
