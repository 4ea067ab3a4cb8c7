"""The router's settings. Field metadata holds the allowed range."""

import re
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal

from pydantic import AfterValidator
from yarl import URL


def _as_browsers_send(origin: str) -> str:
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin.lower().rstrip("/"))
    if not re.fullmatch(r"\*|[a-z][a-z0-9+.-]*://[a-z0-9._:\[\]-]+", origin):
        raise ValueError("an origin should be like https://example.org, with no path, or *")
    return origin


def _as_in_a_url(host: str) -> str:
    try:
        written = URL.build(scheme="http", host=host.strip("[]")).raw_host
    except ValueError:
        written = None
    if not written or "*" in written:
        raise ValueError("a host should be like images.example.org, with no scheme, port or *")
    return written


def _as_a_prefix(prefix: str) -> str:
    if not re.fullmatch("[a-zA-Z_][a-zA-Z0-9_:]*", prefix):
        raise ValueError("a prefix should be like vllm: or pdloop_, with letters, digits, _ and :")
    return prefix


def _as_a_collector(endpoint: str) -> str:
    url = URL(endpoint if "://" in endpoint else f"grpc://{endpoint}")
    if url.scheme not in ("grpc", "http", "https") or not url.host or url.user:
        raise ValueError(
            "a collector should be like grpc://HOST:4317 or http://HOST:4318/v1/traces"
        )
    return str(url)


Host = Annotated[str, AfterValidator(_as_in_a_url)]
Origin = Annotated[str, AfterValidator(_as_browsers_send)]
# fmt: off
ToolCallParser = Literal[
    "hermes", "qwen3_xml", "qwen3_coder", "llama3_json", "mistral", "openai", "kimi_k2",
    "deepseek_v3", "deepseek_v31", "deepseek_v32", "glm45", "glm47", "minimax_m2",
]
ReasoningParser = Literal[
    "qwen3", "deepseek_r1", "deepseek_v3", "glm45", "glm47", "kimi_k2", "minimax_m2", "mistral",
    "openai_gptoss", "nemotron_v3",
]
# fmt: on
_ADMIN_TENANT = "admin-key"
UNNAMED_TENANT = re.compile(rf"key-[0-9]+|{_ADMIN_TENANT}")  # the names that `tenant_by_key` gives


@dataclass(frozen=True)
class Tenant:
    keys: tuple[str, ...] = field(repr=False)
    min_priority: int | None = None  # None is 0 if there are several tenants, and else no limit
    weight: float = 1
    max_running: int | None = None  # sequences, over all routers
    max_waiting: int | None = None


@dataclass(frozen=True)
class RouterSettings:
    host: str = field(default="127.0.0.1", metadata={"min_length": 1})
    port: int = field(default=8000, metadata={"ge": 0, "le": 65535})
    # A field with no repr is a secret, which no message and no route may show.
    api_key: str | tuple[str, ...] | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    tenants: dict[str, Tenant] | None = field(default=None, repr=False)
    allowed_origins: tuple[Origin, ...] = ()
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    served_model_name: str | tuple[str, ...] | None = None
    chat_template: str | None = field(default=None, metadata={"min_length": 1})
    tool_call_parser: ToolCallParser | None = None
    reasoning_parser: ReasoningParser | None = None
    placement: Literal["split", "adaptive"] = "split"
    metrics_prefix: Annotated[str, AfterValidator(_as_a_prefix)] = "pdloop_"
    otlp_traces_endpoint: Annotated[str, AfterValidator(_as_a_collector)] | None = None

    allowed_media_domains: tuple[Host, ...] = ()
    max_images: int = field(default=999, metadata={"ge": 1})  # per request
    max_image_pixels: int = field(default=2**26, metadata={"ge": 1, "le": 2**26})
    image_timeout_s: float = field(default=10, metadata={"gt": 0, "le": 3600})
    image_cache_bytes: int = field(default=2**28, metadata={"ge": 0})  # for each router

    worker_silence_s: float = field(default=1.5, metadata={"ge": 1.5})
    worker_timeout_s: float = field(default=8, metadata={"ge": 2})
    worker_wait_s: float = field(default=30, metadata={"ge": 0})
    max_crashes: int = field(default=3, metadata={"ge": 1})
    max_suspect_crashes: int = field(default=4, metadata={"ge": 1})
    max_handoffs: int = field(default=2, metadata={"ge": 1})
    avoid_link_s: float = field(default=10, metadata={"ge": 0})

    max_connections: int = field(default=16384, metadata={"ge": 1})
    max_header_bytes: int = field(default=2**16, metadata={"ge": 1024})
    header_timeout_s: float = field(default=30, metadata={"gt": 0, "le": 86400})
    # A balancer may reuse a connection that is up to ten minutes idle.
    keep_alive_s: float = field(default=620, metadata={"gt": 0, "le": 86400})
    sse_keep_alive_s: float = field(default=10, metadata={"ge": 0.01, "le": 86400})
    max_body_bytes: int = field(default=16 * 2**20, metadata={"ge": 1})
    max_body_values: int = field(default=2**19, metadata={"ge": 1})
    max_upload_bytes: int = field(default=2**29, metadata={"ge": 1})  # of all bodies being read
    max_stored_bytes: int = field(default=2**28, metadata={"ge": 0})  # of all stored responses
    prompt_cache_bytes: int = field(default=2**28, metadata={"ge": 0})  # for each router
    upload_timeout_s: float = field(default=30, metadata={"gt": 0})
    max_sequences: int = field(default=1024, metadata={"ge": 1})  # per request
    max_waiting: int = field(default=4096, metadata={"ge": 1})
    max_waiting_tokens: int = field(default=2**22, metadata={"ge": 1})
    max_prompt_logprobs: int = field(default=2**22, metadata={"ge": 1})
    max_unread_tokens: int = field(default=4096, metadata={"ge": 1})  # per request
    max_grammar_bytes: int = field(default=2**19, metadata={"ge": 1})
    max_schema_depth: int = field(default=32, metadata={"ge": 1})
    grammar_timeout_s: float = field(default=5, metadata={"gt": 0, "le": 3600})
    send_timeout_s: float = field(default=300, metadata={"ge": 1, "le": 86400})

    @property
    def api_keys(self) -> tuple[str, ...]:
        """The keys of all clients, from `api_key` and then from `tenants`."""
        return (*_as_tuple(self.api_key), *self._named_keys)

    @property
    def tenant_by_key(self) -> dict[str, str]:
        """The tenant of every key. A key that `tenants` does not list is a tenant by itself."""
        tenants = self._named_keys
        for position, key in enumerate(_as_tuple(self.api_key), 1):
            tenants.setdefault(key, f"key-{position}")
        if self.admin_key:
            tenants.setdefault(self.admin_key, _ADMIN_TENANT)
        return tenants

    @cached_property
    def weights(self) -> dict[str, float]:
        """Every tenant's weight. Clients with no key are the tenant with an empty name."""
        named = {name: tenant.weight for name, tenant in (self.tenants or {}).items()}
        return dict.fromkeys(["", *self.tenant_by_key.values()], 1.0) | named

    def cache_owner(self, tenant: str) -> str:
        """Return what names a tenant's cached pages, also on a disk that outlives these settings.

        A name that goes by a key's position could later be another key's, so the key stands in.
        """
        if not UNNAMED_TENANT.fullmatch(tenant):
            return tenant
        return next(f"\0{key}" for key, its in self.tenant_by_key.items() if its == tenant)

    def limit_priority(self, tenant: str, priority: int) -> int:
        """Hold a priority to its tenant's `min_priority`, so that it cannot starve the others."""
        named = (self.tenants or {}).get(tenant)
        if named and named.min_priority is not None:
            return max(priority, named.min_priority)
        if priority >= 0 or tenant == _ADMIN_TENANT:
            return priority
        return 0 if len({*self.tenant_by_key.values()} - {_ADMIN_TENANT}) > 1 else priority

    @property
    def _named_keys(self) -> dict[str, str]:
        return {key: name for name, tenant in (self.tenants or {}).items() for key in tenant.keys}

    @property
    def served_model_names(self) -> tuple[str, ...]:
        return _as_tuple(self.served_model_name)


def _as_tuple(given: str | tuple[str, ...] | None) -> tuple[str, ...]:
    return tuple(filter(None, [given] if isinstance(given, str) else given or ()))
