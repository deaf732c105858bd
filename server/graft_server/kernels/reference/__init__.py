"""The kernels in plain torch: their readable definition, and a back end for any device."""

from graft_server.kernels.reference.backend import ReferenceKernels, in_order

__all__ = ["ReferenceKernels", "in_order"]
