#!/usr/bin/env python3
"""`check_versions.py v1.2.3` fails unless every part of Graft has the version of that tag."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent
PLACES = (
    ("pyproject.toml", r'^version = "(.*)"'),
    ("router/Cargo.toml", r'^version = "(.*)"'),
    ("router/Cargo.lock", r'^name = "graft-router"\nversion = "(.*)"'),
    ("clients/python/lorax/__init__.py", r'^__version__ = "(.*)"'),
    ("charts/graft/Chart.yaml", r"^version: (.*)"),
    ("charts/graft/Chart.yaml", r'^appVersion: "(.*)"'),
)


def disagreements(tag: str) -> list[str]:
    found = []
    for file, pattern in PLACES:
        match = re.search(pattern, (ROOT / file).read_text(), re.MULTILINE)
        version = match[1] if match else "no version"
        if f"v{version}" != tag:
            found.append(f"{file} has {version}, but the tag is {tag}. Change one of them.")
    return found


if __name__ == "__main__":
    sys.exit("\n".join(disagreements(sys.argv[1])) or None if len(sys.argv) == 2 else __doc__)
