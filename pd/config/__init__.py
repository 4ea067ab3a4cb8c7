"""A cluster's settings: each package's own, assembled from a file, flags and `--set`.

A setting has one name everywhere: its flag's name (`max_model_len`), or else `section.key`.
"""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import Field, asdict, dataclass, field, fields
from decimal import Decimal
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, get_origin

import pydantic
import yaml

from pd.config import vllm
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
    prefill: int = field(default=1, metadata={"ge": 0, "le": 1024})
    decode: int = field(default=1, metadata={"ge": 0, "le": 1024})
    both: int = field(default=0, metadata={"ge": 0, "le": 1024})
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
)
LISTS = frozenset({"api_key", "served_model_name", "allowed_origins"})  # they take several values
_SECTIONS: dict[str, Any] = {section.name: section.type for section in fields(Config)}
SETTINGS: dict[str, tuple[str, Field[Any]]] = {
    setting.name if setting.name in FLAGS else f"{section}.{setting.name}": (section, setting)
    for section, kind in _SECTIONS.items()
    for setting in fields(kind)
}
_SECRETS = {name for name, (_, setting) in SETTINGS.items() if not setting.repr}
_SWITCHES = vllm.SWITCHES | {"enable_prefix_caching"}
_SIZE = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?)([kmgtKMGT])")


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
        variable = f"PDLOOP_{name.upper()}"
        sources.append((iter([(name, os.getenv(variable) or None)]), f" in {variable}"))
    sources += [(map(_parse_assignment, assignments), _IN_SET), (_flatten(flags), "")]
    given: dict[str, Any] = {}
    for pairs, where in sources:
        given |= _validate(pairs, where, note)
    if given.keys() & _ROLES:
        given = dict.fromkeys(_ROLES, 0) | given
        if not any(given[role] for role in _ROLES):
            raise SetupError(
                "the cluster has no workers, since a count that is not given is 0 once another is; "
                "set prefill, decode or both to 1 or more"
            )
    if given.get("placement") == "adaptive":
        given.setdefault("stage.gap_target", _ADAPTIVE_GAP_TARGET)

    sections: dict[str, dict[str, Any]] = {section: {} for section in _SECTIONS}
    for name, value in given.items():
        section, setting = SETTINGS[name]
        sections[section][setting.name] = value
    return Config(**{name: _SECTIONS[name](**values) for name, values in sections.items()})


class _Number(str):
    """The text of a number in a file."""


class _Loader(yaml.SafeLoader):
    """This loader keeps numbers and dates as text, since `3.10` may be a name, and `012` a key."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
for _tag in ("int", "float"):
    _Loader.add_constructor(f"tag:yaml.org,2002:{_tag}", lambda _, node: _Number(node.value))
# To YAML 1.1, `1e6` is text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$"), None
)


def _read(file: Path) -> Mapping[Any, Any]:
    try:
        with file.open("rb") as stream:  # errors then quote no line, which could hold an API key
            content = yaml.load(stream, _Loader)
    except OSError as error:
        raise SetupError(f"cannot read {file} ({error.strerror}); check --config") from None
    except yaml.YAMLError as error:
        raise SetupError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if content is not None and not isinstance(content, dict):
        raise SetupError(f"{file} holds no settings; write one `key: value` on each line")
    return content or {}


def _flatten(content: Mapping[Any, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in content.items():
        name = str(key).replace("-", "_")
        if isinstance(value, dict) and name not in SETTINGS and name not in vllm.OPTIONS:
            yield from ((f"{key}.{inner}", item) for inner, item in value.items())
        elif value is not None or key not in _SECTIONS:  # a section may be empty
            yield str(key), value


def _parse_assignment(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise SetupError(f"--set {text} has no value; write --set section.key=value")
    return name.strip(), value.strip()


def _validate(
    pairs: Iterable[tuple[str, Any]], where: str, note: Callable[[str], None]
) -> dict[str, Any]:
    checked = {}
    for spelling, value in pairs:
        name = spelling.replace("-", "_")
        if name.startswith("no_") and name[3:] in _SWITCHES:
            name, value = name[3:], _negate(name, value, where)
        if name not in SETTINGS and name not in vllm.OPTIONS:
            raise SetupError(
                f"unknown setting {spelling!r}{where}; the nearest is {nearest_setting(name)!r}, "
                "and docs/reference.md lists them all"
            )
        if value is None:
            continue
        if name in vllm.OPTIONS:
            note(vllm.check(name, value, f"{name}{where}" if where else as_flag(name)))
        elif name in checked and where != _IN_SET:
            raise SetupError(f"{name} is given twice{where}; keep one")
        else:
            checked[name] = _convert(name, value, where)
            if name == "quantization" and checked[name] is None:
                note(f"quantization {value} changes nothing here: a checkpoint names its own")
    return checked


def _negate(name: str, value: Any, where: str) -> bool | None:
    try:
        return None if value is None else not pydantic.TypeAdapter(bool).validate_python(value)
    except pydantic.ValidationError:
        raise SetupError(f"{name}{where} cannot be {value!r}: it should be true or false") from None


def as_flag(name: str) -> str:
    return f"--set {name}=..." if "." in name else f"--{name.replace('_', '-')}"


def nearest_setting(name: str) -> str:
    """Return the setting most like `name`. Try its key first, since its section may be wrong."""
    spellings = {known.rpartition(".")[2]: known for known in SETTINGS} | {k: k for k in SETTINGS}
    by_key = get_close_matches(name.rpartition(".")[2], spellings, n=1, cutoff=0.8)
    matches = by_key or get_close_matches(name, spellings, n=1, cutoff=0)
    return spellings[matches[0]]


def _with_numbers(value: Any) -> Any:
    """Turn the numbers inside a value from a file back into numbers."""
    if isinstance(value, dict):
        return {key: _with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_with_numbers, value))
    if not isinstance(value, _Number):
        return value
    number = yaml.safe_load(str(value))
    return float(number) if isinstance(number, str) else number


def _convert(name: str, value: Any, where: str) -> Any:
    _, setting = SETTINGS[name]
    kind: Any = Annotated[setting.type, pydantic.Field(**setting.metadata)]
    # Numbers and booleans are validated as text, so that YAML's `yes` is not taken for 1.
    text = str(value) if isinstance(value, int | float) else value
    if name in LISTS:
        text = _several(name, text, where)
    elif isinstance(text, str):
        text = _from_text(name, setting.type, text)
    try:
        if name == "hf_overrides":
            if isinstance(text, str):
                return _JSON_OBJECT.validate_json(text)
            return _JSON_OBJECT.validate_python(_with_numbers(text))
        text = str(text) if isinstance(text, _Number) else text
        adapter = pydantic.TypeAdapter(kind, config=pydantic.ConfigDict(allow_inf_nan=False))
        return adapter.validate_python(text)
    except pydantic.ValidationError as error:
        if name in _SECRETS:
            raise SetupError(f"{name}{where} must be visible ASCII with no spaces") from None
        rule = re.sub(r"^(Input|String) should", "it should", error.errors()[0]["msg"])
        rule = rule.removeprefix("Value error, ")
        raise SetupError(f"{name}{where} cannot be {value!r}: {rule}") from None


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
    """Read one value or a list. A key or a name that stands alone stays a string."""
    values = [
        str(each) if isinstance(each, _Number | int | float) else each
        for each in (given if isinstance(given, list | tuple) else [given])
    ]
    if name != "allowed_origins":
        if not values:  # which would silently leave the server open
            raise SetupError(f"{name}{where} is an empty list; give a value, or leave it out")
        return values[0] if len(values) == 1 else values
    try:
        lists = (json.loads(each) if str(each).startswith("[") else [each] for each in values)
        return [origin for origins in lists for origin in origins]
    except (ValueError, TypeError):
        raise SetupError(f"{name}{where} is no JSON list; put each origin in quotes") from None
