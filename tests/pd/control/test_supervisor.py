"""Restarts of workers and routers that end when a test says so."""

import asyncio
import sys
from contextlib import closing
from types import SimpleNamespace

import pytest

from pd.config import ClusterSettings, Config
from pd.control import supervisor
from pd.control.routers import Routers
from pd.control.workers import Workers
from pd.host import child
from router.http.listener import Listener
from router.settings import RouterSettings
from router.supervision import Assignment, Role
from tests.support.serving.scripted import eventually, play


class Launcher:
    """Its own process too. Each life is "broken", "refused" by the system, "idle", "poisoned"
    by its first request, or "used"."""

    pids, host, cpu_s = (0,), "here", float

    def __init__(self, stand, lives):
        self._stand, self.lives, self.patience = stand, list(lives), []

    def assign_slots(self, roles):
        return set()

    async def start(self, launch):
        self._name, self._life = launch.id, self.lives.pop(0)
        assert launch.role is Role.PREFILL
        self.patience.append(launch.waits_for_resources)
        if self._life == "refused":
            raise RuntimeError("no more processes")
        return self

    def kill(self):
        pass

    async def wait(self):
        worker = self._stand.members.workers[self._name]
        if self._life != "broken" and not worker.info:
            self._stand.connect(self._name)
            await eventually(lambda: worker.info)
            worker.has_had_requests = self._life != "idle"
            worker.has_served = self._life == "used"
        return f"it was {self._life}"


@pytest.fixture
def slept(monkeypatch):
    """The pauses before restarts, which take no time."""
    pauses = []

    async def sleep(seconds):
        pauses.append(seconds)
        await asyncio.sleep(0)

    monkeypatch.setattr(supervisor, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))
    return pauses


@pytest.mark.parametrize(
    ("lives", "pauses"),
    [
        (["idle", "broken", "refused", "idle"], [0, 1, 2]),
        (["used", *["poisoned"] * 4, *["broken"] * 3], [0, 1, 2, 4, 8, 8, 8]),
        (["used", "broken", "broken", *["used"] * 5, *["broken"] * 3], [0, 1, 2, *[0] * 5, 1, 2]),
    ],
)
def test_restarts_back_off_and_end_unless_a_worker_recovers(tmp_path, slept, caplog, lives, pauses):
    async def scenario(stand):
        launcher, config = Launcher(stand, lives), Config(ClusterSettings(max_restarts=3))
        task = Workers(stand.members, launcher, config)
        task.add([Role.PREFILL])
        error = await asyncio.wait_for(task.exhausted(), 10)
        assert f"it was {lives[-1]}" in str(error)
        assert (launcher.lives, len(stand.members.workers)) == ([], 1)
        assert launcher.patience == [False] + [True] * (len(lives) - 1)
        await task.stop()

    play(scenario, tmp_path)
    assert slept == pauses
    assert "giving up after 3 restarts that failed" in caplog.text
    assert caplog.text.count("failed under requests") == lives.count("poisoned")


# The first router loads and then ends, and its successors cannot start.
ROUTER = """
from pd.host.child import receive_spec
from pd.router.spec import RouterSpec
from router.supervision import CODEC, FatalError, TextLoaded
from transport.pipe import Pipe
is_first, pipe = receive_spec(RouterSpec).is_first, Pipe(0, CODEC)
next(pipe.receive(None))
pipe.send(TextLoaded("") if is_first else FatalError("it has no tokenizer"))
next(pipe.receive(None))
"""


def test_a_router_is_replaced_at_once_and_only_failed_starts_back_off(tmp_path, monkeypatch, slept):
    monkeypatch.setattr(child, "module_command", lambda _: [sys.executable, "-c", ROUTER])
    config = Config(ClusterSettings(max_restarts=2), RouterSettings(port=0))
    assignment = Assignment("", "", True, None, frozenset(), {}, None)

    async def scenario(stand):
        with closing(Listener(config.router)) as port, closing(Routers(config, port)) as routers:
            routers.supervise(assignment, stand.members, stand.relay, None)
            await routers.started
            error = await routers.exhausted()
            await routers.stop()
        assert str(error).endswith("stopped; router-2 failed because it has no tokenizer")
        losses = [(loss.id, loss.replacement) for loss in stand.members.losses]
        assert losses == [("router-0", "router-1"), ("router-1", "router-2"), ("router-2", None)]

    play(scenario, tmp_path)
    assert slept == [0, 1]
