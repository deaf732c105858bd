"""With --json-output, even what bypasses Python's logging comes out as JSON."""

import asyncio
import json
import subprocess
import sys

from graft_launcher.processes.children import Children

NOISY = r"""
import logging, os, warnings
from graft_common.logs import configure_logging

configure_logging(json_output=True)
logging.getLogger("graft_server.service").info("own")
logging.getLogger("library").warning("two\nlines")
logging.getLogger("library").info("chatter")
warnings.warn("deprecated")
"""


def test_a_childs_native_output_and_last_words_become_json(capfd):
    async def run():
        code = NOISY + r"os.write(1, b'native \xff\n'); os.write(2, b'{dying'); os._exit(3)"
        child = await Children(json_output=True).start("Shard 0", [sys.executable, "-c", code])
        return await child.wait_for_end()

    assert "status 3" in asyncio.run(run())
    lines = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    assert [(line["level"], line["target"]) for line in lines] == [
        ("INFO", "graft_server.service"),
        ("WARN", "library"),
        ("WARN", "py.warnings"),
        *[("WARN", "Shard 0")] * 2,
    ]
    assert [line["message"] for line in lines[-2:]] == ["native \ufffd", "{dying"]


def test_a_crash_is_one_json_line():
    ended = subprocess.run([sys.executable, "-c", NOISY + "1 / 0"], capture_output=True, text=True)
    crash = [json.loads(line) for line in ended.stderr.splitlines()][-1]
    assert (ended.returncode, crash["level"]) == (1, "ERROR") and "ZeroDivisionError" in crash["message"]


def test_a_child_is_not_held_up_by_a_log_that_nobody_reads():
    code = r"""
import asyncio, sys
from graft_common.log_stream import lossy_output
from graft_launcher.processes.children import Children

async def run():
    flood = [sys.executable, "-c", r"import os; [os.write(2, b'native ' * 50 + b'\n') for _ in range(9999)]"]
    child = await Children(json_output=False).start("Shard 0", flood)
    return await child.process.wait()

with lossy_output():
    sys.exit(asyncio.run(run()))
"""
    with subprocess.Popen([sys.executable, "-c", code], stderr=subprocess.PIPE) as launcher:
        try:
            assert launcher.wait(60) == 0
        finally:
            launcher.kill()
        assert launcher.stderr.readline().startswith(b"native ")
