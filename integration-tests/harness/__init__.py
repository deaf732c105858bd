"""What the tests share: a real server, tiny checkpoints, and mocks of outside services."""

import os

import pytest
import torch

pytest.register_assert_rewrite("harness.expected", "harness.replies")

# Triton reads this when it is first imported, which transformers may cause.
if not torch.cuda.is_available():
    os.environ.setdefault("TRITON_INTERPRET", "1")

# Test files run side by side, and torch's threads would spin while they wait for each other.
torch.set_num_threads(1)
