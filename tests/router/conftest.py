from functools import partial

import pytest

from tests.support.serving.scripted import play


@pytest.fixture
def run(tmp_path):
    """A decorator that plays a scenario at once. `partial(run, ...)` gives the router settings."""
    return partial(play, folder=tmp_path)
