"""The kernels that can be switched off one by one. Each one's job then goes to the next best."""

from typing import Literal, TypeAlias, get_args

KernelName: TypeAlias = Literal[
    "embedding",
    "norm",
    "activation",
    "rope",
    "decode_attention",
    "prefill_attention",
    "sdpa",
    "cublas",
    "matmul",
    "quantized_matmul",
    "dequantize",
    "scaled_mm",
    "lora",
    "routing",
    "grouped_mm",
    "convolution",
    "scan",
    "sampling",
]

KERNEL_NAMES: tuple[KernelName, ...] = get_args(KernelName)
