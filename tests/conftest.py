import pytest
from hypothesis import settings

pytest.register_assert_rewrite("tests.support")

from tests.support import checkpoints, cluster  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama. Tests that change it must copy it first."""
    folder = tmp_path_factory.mktemp("tiny")
    checkpoints.save_dense(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_cluster(tiny):
    options = ["--dtype", "float32", "--kv-tokens", 8192, "--max-num-batched-tokens", 48]
    with cluster.serve(tiny, "--served-model-name", "tiny", *options) as running:
        yield running


@pytest.fixture
def server(tiny_cluster):
    """One prefill and one decode worker, shared between tests."""
    yield tiny_cluster
    tiny_cluster.assert_nothing_held()
