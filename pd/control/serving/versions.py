"""The version of the weights that is in force, and the pauses during which it may change.

A worker serves only while it has those weights. So workers of two versions never pair.
"""

import asyncio
import logging
from pathlib import Path

from msgspec.structs import replace

from pd.config import Config
from pd.control.members import Members, WorkerMember
from pd.control.relay import Relay
from pd.worker.messages import CheckWeights, StoreWeights
from pd.worker.spec import WeightsSource
from router.supervision import PauseMode, Role, WaitUntilPaused
from stage.api import SetupError
from stage.loading.folders import is_local
from stage.models.checkpoint import find_checkpoint

log = logging.getLogger(__name__)

_POLL_INTERVAL_S = 0.05
_MAX_FAILED_STARTS = 2


def _is_read(path: Path) -> bool:
    return ".safetensors" in path.suffixes or path.name == "config.json"


def _stamps(folder: Path) -> dict[str, tuple[int, int, int]] | None:
    """Return what shows that a folder's weights or configs have been written or removed."""
    try:
        found = {path.name: path.stat() for path in folder.iterdir() if _is_read(path)}
    except OSError:
        return None
    return {name: (each.st_ino, each.st_size, each.st_mtime_ns) for name, each in found.items()}


class Versions:
    """A call raises `ValueError` for a fault of its caller, and else `SetupError`."""

    def __init__(self, members: Members, relay: Relay, config: Config) -> None:
        self._members, self._relay, self._config = members, relay, config
        self._lock = asyncio.Lock()
        self._asked_pause: PauseMode | None = None
        self._own_pause: PauseMode | None = None  # during an update

    async def pause(self, mode: PauseMode | None) -> None:
        """Pause until no request runs any more, or with None resume."""
        self._asked_pause = mode
        await self._publish_pause()
        if mode and not self._asked_pause:
            raise SetupError("the cluster was resumed before its requests had ended")

    async def update(self, path: str, name: str | None, mode: PauseMode) -> None:
        async with self._lock:
            source, folder = await asyncio.to_thread(self._find, path)
            stamps = _stamps(folder)
            fingerprint, self._own_pause = await self._check(path, source), mode
            try:
                await self._publish_pause()  # which lasts as long as the longest request
                if _stamps(folder) != stamps:
                    raise ValueError(f"the files in {path} have changed since they were checked")
                await self._switch(source, fingerprint, name)
            finally:
                self._own_pause = None
                await self._publish_pause()
            if self._members.serving.weights != fingerprint:
                now = self._members.serving.weight_version
                raise SetupError(f"its files changed while they were read, so {now} is served")

    async def _switch(self, source: WeightsSource, fingerprint: int, name: str | None) -> None:
        """Store the weights. If no worker is left, and none can start with them, go back."""
        members = self._members
        old = members.source, members.serving.weights, members.serving.weight_version
        too_many = members.failed_starts + _MAX_FAILED_STARTS
        self._put_in_force(source, fingerprint, name)
        await asyncio.gather(*map(self._store, members.admitted))
        while not members.admitted:  # their successors are loading the new weights
            if members.failed_starts >= too_many:
                self._put_in_force(*old)
                raise SetupError(f"no worker could start with its files, so {old[2]} is served")
            await asyncio.sleep(_POLL_INTERVAL_S)

    def is_current(self, worker: WorkerMember) -> bool:
        return worker.weights == self._members.serving.weights

    async def catch_up(self, worker: WorkerMember) -> None:
        """Take one step with a joining worker whose weights are not those in force."""
        members = self._members
        if worker.known_updates != members.num_updates:
            await self._store(worker)
        elif not members.admitted:
            log.warning("no worker has the old weights any more, so their open requests fail")
            self._put_in_force(members.source, worker.weights, None)
        else:
            if not worker.obstacle:
                worker.obstacle = (
                    "the model's files have changed since the other workers loaded them; "
                    "POST /update_weights_from_disk serves them now"
                )
                log.warning("%s waits until no other is left, since %s", worker.id, worker.obstacle)
            await asyncio.sleep(_POLL_INTERVAL_S)

    def _find(self, path: str) -> tuple[WeightsSource, Path]:
        overrides = self._config.stage.hf_overrides
        try:
            folder = find_checkpoint(path, None, weights=True, overrides=overrides).folder
        except SetupError as error:
            raise ValueError(str(error)) from None
        if self._config.cluster.ray in (None, "local") or is_local(path):
            return WeightsSource(str(folder)), folder
        return WeightsSource(path, folder.name), folder  # each node fetches that commit for itself

    async def _check(self, path: str, source: WeightsSource) -> int:
        """Have one worker on each host read all the files, and return their fingerprint."""
        found: dict[str | None, int] = {}
        while workers := [each for each in self._members.warm if each.host not in found]:
            workers.sort(key=lambda each: (each.role is Role.PREFILL, -each.stats.requests))
            chosen = {each.host: each for each in workers}
            calls = (self._members.call(each, CheckWeights(source)) for each in chosen.values())
            for host, outcome in zip(chosen, await asyncio.gather(*calls), strict=True):
                if outcome and outcome.error:
                    node = f" on the node {host}" if self._config.cluster.ray else ""
                    raise ValueError(f"{path} cannot be served{node}: {outcome.error}")
                if outcome:
                    found[host] = outcome.fingerprint
        if not found:
            raise SetupError("no worker is alive to check the files; send this again")
        if len(fingerprints := set(found.values())) > 1:
            raise ValueError(f"{path} does not hold the same weights on every node")
        return fingerprints.pop()

    def _put_in_force(
        self, source: WeightsSource | None, fingerprint: int, name: str | None
    ) -> None:
        members, name = self._members, name or f"{fingerprint:016x}"
        members.source, members.num_updates = source, members.num_updates + 1
        members.serving = replace(members.serving, weights=fingerprint, weight_version=name)
        log.info("the weights are now those of version %r", name)
        self._relay.announce_now()

    async def _store(self, worker: WorkerMember) -> None:
        members = self._members
        worker.known_updates, worker.obstacle = members.num_updates, ""
        if self.is_current(worker):
            return
        if outcome := await members.call(worker, StoreWeights(members.source)):
            worker.weights = outcome.fingerprint
        if worker.info and not self.is_current(worker):
            members.mark_down(worker.id, "the files of the new weights changed while it read them")

    async def _publish_pause(self) -> None:
        """Tell the routers, and wait until they have ended or withdrawn what was running."""
        asked, own = self._asked_pause, self._own_pause
        mode = own if own is PauseMode.ABORT else asked or own
        await self._relay.publish(pause=mode, is_paused=bool(asked))
        if mode:
            await self._relay.call_all(WaitUntilPaused())
