"""Reading YAML without losing any of it. YAML's own loader keeps only the last of a repeated key.

No error quotes the text, which may hold a secret.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from io import BytesIO
from typing import Any

import yaml

from stage.api import SetupError

_TAG = "tag:yaml.org,2002:"
_QUOTED_NAME = re.compile(r"""(alias|anchor|handle|tag) ['"]\S+""")
_Pair = tuple[yaml.Node, yaml.Node]


class Number(str):
    """The text of a number. It stays text, since `3.10` may be a name, and `012` a key."""


class Section(dict[str, Any]):
    """A mapping that knows the line of each key, and which keys have nothing after the colon."""

    def __init__(self) -> None:
        self.lines: dict[str, int] = {}
        self.blanks: set[str] = set()


class _Loader(yaml.SafeLoader):
    pass


_Loader.add_constructor(f"{_TAG}timestamp", lambda _, node: node.value)
for _kind in ("int", "float"):
    _Loader.add_constructor(f"{_TAG}{_kind}", lambda _, node: Number(node.value))
# To YAML 1.1, `1e6` is text.
_Loader.add_implicit_resolver(f"{_TAG}float", re.compile(r"[0-9]+\.?[0-9]*[eE][-+]?[0-9]+$"), None)


def parse(text: bytes, where: str, secrets: Collection[str], name: str = "") -> Any:
    """Return the value of `text`, which is a whole file or the setting `name`.

    Mappings under a repeated key are merged, and a key with two values raises `SetupError`.
    Text that is not YAML raises `ValueError`.
    """
    try:
        loader = _Loader(BytesIO(text))  # the errors of a stream quote no line
        root = loader.get_single_node()
        return root and _Builder(loader, where, secrets).build(root, name)
    except yaml.YAMLError as error:
        message = " ".join(str(error).replace('in "<file>",', "at").split())
        raise ValueError(_QUOTED_NAME.sub(r"\1", message)) from None
    except RecursionError:
        raise ValueError("a value contains itself, or is nested too deeply") from None


def given_twice(name: str, where: str, first: int | None, second: int | None) -> SetupError:
    lines = f", on line {first}" if first == second else f", on lines {first} and {second}"
    return SetupError(f"{name} is given twice{where}{lines if first else ''}; keep one")


def with_numbers(value: Any) -> Any:
    """Turn the numbers inside a parsed value back into numbers."""
    if isinstance(value, dict):
        return {key: with_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(with_numbers, value))
    if not isinstance(value, Number):
        return value
    number = yaml.safe_load(str(value))
    return float(number) if isinstance(number, str) else number


class _Builder:
    def __init__(self, loader: _Loader, where: str, secrets: Collection[str]) -> None:
        self._loader, self._where, self._secrets = loader, where, secrets

    def build(self, node: yaml.Node, name: str) -> Any:
        if node.tag == f"{_TAG}map" and isinstance(node, yaml.MappingNode):
            return self._section(node.value, name)
        if node.tag == f"{_TAG}seq" and isinstance(node, yaml.SequenceNode):
            return [self.build(item, name) for item in node.value]
        return self._loader.construct_object(node, deep=True)

    def _section(self, pairs: Sequence[_Pair], name: str) -> Section:
        section = Section()
        for key, group in _by_key(pairs).items():
            section[key] = self._merge(group, f"{name}.{key}" if name else key)
            section.lines[key] = _line(group[0])
            if any(value.value == "" and _is_null(value) for _, value in group):
                section.blanks.add(key)
        return section

    def _merge(self, group: Sequence[_Pair], name: str) -> Any:
        """Return the one value of a key, however often it is given."""
        filled = [value for _, value in group if not _is_null(value)]
        if len(group) > 1 and filled and all(isinstance(v, yaml.MappingNode) for v in filled):
            return self._section([pair for value in filled for pair in value.value], name)
        first, *others = (self.build(value, name) for _, value in group)
        for pair, other in zip(group[1:], others, strict=True):
            if other != first:
                setting, dot, _ = name.partition(".")
                is_in_secret = dot and setting.replace("-", "_") in self._secrets
                shown = f"a part of {setting}" if is_in_secret else name
                raise given_twice(shown, self._where, _line(group[0]), _line(pair))
        return first


def _by_key(pairs: Sequence[_Pair]) -> dict[str, list[_Pair]]:
    """Group a mapping's pairs. Those that `<<` brings in are defaults, which its own replace."""
    own, inherited = defaultdict[str, list[_Pair]](list), dict[str, list[_Pair]]()
    for key, value in pairs:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.YAMLError(f"a key on line {_line((key, value))} is not a name")
        if key.tag != f"{_TAG}merge":
            own[key.value].append((key, value))
            continue
        for base in reversed(value.value) if isinstance(value, yaml.SequenceNode) else [value]:
            if not isinstance(base, yaml.MappingNode):
                raise yaml.YAMLError(f"<< on line {_line((key, value))} needs a mapping")
            inherited |= _by_key(base.value)
    return inherited | own


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == f"{_TAG}null")


def _line(pair: _Pair) -> int:
    return int(pair[0].start_mark.line) + 1
