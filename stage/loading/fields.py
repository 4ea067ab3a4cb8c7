"""Reading the fields of config.json. Whatever cannot be honoured is refused by its name."""

from collections.abc import Collection, Mapping
from typing import Any

from stage.api import SetupError

RawConfig = Mapping[str, Any]

# These files may stand in for `quantization_config`, and each implies a `quant_method`.
QUANTIZATION_FILES = {
    "hf_quant_config.json": "modelopt",
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
}

_MAX_NUMBER = 1e30  # what follows from it must fit a float32


def size(raw: RawConfig, name: str, default: int | None = None, least: int = 1) -> int:
    value = default if raw.get(name) is None else raw[name]
    if type(value) is not int or value < least:
        raise invalid(name, value, "a positive whole number" if least else "a whole number")
    return value


def number(raw: RawConfig, name: str, default: float | None = None) -> float:
    value = default if raw.get(name) is None else raw[name]
    if not isinstance(value, int | float) or not 0 < value < _MAX_NUMBER:
        raise invalid(name, value, "a positive number")
    return float(value)


def flag(raw: RawConfig, name: str) -> bool:
    if (value := raw.get(name)) not in (None, True, False):
        raise invalid(name, value, "true or false")
    return bool(value)


def listed(raw: RawConfig, name: str, length: int = 0) -> list[Any] | None:
    """Return a list that has at least `length` items, or None if the config has none."""
    if (value := raw.get(name)) is not None and not (type(value) is list and len(value) >= length):
        raise invalid(name, value, f"a list of {length} items" if length else "a list")
    return value


def for_each_layer(
    raw: RawConfig, name: str, default: list[str], choices: Collection[str]
) -> list[str]:
    """Return a list that has one of the choices for each layer, as the default does."""
    if (kinds := listed(raw, name)) is None:
        return default
    if len(kinds) != len(default):
        raise invalid(name, kinds, f"a list of {len(default)} items, one for each layer")
    if any(kind not in choices for kind in kinds):
        raise unsupported(name, kinds)
    return kinds


def section(raw: RawConfig, name: str) -> RawConfig:
    if not isinstance(value := raw.get(name) or {}, dict):
        raise invalid(name, value, "an object")
    return value


def require(raw: RawConfig, name: str, supported: object) -> None:
    if raw.get(name) not in (None, supported):
        raise unsupported(name, raw[name])


def require_off(raw: RawConfig, *names: str) -> None:
    for name in names:
        if raw.get(name):
            raise unsupported(name, raw[name])


def invalid(name: str, value: object, wanted: str) -> SetupError:
    return SetupError(f"{name} in config.json is {value!r:.200}; set it to {wanted}")


def unsupported(name: str, value: object, cure: str = "choose another model") -> SetupError:
    return SetupError(f"{name} {value!r:.200} in config.json is not supported; {cure}")
