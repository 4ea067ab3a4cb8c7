"""Updates whose files are changed under them, with the workers' answers scripted."""

import asyncio
import shutil
from types import SimpleNamespace

import pytest

from pd.config import Config
from pd.control.serving.versions import Versions
from pd.worker.messages import Outcome
from router.dispatch.generation import bind
from router.supervision import PauseMode, Role, Serving
from stage.api import EngineStats, SetupError
from tests.support.serving.scripted import make

OLD, NEW = 1, 2


def worker(weights=OLD):
    fields = {"host": "h", "role": Role.BOTH, "stats": EngineStats(), "info": None, "obstacle": ""}
    return SimpleNamespace(id="w", weights=weights, known_updates=0, **fields)


class Cluster:
    """It stands for both the members and the relay."""

    def __init__(self, found=NEW):
        self.serving, self.source, self.pauses = Serving(OLD), None, []
        self.warm = self.admitted = [worker()]
        self.failed_starts = self.num_updates = 0
        self.while_paused, self._found = lambda: None, found
        self.versions = Versions(self, self, Config())

    async def call(self, *_):
        return Outcome(fingerprint=self._found)

    async def publish(self, pause, is_paused):
        self.pauses.append(pause)

    async def call_all(self, _):
        self.while_paused()

    def announce_now(self):
        pass

    def update(self, folder):
        asyncio.run(self.versions.update(str(folder), "next", PauseMode.WAIT))


@pytest.mark.parametrize("how", ["removed", "written"])
def test_files_that_change_while_requests_end_are_refused_and_nothing_changes(tiny, tmp_path, how):
    cluster, folder = Cluster(), shutil.copytree(tiny, tmp_path / "new")
    changes = {
        "removed": lambda: shutil.rmtree(folder),
        "written": (folder / "model.safetensors").touch,
    }
    cluster.while_paused = changes[how]
    with pytest.raises(ValueError, match="have changed since they were checked"):
        cluster.update(folder)
    assert (cluster.serving, cluster.pauses) == (Serving(OLD), [PauseMode.WAIT, None])


def test_an_update_with_which_no_worker_can_start_is_undone(tiny):
    def lose_all():
        cluster.admitted = []
        asyncio.get_running_loop().call_soon(setattr, cluster, "failed_starts", 2)

    cluster = Cluster()
    cluster.while_paused = lose_all
    with pytest.raises(SetupError, match="so default is served"):
        cluster.update(tiny)
    assert (cluster.serving, cluster.source, cluster.pauses[-1]) == (Serving(OLD), None, None)


def test_a_worker_that_found_other_files_joins_after_an_update_to_the_weights_in_force(tiny):
    cluster, waiting = Cluster(found=OLD), worker(weights=NEW)
    asyncio.run(cluster.versions.catch_up(waiting))
    assert waiting.obstacle
    cluster.update(tiny)
    asyncio.run(cluster.versions.catch_up(waiting))
    assert cluster.versions.is_current(waiting)


def test_a_reply_lists_other_weights_under_the_same_name_as_another_version():
    generation = make()
    for weights in OLD, OLD, NEW:
        bind([generation], "latest", weights=weights)
        generation.tokens.append(5)
    assert [each.first_output for each in generation.versions] == [0, 2]
