"""The settings that the supervisor passes to a router's process."""

from dataclasses import dataclass

from pd.logs import LogSettings
from router.settings import RouterSettings


@dataclass(frozen=True)
class RouterSpec:
    name: str  # never reused
    # These three are inherited file descriptors.
    link: int
    listener: int
    usage: int
    supervisor: int  # the pid of the process that the router must not outlive
    slot: int
    routers: int
    is_first: bool  # it starts with the cluster, and so answers probes while it loads
    began: float  # when the cluster started, by the wall clock
    settings: RouterSettings
    logs: LogSettings
