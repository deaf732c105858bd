"""Makes Triton's interpreter, which runs kernels without a GPU, behave as its compiler does."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder


def patch_interpreter() -> None:
    def splat(block_type: Any, scalar: Any) -> Any:
        """Triton 3.9 spreads a scalar comparison as integers, and then refuses that as a mask."""
        block = InterpreterBuilder.create_splat(interpreter_builder, block_type, scalar)
        if scalar.data.dtype == np.bool_:
            block.data = block.data.astype(np.bool_)
        return block

    interpreter_builder.create_splat = splat
    # The compiler checks for overflow only when debugging, and it takes a sixth of the time.
    interpreter_builder.options = replace(interpreter_builder.options, sanitize_overflow=False)
    # Lanes that are masked off overflow and divide by zero, as they do on a GPU.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
