"""The sets of members that a schema allows an object to have."""

from dataclasses import dataclass
from itertools import islice, product
from typing import Any

from router.text.conversation import Json
from router.text.grammars.schemas import COMBINERS, rules_of
from router.text.json_schema import as_list, resolve

_PLAIN = {"type", "properties", "required", "additionalProperties", *COMBINERS}
_MAX_SHAPES = 64


@dataclass(frozen=True)
class Shape:
    """A shape is one way to fit a schema: an object that fits all of these nodes."""

    nodes: tuple[Json, ...]

    @property
    def required(self) -> list[str]:
        return [name for node in self.nodes for name in node.get("required", ())]

    @property
    def has_list(self) -> bool:
        return any("properties" in node for node in self.nodes)

    @property
    def others(self) -> list[Any]:
        """The schemas that the nodes give for members that they do not list."""
        return [n["additionalProperties"] for n in self.nodes if "additionalProperties" in n]

    @property
    def other_rules(self) -> set[str]:
        """The keywords that a list of members cannot express."""
        return {keyword for node in self.nodes for keyword in rules_of(node)} - _PLAIN

    def members(self) -> dict[str, Any] | None:
        """Return the schema of each member that is named, or None if no object has this shape."""
        if any("object" not in as_list(node.get("type", "object")) for node in self.nodes):
            return None
        listed = [name for node in self.nodes for name in node.get("properties", ())]
        members = {}
        for name in dict.fromkeys(listed + self.required):
            parts = [
                node.get("properties", {}).get(name, node.get("additionalProperties", True))
                for node in self.nodes
            ]
            if False not in parts:
                parts = [part for part in parts if part is not True]
                members[name] = {"allOf": parts} if len(parts) > 1 else (*parts, True)[0]
        return members if members.keys() >= {*self.required} else None


def shapes_of(node: Any, root: Json) -> list[Shape]:
    """Return the shapes of a schema that has compiled, or none if they are too many."""
    try:
        return [Shape(nodes) for nodes in _expand(node, root)]
    except (OverflowError, RecursionError):
        return []


def _expand(node: Any, root: Json) -> list[tuple[Json, ...]]:
    if not isinstance(node, dict):
        return [] if node is False else [()]
    factors: list[list[tuple[Json, ...]]] = [[(node,)]]
    for part in (resolve(node.get("$ref"), root), *node.get("allOf", ())):
        factors.append(_expand(part, root))
    for keyword in ("anyOf", "oneOf"):  # `oneOf` compiles only if its branches exclude each other
        if keyword in node:
            factors.append([each for branch in node[keyword] for each in _expand(branch, root)])
    choices = list(islice(product(*factors), _MAX_SHAPES + 1))
    if len(choices) > _MAX_SHAPES:
        raise OverflowError
    return [tuple(part for parts in choice for part in parts) for choice in choices]
