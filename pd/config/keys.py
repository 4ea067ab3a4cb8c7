"""Checking the settings that hold API keys. A message gives the place of a key, never its text."""

import re
from collections.abc import Callable
from typing import Any

from pd.config import yaml_text
from router.settings import UNNAMED_TENANT, RouterSettings, Tenant
from stage.api import SetupError

# How shells, manifests and templates refer to a variable. Nobody has filled these in.
_PLACEHOLDER = re.compile(r"\$\{.*\}|\$\(.*\)|\{\{.*\}\}|^\$env:|^os\.environ/")
# A real key could look like these, so the environment may hold one.
_BARE_VARIABLE = re.compile(r"\$[A-Z_][A-Z0-9_]*|(?i:\$\w*key\w*)|%[A-Za-z_]\w*%")
_COUNT = r"[1-9][0-9]{0,17}", int, "a whole number from 1 on"
_NUMBERS: dict[str, tuple[str, Callable[[str], Any], str]] = {  # a pattern, a type and a wording
    "min_priority": (r"-?[0-9]{1,18}", int, "a whole number of up to 18 digits"),
    "weight": (
        r"(?=.*[1-9])[0-9]{0,6}(\.[0-9]{1,6})?",
        float,
        "a number above 0 of up to 6 digits, like 3 or 0.5,",
    ),
    "max_running": _COUNT,
    "max_waiting": _COUNT,
}
_EXAMPLE = "NAME: {keys: [KEY, ...]}"


def variable(setting: str) -> str:
    """Return the environment variable that gives a secret setting."""
    return f"PDLOOP_{setting.upper()}"


def read(setting: str, value: Any, where: str) -> Any:
    """Return the checked value of a secret setting."""
    reader = _Reader(setting, where)
    if setting == "tenants":
        return reader.tenants(value)
    if setting == "admin_key":
        return reader.key(value, setting)
    keys = reader.keys(value, setting)
    return keys[0] if len(keys) == 1 else keys


def check_tenants(settings: RouterSettings) -> None:
    """Refuse a name that would put a key in the log, and a key that has two tenants."""
    tenants, keys = settings.tenants or {}, settings.tenant_by_key
    for position, name in enumerate(tenants, 1):
        if name in keys:
            raise SetupError(
                f"the name of tenant {position} is also a key, and the log shows names; rename it"
            )
    places: dict[str, tuple[str, int]] = {}
    for name, tenant in tenants.items():
        for position, key in enumerate(tenant.keys, 1):
            owner, first = places.setdefault(key, (name, position))
            if owner != name:
                raise SetupError(
                    f"key {first} of tenant {owner!r} is also key {position} of tenant {name!r}; "
                    "a key has one tenant, so keep one"
                )


class _Reader:
    def __init__(self, setting: str, where: str) -> None:
        self._setting, self._where = setting, where
        self._is_from_environment = where.endswith(variable(setting))

    def key(self, value: Any, place: str) -> str:
        if value is None or value == "":
            raise self._no_value(place)
        if isinstance(value, bool):
            raise self._error(place, "is true or false, and not a key; put a key in quotes")
        if not isinstance(value, str | int | float):
            raise self._error(place, "must be one key, as text")
        self._refuse_variable(key := str(value), place)
        if not re.fullmatch("[!-~]+", key):
            raise self._error(place, "must be visible ASCII with no spaces")
        return key

    def keys(self, value: Any, place: str) -> tuple[str, ...]:
        if not isinstance(value, list | tuple):
            return (self.key(value, place),)
        if not value:  # which would silently leave the server open
            raise self._error(place, "is an empty list; give a value, or leave it out")
        return tuple(self.key(key, f"key {at} of {place}") for at, key in enumerate(value, 1))

    def tenants(self, value: Any) -> dict[str, Tenant]:
        """Read tenants. They go by position, since a slip can put a key in place of a name."""
        if isinstance(value, str):
            value = self._parse(value)
        if value is None or value == {}:
            raise self._no_value("tenants")
        if not isinstance(value, dict):
            raise self._error("tenants", f"must be a mapping, as in {_EXAMPLE}")
        return {
            name: self._tenant(name, fields, f"tenant {position}")
            for position, (name, fields) in enumerate(value.items(), 1)
        }

    def _parse(self, text: str) -> Any:
        try:
            encoded = text.encode(errors="surrogateescape")
            value = yaml_text.parse(encoded, self._where, [self._setting], self._setting)
        except ValueError:
            value = text
        if isinstance(value, str):
            self._refuse_variable(value, self._setting)
        return value

    def _tenant(self, name: Any, fields: Any, place: str) -> Tenant:
        if not (isinstance(name, str) and name.isprintable() and 0 < len(name) <= 64):
            raise self._error(place, "needs a name of 1 to 64 printable characters")
        if UNNAMED_TENANT.fullmatch(name):
            raise self._error(place, "has a name like key-1 or admin-key, which are reserved")
        listed = fields.items() if isinstance(fields, dict) else ()
        fields = {str(field).replace("-", "_"): value for field, value in listed}
        if len(fields) < len(listed):
            raise self._error(place, "has a field twice; keep one")
        if fields.keys() - {"keys", *_NUMBERS}:
            problem = f"has a field other than keys, {', '.join(_NUMBERS)}; write {_EXAMPLE}"
            raise self._error(place, problem)
        if "keys" not in fields:
            raise self._error(place, f"needs its keys, as in {_EXAMPLE}")
        numbers = {}
        for field, (pattern, kind, wording) in _NUMBERS.items():
            if (value := fields.get(field)) is not None:
                if not re.fullmatch(pattern, str(value)):
                    raise self._error(place, f"needs {wording} as its {field}")
                numbers[field] = kind(str(value))
        return Tenant(self.keys(fields["keys"], f"{place}'s key list"), **numbers)

    def _refuse_variable(self, text: str, place: str) -> None:
        if self._is_from_environment:
            if _PLACEHOLDER.search(text):
                raise self._error(place, "names a variable that was not expanded; export its value")
        elif _PLACEHOLDER.search(text) or _BARE_VARIABLE.fullmatch(text):
            raise self._error(place, f"names a variable, which is not expanded; {self._advice}")

    def _no_value(self, place: str) -> SetupError:
        cures = f"give one, write `{self._setting}: null` in a file for none, or {self._advice}"
        return self._error(place, f"has no value; {cures}")

    @property
    def _advice(self) -> str:
        return f"leave {self._setting} out and set the variable {variable(self._setting)}"

    def _error(self, place: str, problem: str) -> SetupError:
        return SetupError(f"{place}{self._where} {problem}")
