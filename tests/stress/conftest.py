import random

import pytest

SLOWEST_REQUEST_S = 0.1  # of the soak's time, for each of its requests


def pytest_collection_modifyitems(config, items):
    seconds = config.getoption("--stress-seconds") or 0
    if seconds := seconds + config.getoption("--stress-requests") * SLOWEST_REQUEST_S:
        for item in items:
            item.add_marker(pytest.mark.timeout(seconds + 600))


@pytest.fixture
def seconds(request):
    return request.config.getoption("--stress-seconds") or 12


@pytest.fixture
def requests(request):
    return request.config.getoption("--stress-requests")


@pytest.fixture
def rng(request):
    return random.Random(request.config.getoption("--stress-seed"))
