"""Makes Triton's interpreter, which runs kernels without a GPU, behave as its compiler does."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import (
    InterpreterBuilder,
    TensorHandle,
    _patch_lang_tensor,
    interpreter_builder,
)


def patch_interpreter() -> None:
    def splat(block_type: Any, scalar: Any) -> Any:
        """Triton 3.9 spreads a scalar comparison as integers, and then refuses that as a mask."""
        block = InterpreterBuilder.create_splat(interpreter_builder, block_type, scalar)
        if scalar.data.dtype == np.bool_:
            block.data = block.data.astype(np.bool_)
        return block

    def cast(source: Any, target_type: Any) -> Any:
        """The interpreter holds bfloat16 as its bits, and would truncate to it."""
        if tl.bfloat16 not in (source.dtype.scalar, target_type.scalar):
            return InterpreterBuilder.cast_impl(interpreter_builder, source, target_type)
        if target_type.scalar != tl.bfloat16:
            return InterpreterBuilder.cast_impl(interpreter_builder, _widened(source), target_type)
        rounded = torch.from_numpy(np.array(source.data, np.float32)).bfloat16()
        return TensorHandle(rounded.view(torch.uint16).numpy(), tl.bfloat16)

    def dot(left: Any, right: Any, *rest: Any) -> Any:
        return InterpreterBuilder.create_dot(interpreter_builder, _widened(left), _widened(right), *rest)

    def patch_tensor(tensor: Any, scope: Any) -> None:
        """Triton 3.6 makes a loop's bound an int in a way that NumPy 2.4 refuses."""
        _patch_lang_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: int(scalar.handle.data.item()))

    interpreter._patch_lang_tensor = patch_tensor
    interpreter_builder.create_splat = splat
    interpreter_builder.cast_impl = cast
    interpreter_builder.create_dot = dot
    # The compiler checks for overflow only when debugging, and it takes a sixth of the time.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    # Lanes that are masked off overflow and divide by zero, as they do on a GPU.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")


def _widened(block: Any) -> Any:
    if block.dtype.scalar != tl.bfloat16:
        return block
    return TensorHandle((block.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
