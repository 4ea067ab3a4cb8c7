"""Preparing a client's JSON schema for llguidance, and finding the place of a fault in it."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

from router.text.conversation import Json
from router.text.json_schema import as_list, listed_values, resolve

Path = tuple[str, ...]

_ONE = (
    *("items", "additionalItems", "additionalProperties", "propertyNames", "not", "contains"),
    "components",  # in which OpenAPI has its `schemas`
)
_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions", "schemas")
_MAPS = ("properties", "patternProperties", *_DEFINITIONS)
_COMBINERS = {"$ref", "anyOf", "oneOf", "allOf"}
OTHER_MEMBERS = {"additionalProperties", "patternProperties", "minProperties"}
_FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
_WIDEST_BOUNDS = dict.fromkeys(["maximum", "exclusiveMaximum"], 2**53 - 1)
_WIDEST_BOUNDS |= dict.fromkeys(["minimum", "exclusiveMinimum"], 1 - 2**53)
_ROOT = "#/$defs/root"
_MAX_PROBES = 64  # of one schema's parts, in the search for a fault

# Two patterns that libraries write have look-ahead, which llguidance lacks.
_ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)"
_ZOD_EMAIL_WITHOUT_LOOK_AHEAD = r"^([A-Za-z0-9_'+\-]+\.)*[A-Za-z0-9_'+\-]*"
_PYDANTIC_DECIMAL = r"^(?!^[-+.]*$)"


def children(schema: Any) -> Iterator[tuple[Path, Json]]:
    for keyword, value in schema.items() if isinstance(schema, dict) else ():
        parts: Any = ()
        if keyword in _LISTS and isinstance(value, list):
            parts = (((keyword, str(index)), item) for index, item in enumerate(value))
        elif keyword in _MAPS and isinstance(value, dict):
            parts = (((keyword, key), item) for key, item in value.items())
        elif keyword in _ONE:
            parts = [((keyword,), value)]
        yield from ((path, item) for path, item in parts if isinstance(item, dict))


def walk(schema: Json, path: Path = (), depth: int = 1) -> Iterator[tuple[Path, Json, int]]:
    yield path, schema, depth
    for step, child in children(schema):
        yield from walk(child, path + step, depth + 1)


class Schema:
    """A schema that has been rewritten in place, so that what fits it fits the client's too."""

    def __init__(self, root: Json) -> None:
        self.root = root
        for _, node, _ in walk(root):
            _list_allowed_names(node, root)
            _simplify(node)
        nodes = [node for _, node, _ in walk(root)]
        for node in () if any(map(_combines_objects, nodes)) else nodes:
            _close(node)

    def alone(self, part: Any) -> Json:
        """Return a part of this schema as a whole one, whose references still work."""
        moved = _with_moved_references(part)
        definitions = {"root": _with_moved_references(self.root)} if moved != part else {}
        options = {"whitespace_pattern": " "}
        return {"x-guidance": options, "$defs": definitions, "allOf": [moved]}

    def locate(self, error: str, compile_error: Callable[[Json], str]) -> tuple[Path, str]:
        """Return the innermost part that has the same kind of error by itself, and its error."""
        path, node = Path(), self.root
        while True:
            # Definitions come first, since a part that refers to a faulty one fails too.
            parts = sorted(children(node), key=lambda part: part[0][0] not in _DEFINITIONS)
            for step, child in parts[:_MAX_PROBES]:
                if (own := compile_error(self.alone(child))).split()[:1] == error.split()[:1]:
                    path, node, error = path + step, child, own
                    break
            else:
                return path, error.replace(_ROOT[1:], "")

    def is_endless(self) -> bool:
        """Tell whether every value would have to contain another, which llguidance cannot see."""
        finite, known = set[int](), -1
        while len(finite) > known:  # a pass may find more, once the last has found some
            known = len(finite)
            self._is_finite(self.root, finite, set())
        return id(self.root) not in finite

    def _is_finite(self, node: Any, finite: set[int], visited: set[int]) -> bool:
        if not isinstance(node, dict) or id(node) in finite:
            return True
        if id(node) in visited:
            return False
        visited.add(id(node))
        needed = [resolve(node.get("$ref"), self.root), *node.get("allOf", ())]
        if as_list(node.get("type")) == ["object"]:
            needed += map(node.get("properties", {}).get, node.get("required", ()))
        if as_list(node.get("type")) == ["array"] and node.get("minItems"):
            needed += node.get("prefixItems", [node.get("items")])[: int(node["minItems"])]
        choices = node.get("anyOf") or node.get("oneOf") or [True]
        if all(self._is_finite(each, finite, visited) for each in needed) and any(
            self._is_finite(each, finite, visited) for each in choices
        ):
            finite.add(id(node))
        return id(node) in finite


def _simplify(node: Json) -> None:
    """Say what Pydantic and Zod write in words that llguidance knows."""
    for keyword in ("$id", "$schema", "x-guidance"):
        node.pop(keyword, None)
    for keyword, limit in _WIDEST_BOUNDS.items():  # llguidance cannot count beyond them
        if isinstance(bound := node.get(keyword), int | float) and bound * limit > limit**2:
            node[keyword] = limit
    if isinstance(node.get("anyOf"), list):  # Zod 3 writes this for a value that may be absent
        node["anyOf"] = [branch for branch in node["anyOf"] if branch != {"not": {}}]
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if "discriminator" in node and "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")  # its branches exclude each other
    if (name := node.get("format")) in [f"uuid{version}" for version in range(1, 9)]:
        node["format"] = "uuid"
        node.setdefault("pattern", f"^.{{14}}{name[-1]}.{{4}}[89ab]")
    elif name not in _FORMATS:
        node.pop("format", None)  # to JSON Schema, an unknown format is only a note
    if str(node.get("pattern")).startswith(_ZOD_EMAIL):
        node["pattern"] = _ZOD_EMAIL_WITHOUT_LOOK_AHEAD + node["pattern"].removeprefix(_ZOD_EMAIL)
    for branch in as_list(node.get("anyOf"))[1:]:  # a decimal is a number, or else such a string
        if isinstance(branch, dict) and str(branch.get("pattern")).startswith(_PYDANTIC_DECIMAL):
            node["anyOf"].remove(branch)


def _list_allowed_names(node: Json, root: Json) -> None:
    """Turn a rule for the names of a mapping's keys into properties, where that can be done."""
    rule = node.get("propertyNames")
    if not isinstance(rule, dict) or node.keys() & {"properties", "patternProperties"}:
        return
    rule = resolve(rule.get("$ref"), root) if rule.keys() == {"$ref"} else rule
    rules = rule.keys() - {"type", "title", "description"} if isinstance(rule, dict) else {"?"}
    values = node.get("additionalProperties", True)
    if rules in ({"enum"}, {"const"}):
        names = [name for name in listed_values(rule) if isinstance(name, str)]
        node |= {
            "properties": {name: deepcopy(values) for name in names},
            "additionalProperties": False,
        }
    elif rules == {"pattern"} and isinstance(rule["pattern"], str):
        node |= {"patternProperties": {rule["pattern"]: values}, "additionalProperties": False}
    elif rules:
        return
    del node["propertyNames"]


def _combines_objects(node: Json) -> bool:
    """Closing an object is wrong if another schema adds to it, or if `oneOf` must tell it apart."""
    parts = len(node.keys() & _COMBINERS) + bool(node.keys() & {"properties", "required"})
    return parts > 1 or "oneOf" in node or len(as_list(node.get("allOf"))) > 1


def _close(node: Json) -> None:
    """Allow only the listed properties, unless the schema speaks of others. Models invent some."""
    properties = node.get("properties")
    if isinstance(properties, dict) and not node.keys() & OTHER_MEMBERS:
        required = as_list(node.get("required"))
        if all(isinstance(name, str) and name in properties for name in required):
            node["additionalProperties"] = False


def _with_moved_references(schema: Any) -> Any:
    copy = deepcopy(schema)
    for _, node, _ in walk(copy) if isinstance(copy, dict) else ():
        if isinstance(reference := node.get("$ref"), str) and reference.partition("/")[0] == "#":
            node["$ref"] = _ROOT + reference[1:]
    return copy
