"""The workers and routers that were lost most recently, for the status page."""

import logging
import time
from collections import deque

from router.supervision import Loss

log = logging.getLogger(__name__)

_MAX_LOSSES = 8


class Losses:
    def __init__(self) -> None:
        self.recent: deque[Loss] = deque(maxlen=_MAX_LOSSES)  # oldest first

    def add(self, name: str, reason: str) -> None:
        log.error("%s is down: %s", name, reason)
        self.recent.append(Loss(name, time.monotonic(), reason))

    def record_replacement(self, name: str, replacement: str) -> None:
        for loss in self.recent:
            if loss.id == name:
                loss.replacement = replacement
