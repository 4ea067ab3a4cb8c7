import pytest

from tests.support.devices.fences import fenced


@pytest.fixture(autouse=True)
def _kernels_use_only_memory_that_they_hold():
    with fenced():
        yield
