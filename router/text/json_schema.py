"""Questions about a client's JSON schema. It may be malformed, and that is no error here."""

from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

from router.text.conversation import Json

_TYPES = {str: "string", bool: "boolean", dict: "object", list: "array", type(None): "null"}
_STRING_RULES = {"pattern", "format", "minLength", "maxLength"}


def resolve(reference: object, root: Any) -> Any:
    """Return the part of `root` that a `$ref` points to, or None."""
    if not isinstance(reference, str) or reference.partition("/")[0] != "#":
        return None
    for escaped in unquote(reference).split("/")[1:]:
        members = {str(i): item for i, item in enumerate(root)} if isinstance(root, list) else root
        key = escaped.replace("~1", "/").replace("~0", "~")
        root = members.get(key) if isinstance(members, dict) else None
    return root


def branches(schema: Any, root: Json) -> Iterator[Json]:
    """Yield a schema and all that it is made of through `$ref`, `anyOf`, `oneOf` and `allOf`."""
    pending, seen = [schema], set[int]()
    while pending:
        if isinstance(node := pending.pop(), dict) and id(node) not in seen:
            seen.add(id(node))
            yield node
            pending.append(resolve(node.get("$ref"), root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += as_list(node.get(keyword))


def properties_of(root: Json) -> Json:
    """Return each property's schema. One that several branches list may fit any of them."""
    found: dict[str, list[Any]] = {}
    for node in branches(root, root):
        if isinstance(listed := node.get("properties"), dict):
            for key, item in listed.items():
                found.setdefault(key, []).append(item)
    return {key: {"anyOf": items} if items[1:] else items[0] for key, items in found.items()}


def types_of(schema: Any, root: Json) -> set[str]:
    """Return the types that a schema names or that its listed values have."""
    types: set[str] = set()
    for node in branches(schema, root):
        types.update(name for name in as_list(node.get("type")) if isinstance(name, str))
        types.update(*map(type_of, listed_values(node)))
    return types


def type_of(value: Any) -> set[str]:
    return {_TYPES[type(value)]} if type(value) in _TYPES else {"number", "integer"}


def listed_values(node: Json) -> list[Any]:
    return [node["const"]] if "const" in node else as_list(node.get("enum"))


def is_plain_text(schema: Any, root: Json) -> bool:
    """Tell whether a schema takes only strings, perhaps with null, and has no rule for them."""
    has_rules = any(node.keys() & _STRING_RULES for node in branches(schema, root))
    return types_of(schema, root) - {"null"} == {"string"} and not has_rules


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
