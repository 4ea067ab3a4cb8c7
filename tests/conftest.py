import gc
import importlib.util
import json
import os

import pytest
from hypothesis import settings

gc.disable()  # until all is imported, which otherwise spends seconds on walking torch

# Tests share cores with each other, and a thread that spins there holds up the one it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")  # threads only slow a tiny model's loading

pytest.register_assert_rewrite("tests.support")

importlib.import_module("tests.support.devices.gpu")  # first, since transformers may import Triton
if importlib.util.find_spec("numba"):  # which a GPU's host may lack
    importlib.import_module("tests.support.devices.fences")  # before any CPU kernel is linked

from tests.support.models import checkpoints, looped  # noqa: E402
from tests.support.serving import agents, cluster, faulty  # noqa: E402

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

DIVIDED = "tests/stage/kernels/test_triton_compiles.py"


def pytest_addoption(parser):
    parser.addoption("--stress-seconds", type=float, help="how long each timed stress test runs")
    parser.addoption("--stress-requests", type=int, default=0, help="the fewest that a soak serves")
    parser.addoption("--stress-seed", type=int, default=0, help="for the stress tests' choices")


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_make_scheduler(config, log):
    """A worker takes a whole file, whose tests may share a cluster, or one test of a long file."""
    from xdist.scheduler import LoadFileScheduling

    class Scheduling(LoadFileScheduling):
        def _split_scope(self, nodeid):
            return nodeid if nodeid.startswith(DIVIDED) else super()._split_scope(nodeid)

    return Scheduling(config, log) if config.getvalue("dist") == "loadfile" else None


def pytest_collection_modifyitems(items):
    """With the longest tests first and the router's short ones last, workers finish together."""
    items.sort(key=lambda item: not item.nodeid.startswith(DIVIDED))
    items.sort(key=lambda item: item.nodeid.startswith(("tests/router", "tests/transport")))


def pytest_collection_finish():
    gc.freeze()
    gc.set_threshold(50_000)  # with the usual 700, collecting takes much of a test's time
    gc.enable()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama. Tests that change it must copy it first."""
    folder = tmp_path_factory.mktemp("tiny")
    checkpoints.save_dense(folder)
    return folder


@pytest.fixture(scope="session")
def tiny_cluster(tiny):
    options = ["--dtype", "float32", "--kv-tokens", 8192, "--max-num-batched-tokens", 48]
    options += ["--set", "cluster.lend_below=1000"]  # whatever else runs beside the tests
    with cluster.serve(tiny, "--served-model-name", "tiny", *options, *cluster.PATIENT) as running:
        yield running


@pytest.fixture
def server(tiny_cluster):
    """One prefill and one decode worker, shared between tests."""
    yield tiny_cluster
    tiny_cluster.assert_nothing_held()


@pytest.fixture(scope="session")
def guarded_cluster(tmp_path_factory):
    folder = looped.save_looped(tmp_path_factory.mktemp("looped"), "ouro")
    defaults = {"do_sample": True, "temperature": 0.5, "top_k": 20, "repetition_penalty": 1.5}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    template = folder / "own.jinja"
    template.write_text("{{ tone | default('plain') }}: {{ messages | join(attribute='content') }}")
    options = ["--api-key", cluster.KEY, "--chat-template", template, *cluster.PATIENT]
    options += ["--served-model-name", "org/<hr>looped", "--kv-tokens", 4096, "--speculate", 2]
    options += ["--max-model-len", 256, "--set", "stage.ridge_rows=99"]
    options += ["--set", "router.upload_timeout_s=2", "--set", "router.sse_keep_alive_s=0.3"]
    with faulty.faulty(folder, tmp_path_factory.mktemp("f"), *options) as running:
        yield running


@pytest.fixture
def guarded(guarded_cluster):
    """Like `server`, with an API key, its own template, and a looped model that has defaults.

    A test can hold its workers.
    """
    yield guarded_cluster
    guarded_cluster.assert_nothing_held()


@pytest.fixture(scope="session")
def scripted_cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    scripts = agents.save_scripted(folder)
    options = ["--api-key", cluster.KEY, "--served-model-name", "scripted", "--dtype", "float32"]
    options += ["--kv-tokens", 8192, "--set", "router.grammar_timeout_s=1"]
    with cluster.serve(folder, *options, *cluster.PATIENT) as running:
        running.says = scripts
        yield running


@pytest.fixture
def scripted(scripted_cluster):
    """Like `server`, with a model that says `agents.SCRIPTS[name]` for the fields `says[name]`."""
    yield scripted_cluster
    scripted_cluster.assert_nothing_held()
