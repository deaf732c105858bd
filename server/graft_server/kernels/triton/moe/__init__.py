"""Mixtures of experts, put together from the kernels in `ops` or from stk's."""
