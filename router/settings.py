"""The router's settings. Field metadata holds the allowed range."""

from dataclasses import dataclass, field
from typing import Literal

ToolCallParser = Literal["hermes", "qwen3_xml", "qwen3_coder", "llama3_json", "mistral"]


@dataclass(frozen=True)
class RouterSettings:
    host: str = field(default="127.0.0.1", metadata={"min_length": 1})
    port: int = field(default=8000, metadata={"ge": 0, "le": 65535})
    # A field with no repr is a secret, which no message and no route may show.
    api_key: str | None = field(default=None, repr=False, metadata={"pattern": "^[!-~]+$"})
    served_model_name: str | None = None
    chat_template: str | None = field(default=None, metadata={"min_length": 1})
    tool_call_parser: ToolCallParser | None = None
    reasoning_parser: Literal["qwen3", "deepseek_r1"] | None = None
    placement: Literal["split", "adaptive"] = "split"

    worker_timeout_s: float = field(default=8, metadata={"ge": 2})
    worker_wait_s: float = field(default=30, metadata={"ge": 0})
    max_crashes: int = field(default=3, metadata={"ge": 1})
    max_handoffs: int = field(default=2, metadata={"ge": 1})
    avoid_link_s: float = field(default=10, metadata={"ge": 0})

    max_body_bytes: int = field(default=16 * 2**20, metadata={"ge": 1})
    upload_timeout_s: float = field(default=30, metadata={"gt": 0})
    max_sequences: int = field(default=1024, metadata={"ge": 1})  # per request
    max_waiting: int = field(default=4096, metadata={"ge": 1})
    max_waiting_tokens: int = field(default=2**22, metadata={"ge": 1})
    max_unread_tokens: int = field(default=4096, metadata={"ge": 1})  # per request
    max_grammar_bytes: int = field(default=2**19, metadata={"ge": 1})
    max_schema_depth: int = field(default=32, metadata={"ge": 1})
    grammar_timeout_s: float = field(default=5, metadata={"gt": 0, "le": 3600})
    send_timeout_s: float = field(default=300, metadata={"ge": 1, "le": 86400})
