"""Runs a back end's kernels beside the reference, before a model depends on them."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from graft_common.errors import RefusalError, first_line
from graft_server.kernels.interface import Kernels, opaque
from graft_server.kernels.reference import ReferenceKernels
from graft_server.kernels.selection.cases import SMALL, Cases, Sizes

Case: TypeAlias = Callable[[Cases], Tensor]

EVERY_CASE: list[Case] = [case for name, case in vars(Cases).items() if not name.startswith("_")]
TOLERANCES = {torch.float32: 1e-4, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def self_test(
    kernels: Kernels, dtype: torch.dtype, cases: Sequence[Case] = EVERY_CASE, sizes: Sizes = SMALL
) -> str | None:
    """Says which case first gives a wrong result, or why it does not run."""
    reference, dtypes = opaque(ReferenceKernels(kernels.device, dtype)), kernels.activation_dtypes
    for case in cases:
        try:
            result, expected = (case(Cases(each, sizes, dtypes)) for each in (kernels, reference))
        except RefusalError:
            raise
        except Exception as error:
            return f"it does not run ({first_line(error)})"
        # A row at a time, so that a large step cannot hide a fault in a small one.
        scale = expected.square().mean(-1).sqrt().clamp(min=expected.square().mean().sqrt())
        difference = float(((result - expected).square().mean(-1).sqrt() / scale).max())
        if not difference < TOLERANCES[dtype]:
            return (
                f"its {case.__name__.replace('_', ' ')} kernel differs from plain torch by {difference:.1e}"
            )
    return None
