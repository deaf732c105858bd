import logging
import sys
from typing import Any

from tqdm import tqdm

logger = logging.getLogger(__name__)


class LoggedProgress(tqdm):  # type: ignore[type-arg]
    """A download's progress as log lines, for where a redrawn bar would be lost or in the way."""

    def __init__(self, **settings: Any) -> None:
        settings.update(
            desc=str(settings.get("desc")).rpartition("/")[2],
            bar_format="Downloading {desc}: {percentage:.0f}% of {total_fmt}B, {remaining} left",
            disable=False,
            leave=False,
            delay=2,
            mininterval=5,
        )
        super().__init__(**settings)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None:
            logger.info("%s", self)


def progress_for_operator() -> type[LoggedProgress] | None:
    """None stands for huggingface_hub's own bars, which show on a terminal only."""
    return None if sys.stderr.isatty() else LoggedProgress
