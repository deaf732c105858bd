"""What `--env` prints."""

import os
import platform
import subprocess
import sys
from importlib.metadata import PackageNotFoundError, version

from graft_common.errors import LaunchError
from graft_launcher.processes.router import find_router

PACKAGES = ("graft", "grpcio", "protobuf", "huggingface-hub", "transformers", "safetensors")
# A fixed list, because any other variable may hold a secret.
SHOWN_VARIABLES = (
    "CUDA_VISIBLE_DEVICES",
    "NVIDIA_VISIBLE_DEVICES",
    "OMP_NUM_THREADS",
    "HF_HUB_OFFLINE",
    "LOG_LEVEL",
    "LORAX_USE_GLOBAL_HF_TOKEN",
    "ROPE_SCALING",
    "ROPE_FACTOR",
)


def bug_report() -> str:
    lines = [f"{package}: {_installed_version(package)}" for package in PACKAGES]
    lines += [f"python: {platform.python_version()}", f"system: {platform.platform()}"]
    try:
        lines.append(f"router: {find_router()}")
    except LaunchError as error:
        lines.append(f"router: {error}")
    lines += [f"{name}={os.environ[name]}" for name in SHOWN_VARIABLES if name in os.environ]
    # The shard's part needs torch. If importing that fails, the failure belongs in the report.
    shard = subprocess.run(
        [sys.executable, "-P", "-m", "graft_server", "env"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    return "\n".join([*lines, shard.stdout.rstrip()])


def _installed_version(package: str) -> str:
    try:
        return version(package)
    except PackageNotFoundError:
        return "not installed"
