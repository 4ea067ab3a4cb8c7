"""Finding what cannot be enforced in a schema, and then refusing it or leaving it out."""

import json
from functools import cache

from llguidance import LLTokenizer

from router.text.conversation import Json
from router.text.grammars.numbers import inexact_keywords
from router.text.grammars.rules import GrammarError, trial_error
from router.text.grammars.schemas import NOTES, Schema, walk
from router.text.json_schema import as_list, resolve

_STRUCTURE = {"type", "properties", "required", "additionalProperties", "items", "prefixItems"}
_STRUCTURE |= {"anyOf", "allOf", "$ref", "$defs", "definitions", "const", "enum"}
_STRING_RULES = ("pattern", "format", "minLength", "maxLength")
_PATTERN_STEPS = 32  # tokens of a trial string, within which a hard pattern shows itself


class Checker:
    def __init__(self, vocabulary: LLTokenizer, max_depth: int) -> None:
        self._max_depth = max_depth
        self._trial = cache(lambda grammar, steps: trial_error(vocabulary, grammar, steps))

    def schema(self, root: Json, place: str, is_strict: bool = True) -> Schema:
        """Return a client's schema as llguidance takes it. Only a strict one must hold in full."""
        for path, _, depth in walk(root):
            if depth > self._max_depth:
                problem = f"it is deeper than the limit of {self._max_depth}"
                raise GrammarError(".".join([place, *path]), problem)
        schema = Schema(root, place, is_strict)
        for node in schema.reach(root):
            for keyword, problem in self._weaknesses(node):
                schema.give_up(node, keyword, problem)
        if not is_strict and self.error(schema.alone(root)):
            for node in schema.reach(root):
                self._loosen(node, root)
        if error := self.error(schema.alone(root)):
            if "range" in error:  # a bound may be too large, which has a plainer message
                self.exact(schema, root)
            path, error = schema.locate(error, self.error)
            raise GrammarError(".".join([place, *path]), error)
        if schema.is_endless():
            raise GrammarError(place, "it is unsatisfiable, since every value must hold another")
        return schema

    def exact(self, schema: Schema, part: object) -> Json:
        """Return a part of a schema as a whole one, for llguidance to write its numbers."""
        for node in schema.reach(part):
            for keyword in inexact_keywords(node):
                problem = (
                    f"its `{keyword}` has a number that would be rounded: beyond 2^53, or too long"
                )
                schema.give_up(node, keyword, problem)
        return schema.alone(part)

    def error(self, schema: Json, steps: int = 1) -> str:
        return self._trial(json.dumps({"grammars": [{"json_schema": schema}]}), steps)

    def _weaknesses(self, node: Json) -> list[tuple[str, str]]:
        """Return the keywords that llguidance compiles but cannot keep to, each with the reason."""
        found = []
        least = node.get("minProperties")
        if isinstance(least, int | float) and least > len(as_list(node.get("required"))) + 1:
            found.append(("minProperties", "`minProperties` could be met by repeating a key"))
        rules = {keyword: node[keyword] for keyword in _STRING_RULES if keyword in node}
        string = {"type": "string", **rules}
        is_tried = "pattern" in rules and len(rules) > 1 and not self.error(string, steps=0)
        if is_tried and (error := self.error(string, _PATTERN_STEPS)):
            found.append(("pattern", f"its `pattern` is too hard to follow: {error}"))
        return found

    def _loosen(self, node: Json, root: Json) -> None:
        """Remove each keyword that does not compile beside those that have been kept."""
        if "oneOf" in node:
            node.setdefault("anyOf", node.pop("oneOf"))
        if "$ref" in node and resolve(node["$ref"], root) is None:
            del node["$ref"]
        kept = {keyword: node[keyword] for keyword in node.keys() & {"type", "required"}}
        if isinstance(node.get("properties"), dict):
            kept["properties"] = dict.fromkeys(node["properties"], True)
        for keyword in sorted(node.keys() - _STRUCTURE - NOTES):
            value = node[keyword]
            if keyword == "patternProperties" and isinstance(value, dict):
                value = dict.fromkeys(value, True)
            if not self.error(kept | {keyword: value}):
                kept[keyword] = value
            elif node.pop(keyword) and keyword == "patternProperties":
                node["additionalProperties"] = True
