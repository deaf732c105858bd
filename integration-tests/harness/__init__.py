"""What the tests share: a real server, tiny checkpoints, and mocks of outside services."""

import pytest

pytest.register_assert_rewrite("harness.expected", "harness.replies")
