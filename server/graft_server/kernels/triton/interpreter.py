"""Makes Triton's interpreter, which runs kernels without a GPU, behave as its compiler does."""

import warnings
from typing import Any

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder, interpreter_builder


def mend_interpreter() -> None:
    def splat(block_type: Any, scalar: Any) -> Any:
        """Triton 3.9 spreads a scalar comparison as integers, and then refuses that as a mask."""
        block = InterpreterBuilder.create_splat(interpreter_builder, block_type, scalar)
        if scalar.data.dtype == np.bool_:
            block.data = block.data.astype(np.bool_)
        return block

    interpreter_builder.create_splat = splat
    # Lanes that are masked off overflow and divide by zero, as they do on a GPU.
    warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton.runtime.interpreter")
