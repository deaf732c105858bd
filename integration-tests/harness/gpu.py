"""The Triton back end for tests: on a GPU if there is one, and else under Triton's interpreter."""

import os
from dataclasses import replace
from importlib.util import find_spec

import torch

from graft_server.kernels.selection.selector import read_traits

# Triton has no build for macOS.
TRITON = ["triton"] if find_spec("triton") else []
MOE_KERNELS = ["grouped", *["stk"] * bool(find_spec("stk"))]
ON_GPU = torch.cuda.is_available()
# The interpreter is slow, so it takes a sample of the cases, unless `make test-targets` asks for all.
ALL_CASES = ON_GPU or bool(os.environ.get("ALL_GPU_CASES"))
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * (not read_traits(DEVICE).lacks_bfloat16)]


def triton_setup(dtype, disabled=(), **tiles):
    """With the tiles that a GPU gets, also under the interpreter."""
    from graft_server.kernels.selection.triton_setup import untested_setup

    setup = untested_setup(DEVICE, replace(read_traits(DEVICE), interpreted=False), dtype)
    return replace(setup, tiles=replace(setup.tiles, **tiles), disabled=setup.disabled | set(disabled))


def triton_kernels(dtype, moe_kernel="grouped", **options):
    return triton_setup(dtype, **options).kernels(moe_kernel)


def skip_self_tests(monkeypatch):
    """They take seconds for each back end, and test_triton_selection.py runs them."""
    from graft_server.kernels.selection.triton_setup import TritonSetup

    monkeypatch.setattr(TritonSetup, "tested", lambda setup: setup)
