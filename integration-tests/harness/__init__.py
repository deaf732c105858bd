"""What the tests share: a real server, tiny checkpoints, and mocks of outside services."""

import os

import pytest
import torch

pytest.register_assert_rewrite("harness.expected", "harness.replies")

# Triton reads this when it is first imported, which transformers may cause.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")
