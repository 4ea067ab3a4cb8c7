"""The rules for a call's arguments, as JSON or with a tag each.

llguidance would hold members to the order of the schema, so a model that began with a later one
would lose the earlier ones. Objects, and what leads to them, are therefore written out here.
"""

from collections.abc import Collection
from typing import Any

from router.text.conversation import Json
from router.text.grammars.checks import Checker
from router.text.grammars.rules import GrammarError, Rules, literal, without
from router.text.grammars.schemas import Schema, rules_of
from router.text.grammars.shapes import Shape, shapes_of
from router.text.json_schema import as_list, listed_values, resolve, type_of
from router.text.parsers.frames import field_ends
from router.text.parsers.xml_calls import TaggedForm

_BITS = 64  # of a rule's parameter, which has one for each member that has been written
_SPACE = '" "?'
_COMMA = f'{_SPACE} "," {_SPACE}'
_JSON, _EITHER = '"false"', '("true" | "false")'  # what a key tag may say of being a string


def free_tags(rules: Rules, form: TaggedForm) -> str:
    """Return the rule for the tags of a tool whose schema is not enforced."""
    return _any_tags(rules, form, _text(rules, form), _EITHER)


def _text(rules: Rules, form: TaggedForm) -> str:
    rules.add(f"text[lazy]: {without(form.end_parameter)} {literal(form.value_end)}")
    return "text"


def _any_tags(rules: Rules, form: TaggedForm, value: str, is_text: str) -> str:
    key = f"/[^{literal(field_ends(form.key_tag))[1:-1]}]+/"
    return f"({rules.frame(form.key_tag, NAME=key, IS_TEXT=is_text)} {value})*"


class Arguments:
    """Each part of the schema gets one rule, however many others refer to it."""

    def __init__(self, schema: Schema, rules: Rules, checker: Checker) -> None:
        self._schema, self._rules, self._checker = schema, rules, checker
        self._names: dict[int, tuple[str, object]] = {}  # holding a node keeps its id unique

    def as_json(self) -> str:
        return self._value(self._schema.root)

    def as_tags(self, form: TaggedForm, plain: Collection[str]) -> str:
        """Return the rule for tags. The parameters named in `plain` are strings without quotes."""
        shapes = shapes_of(self._schema.root, self._schema.root)
        options = [rule for shape in shapes if (rule := self._tags(form, shape, plain))]
        if not options:
            raise self._no_list()
        return f"({' | '.join(options)})"

    def _tags(self, form: TaggedForm, shape: Shape, plain: Collection[str]) -> str:
        if (members := shape.members()) is None:
            return ""
        if self._schema.is_strict and not _lists_all_rules(shape, members):
            raise self._no_list()
        if not members and not shape.has_list and False not in shape.others:
            return _any_tags(
                self._rules, form, f"{self._value(True)} {literal(form.value_end)}", _JSON
            )
        tags = {}
        for name, part in members.items():
            if not name or set(name) & set(field_ends(form.key_tag)):
                raise GrammarError(self._schema.place, f"a tag cannot hold the name {name!r}")
            if name not in plain:
                value = f"{self._value(part)} {literal(form.value_end)}"
            elif (texts := self._texts(part, set())) is None:
                value = _text(self._rules, form)
            elif texts:
                value = self._rules.one_of(each + form.value_end for each in sorted(texts))
            elif name in shape.required:
                return ""
            else:
                continue  # no text fits it, so it is never written
            is_text = _EITHER if name in plain else _JSON
            tag = self._rules.frame(form.key_tag, NAME=literal(name), IS_TEXT=is_text)
            tags[name] = f"{tag} {value}"
        items = list(tags.items())
        groups = (dict(items[start : start + _BITS]) for start in range(0, len(items), _BITS))
        return " ".join(self._any_order(group, shape.required, "") for group in groups) or '""'

    def _no_list(self) -> GrammarError:
        problem = "this model's calls need a list of properties, and no other rule for the object"
        return GrammarError(self._schema.place, problem)

    def _texts(self, node: Any, parents: set[int]) -> set[str] | None:
        """Return the only texts that a plain string may have, or None if it may have any."""
        if not isinstance(node, dict) or id(node) in parents:
            return set() if node is False else None
        parents = parents | {id(node)}
        needed = (resolve(node.get("$ref"), self._schema.root), *node.get("allOf", ()))
        limits = [self._texts(each, parents) for each in needed]
        if listed_values(node):
            limits.append({"null" if each is None else each for each in _typed_values(node)})
        elif as_list(node.get("type")) == ["null"]:
            limits.append({"null"})
        for keyword in node.keys() & {"anyOf", "oneOf"}:
            options = [self._texts(each, parents) for each in node[keyword]]
            if None not in options:
                limits.append({text for option in options for text in option or ()})
        known = [limit for limit in limits if limit is not None]
        return set.intersection(*known) if known else None

    def _value(self, node: Any) -> str:
        if id(node) not in self._names:
            self._names[id(node)] = (name := self._rules.new_name()), node
            body = self._written_out(node) if isinstance(node, dict) else ""
            self._rules.add(f"{name}: {body or self._left_to_llguidance(node)}")
        return self._names[id(node)][0]

    def _left_to_llguidance(self, node: Any) -> str:
        return self._rules.part({"json_schema": self._checker.exact(self._schema, node)})

    def _written_out(self, node: Json) -> str:
        """Return the body of a rule for a value, or "" if its schema is not of a plain kind."""
        keywords, types = rules_of(node).keys(), as_list(node.get("type"))
        if keywords == {"$ref"}:
            return self._value(resolve(node["$ref"], self._schema.root))
        if keywords in ({"anyOf"}, {"oneOf"}) or len(node.get("allOf", ())) == len(keywords) == 1:
            options = node[next(iter(keywords))]
            return " | ".join(map(self._value, options)) if self._can_be(options) else ""
        if keywords - {"type"} in ({"enum"}, {"const"}):
            values = _typed_values(node)
            is_flat = not any(isinstance(value, dict | list) for value in values)
            return self._rules.one_of(map(literal, values)) if values and is_flat else ""
        if types == ["array"] and keywords - {"minItems", "maxItems"} == {"type", "items"}:
            return self._array(node)
        return self._object(node) if types == ["object"] else ""

    def _array(self, node: Json) -> str:
        least, most = int(node.get("minItems", 0)), node.get("maxItems")
        if (most is not None and most < max(least, 2)) or not self._can_be([node["items"]]):
            return ""
        item = self._value(node["items"])
        repeats = f"{{{max(least - 1, 0)},{'' if most is None else int(most) - 1}}}"
        return f'"[" {_SPACE} ({item} ({_COMMA} {item}){repeats} {_SPACE}){"?" * (not least)} "]"'

    def _object(self, node: Json) -> str:
        options = []
        for shape in shapes_of(node, self._schema.root):
            if (members := shape.members()) is None:
                continue
            is_closed = False in shape.others or (shape.has_list and not shape.others)
            is_plain = is_closed and not shape.other_rules and len(members) <= _BITS
            if not (is_plain and members and self._can_be(members.values())):
                return ""
            pairs = {
                name: f'{literal(literal(name))} {_SPACE} ":" {_SPACE} {self._value(part)}'
                for name, part in members.items()
            }
            options.append(f'"{{" {_SPACE} {self._any_order(pairs, shape.required, _COMMA)}')
        return f'({" | ".join(options)}) {_SPACE} "}}"' if options else ""

    def _can_be(self, parts: Collection[Any]) -> bool:
        """Tell whether each part has a value, as far as it can be told without its references."""
        return not any(
            part is False
            or isinstance(part, list)
            or (self._schema.stands_alone(part) and self._checker.error(self._schema.alone(part)))
            for part in parts
        )

    def _any_order(self, members: dict[str, str], required: Collection[str], comma: str) -> str:
        """Return a rule for the members in any order, with each at most once."""
        rest, following = self._rules.new_name(), self._rules.new_name()
        is_done = "true"
        for bit, name in enumerate(members):
            if name in required:
                is_done = f"and({is_done},bit_set({bit}))"
        choices = " | ".join(
            f"{self._rules.name(member)} {rest}::set_bit({bit}) %if bit_clear({bit})"
            for bit, member in enumerate(members.values())
        )
        has_more = f"not(is_ones([0:{len(members)}]))"
        self._rules.add(
            f"{following}::_: {choices}",
            f'{rest}::_: "" %if {is_done} | {comma} {following}::_ %if {has_more}',
        )
        return f"({following}::0x0)" + ("" if members.keys() & {*required} else "?")


def _typed_values(node: Json) -> list[Any]:
    """Return the listed values that have one of the node's types."""
    types = {*as_list(node.get("type"))}

    def fits(value: Any) -> bool:
        is_fraction = isinstance(value, float) and not value.is_integer()
        return bool(types & ({"number"} if is_fraction else type_of(value)))

    return [value for value in listed_values(node) if not types or fits(value)]


def _lists_all_rules(shape: Shape, members: Json) -> bool:
    """Tell whether every set of tags for these members fits the shape."""
    if not (members or shape.has_list):
        return not shape.other_rules and all(each in (True, False, {}) for each in shape.others)
    return not shape.other_rules - {"minProperties", "maxProperties"} and all(
        node.get("minProperties", 0) <= len({*shape.required})
        and node.get("maxProperties", len(members)) >= len(members)
        for node in shape.nodes
    )
