"""Preparing a client's JSON schema for llguidance, and finding the place of a fault in it."""

from collections.abc import Callable, Iterator
from copy import copy as copy_shallow
from copy import deepcopy
from typing import Any
from urllib.parse import quote

from router.text.conversation import Json
from router.text.grammars.numbers import short_decimals, tighten_bounds
from router.text.grammars.patterns import translate
from router.text.grammars.rules import GrammarError
from router.text.json_schema import as_list, branches, listed_values, resolve

Path = tuple[str, ...]

_ONE = (
    *("items", "additionalItems", "additionalProperties", "propertyNames", "not", "contains"),
    "components",  # in which OpenAPI has its `schemas`
)
_LISTS = ("items", "prefixItems", "anyOf", "oneOf", "allOf")
_DEFINITIONS = ("$defs", "definitions", "schemas")
_MAPS = ("properties", "patternProperties", *_DEFINITIONS)
COMBINERS = {"$ref", "anyOf", "oneOf", "allOf"}
_OTHER_MEMBERS = {"additionalProperties", "patternProperties", "minProperties"}
_FORMATS = (
    *("date-time", "time", "date", "duration", "email"),
    *("hostname", "ipv4", "ipv6", "uuid", "uri"),
)
NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
NOTES |= {"$comment", "discriminator", "components", *_DEFINITIONS}
_MAX_PROBES = 64  # of one schema's parts, in the search for a fault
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


def rules_of(node: Json) -> Json:
    """Return a node without its notes and definitions, which no value has to fit."""
    return {k: v for k, v in node.items() if k not in NOTES and not k.startswith("x-")}


class Schema:
    """This is the client's schema, rewritten so that all text that fits it fits the original."""

    def __init__(self, root: Json, place: str, is_strict: bool) -> None:
        self.root, self.place, self.is_strict = root, place, is_strict
        _point_from_root(root)
        for node in self.reach(root):
            _list_allowed_names(node, root)
            _separate_by_tag(node, root)
            _simplify(node)
        nodes = list(self.reach(root))
        for node in () if any(map(_combines_objects, nodes)) else nodes:
            _close(node)
        for node in nodes:
            _separate_branches(node)
            _translate_patterns(node)
            tighten_bounds(node)

    def give_up(self, node: Json, keyword: str, problem: str) -> None:
        """Remove a keyword that cannot be enforced, or refuse the schema if it is strict."""
        if self.is_strict:
            path = next((path for path, each, _ in walk(self.root) if each is node), ())
            raise GrammarError(".".join([self.place, *path]), problem)
        del node[keyword]

    def reach(self, part: Any) -> Iterator[Json]:
        """Yield the nodes that a part is made of, with those that it refers to."""
        pending, seen = [part], set[int]()
        while pending:
            if isinstance(node := pending.pop(), dict) and id(node) not in seen:
                seen.add(id(node))
                yield node
                pending += (child for _, child in children(rules_of(node)))
                pending.append(resolve(node.get("$ref"), self.root))

    def stands_alone(self, part: Any) -> bool:
        return not any("$ref" in node for node in self.reach(part))

    def alone(self, part: Any) -> Json:
        """Return a part of this schema as a whole one, with only the definitions that it needs."""
        targets: list[Any] = []
        numbers: dict[int, int] = {}

        def copy(schema: Any) -> Any:
            if not isinstance(schema, dict):
                return schema
            node = {key: copy_shallow(value) for key, value in rules_of(schema).items()}
            for (keyword, *key), child in list(children(node)):
                if not key:
                    node[keyword] = copy(child)
                else:
                    node[keyword][key[0] if keyword in _MAPS else int(key[0])] = copy(child)
            if (target := resolve(node.get("$ref"), self.root)) is not None:
                if numbers.setdefault(id(target), len(targets)) == len(targets):
                    targets.append(target)
                node["$ref"] = f"#/$defs/part{numbers[id(target)]}"
            return _with_short_decimals(node)

        moved, definitions = copy(part), {}
        for number, target in enumerate(targets):  # copying one may add others
            definitions[f"part{number}"] = copy(target)
        options = {"whitespace_pattern": " "}
        if any(map(_has_listed_and_other_names, self.reach(part))):
            options["json_allowed_escapes"] = 'nrbtf\\"'  # or `\u0061` would pass as other than `a`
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
                return path, error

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


def _point_from_root(root: Json) -> None:
    """Turn each reference to an `$anchor`, or within a part that has an `$id`, into a pointer."""
    anchors: dict[str, str] = {}
    owners: dict[int, tuple[Path, Json]] = {}  # for each node, the nearest part with an `$id`
    for path, node, _ in walk(root):
        if "$anchor" in node:
            anchors[f"#{node.pop('$anchor')}"] = _pointer(path)
        if path and not str(node.get("$id", "#")).startswith("#"):
            owners |= {id(inner): (path, node) for _, inner, _ in walk(node)}
    for _, node, _ in walk(root) if anchors or owners else ():
        reference, (path, owner) = str(node.get("$ref")), owners.get(id(node), ((), None))
        if reference in anchors:
            node["$ref"] = anchors[reference]
        elif resolve(reference, owner) is not None:
            node["$ref"] = _pointer(path) + reference[1:]


def _pointer(path: Path) -> str:
    return "/".join(["#", *(quote(step.replace("~", "~0").replace("/", "~1")) for step in path)])


def _separate_by_tag(node: Json, root: Json) -> None:
    """Turn `oneOf` into `anyOf` if its `discriminator` has other values in each branch.

    Each branch must then write that property, which Pydantic leaves optional if it has a default.
    """
    tag = node.get("discriminator")
    tag = tag.get("propertyName") if isinstance(tag, dict) else tag
    if not (isinstance(tag, str) and isinstance(node.get("oneOf"), list)) or "anyOf" in node:
        return
    holders: list[Json] = []
    values: list[str] = []
    for branch in node["oneOf"]:
        own = set[str]()
        for part in branches(branch, root):
            if isinstance(listed := part.get("properties"), dict) and tag in listed:
                holders.append(part)
                own.update(repr(v) for n in branches(listed[tag], root) for v in listed_values(n))
        if not own:
            return
        values += own
    if len(set(values)) == len(values):
        node["anyOf"] = node.pop("oneOf")
        for part in holders:
            if tag not in (required := as_list(part.get("required"))):
                part["required"] = [*required, tag]


def _has_listed_and_other_names(node: Json) -> bool:
    is_listed = node.get("properties") or node.get("patternProperties")
    return bool(is_listed) and node.get("additionalProperties") is not False


def _simplify(node: Json) -> None:
    """Rewrite what Pydantic and Zod write into keywords that llguidance knows."""
    for keyword in ("$id", "$schema", "x-guidance"):
        node.pop(keyword, None)
    if isinstance(node.get("anyOf"), list):  # Zod 3 writes this for a value that may be absent
        node["anyOf"] = [branch for branch in node["anyOf"] if branch != {"not": {}}]
    if node.get("uniqueItems") is False:
        del node["uniqueItems"]
    if (name := node.get("format")) in [f"uuid{version}" for version in range(1, 9)]:
        node["format"] = "uuid"
        node.setdefault("pattern", f"^.{{14}}{name[-1]}.{{4}}[89ab]")
    elif name not in _FORMATS:
        node.pop("format", None)  # to JSON Schema, an unknown format is only a note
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


def _translate_patterns(node: Json) -> None:
    if isinstance(node.get("pattern"), str):
        node["pattern"], *others = translate(node["pattern"])
        if others:
            node["allOf"] = as_list(node.get("allOf")) + [{"pattern": each} for each in others]
    if isinstance(rules := node.get("patternProperties"), dict):
        node["patternProperties"] = {
            patterns[0] if len(patterns := translate(key)) == 1 else key: value
            for key, value in rules.items()
        }


def _branches_only_require(node: Json) -> bool:
    """Tell whether a node's only combiner is a choice between lists of required names."""
    combiners = node.keys() & COMBINERS
    return combiners in ({"anyOf"}, {"oneOf"}) and all(
        isinstance(branch, dict)
        and rules_of(branch).keys() - {"type"} == {"required"}
        and branch.get("type", "object") == "object"
        and all(isinstance(name, str) for name in as_list(branch["required"]))
        for branch in as_list(node[combiners.pop()])
    )


def _separate_branches(node: Json) -> None:
    """Turn `oneOf` over `required` into `anyOf`, in which a branch forbids the others' names."""
    if not (isinstance(node.get("oneOf"), list) and _branches_only_require(node)):
        return
    shared = {name for name in as_list(node.get("required")) if isinstance(name, str)}
    options = node.pop("oneOf")
    lists = [{*as_list(branch["required"])} | shared for branch in options]
    every = set[str]().union(*lists)
    node["anyOf"] = [
        branch | {"type": "object", "properties": dict.fromkeys(sorted(every - names), False)}
        for branch, names in zip(options, lists, strict=True)
        if sum(other <= names for other in lists) == 1
    ]


def _combines_objects(node: Json) -> bool:
    """Tell whether a node merges or compares objects, so that none may be closed by `_close`."""
    if _branches_only_require(node):
        return False
    parts = len(node.keys() & COMBINERS) + bool(node.keys() & {"properties", "required"})
    return parts > 1 or "oneOf" in node or len(as_list(node.get("allOf"))) > 1


def _close(node: Json) -> None:
    """Allow only the listed properties, unless the schema speaks of others. Models invent some."""
    properties = node.get("properties")
    if isinstance(properties, dict) and not node.keys() & _OTHER_MEMBERS:
        options = as_list(node.get("anyOf")) + as_list(node.get("oneOf"))
        required = [name for each in (node, *options) for name in as_list(each.get("required"))]
        if all(isinstance(name, str) and name in properties for name in required):
            node["additionalProperties"] = False


def _with_short_decimals(node: Json) -> Json:
    if not (decimals := short_decimals(node)):
        return node
    bounds = {keyword: node.pop(keyword) for keyword in ("minimum", "maximum") if keyword in node}
    return {"allOf": [node, {"anyOf": [bounds, {"enum": decimals}]}]}
