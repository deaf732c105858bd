"""Fails if a module of the router imports one above or beside it. import-linter does the same for Python."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

SOURCE = Path(__file__).parents[1] / "router/src"
# From the top. Modules in one layer do not import each other.
LAYERS = [
    ["main"],
    ["http"],
    ["inference"],
    ["adapters"],
    ["engine"],
    ["scheduler", "shards", "text"],
    ["telemetry", "launcher"],
    ["types"],
]
DEPTHS = {module: depth for depth, layer in enumerate(LAYERS) for module in layer}


def violations(file: Path) -> Iterator[str]:
    path = [part for part in file.relative_to(SOURCE).with_suffix("").parts if part != "mod"]
    module = path[0]
    if module not in DEPTHS:
        yield f"{file}: `{module}` is in no layer. Add it to {Path(__file__).name}"
        return
    code = file.read_text(encoding="utf-8").partition("#[cfg(test)]\nmod tests {")[0]
    # Enough `super`s lead to the crate's root too.
    for match in re.finditer(rf"(?:crate::|(?:super::){{{len(path)}}})(\w+|\{{)", code):
        if match[1] != module and DEPTHS.get(match[1], -1) <= DEPTHS[module]:
            line = code.count("\n", 0, match.start()) + 1
            yield f"{file}:{line}: `{module}` may import only modules below it, by name, and not `{match[1]}`"


if __name__ == "__main__":
    sys.exit("\n".join(line for file in sorted(SOURCE.rglob("*.rs")) for line in violations(file)) or None)
