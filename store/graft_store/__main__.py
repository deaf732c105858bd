"""The store's process. It serves until SIGTERM, or until the launcher's pipe to its stdin closes."""

import asyncio
import os
import sys
import threading
import warnings

from graft_common.logs import configure_logging, exit_on_failure
from graft_store.service import serve
from graft_store.settings import StoreSettings


def exit_with_stdin() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    # Nothing needs finishing: the cache is sound whenever the store ends.
    os._exit(0)


settings = StoreSettings.model_validate_json(sys.argv[1])
configure_logging(settings.json_output)
# They are about callers' images, and no matter for the operator.
warnings.filterwarnings("ignore", module=r"PIL\.")
threading.Thread(target=exit_with_stdin, daemon=True).start()
with exit_on_failure():
    asyncio.run(serve(settings))
