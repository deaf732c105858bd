"""The Triton back end for tests: on a GPU if there is one, and else under Triton's interpreter."""

from importlib.util import find_spec

import torch

from graft_server.kernels.selection.selector import read_traits

# Triton has no build for macOS.
TRITON = ["triton"] if find_spec("triton") else []
MOE_KERNELS = ["grouped", *["stk"] * bool(find_spec("stk"))]
ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if ON_GPU else torch.device("cpu")
# The interpreter multiplies bfloat16 wrongly.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]


def triton_kernels(dtype, moe_kernel="grouped"):
    """With the tiles that a GPU gets, also under the interpreter."""
    from graft_server.kernels.triton.backend import TritonKernels
    from graft_server.kernels.triton.tiles import Tiles

    return TritonKernels(DEVICE, Tiles(dtype, read_traits(DEVICE).shared_memory), moe_kernel)
