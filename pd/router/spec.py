"""The settings that the supervisor passes to a router's process."""

from dataclasses import dataclass

from pd.logs import LogSettings
from router.settings import RouterSettings


@dataclass(frozen=True)
class RouterSpec:
    name: str  # never reused
    listener: int  # an inherited file descriptor
    counters: int  # likewise
    slot: int
    routers: int
    is_first: bool  # it starts with the cluster, and so answers probes while it loads
    began: float  # when the cluster started, by the wall clock
    settings: RouterSettings
    logs: LogSettings
