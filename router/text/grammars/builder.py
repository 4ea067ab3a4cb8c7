"""Building and checking the one grammar that holds a request's thought, format and calls.

A hostile grammar can keep llguidance busy for minutes or overflow its stack, so this runs in a
process of its own.
"""

from copy import deepcopy

from llguidance import LLTokenizer, gbnf_to_lark, regex_to_lark

from router.text.conversation import OutputFormat, Tool
from router.text.grammars.arguments import Arguments, free_tags
from router.text.grammars.budget import ThoughtBudget, pack
from router.text.grammars.checks import Checker
from router.text.grammars.rules import (
    ANY,
    GrammarError,
    Rules,
    literal,
    trial_error,
    unless_empty,
    without,
)
from router.text.grammars.spec import GrammarSpec
from router.text.json_schema import is_plain_text, properties_of
from router.text.markers import (
    CHANNEL,
    COMMENTARY,
    CONSTRAIN,
    END,
    HARMONY,
    MESSAGE,
    NEXT_MESSAGE,
    PYTHON_TAG,
    START,
)
from router.text.parsers.forms import ToolForm
from router.text.parsers.reply_parser import FORMS, Thought
from router.text.parsers.xml_calls import TaggedForm

_FORMS = {type(form).__name__: form for form in FORMS}


def build_grammar(spec: GrammarSpec, vocabulary: LLTokenizer) -> str:
    """Return a grammar that has been compiled once, or raise `GrammarError`."""
    budget = None
    if spec.holds_thought:
        budget = ThoughtBudget(spec.markers, spec.thought_budget or 0, spec.thought is Thought.OPEN)
    is_free = budget and not spec.holds_answer
    return pack("" if is_free else _GrammarWriter(spec, vocabulary).build(), budget)


class _GrammarWriter:
    def __init__(self, spec: GrammarSpec, vocabulary: LLTokenizer) -> None:
        self._spec, self._vocabulary = spec, vocabulary
        self._rules, self._checker = Rules(), Checker(vocabulary, spec.max_depth)

    def build(self) -> str:
        spec, form = self._spec, _FORMS[self._spec.form]
        start = self._messages(form) if spec.markers == HARMONY else self._reply(form)
        self._rules.add(f"start: {start}")
        grammar = self._rules.dump()
        if error := trial_error(self._vocabulary, grammar):
            raise GrammarError(spec.place, error)
        return grammar

    def _reply(self, form: ToolForm) -> str:
        answers = [self._calls(form)] if self._spec.tools.callable else []
        return f"{self._thought()} ({' | '.join(answers + self._texts())})"

    def _messages(self, form: ToolForm) -> str:
        """Return the rule for a reply in Harmony: a thought, and then a call or a final message."""
        spec, rules = self._spec, self._rules
        rules.add(f"TEXT: {without(START, CHANNEL, END)}", f"body[lazy]: TEXT {literal(END)}")
        rest, kinds = f"body {literal(NEXT_MESSAGE)}", ("", " json", f" {CONSTRAIN}json")
        header_end = rules.one_of(kind + MESSAGE for kind in kinds)
        answers = [f"{literal(f'{CHANNEL}final')} {header_end} {text}" for text in self._texts()]
        if spec.tools.callable:
            calls = []
            for tool in spec.tools.callable:
                recipient = f" to=functions.{tool.name}"
                header = rules.one_of([COMMENTARY + recipient, recipient + COMMENTARY])
                head = rules.terminal(f"{header} {header_end}")
                calls.append(f"{head} {self._arguments(form, tool)}")
            has_lead = not (spec.tools.must_call or spec.format)
            lead = f"({literal(COMMENTARY + MESSAGE)} {rest})?" * has_lead
            answers.append(f"{lead} ({' | '.join(calls)})")
        return f"({literal(HARMONY.opening)} {rest})? ({' | '.join(answers)})"

    def _texts(self) -> list[str]:
        """Return the rule for an answer without calls, unless a call is forced."""
        text = self._format(self._spec.format) if self._spec.format else "TEXT?"
        return [] if self._spec.tools.must_call else [text]

    def _thought(self) -> str:
        if self._spec.thought is Thought.NONE:
            return ""
        is_open, markers = self._spec.thought is Thought.OPEN, self._spec.markers
        opening = "" if is_open else rf"/\n/? {literal(markers.opening)}"  # GLM breaks the line
        self._rules.add(f"thought[lazy]: {opening} {ANY} {literal(markers.closing)}")
        return r"(thought /\n{1,2}/?)" + ("" if is_open else "?")

    def _format(self, wanted: OutputFormat) -> str:
        match wanted.kind:
            case "json":
                schema = self._checker.schema(wanted.value, wanted.place)
                return self._rules.part({"json_schema": self._checker.exact(schema, schema.root)})
            case "regex":
                source = f"start: /{regex_to_lark(wanted.value, use_ascii='d')}/"
            case "choice":
                source = f"start: CHOICE\nCHOICE: {' | '.join(map(literal, wanted.value))}"
            case "grammar":
                try:
                    source = gbnf_to_lark.any_to_lark(wanted.value)
                except Exception as error:  # the converter raises the base class itself
                    raise GrammarError(wanted.place, f"it is not Lark or GBNF: {error}") from None
        if problem := trial_error(self._vocabulary, source):
            raise GrammarError(wanted.place, problem)
        return self._rules.part({"lark_grammar": source})

    def _calls(self, form: ToolForm) -> str:
        """Return the rule for calls. Unless they are forced, text may come first."""
        spec = self._spec
        self._rules.add(
            f"call: {' | '.join(self._call(form, tool) for tool in spec.tools.callable)}"
        )
        start = unless_empty(form.marker)
        if not (spec.tools.must_call or spec.format):
            # The parser would take a text that begins in one of these ways for something else.
            taken = [spec.markers.opening] * (spec.thought is Thought.OPTIONAL)
            taken += [] if form.marker else ["{", PYTHON_TAG]
            others = "".join(rf" & ~(/\s*/ {literal(each)} {ANY})" for each in taken)
            self._rules.add(f"TEXT: {ANY}{others}", f"lead[lazy]: TEXT {start}")
            start = "lead" if form.marker else f"{literal(PYTHON_TAG)}?"
        opening = f'" "? {literal(form.opening)}' if form.opening else ""
        has_more = spec.tools.may_call_several and form.separator is not None
        more = f"({unless_empty(form.separator or '')} call)*" if has_more else ""
        # Without a choice here, the start that two markers share would be forced, as plain text.
        closing = f'" "? {literal(form.closing)}' if form.closing else ""
        return f"{start} {opening} call {more} {closing}"

    def _call(self, form: ToolForm, tool: Tool) -> str:
        head = self._rules.frame(form.head, NAME=literal(tool.name), INDEX="/[0-9]{1,6}/")
        return f"{head} {self._arguments(form, tool)} {unless_empty(form.tail)}"

    def _arguments(self, form: ToolForm, tool: Tool) -> str:
        is_checked = tool.is_strict or self._spec.tools.must_call
        root = deepcopy(tool.parameters if is_checked else {}) | {"type": "object"}
        schema = self._checker.schema(root, tool.place, tool.is_strict)
        arguments = Arguments(schema, self._rules, self._checker)
        if not isinstance(form, TaggedForm):
            return arguments.as_json()
        if not is_checked:
            return free_tags(self._rules, form)
        given = tool.parameters  # the parser tells plain strings by this, not by its rewriting
        plain = {name for name, part in properties_of(given).items() if is_plain_text(part, given)}
        return arguments.as_tags(form, plain)
