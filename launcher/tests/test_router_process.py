"""The launcher's watch over the router, with a script in the router's place."""

import asyncio
import sys

from graft_launcher.processes import router
from graft_launcher.processes.children import Children

FREEZING = """
import json, os, signal
print("Not a report.")
print(json.dumps({"event": "ready", "address": "127.0.0.1:1"}), flush=True)
os.kill(os.getpid(), signal.SIGSTOP)
"""


def test_a_frozen_router_is_ended_and_reported(monkeypatch):
    monkeypatch.setattr(router, "find_router", lambda: sys.executable)
    monkeypatch.setattr(router, "HEARTBEAT_TIMEOUT_SECONDS", 1)

    async def watch():
        frozen = router.Router(Children(json_output=False))
        await frozen.start(["-c", FREEZING], {}, port=0)
        return await asyncio.wait_for(frozen.next_failure(0, on_progress=print), 60), frozen.is_running

    assert asyncio.run(watch()) == ("The router has not answered for 1 s.", False)
