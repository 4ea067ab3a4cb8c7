"""Whatever tokens a grammar allows, the parsed reply fits what was asked for."""

import datetime
import decimal
import enum
import json
import random
import re
import uuid
from copy import deepcopy
from typing import Annotated, Literal

import jsonschema
import msgspec
import numpy as np
import pydantic
import pytest
from pydantic import Field

from pd.worker.matcher import Matcher
from router.text.conversation import OutputFormat, Tool, ToolOffer
from router.text.events import fold
from router.text.grammars.builder import build_grammar
from router.text.grammars.rules import GrammarError
from router.text.grammars.spec import GrammarSpec
from router.text.grammars.vocabulary import load_vocabulary
from router.text.parsers.reply_parser import FORMS, ReplyParser, Thought
from router.text.tokenizer import Tokenizer
from stage.api import Request, SamplingParams
from tests.support.serving import agents

# The other forms differ only in their frames, which the tests of the families cover.
EACH_FORM = pytest.mark.parametrize("form", range(5), ids=lambda n: type(FORMS[n]).__name__)
Short = Annotated[str, Field(max_length=3)]


DECIMAL = {
    "anyOf": [{"type": "integer"}, {"type": "string", "pattern": r"^(?!^[-+.]*$)\d*\.?\d*$"}]
}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = Field(ge=1, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    weight: float = Field(gt=0, lt=100)


class Tree(pydantic.BaseModel):
    name: Short
    note: str | None = None
    colour: Colour
    pet: Cat | Dog = Field(discriminator="kind")
    children: list["Tree"] = Field([], max_length=1)


class Formats(pydantic.BaseModel):
    key: pydantic.UUID4
    other: uuid.UUID
    at: datetime.time
    price: Annotated[decimal.Decimal, pydantic.WithJsonSchema(DECIMAL)]
    secret: pydantic.SecretStr = Field(max_length=2)
    pair: tuple[bool, Short]
    scores: dict[str, bool] = Field(max_length=1)
    by_colour: dict[Colour, bool]
    huge: int = Field(ge=-(2**63), le=2**63 - 1)
    code: str = Field(pattern=r"^[A-Z]{2}-\d$")


ZOD = {
    "$schema": "http://json-schema.org/draft-07/schema#",
    "type": "object",
    "properties": {
        "email": {
            "type": "string",
            "format": "email",
            "maxLength": 12,
            "pattern": r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@"
            r"([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$",
        },
        "age": {"type": "integer", "exclusiveMinimum": 0, "maximum": 9007199254740991},
        "also": {"$ref": "#/properties/age"},
        "table": {"type": "object", "propertyNames": {"type": "string"}, "maxProperties": 0},
        "next": {"anyOf": [{"not": {}}, {"$ref": "#"}, {"type": "null"}]},
    },
    "required": ["email", "age", "also", "table", "next"],
    "additionalProperties": False,
}
MERGED = {
    "allOf": [{"type": "object", "properties": {k: {"const": 1}}, "required": [k]} for k in "ab"]
}
MERGED |= {"maxProperties": 2}


class Model:
    """A tokenizer that takes whichever tokens a grammar allows."""

    def __init__(self, folder):
        self.tokenizer, self.vocabulary = (
            Tokenizer.load(folder, optional=False),
            load_vocabulary(folder),
        )
        self.size = self.vocabulary.eos_token
        texts = [self.tokenizer.token_bytes(token) for token in range(self.size)]
        eager = (b'"', b"}", b"]", b"</think>", b"<|endoftext|>")
        self._weights = np.array([100 if text in eager else 1 for text in texts])

    def grammar(self, wanted=None, **fields):
        spec = GrammarSpec(wanted and OutputFormat(*wanted, "place"), 32, **fields)
        return build_grammar(
            msgspec.json.decode(msgspec.json.encode(spec), type=GrammarSpec), self.vocabulary
        )

    def matcher(self, grammar, outputs=(), **params):
        params = SamplingParams(**{"stop_token_ids": (0,)} | params)
        request = Request("", (), params, outputs=tuple(outputs), grammar=grammar)
        return Matcher(self.vocabulary, request, self.size)

    def ramble(self, grammar, seed, ending="\n</parameter>\n"):
        """Take random tokens that the grammar allows. End a tagged value now and then."""
        rng, tokens = random.Random(seed), []
        matcher, closing = self.matcher(grammar), self.encode(ending)
        while not matcher.is_complete:
            closes = rng.random() < 0.2 and len(matcher.masks(closing)) > len(closing)
            allowed = self.allowed(matcher.masks(())[0])
            for token in closing if closes else rng.choices(allowed, self._weights[allowed]):
                if token == 0:
                    return self.tokenizer.decode_with_markers(tokens)
                matcher.accept(token)
                tokens.append(token)
            assert len(tokens) < 5000
        return self.tokenizer.decode_with_markers(tokens)

    def allowed(self, mask):
        return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()

    def encode(self, text):
        return self.tokenizer.encode(text, add_special_tokens=False)

    def accepts(self, grammar, text):
        matcher = self.matcher(grammar, self.encode(text))
        return 0 in self.allowed(matcher.masks(())[0])


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """It has special tokens for the thought's markers, and pieces of several letters."""
    agents.save_scripted(folder := tmp_path_factory.mktemp("scripted"))
    return Model(folder)


def tools(*schemas, strict=False, **options):
    listed = [Tool(f"t{n}", schema, strict, f"tools.{n}") for n, schema in enumerate(schemas)]
    return ToolOffer((), listed, **options)


def parsed(text, form=0, offer=ToolOffer(), thought=Thought.NONE):  # noqa: B008
    return fold(ReplyParser(thought, FORMS[form], offer).push(text, is_last=True))


@pytest.mark.parametrize("kind", [Tree, Formats])
def test_any_reply_under_a_pydantic_schema_is_valid(model, kind):
    grammar = model.grammar(("json", kind.model_json_schema()))
    for seed in range(10):
        kind.model_validate_json(model.ramble(grammar, seed))


@pytest.mark.parametrize("schema", [ZOD, MERGED, {"type": "object"}], ids=["zod", "merged", "any"])
def test_any_reply_under_a_schema_is_valid(model, schema):
    grammar = model.grammar(("json", schema))
    for seed in range(10):
        jsonschema.validate(json.loads(model.ramble(grammar, seed)), schema)


@pytest.mark.parametrize(
    "wanted",
    [
        ("regex", r"(yes|no/)é\d"),
        ("choice", ["yesé1", "no/é2"]),
        ("grammar", 'root ::= ("yes" | "no/") "é" [0-9]'),
        ("grammar", 'start: ("yes" | "no/") "é" DIGIT\nDIGIT: /[0-9]/'),
    ],
    ids=str,
)
@pytest.mark.parametrize("thought", Thought)
def test_the_text_after_any_thought_fits_a_regex_a_choice_or_a_grammar(model, wanted, thought):
    grammar = model.grammar(wanted, thought=thought)
    replies = [parsed(model.ramble(grammar, seed), thought=thought) for seed in range(10)]
    assert all(re.fullmatch("(yes|no/)é[0-9]", reply.text) for reply in replies)
    assert {reply.text[0] for reply in replies} == {"y", "n"}
    assert any(reply.reasoning for reply in replies) or thought is not Thought.OPEN
    assert model.accepts(grammar, "<think>a</think>\n\nyesé1") == (thought is not Thought.NONE)


def test_special_tokens_are_only_ever_spelled_out(model):
    grammar = model.grammar(("choice", ['a"<|im_end|>\\🙂']))
    assert model.ramble(grammar, 0) == 'a"<|im_end|>\\🙂'


def test_at_most_one_space_stands_between_json_tokens(model):
    grammar = model.grammar(
        ("json", {"type": "object", "x-guidance": {"whitespace_pattern": " +"}})
    )
    assert model.accepts(grammar, '{ "a" : [ 1, 2 ] }')
    assert not any(
        model.accepts(grammar, text) for text in ('{  "a":1}', '{\n"a":1}', " {}", "{} ")
    )


@EACH_FORM
@pytest.mark.parametrize("several", [False, True])
def test_forced_calls_are_always_well_formed(model, form, several):
    schemas = [Tree.model_json_schema(), ZOD, agents.CLOCK["parameters"]]
    offer = tools(*schemas, must_call=True, may_call_several=several)
    grammar, names = model.grammar(tools=offer, form=type(FORMS[form]).__name__), []
    for seed in range(12):
        _, text, calls = parsed(model.ramble(grammar, seed), form, tools(*schemas, must_call=True))
        assert not text and calls and (several or len(calls) == 1)
        for each in calls.values():
            names.append(each.start.name)
            jsonschema.validate(json.loads("".join(each.arguments)), schemas[int(names[-1][1])])
    assert set(names) == {"t0", "t1", "t2"}


@EACH_FORM
def test_a_strict_tool_leaves_text_free_and_holds_only_its_calls(model, form):
    strict, free = Tool("t", Cat.model_json_schema(), True, ""), Tool("u", ZOD, False, "")
    offer = ToolOffer((), [strict, free])
    grammar = model.grammar(tools=offer, form=type(FORMS[form]).__name__, thought=Thought.OPTIONAL)

    def calling(name, **arguments):
        return FORMS[form].write([{"name": name, "arguments": arguments}])

    right, wrong = calling("t", kind="cat", lives=3), calling("t", kind="cat", lives=10)
    lead = "Well, " if FORMS[form].marker else ""
    for text in (
        "",
        "Hi <b>",
        right,
        lead + right,
        calling("u", a="b"),
        f"<think>{wrong}</think>\n{right}",
    ):
        assert model.accepts(grammar, text), text
    assert not any(model.accepts(grammar, lead + text) for text in (wrong, calling("v")))


def test_tags_without_a_list_of_properties_keep_to_the_rule_for_others(model):
    def grammar(others):
        offer = tools({"additionalProperties": others}, strict=True, must_call=True)
        return model.grammar(tools=offer, form="Qwen3Xml")

    calls = [FORMS[1].write([{"name": "t0", "arguments": each}]) for each in ({}, {"k": "a"})]
    assert [model.accepts(grammar(False), each) for each in calls] == [True, False]
    with pytest.raises(GrammarError, match="list of properties"):
        grammar({"type": "integer"})


def test_with_tools_and_a_format_the_reply_is_a_call_or_fits_the_format(model):
    grammar = model.grammar(("json", {"type": "integer"}), tools=tools({}))
    fitting = [model.accepts(grammar, text) for text in ("12", agents.call("t0", a=1), "Hi")]
    assert fitting == [True, True, False]


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


def having(part, **more):
    return {"type": "object", "properties": {"ok": {}, "a": part}, "required": ["a"], **more}


@pytest.mark.parametrize(
    ("wanted", "message"),
    [
        (having({"type": "array", "uniqueItems": True}), r"place.properties.a: .*uniqueItems"),
        (having(having({"not": {}})), r"place.properties.a.properties.a: .*not"),
        (
            having({"type": "integer", "minimum": 2, "maximum": 1}),
            r"place.properties.a: Unsatisfiable",
        ),
        (
            having({"$ref": "#/$defs/b"}, **{"$defs": {"b": {"type": "text"}}}),
            r"place.\$defs.b: .*text",
        ),
        (having({"$ref": "#/$defs/b"}), r"place.properties.a: Pointer '/\$defs/b' does not"),
        (having({"$ref": "other.json"}), r"place.properties.a: .*other.json"),
        (having({"pattern": "(?=a)"}), r"place.properties.a: .*look-around"),
        (having({"$ref": "#"}, type=["object"]), r"place: .*unsatisfiable"),
        ({"oneOf": [having({}), {"type": "object", "properties": {"b": {}}}]}, r"place: oneOf"),
        (("grammar", "start: <|im_end|>"), r"place: .*special token"),
        (having({"$ref": "#"}), r"place: .*unsatisfiable"),
        ({"$ref": "#"}, r"place: "),
        ({"properties": [], "required": 5, "anyOf": 3, "format": []}, r"place: "),
        (nested(32), r"place(.items){32}: .*limit of 32"),
        (("regex", "("), r"place: .*unclosed"),
        (("regex", ""), r"place: it allows no text"),
        (("grammar", "root ::= other"), r"place: .*other"),
        (("grammar", 'start: a\na[stop="x"]: /.+/'), r"place: .*stop="),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_a_bad_format_is_refused_with_its_place(model, wanted, message):
    with pytest.raises(GrammarError, match=f"^{message}"):
        model.grammar(wanted if isinstance(wanted, tuple) else ("json", deepcopy(wanted)))


def test_stop_tokens_are_allowed_only_where_the_text_may_end(model):
    grammar, (a, b) = model.grammar(("regex", "aab*")), model.encode("ab")

    def allowed(outputs, **params):
        return model.allowed(model.matcher(grammar, outputs, **params).masks(())[0])

    assert 0 not in allowed([a])
    assert allowed([a, a]) == [0, b]
    assert allowed([a, a], min_tokens=3) == allowed([a, a], stop_token_ids=()) == [b]
    assert "needs a token that stops" in model.matcher(grammar, stop_token_ids=(a,)).error


def test_masks_follow_drafts_as_far_as_they_are_allowed_and_leave_no_trace(model):
    matcher, (a, b, c) = model.matcher(model.grammar(("regex", "a(b|c)c"))), model.encode("abc")
    assert list(map(model.allowed, matcher.masks([a, b, a, c]))) == [[a], [b, c], [c]]
    assert list(map(model.allowed, matcher.masks([a, c, c]))) == [[a], [b, c], [c], [0]]
    assert list(map(model.allowed, matcher.masks([0]))) == [[a]]
