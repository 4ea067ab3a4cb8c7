"""The hand-off's settings. Field metadata holds the allowed range."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class HandoffSettings:
    lease_timeout_s: float = field(default=10.0, metadata={"gt": 0})
    read_timeout_s: float = field(default=10.0, metadata={"gt": 0})
    max_quarantine: float = field(default=0.5, metadata={"ge": 0, "le": 1})  # share of the pool
