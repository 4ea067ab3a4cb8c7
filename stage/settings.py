"""An engine's settings. Field metadata holds the allowed range."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class StageSettings:
    device: Literal["auto", "cpu"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    load_format: Literal["auto", "dummy"] = "auto"
    max_model_len: int | None = field(default=None, metadata={"ge": 2})
    kv_tokens: int | None = field(default=None, metadata={"ge": 16})
    policy: Literal["refill"] = "refill"
    max_num_seqs: int = field(default=256, metadata={"ge": 1, "le": 65536})
    max_num_batched_tokens: int = field(default=256, metadata={"ge": 1})
    kernels: Literal["tuned", "reference"] = "tuned"
