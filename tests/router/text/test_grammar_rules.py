"""What a grammar must allow and refuse: numbers, calls' arguments, patterns and budgets."""

# ruff: noqa: F811

import itertools
import json
import select
import threading

import pytest

from pd.worker import matcher as matchers
from router.text.grammars.rules import GrammarError
from router.text.grammars.spec import GrammarSpec
from router.text.markers import ThoughtMarkers
from router.text.parsers.reply_parser import FORMS, Thought
from stage.api import Request, SamplingParams
from tests.router.text.test_grammars import EACH_FORM, having, model, parsed, tools  # noqa: F401

BIG = 1234567890123456789
HARD = {"type": "string", "pattern": r"^(\S+\s+){0,99}\S+$", "maxLength": 1000}
BRACKETS = ThoughtMarkers("[THINK]", "[/THINK]")


def forced(model, form, schema, strict=True):
    """Return a function that tells whether a forced call may have some arguments."""
    offer = tools(schema, strict=strict, must_call=True)
    grammar = model.grammar(tools=offer, form=type(FORMS[form]).__name__)
    return lambda **arguments: model.accepts(
        grammar, FORMS[form].write([{"name": "t0", "arguments": arguments}])
    )


def fitting(model, schema, *texts):
    grammar = model.grammar(("json", schema))
    return [text for text in texts if model.accepts(grammar, text)]


@EACH_FORM
@pytest.mark.parametrize("strict", [False, True])
def test_a_call_has_the_exact_digits_of_a_listed_integer(model, form, strict):
    allows = forced(model, form, having({"type": "integer", "enum": [BIG]}), strict)
    assert allows(a=BIG) and not allows(a=int(float(BIG)))


@pytest.mark.parametrize(
    "part", [{"enum": [1, BIG]}, {"const": {"id": [-BIG]}}, {"minimum": BIG}, {"maximum": -BIG}]
)
def test_a_number_that_would_be_rounded_is_refused_with_its_place(model, part):
    with pytest.raises(GrammarError, match=r"^place.properties.a: .*2\^53"):
        model.grammar(("json", having(part)))


@pytest.mark.parametrize(
    ("bounds", "inside", "outside"),
    [
        ({"exclusiveMinimum": 0, "maximum": 0.5}, "0.5 0.001", "0 -0 0.0 0.6"),
        ({"exclusiveMaximum": 0, "minimum": -0.5}, "-0.5 -0.001", "0 -0 -0.0"),
        ({"exclusiveMaximum": 1, "minimum": 0}, "0 0.9 0.99 0.5", "1 0." + "9" * 20),
        ({"exclusiveMinimum": -1.25}, "-1.2 -1.24 -1 3", "-1.25"),
        ({"exclusiveMinimum": True, "minimum": 1}, "1.1 2", "1 1.0 1." + "0" * 20 + "1"),
    ],
)
def test_a_number_is_inside_its_bounds_when_it_is_read(model, bounds, inside, outside):
    texts = inside.split() + outside.split()
    assert fitting(model, {"type": "number"} | bounds, *texts) == inside.split()


def test_a_count_of_keys_that_a_repeated_key_could_meet_is_refused(model):
    with pytest.raises(GrammarError, match=r"^place.properties.a: `minProperties`"):
        model.grammar(("json", having({"type": "object", "minProperties": 2})))
    assert fitting(model, {"type": "object", "minProperties": 1}, "{}", '{"a":1}') == ['{"a":1}']


@EACH_FORM
def test_parameters_come_in_any_order_and_each_only_once(model, form):
    inner = {"type": "object", "properties": {"x": {}, "y": {}}}
    parts = {"a": {"type": "string"}, "b": {"type": "integer"}, "c": inner}
    schema, values = {"properties": parts, "required": ["b"]}, {"a": "s", "b": 1}
    allows = forced(model, form, schema)
    for order in itertools.permutations([*values.items(), ("c", {"y": 1, "x": 2})]):
        assert allows(**dict(order))
    assert allows(b=1) and not allows(a="s") and not allows(b=1, d=1)
    grammar = model.grammar(tools=tools(schema, must_call=True), form=type(FORMS[form]).__name__)
    twice = FORMS[form].write([{"name": "t0", "arguments": {"b": 1, "Z": 1}}]).replace("Z", "b")
    assert not model.accepts(grammar, twice)


@EACH_FORM
@pytest.mark.parametrize("keyword", ["anyOf", "oneOf"])
def test_either_branch_over_required_is_enough(model, form, keyword):
    schema = {"properties": {name: {"type": "string"} for name in "abc"}}
    allows = forced(model, form, schema | {keyword: [{"required": ["a"]}, {"required": ["b"]}]})
    assert allows(a="x") and allows(c="x", b="x") and not allows(c="x")
    assert allows(a="x", b="x") == (keyword == "anyOf")


@EACH_FORM
def test_each_branch_of_a_tool_may_list_its_own_properties(model, form):
    branches = [
        {"properties": {"kind": {"const": name}, name: {"type": "integer"}}, "required": ["kind"]}
        for name in "ab"
    ]
    allows = forced(model, form, {"oneOf": branches})
    assert allows(kind="a", a=1) and allows(b=1, kind="b") and not allows(kind="a", a="x")


@pytest.mark.parametrize(
    ("pattern", "inside", "outside"),
    [
        (r"^a[^]b$", "a\nb", "ab"),
        (r"^a[]?$", "a", "ab"),
        (r"^a.$", "ab", "a\r"),
        (r"^[\w-.]+$", "a-.", "a,"),
        (r"^[[a&&b]+$", "[&a", "c"),
        (r"^\<{a}\cJ[\b]\0$", "<{a}\n\b\0", "a"),
        (r"^\uD83D\uDE42$", "🙂", "a"),
        (r"^(?=.{2,3}$)(?=a|b)\w+$", "ab", "abcd"),
    ],
)
def test_a_pattern_means_what_it_does_in_javascript(model, pattern, inside, outside):
    texts = [json.dumps(text, ensure_ascii=False) for text in (inside, outside)]
    assert fitting(model, {"type": "string", "pattern": pattern}, *texts) == texts[:1]


@pytest.mark.parametrize("form", [0, 1])
@pytest.mark.parametrize(
    ("part", "fits", "misfits"),
    [
        ({"type": "string", "format": "date", "pattern": "^(?!0)"}, "2020-01-01", "x"),
        ({"type": "array", "uniqueItems": True, "maxItems": 1}, [1], [1, 2]),
        ({"type": "object", "minProperties": 2}, {"k": 1}, 1),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, 1, []),
        ({"type": "integer", "not": {"const": 1}, "minimum": 0}, 2, -1),
        (HARD, "a " * 80 + "a", 1),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_only_a_tool_that_is_not_strict_is_loosened(model, form, part, fits, misfits):
    allows = forced(model, form, having(part), strict=False)
    quoted = json.dumps if form == 1 else lambda value: value
    assert allows(a=quoted(fits)) and not allows(a=quoted(misfits))
    with pytest.raises(GrammarError, match=r"^tools.0.properties.a: "):
        forced(model, form, having(part))


def test_a_grammar_grows_linearly_with_parameters_that_refer_to_definitions(model):
    def size(count):
        shared = {"type": "integer", "enum": list(range(count))}
        definitions = {f"d{n}": having({"$ref": "#/$defs/shared"}) for n in range(count)}
        parts = {f"p{n}": {"$ref": f"#/$defs/d{n}"} for n in range(count)}
        schema = {"properties": parts, "$defs": definitions | {"shared": shared}}
        return len(model.grammar(tools=tools(schema, must_call=True), form="Qwen3Xml"))

    assert size(300) < 3.3 * size(100)


def test_a_call_may_choose_among_thousands_of_values(model):
    for form, values in enumerate([list(range(3000)), [f"v{n}" for n in range(3000)]]):
        allows = forced(model, form, having({"enum": values}))
        assert allows(a=values[-1]) and not allows(a=3000)


def test_forced_tags_that_no_schema_lists_still_make_json(model):
    offer = tools({}, must_call=True)
    grammar = model.grammar(tools=offer, form="Qwen3Xml")
    texts = [FORMS[1].write([{"name": "t0", "arguments": {"k": each}}]) for each in ("a", '"a"')]
    (allowed,) = [text for text in texts if model.accepts(grammar, text)]
    assert json.loads("".join(parsed(allowed, 1, offer).calls[0].arguments)) == {"k": "a"}


def test_an_escape_does_not_free_a_property_from_its_schema(model):
    schema = {"properties": {"a": {"type": "integer"}}, "additionalProperties": True}
    assert fitting(model, schema, '{"b":"x"}', r'{"\u0061":"x"}') == ['{"b":"x"}']


def test_a_reference_may_name_an_anchor(model):
    schema = {"$ref": "#one", "$defs": {"a/b": {"$anchor": "one", "const": 1}}}
    assert fitting(model, schema, "1", "2") == ["1"]


def test_a_worker_compiles_each_grammar_once_in_order_of_priority(model, monkeypatch):
    grammars = {text: model.grammar(("regex", f"{text}z")) for text in "abc"}
    compiled, all_added, create = [], threading.Event(), matchers.create_matcher

    def record(vocabulary, grammar):
        compiled.append(grammar)
        all_added.wait()
        return create(vocabulary, grammar)

    monkeypatch.setattr(matchers, "create_matcher", record)
    monkeypatch.setattr(matchers, "_THREADS", 1)
    compiler, ready = matchers.GrammarCompiler(model.vocabulary, model.size), {}
    for n, (text, priority) in enumerate([("a", 0), *[("b", 2)] * 20, ("c", 1)]):
        fields = {"grammar": grammars[text], "priority": priority}
        compiler.add(Request(str(n), (), SamplingParams(), **fields))
    all_added.set()
    while compiler.compiling and select.select([compiler.ready], [], [], 30)[0]:
        ready |= {request.id: matcher for request, matcher in compiler.take_compiled()}
    assert compiled == [grammars[text] for text in "acb"] and len(ready) == 22
    ready["1"].accept(*model.encode("b"))
    ready["2"].accept(*model.encode("b"))
    assert [model.allowed(ready[n].masks(())[0]) for n in "123"] == list(map(model.encode, "zzb"))


def test_a_tag_that_no_text_fits_is_never_written(model):
    parts = {"a": {"allOf": [{"const": "x"}, {"const": "y"}]}, "b": {"type": "string"}}
    allows = forced(model, 1, {"properties": parts})
    assert allows(b="x") and not allows(a="x") and not allows(a="z")


def think(model, grammar, text):
    """Write as much of a text as the masks allow, then what they force."""
    matcher, tokens = model.matcher(grammar), []
    for token in model.encode(text):
        if token not in model.allowed(matcher.masks(())[0]):
            break
        matcher.accept(token)
        tokens.append(token)
    while len(allowed := model.allowed(matcher.masks(())[0])) in (1, 64):
        assert model.allowed(model.matcher(grammar, tokens).masks(())[0]) == allowed
        matcher.accept(allowed[0])
        tokens.append(allowed[0])
    return model.tokenizer.decode_with_markers(tokens)


@pytest.mark.parametrize("wanted", [None, ("regex", "[0-9]+")])
@pytest.mark.parametrize(
    ("fields", "text", "written"),
    [
        ({"thought": Thought.OPEN}, "121212", "1212</think>"),
        ({"thought": Thought.OPEN}, "1</think>121212", "1</think>121212"),
        ({"thought": Thought.OPEN}, "121é12", "121é</think>"),
        ({"thought": Thought.OPEN}, "12</t12", "12</think>"),
        ({"thought": Thought.OPTIONAL}, "<think>121212", "<think>121</think>"),
        ({"thought": Thought.OPTIONAL}, "121212", "121212"),
        ({"thought": Thought.OPEN, "markers": BRACKETS}, "121212", "1212[/THINK]"),
    ],
)
def test_a_thought_is_closed_at_its_budget(model, wanted, fields, text, written):
    assert think(model, model.grammar(wanted, thought_budget=4, **fields), text) == written


def test_a_budget_holds_drafts_and_leaves_the_answer_free(model):
    assert GrammarSpec(None, 1, Thought.OPEN, thought_budget=2).is_needed
    assert not GrammarSpec(None, 1, Thought.NONE, thought_budget=2).is_needed
    matcher = model.matcher(model.grammar(thought=Thought.OPEN, thought_budget=2, tools=tools({})))
    masks = matcher.masks(model.encode("12</think>3"))
    assert [len(model.allowed(mask)) for mask in masks] == [model.size] * 2 + [1] + [model.size] * 2
    assert len(matcher.masks(model.encode("1212"))) == 3


def test_a_format_follows_a_thought_in_the_markers_of_the_model(model):
    grammar = model.grammar(("regex", "a"), thought=Thought.OPTIONAL, markers=BRACKETS)
    assert model.accepts(grammar, "[THINK]b[/THINK]a")
    assert not model.accepts(grammar, "<think>b</think>a")


@EACH_FORM
def test_a_listed_text_may_hold_any_control_character(model, form):
    offer = tools(having({"const": "\x7f\x00"}), must_call=True, may_call_several=False)
    grammar = model.grammar(tools=offer, form=type(FORMS[form]).__name__)
    call = FORMS[form].write([{"name": "t0", "arguments": {"a": "\x7f\x00"}}])
    assert model.accepts(grammar, call if form == 1 else call.replace("\x7f", r"\u007f"))


def test_a_reference_is_relative_to_the_nearest_id(model):
    inner = {"$id": "urn:inner", "$defs": {"n": {"const": 1}}, "$ref": "#/$defs/n"}
    schema = having(inner) | {"$defs": {"n": {"const": 2}}}
    assert fitting(model, schema, '{"a":1}', '{"a":2}') == ['{"a":1}']


def test_a_discriminator_is_always_written_and_must_tell_the_branches_apart(model):
    def union(*tags):
        branches = [{"type": "object", "properties": {"a": {"enum": each}}} for each in tags]
        return {"oneOf": branches, "discriminator": {"propertyName": "a"}}

    assert fitting(model, union([1], [2]), "{}", '{"a":1}', '{"a":2}') == ['{"a":1}', '{"a":2}']
    with pytest.raises(GrammarError, match="oneOf"):
        model.grammar(("json", union([1], [1, 2])))
