"""A server that lives as long as one batch."""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from graft_common.errors import RefusalError
from graft_launcher.processes import tether


@contextmanager
def own_server(model_id: str, flags: Sequence[str], api_key: str) -> Iterator[str]:
    """Yields its address."""
    launcher = [sys.executable, "-P", "-m", "graft_launcher", "--model-id", model_id, *flags]
    command = [sys.executable, "-P", tether.__file__, *launcher, "--hostname", "127.0.0.1", "--port", "0"]
    print(f"Starting {model_id}.", file=sys.stderr)
    # Its line for each request would bury the progress bar.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=log, text=True, env=os.environ | {"API_KEY": api_key}
        ) as server,
    ):
        try:
            ready = re.search(r"http://[\d.:]+", server.stdout.readline() if server.stdout else "")
            if not ready:
                log.seek(0)
                raise RefusalError(f"The server did not start:\n{log.read()[-4000:]}")
            yield ready[0]
        finally:
            server.terminate()
