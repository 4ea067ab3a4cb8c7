"""The settings, I/O and clock that the exporter and the importer are given."""

from collections.abc import Callable
from dataclasses import dataclass

from pd.handoff.seals import SealAllocator
from pd.handoff.settings import HandoffSettings
from stage.connector import ConnectorEvent


@dataclass(frozen=True)
class HandoffContext:
    settings: HandoffSettings
    send: Callable[[str, object], None]  # sends a message to a peer
    emit: Callable[[ConnectorEvent], None]  # passes an event to the engine
    clock: Callable[[], float]
    seals: SealAllocator
