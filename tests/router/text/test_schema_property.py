"""Every finished reply fits its schema. A random walk under the masks stands in for a model.

Set PDLOOP_SCHEMA_EXAMPLES=10000 for a thorough run.
"""

import json
import os
import random
from copy import deepcopy

import jsonschema

from router.text.grammars.rules import GrammarError
from router.text.parsers.reply_parser import FORMS
from tests.router.text.test_grammars import model, parsed, tools  # noqa: F401

EXAMPLES = int(os.environ.get("PDLOOP_SCHEMA_EXAMPLES", "150"))
BOUNDS = [
    0,
    0,
    0,
    1,
    -1,
    0.5,
    -0.5,
    0.05,
    1.25,
    -1.25,
    0.999,
    10,
    99.9,
    -100,
    1e-7,
    2**53,
    -(2**63),
]
VALUES = [0, 1, -7, 0.1, 2.5, 1e-7, True, None, "a", "", 'q"\\', "é", [1], {"k": 2}]
VALUES += [1234567890123456789, -(2**53) - 1, 10**30]
PATTERNS = [r"^[a-c]{2}\d$", r"^x.y$", r"^[+\-[&]{1,3}$", r"^(?=.{2,3}$)(a|bc)+$", r"^(a|b)?$"]


def number(rng, _):
    schema = {"type": rng.choice(["number", "number", "integer"])}
    low, high = sorted(rng.sample(BOUNDS, 2))
    schema[rng.choice(["minimum", "exclusiveMinimum", "default"])] = low
    schema[rng.choice(["maximum", "exclusiveMaximum", "default"])] = high
    return schema | ({"multipleOf": rng.choice([2, 5])} if rng.random() < 0.1 else {})


def listed(rng, _):
    values = rng.sample(VALUES, rng.randint(1, 3))
    schema = {"enum": values} if values[1:] else {"const": values[0]}
    return schema | ({"type": ["string", "integer"]} if rng.random() < 0.2 else {})


def string(rng, _):
    rules = [{}, {"minLength": 1, "maxLength": 3}, {"pattern": rng.choice(PATTERNS)}]
    rules += [{"format": "colour"}, {"anyOf": [{"const": "a"}, {"enum": ["b", "c"]}]}]
    return {"type": "string"} | rng.choice(rules)


def other(rng, _):
    return rng.choice([{"type": ["boolean", "null"]}, {"$ref": "#/$defs/shared"}, False])


def array(rng, depth):
    rules = rng.choice([{}, {"minItems": 1, "maxItems": 2}])
    return {"type": "array", "items": value(rng, depth)} | rules


def mapping(rng, depth):
    least = rng.choice([0, 1, 1, 2])
    rules = {"minProperties": least, "maxProperties": 2, "additionalProperties": value(rng, depth)}
    return {"type": "object"} | rules


def union(rng, depth):
    return {rng.choice(["anyOf", "anyOf", "oneOf", "allOf"]): [value(rng, depth) for _ in "ab"]}


def record(rng, depth):
    names = rng.sample("abcd", rng.randint(1, 4))
    schema = {"type": "object", "properties": {name: value(rng, depth) for name in names}}
    schema["required"] = [name for name in names if rng.random() < 0.4]
    if names[1:] and rng.random() < 0.3:
        branches = [{"required": rng.sample(names, rng.randint(1, 2))} for _ in "ab"]
        schema[rng.choice(["anyOf", "oneOf"])] = branches
    return schema | rng.choice([{}, {"additionalProperties": False}])


def value(rng, depth):
    kinds = [number] * 4 + [listed, string, string, other]
    return rng.choice(kinds + [array, mapping, union, record] * (depth > 0))(rng, depth - 1)


def test_every_finished_reply_fits_its_schema(model):  # noqa: F811
    checked, seed = 0, 0
    while checked < EXAMPLES:
        rng = random.Random(seed := seed + 1)
        assert seed < EXAMPLES, "nearly every schema is refused"
        schema = record(rng, 2) | {"$defs": {"shared": number(rng, 0)}}
        form = rng.choice([None, None, 1, *range(5)])
        offer = tools(schema, strict=True, must_call=True, may_call_several=False)
        try:
            if form is None:
                grammar = model.grammar(("json", deepcopy(schema)))
            else:
                grammar = model.grammar(tools=offer, form=type(FORMS[form]).__name__)
        except GrammarError:
            continue
        for walk in range(3):
            text = model.ramble(grammar, f"{seed} {walk}")
            if form is not None:
                (call,) = parsed(text, form, offer).calls.values()
                text = "".join(call.arguments)
            errors = list(jsonschema.Draft202012Validator(schema).iter_errors(json.loads(text)))
            assert not errors, (seed, form, text, errors[0].message, schema)
            checked += 1
