"""A worker's side of changing its weights and its adapters, at the supervisor's word."""

import logging
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from pd.worker.messages import AddAdapter, CheckWeights, Outcome, StoreWeights
from pd.worker.spec import WeightsSource
from stage.api import SetupError
from stage.engine import Engine
from stage.runner.ranks import DropAdapter, Overwrite
from stage.startup.served_weights import ServedWeights
from transport.mailbox import Mailbox
from transport.rpc import RpcRequest

log = logging.getLogger(__name__)


class WeightChanges:
    """Files are checked and adapters are packed in other threads, so that streams go on."""

    def __init__(
        self, weights: ServedWeights, engine: Engine, folder: Path, send: Callable[[object], None]
    ) -> None:
        self.is_storing = False  # any thread may read it
        self.done: Mailbox[tuple[RpcRequest, Future[Any]]] = Mailbox()
        self._weights, self._engine, self._folder, self._send = weights, engine, folder, send
        self._checker = ThreadPoolExecutor(1, "checks")
        self._dropping: set[int] = set()

    def check_weights(self, request: CheckWeights) -> None:
        self._answer_later(request, self._checker.submit(self._check, request.source))

    def store_weights(self, request: StoreWeights) -> None:
        """Routers have given up all that is still here. An error leaves the worker unusable."""
        engine, self.is_storing = self._engine, True
        while engine.requests or not engine.idle:
            for name in list(engine.requests):
                engine.abort(name)
            engine.step()
        engine.scheduler.drop_cache()
        self._weights.change(
            Overwrite(str(request.source.find() if request.source else self._folder))
        )
        self._send(Outcome(fingerprint=self._weights.fingerprint).to(request))
        self.is_storing = False

    def add_adapter(self, request: AddAdapter) -> None:
        self._dropping.discard(request.files.id)
        packed = self._weights.change(request.files)
        assert packed is not None
        self._answer_later(request, packed)

    def drop_adapter(self, adapter: int) -> None:
        self._dropping.add(adapter)

    def poll(self) -> None:
        for request, future in self.done.take_all():
            self._send(_outcome(future).to(request))
        if self._dropping:  # an aborted request may still have a batch in flight
            used = {each.adapter for each in self._engine.requests.values()}
            for adapter in (
                self._dropping - used - {*self._engine.scheduler.kv_cache.adapters.users}
            ):
                self._dropping.remove(adapter)
                self._weights.change(DropAdapter(adapter))

    def _check(self, source: WeightsSource) -> int:
        return self._weights.check(source.find())

    def _answer_later(self, request: RpcRequest, future: Future[Any]) -> None:
        future.add_done_callback(lambda done: self.done.put((request, done)))


def _outcome(future: Future[Any]) -> Outcome:
    try:
        result = future.result()
    except SetupError as error:
        return Outcome(str(error))
    except Exception as error:  # a user's file can fail in any way, and must not end the worker
        log.exception("could not read a file")
        return Outcome(f"it could not be read ({error!r:.200})")
    return Outcome(fingerprint=result if isinstance(result, int) else 0)
