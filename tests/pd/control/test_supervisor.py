"""Restarts, with a launcher whose workers end when a test says so."""

import asyncio
from types import SimpleNamespace

import pytest

from pd.config import ClusterSettings, Config
from pd.control import supervisor
from pd.control.workers import Workers
from router.supervision import Role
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


@pytest.mark.parametrize(
    ("lives", "pauses"),
    [
        (["idle", "broken", "refused", "idle"], [0, 1, 2]),
        (["used", *["poisoned"] * 4, *["broken"] * 3], [0, 1, 2, 4, 8, 8, 8]),
        (["used", "broken", "broken", *["used"] * 5, *["broken"] * 3], [0, 1, 2, *[0] * 5, 1, 2]),
    ],
)
def test_restarts_back_off_and_end_unless_a_worker_recovers(
    tmp_path, monkeypatch, caplog, lives, pauses
):
    slept = []

    async def sleep(seconds):
        slept.append(seconds)
        await asyncio.sleep(0)

    monkeypatch.setattr(supervisor, "asyncio", SimpleNamespace(**vars(asyncio) | {"sleep": sleep}))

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
