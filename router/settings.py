"""The router's settings. Field metadata holds the allowed range."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class RouterSettings:
    host: str = field(default="127.0.0.1", metadata={"min_length": 1})
    port: int = field(default=8000, metadata={"ge": 0, "le": 65535})
    served_model_name: str | None = None
    placement: Literal["split", "adaptive"] = "split"
    max_attempts: int = field(default=3, metadata={"ge": 1})
    max_body_bytes: int = field(default=16 * 2**20, metadata={"ge": 1})
