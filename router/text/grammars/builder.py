"""Building and checking the one grammar that holds a request's thought, format and calls.

A hostile grammar can keep llguidance busy for minutes or overflow its stack, so this runs in a
process of its own.
"""

import json
from collections.abc import Sequence
from functools import partial

from llguidance import LLTokenizer, gbnf_to_lark, regex_to_lark

from router.text.conversation import Json, OutputFormat, Tool
from router.text.grammars.schemas import OTHER_MEMBERS, Schema, walk
from router.text.grammars.spec import GrammarSpec
from router.text.grammars.vocabulary import create_matcher, matcher_error
from router.text.json_schema import branches, is_plain_text, listed_values, properties_of
from router.text.markers import END_THINK, PYTHON_TAG, THINK
from router.text.parsers.forms import ToolForm
from router.text.parsers.reply_parser import FORMS, Thought
from router.text.parsers.xml_calls import END_PARAMETER, PARAMETER, Qwen3Xml

_FORMS = {type(form).__name__: form for form in FORMS}
_ANY = "/(?s:.*)/"
_literal = partial(json.dumps, ensure_ascii=False)  # Lark's strings are JSON's


class GrammarError(ValueError):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place[:500]}: {problem[:500]}")


def build_grammar(spec: GrammarSpec, vocabulary: LLTokenizer) -> str:
    """Return a grammar that has been compiled once, or raise `GrammarError`."""
    return _Builder(spec, vocabulary).build()


class _Builder:
    def __init__(self, spec: GrammarSpec, vocabulary: LLTokenizer) -> None:
        self._spec, self._vocabulary = spec, vocabulary
        self._rules: list[str] = []  # in Lark
        self._parts: list[Json] = []  # grammars of their own, which the rules refer to

    def build(self) -> str:
        spec, answers = self._spec, []
        if spec.tools.callable:
            answers.append(self._calls(_FORMS[spec.form]))
        if spec.format:
            answer = self._format(spec.format)
            answers += [] if spec.tools.must_call else [answer]
        elif not spec.tools.must_call:
            answers.append("TEXT?")
        self._rules.append(f"start: {self._thought()} ({' | '.join(answers)})")
        grammar = json.dumps({"grammars": [{"lark_grammar": "\n".join(self._rules)}, *self._parts]})
        if error := self._error(grammar):
            raise GrammarError(spec.place, error)
        return grammar

    def _thought(self) -> str:
        if self._spec.thought is Thought.NONE:
            return ""
        is_open = self._spec.thought is Thought.OPEN
        opening = "" if is_open else _literal(THINK)
        self._rules.append(f"thought[lazy]: {opening} {_ANY} {_literal(END_THINK)}")
        return r"(thought /\n{1,2}/?)" + ("" if is_open else "?")

    def _format(self, wanted: OutputFormat) -> str:
        match wanted.kind:
            case "json":
                schema = self._schema(wanted.value, wanted.place)
                return self._json(schema, schema.root)
            case "regex":
                source = f"start: /{regex_to_lark(wanted.value, use_ascii='d')}/"
            case "choice":
                source = f"start: CHOICE\nCHOICE: {' | '.join(map(_literal, wanted.value))}"
            case "grammar":
                try:
                    source = gbnf_to_lark.any_to_lark(wanted.value)
                except Exception as error:  # the converter raises the base class itself
                    raise GrammarError(wanted.place, f"it is not Lark or GBNF: {error}") from None
        if problem := self._error(source):
            raise GrammarError(wanted.place, problem)
        return self._part({"lark_grammar": source})

    def _calls(self, form: ToolForm) -> str:
        """Return the rule for calls. Unless they are forced, text may come first."""
        spec = self._spec
        self._rules.append(
            f"call: {' | '.join(self._call(form, tool) for tool in spec.tools.callable)}"
        )
        start = _unless_empty(form.marker)
        if not (spec.tools.must_call or spec.format):
            # The parser would take a text that begins in one of these ways for something else.
            taken = [THINK] * (spec.thought is Thought.OPTIONAL)
            taken += [] if form.marker else ["{", PYTHON_TAG]
            others = "".join(rf" & ~(/\s*/ {_literal(each)} {_ANY})" for each in taken)
            self._rules += [f"TEXT: {_ANY}{others}", f"lead[lazy]: TEXT {start}"]
            start = "lead" if form.marker else f"{_literal(PYTHON_TAG)}?"
        opening = f'" "? {_literal(form.opening)}' if form.opening else ""
        has_more = spec.tools.may_call_several and form.separator
        more = f"({_literal(form.separator)} call)*" if has_more else ""
        return f"{start} {opening} call {more} {_unless_empty(form.closing)}"

    def _call(self, form: ToolForm, tool: Tool) -> str:
        is_checked = tool.is_strict or self._spec.tools.must_call
        schema = self._schema(tool.parameters if is_checked else {}, tool.place, is_object=True)
        if isinstance(form, Qwen3Xml):
            arguments = self._tags(schema, tool.place)
        else:
            arguments = self._json(schema, schema.root)
        head = form.head.replace("NAME", tool.name)
        return f"{_literal(head)} {arguments} {_unless_empty(form.tail)}"

    def _tags(self, schema: Schema, place: str) -> str:
        """Return the rule for arguments that each have a tag. Plain strings have no quotes."""
        root, closing = schema.root, f"\n{END_PARAMETER}\n"
        end = _literal(closing)
        text = f"text[lazy]: ({_ANY} & ~({_ANY} {_literal(END_PARAMETER)} {_ANY})) {end}"
        self._rules += [] if text in self._rules else [text]
        nodes, properties = list(branches(root, root)), properties_of(root)
        required = {name for node in nodes for name in node.get("required", ())}
        has_tags = all(name and not set(name) & set("<>\n") for name in properties)
        if (
            sum("properties" in node for node in nodes) > 1
            or required - {*properties}
            or not has_tags
        ):
            raise GrammarError(place, "this model's calls need one plain list of properties")
        if not any("properties" in node for node in nodes):
            if any(node.get("additionalProperties") is False for node in nodes):
                return ""
            if any(
                node.get(rule) not in (None, True, {}) for node in nodes for rule in OTHER_MEMBERS
            ):
                raise GrammarError(place, "this model's calls need a list of properties")
            return rf'({_literal(PARAMETER)} /[^<>\n]+/ ">\n" text)*'
        tags = []
        for name, part in properties.items():
            if not is_plain_text(part, root):
                value = f"{self._json(schema, part)} {end}"
            elif texts := _listed_texts(list(branches(part, root))):
                value = f"({' | '.join(_literal(each + closing) for each in texts)})"
            else:
                value = "text"
            opening = _literal(f"{PARAMETER}{name}>\n")
            tags.append(f"({opening} {value})" + ("" if name in required else "?"))
        return " ".join(tags)

    def _schema(self, root: Json, place: str, is_object: bool = False) -> Schema:
        """Check a client's schema, and return it as llguidance takes it."""
        for path, _, depth in walk(root):
            if depth > (limit := self._spec.max_depth):
                raise GrammarError(
                    ".".join([place, *path]), f"it is deeper than the limit of {limit}"
                )
        schema = Schema(root | {"type": "object"} if is_object else root)
        if error := self._schema_error(schema.alone(schema.root)):
            path, error = schema.locate(error, self._schema_error)
            raise GrammarError(".".join([place, *path]), error)
        if schema.is_endless():
            raise GrammarError(place, "it is unsatisfiable, since every value must hold another")
        return schema

    def _json(self, schema: Schema, part: object) -> str:
        return self._part({"json_schema": schema.alone(part)})

    def _part(self, grammar: Json) -> str:
        self._parts.append(grammar | {"name": f"part{len(self._parts)}"})
        return f"@{self._parts[-1]['name']}"

    def _schema_error(self, schema: Json) -> str:
        return self._error(json.dumps({"grammars": [{"json_schema": schema}]}))

    def _error(self, grammar: str) -> str:
        """Compile a grammar, take one token and take it back, as a worker will."""
        matcher = create_matcher(self._vocabulary, grammar)
        if matcher.is_error():
            return matcher_error(matcher)
        mask = int.from_bytes(matcher.compute_bitmask(), "little")
        first = (mask & -mask).bit_length() - 1
        if first in (-1, self._vocabulary.eos_token):
            return "it allows no text"
        matcher.consume_token(first)
        matcher.rollback(1)
        return matcher_error(matcher)


def _listed_texts(nodes: Sequence[Json]) -> list[str]:
    """Return the only texts that a plain string may have, or nothing if it may have any."""
    if any(node.get("type") not in (None, "null") and not listed_values(node) for node in nodes):
        return []
    values = [value for node in nodes for value in listed_values(node)]
    values += [None for node in nodes if node.get("type") == "null"]
    return ["null" if value is None else value for value in values]


def _unless_empty(text: str) -> str:
    """Return the text as a literal, or nothing, since Lark has no empty literal."""
    return _literal(text) if text else ""
