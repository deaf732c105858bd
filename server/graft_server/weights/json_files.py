"""The small JSON files that lie beside a model's weights."""

import json
from pathlib import Path
from typing import Any

from graft_server.errors import RefusalError, first_line


def read_json(file: Path) -> Any:
    try:
        return json.loads(file.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise RefusalError(
            f"{file.name} cannot be read as JSON ({first_line(error)}). Save or fetch it again."
        ) from error
