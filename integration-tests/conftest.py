import pytest

from harness.server import serve


@pytest.fixture(scope="session")
def smollm():
    """The real model, shared by all test files: leave it running and as you found it."""
    with serve("HuggingFaceTB/SmolLM2-135M-Instruct", "--dtype", "float32") as server:
        yield server
