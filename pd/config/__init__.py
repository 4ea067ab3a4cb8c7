"""A cluster's settings: each package's own, assembled from a file, flags and `--set`.

A setting has one name everywhere: its flag's (`max_model_len`), `tenants`, or else `section.key`.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, asdict, dataclass, field, fields, replace
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_origin

import pydantic

from pd.config import keys, vllm, yaml_text
from pd.config.yaml_text import Number, Section
from pd.handoff.settings import HandoffSettings
from pd.logs import LogFormat, LogLevel, LogSettings
from router.settings import RouterSettings
from stage.api import SetupError
from stage.settings import StageSettings

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ClusterSettings:
    model: str = field(default="HuggingFaceTB/SmolLM2-135M-Instruct", metadata={"min_length": 1})
    revision: str | None = None
    lora_modules: tuple[str, ...] = ()  # each is NAME=PATH
    prefill: int = field(default=1, metadata={"ge": 0, "le": 1024})
    decode: int = field(default=1, metadata={"ge": 0, "le": 1024})
    both: int = field(default=0, metadata={"ge": 0, "le": 1024})
    auto_roles: bool = False
    routers: int = field(default=1, metadata={"ge": 1, "le": 64})
    tensor_parallel_size: int = field(default=1, metadata={"ge": 1, "le": 64})
    prefill_tp: int | None = field(default=None, metadata={"ge": 1, "le": 64})
    decode_tp: int | None = field(default=None, metadata={"ge": 1, "le": 64})
    log_level: LogLevel = "info"
    log_format: LogFormat = "text"
    lend_cores: bool = True
    lend_below: float = field(default=0.35, metadata={"ge": 0})
    max_restarts: int = field(default=5, metadata={"ge": 0})
    restart_backoff_s: float = field(default=1, metadata={"ge": 0})
    drain_timeout_s: float = field(default=25, metadata={"ge": 0})

    # These settings apply under Ray.
    ray: str | None = field(default=None, metadata={"min_length": 1})
    interface: str | None = field(default=None, metadata={"min_length": 1})
    worker_cpus: float | None = field(default=None, metadata={"ge": 0.01, "le": 4096})
    worker_gpus: float | None = field(default=None, metadata={"ge": 0.01, "le": 1})
    placement_timeout_s: float = field(default=30, metadata={"ge": 1})

    @property
    def logs(self) -> LogSettings:
        return LogSettings(self.log_level, self.log_format)

    @property
    def roles(self) -> list[str]:
        """The role of each worker that the cluster starts with."""
        return ["prefill"] * self.prefill + ["decode"] * self.decode + ["both"] * self.both

    @property
    def degrees(self) -> list[int]:
        """The degree of each role, also of those that only scaling would start."""
        return [self.degree(role) for role in _ROLES]

    def degree(self, role: str) -> int:
        """Return the number of ranks of a worker in this role."""
        own = {"prefill": self.prefill_tp, "decode": self.decode_tp}
        return own.get(role) or self.tensor_parallel_size


@dataclass(frozen=True)
class Config:
    cluster: ClusterSettings = field(default_factory=ClusterSettings)
    router: RouterSettings = field(default_factory=RouterSettings)
    stage: StageSettings = field(default_factory=StageSettings)
    handoff: HandoffSettings = field(default_factory=HandoffSettings)

    def on_loopback(self) -> "Config":
        """Return the same cluster on a free port of this host, for a client in this process."""
        router = replace(self.router, ssl_certfile=None, ssl_keyfile=None)
        return replace(self, router=replace(router, host="127.0.0.1", port=0))

    def describe(self) -> dict[str, Any]:
        """Return every setting but the secrets, in the shape of a config file."""
        described: dict[str, Any] = {}
        for section, values in asdict(self).items():
            for key, value in values.items():
                if key not in _SECRETS:
                    (described if key in FLAGS else described.setdefault(section, {}))[key] = value
        return described


_ADAPTIVE_GAP_TARGET = 4.0
_IN_SET = " in --set"  # a setting may repeat there, and its last value wins, as with flags
_JSON_OBJECT = pydantic.TypeAdapter(dict[str, Any])
_ROLES = ("prefill", "decode", "both")
FLAGS = frozenset(
    {*_ROLES, "model", "revision", "served_model_name", "host", "port", "placement", "policy"}
    | {"quantization", "kv_cache_dtype", "log_level", "log_format"}
    | {"routers", "tensor_parallel_size", "prefill_tp", "decode_tp"}
    | {"admin_key", "allowed_origins", "ssl_certfile", "ssl_keyfile"}
    | {"device", "dtype", "load_format", "max_model_len", "kv_tokens", "gpu_memory_utilization"}
    | {"api_key", "hf_overrides", "chat_template", "tool_call_parser", "reasoning_parser", "ray"}
    | {"max_num_seqs", "max_num_batched_tokens", "enable_prefix_caching", "speculate", "loops"}
    | {"kv_offloading_size", "kv_disk_path", "kv_disk_size"}
    | {"allowed_media_domains", "language_model_only", "mm_processor_kwargs", "logprobs_mode"}
    | {"enable_lora", "lora_modules", "max_loras", "max_lora_rank"}
    | {"auto_roles", "otlp_traces_endpoint", "metrics_prefix"}
)
_ALLOWED = "allowed_origins", "allowed_media_domains"
# These take several values.
LISTS = frozenset({"api_key", "served_model_name", "lora_modules", *_ALLOWED})
JSON_OBJECTS = "hf_overrides", "mm_processor_kwargs"
_TOP_LEVEL = FLAGS | {"tenants"}
_SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Config)}
SETTINGS: dict[str, tuple[str, Field[Any]]] = {
    setting.name if setting.name in _TOP_LEVEL else f"{section}.{setting.name}": (section, setting)
    for section, kind in _SECTIONS.items()
    for setting in fields(kind)
}
_SECRETS = {name for name, (_, setting) in SETTINGS.items() if not setting.repr}
_SWITCHES = vllm.SWITCHES | {name for name in FLAGS if SETTINGS[name][1].type is bool}
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)([kmgtKMGT])")


class _Entry(NamedTuple):
    name: str  # as the user has spelled it
    value: Any
    line: int | None = None


def load(
    file: Path | None,
    flags: Mapping[str, Any],
    assignments: Sequence[str] = (),
    note: Callable[[str], None] = log.warning,
) -> Config:
    """Merge the file, the environment, `--set` and the flags that are not None. Later ones win.

    `note` gets a line for each of vLLM's options that is given and changes nothing.
    """
    sources = [] if file is None else [(_flatten(_read(file)), f" in {file}")]
    for name in sorted(_SECRETS):
        variable = keys.variable(name)
        sources.append((iter([_Entry(name, os.getenv(variable) or None)]), f" in {variable}"))
    sources += [(map(_parse_assignment, assignments), _IN_SET), (_flatten(flags), "")]
    given: dict[str, Any] = {}
    for entries, where in sources:
        given |= _validate(entries, where, note)
    if given.keys() & _ROLES:
        given = dict.fromkeys(_ROLES, 0) | given
        if not any(given[role] for role in _ROLES):
            raise SetupError(
                "the cluster has no workers, since a count that is not given is 0 once another is; "
                "set prefill, decode or both to 1 or more"
            )
    _check_tiers(given)
    if given.get("lora_modules") and not given.setdefault("enable_lora", True):
        raise SetupError("--lora-modules needs adapters; leave it or --no-enable-lora out")
    if path := given.get("kv_disk_path"):  # so that it means the same to every worker
        given["kv_disk_path"] = str(Path(os.path.expanduser(path)).absolute())  # noqa: PTH111
    if given.get("placement") == "adaptive":
        given.setdefault("stage.gap_target", _ADAPTIVE_GAP_TARGET)

    sections: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    for name, value in given.items():
        section, setting = SETTINGS[name]
        sections[section][setting.name] = value
    config = Config(**{name: _SECTIONS[name](**values) for name, values in sections.items()})
    keys.check_tenants(config.router)
    _check_auto_roles(config.cluster)
    return config


def _check_auto_roles(cluster: ClusterSettings) -> None:
    if cluster.auto_roles and not (cluster.prefill and cluster.decode):
        raise SetupError(
            "--auto-roles moves workers between two roles, and keeps one in each; "
            "give --prefill and --decode 1 or more, or leave it out"
        )
    if cluster.auto_roles and cluster.degree("prefill") != cluster.degree("decode"):
        raise SetupError(
            "--auto-roles cannot change the number of a worker's ranks; "
            "make --prefill-tp and --decode-tp the same, or leave it out"
        )


def check_adapter_name(name: str, taken: Collection[str]) -> None:
    if not (name.strip() and name.isprintable()):
        raise SetupError(f"an adapter cannot be named {name!r}; choose printable characters")
    if name in taken:
        raise SetupError(f"the name {name!r} is the model's or another adapter's; choose another")


def _check_tiers(given: dict[str, Any]) -> None:
    """Refuse a tier that would stay unused."""
    is_sized = given.get("kv_disk_size", StageSettings.kv_disk_size) != StageSettings.kv_disk_size
    if is_sized and "kv_disk_path" not in given:
        raise SetupError("--kv-disk-size needs --kv-disk-path; name a folder, or leave it out")
    for name in ("kv_offloading_size", "kv_disk_path"):
        if given.get(name) and given.get("enable_prefix_caching") is False:
            problem = f"{as_flag(name)} needs the prefix cache"
            raise SetupError(f"{problem}; leave it or --no-enable-prefix-caching out")


def _read(file: Path) -> Mapping[str, Any]:
    try:
        text = file.read_bytes()
    except OSError as error:
        raise SetupError(f"cannot read {file} ({error.strerror}); check --config") from None
    try:
        content = yaml_text.parse(text, f" in {file}", _SECRETS)
    except ValueError as error:
        message = f"{file} is not valid YAML: {error}"
        if re.search(rb"\$\{|\{\{|!(?i:env)", text):
            variables = ", ".join(map(keys.variable, sorted(_SECRETS)))
            message += f"; no variable is expanded in it, but keys can come from {variables}"
        raise SetupError(message) from None
    if content is not None and not isinstance(content, dict):
        raise SetupError(f"{file} holds no settings; write one `key: value` on each line")
    return content or {}


def _flatten(content: Mapping[str, Any], prefix: str = "") -> Iterator[_Entry]:
    written = content if isinstance(content, Section) else Section()
    for key, value in content.items():
        name = (spelling := f"{prefix}{key}").replace("-", "_")
        is_option = name in SETTINGS or name in vllm.NAMES
        if isinstance(value, dict) and not (prefix or is_option):
            yield from _flatten(value, f"{key}.")
        elif value is None and name in _SECRETS and key in written.blanks:
            yield _Entry(spelling, "")  # only an explicit null may leave a server open
        elif value is not None or name not in _SECTIONS:  # a section may be empty
            yield _Entry(spelling, value, written.lines.get(key))


def _parse_assignment(text: str) -> _Entry:
    name, equals, value = text.partition("=")
    if not equals:
        raise SetupError(f"--set {_name_in(text)} has no value; write --set section.key=value")
    return _Entry(name.strip(), value.strip())


def _name_in(text: str) -> str:
    """Return the name that `text` starts with. A slip may have joined a secret to it."""
    return re.split(r"[\s:=]", text.strip())[0]


def _validate(entries: Iterable[_Entry], where: str, note: Callable[[str], None]) -> dict[str, Any]:
    checked, lines = dict[str, Any](), dict[str, int | None]()
    for spelling, value, line in _translated(entries, where, note):
        name = spelling.replace("-", "_")
        if name.startswith("no_") and name[3:] in _SWITCHES:
            name, value = name[3:], _negate(name, value, where)
        if name not in SETTINGS and name not in vllm.NAMES:
            shown = _name_in(spelling) + "..." * (_name_in(spelling) != spelling)
            raise SetupError(
                f"unknown setting {shown!r}{where}; the nearest is "
                f"{nearest_setting(_name_in(name))!r}, and docs/reference.md lists them all"
            )
        if value is None:
            continue
        if name in vllm.OPTIONS:
            note(vllm.check(name, value, f"{name}{where}" if where else as_flag(name)))
            continue
        converted = (keys.read if name in _SECRETS else _convert)(name, value, where)
        if checked.get(name, converted) != converted and where != _IN_SET:
            raise yaml_text.given_twice(name, where, lines[name], line)
        checked[name], lines[name] = converted, line
        if name == "quantization" and converted is None:
            note(f"quantization {value} changes nothing here: a checkpoint names its own")
    return checked


def _translated(
    entries: Iterable[_Entry], where: str, note: Callable[[str], None]
) -> Iterator[_Entry]:
    """Put our settings in the place of those of vLLM's options that stand for some."""
    for entry in entries:
        if (name := entry.name.replace("-", "_")) in vllm.TRANSLATED and entry.value is not None:
            place = f"{name}{where}" if where else as_flag(name)
            settings = vllm.TRANSLATED[name](entry.value, place, note)
            yield from (_Entry(*each, entry.line) for each in settings.items())
        else:
            yield entry


def _negate(name: str, value: Any, where: str) -> bool | None:
    try:
        return None if value is None else not pydantic.TypeAdapter(bool).validate_python(value)
    except pydantic.ValidationError:
        raise SetupError(f"{name}{where} cannot be {value!r}: it should be true or false") from None


def as_flag(name: str) -> str:
    has_flag = name in FLAGS or name not in SETTINGS  # as each of vLLM's options has
    return f"--{name.replace('_', '-')}" if has_flag else f"--set {name}=..."


def nearest_setting(name: str) -> str:
    """Return the setting most like `name`. Try its key first, since its section may be wrong."""
    spellings = {known.rpartition(".")[2]: known for known in SETTINGS} | {k: k for k in SETTINGS}
    by_key = get_close_matches(name.rpartition(".")[2], spellings, n=1, cutoff=0.8)
    matches = by_key or get_close_matches(name, spellings, n=1, cutoff=0)
    return spellings[matches[0]]


def _convert(name: str, value: Any, where: str) -> Any:
    if name == "lora_modules":
        return vllm.read_adapters(value, f"{name}{where}" if where else as_flag(name))
    _, setting = SETTINGS[name]
    kind: Any = Annotated[setting.type, pydantic.Field(**setting.metadata)]
    # Numbers and booleans are validated as text, so that YAML's `yes` is not taken for 1.
    text = str(value) if isinstance(value, int | float) else value
    if name in LISTS:
        text = _several(name, text, where)
    elif isinstance(text, str):
        text = _from_text(name, setting.type, text)
    try:
        if name in JSON_OBJECTS:
            if isinstance(text, str):
                return _JSON_OBJECT.validate_json(text)
            return _JSON_OBJECT.validate_python(yaml_text.with_numbers(text))
        text = str(text) if isinstance(text, Number) else text
        adapter = pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(allow_inf_nan=False))
        return adapter.validate_python(text)
    except pydantic.ValidationError as error:
        rule = re.sub(r"^(Input|String) should", "it should", error.errors()[0]["msg"])
        rule = rule.removeprefix("Value error, ")
        shown = "a mapping" if isinstance(value, dict) else repr(value)  # it may hold a stray key
        raise SetupError(f"{name}{where} cannot be {shown}: {rule}") from None


def _from_text(name: str, kind: Any, text: str) -> Any:
    """Read a list, a size such as 8k or 8K, or a value in vLLM's spelling."""
    if get_origin(kind) is tuple:
        return text.strip("[]").replace(",", " ").split()
    if kind in (int, int | None) and (size := _SIZE.fullmatch(text)):
        number, suffix = size.groups()
        unit = (1000 if suffix.islower() else 1024) ** ("kmgt".index(suffix.lower()) + 1)
        return Decimal(number) * unit
    return text.lower() if name == "log_level" else vllm.VALUES.get(name, {}).get(text, text)


def _several(name: str, given: Any, where: str) -> Any:
    """Read one value or a list. A name that stands alone stays a string."""
    values = [
        str(each) if isinstance(each, Number | int | float) else each
        for each in (given if isinstance(given, list | tuple) else [given])
    ]
    if name not in _ALLOWED:
        if not values:
            raise SetupError(f"{name}{where} is an empty list; give a value, or leave it out")
        return values[0] if len(values) == 1 else values
    try:
        lists = (json.loads(each) if str(each).startswith("[") else [each] for each in values)
        return [origin for origins in lists for origin in origins]
    except (ValueError, TypeError):
        raise SetupError(f"{name}{where} is no JSON list; put each item in quotes") from None
