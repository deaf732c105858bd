import functools

import pytest

from harness.checkpoints import write_model


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's tiny model, written once."""
    return functools.cache(lambda family: write_model(tmp_path_factory.mktemp(family), family))
