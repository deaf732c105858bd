"""What transformers' code finds in place of a weight that Graft's kernels hold."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class PackedWeight(Tensor):
    """It has a shape, a type and a device. Only code that computes with it makes it load its values."""

    _is_param: bool
    _values: Callable[[], Tensor]
    # By torch's function: what to call instead, with the same arguments.
    _kernels: dict[Callable[..., Tensor], Callable[..., Tensor]]

    @staticmethod
    def replacing(
        parameter: Tensor,
        device: torch.device,
        values: Callable[[], Tensor],
        kernels: dict[Callable[..., Tensor], Callable[..., Tensor]] | None = None,
    ) -> "PackedWeight":
        weight = Tensor._make_wrapper_subclass(
            PackedWeight, parameter.shape, dtype=torch.float32, device=device
        )
        weight._values, weight._kernels = cache(values), kernels or {}
        # transformers' conversions look for a parameter here.
        weight._is_param = True
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # `linear` and `embedding` both take their weight second.
        if len(args) > 1 and isinstance(args[1], cls) and func in args[1]._kernels:
            return args[1]._kernels[func](*args, **kwargs or {})
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise ValueError("its code changes a linear layer's weights while it runs")
        args, kwargs = tree_map_only(cls, lambda weight: weight._values(), (args, kwargs or {}))
        return func(*args, **kwargs)
