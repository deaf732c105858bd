"""Finds the outside programs that some tests run, such as promtool and helm."""

import os
import shutil

import pytest


def require_program(name: str) -> str:
    """Its path. Without it the test is skipped, or fails where REQUIRE_PROGRAMS is set, as in .ci/run."""
    if path := shutil.which(name):
        return path
    reason = f"{name} is not on PATH. .ci/install-programs shows where to get it."
    if os.environ.get("REQUIRE_PROGRAMS"):
        pytest.fail(reason)
    pytest.skip(reason)
