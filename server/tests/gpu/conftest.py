import os

import numpy as np
import pytest
import torch

from harness.gpu import ON_GPU

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def working_gpu():
    """After an illegal access, every later CUDA call of the process fails. xdist replaces one that exits."""
    yield
    if ON_GPU and "PYTEST_XDIST_WORKER" in os.environ:
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


@pytest.fixture
def guarded_memory(monkeypatch):
    """Under the interpreter, fails any load or store outside the tensors that kernels were given."""
    if ON_GPU:
        return
    from triton.runtime.interpreter import InterpreterBuilder

    # They are kept alive, so that no address is used twice.
    given, data_ptr = {}, torch.Tensor.data_ptr

    def noted_data_ptr(tensor):
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        start = data_ptr(tensor)
        given[start, start + (last + 1) * tensor.itemsize * bool(tensor.numel())] = tensor
        return start

    def check(pointers, mask):
        left = np.broadcast_to(pointers.data, mask.data.shape)[mask.data.astype(bool)]
        while left.size:
            lowest = int(left.min())
            end = max((end for start, end in given if start <= lowest < end), default=0)
            assert end, "a kernel reached outside its tensors"
            left = left[left >= end]

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store

    def guarded_load(self, pointers, mask, *rest):
        check(pointers, mask)
        return load(self, pointers, mask, *rest)

    def guarded_store(self, pointers, value, mask, *rest):
        check(pointers, mask)
        return store(self, pointers, value, mask, *rest)

    monkeypatch.setattr(torch.Tensor, "data_ptr", noted_data_ptr)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_load", guarded_load)
    monkeypatch.setattr(InterpreterBuilder, "create_masked_store", guarded_store)
