from importlib.util import find_spec

import pytest

if find_spec("numba"):  # which a GPU's host may lack
    from tests.support.devices.fences import fenced

    @pytest.fixture(autouse=True)
    def _kernels_use_only_memory_that_they_hold():
        with fenced():
            yield
