"""All that the state machines need from the world."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pd.handoff.settings import HandoffSettings
from stage.connector import ConnectorEvent


@dataclass(frozen=True)
class HandoffContext:
    settings: HandoffSettings
    send: Callable[[str, object], None]  # a message to a peer
    emit: Callable[[ConnectorEvent], None]  # an event to the engine
    clock: Callable[[], float]
    seals: NDArray[np.int64]  # one for each row, in memory that peers can read; 0 is no seal
