"""Clients' JSON: halves of characters, and the count of its values."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.errors import ApiError
from router.protocols.bodies.json_text import limit_values, parse_json

TRICKY = st.lists(st.sampled_from(["\\", '"', "[", "{", "1,", "u", "ud83d", "😀", "a"])).map(
    "".join
)
HALVES = st.lists(TRICKY | st.sampled_from(["\ud83d", "\ude00"])).map("".join)
VALUES = st.recursive(
    TRICKY | st.integers() | st.none() | st.booleans() | st.floats(-1e30, 1e30),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TRICKY, inner, max_size=4),
    max_leaves=10,
)


def count(value, has_token_ids):
    if isinstance(value, dict):
        return len(value) + count(list(value.values()), has_token_ids)
    if isinstance(value, list):
        return 1 + sum(count(each, has_token_ids) for each in value)
    return isinstance(value, str) or not has_token_ids


@given(HALVES)
def test_half_of_a_pair_reads_as_the_replacement_character_and_all_else_as_itself(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_json(json.dumps(text)) == expected
    assert parse_json(json.dumps(text), has_token_ids=True) == expected


@given(VALUES, st.booleans())
def test_exactly_the_values_and_keys_count_against_the_limit(value, has_token_ids):
    text, values = json.dumps([value]), count(value, has_token_ids)
    with limit_values(1 + values):
        assert parse_json(text, has_token_ids=has_token_ids) == [value]
    with limit_values(values), pytest.raises(ApiError, match=f"limit of {values} "):
        parse_json(text, has_token_ids=has_token_ids)


def test_the_limit_holds_for_all_texts_of_a_body_together():
    with limit_values(30):
        for _ in range(10):
            parse_json("[1, 2]")
        with pytest.raises(ApiError, match="limit of 30 "):
            parse_json("[]")


@pytest.mark.parametrize("text", ["[" * 300 + "]" * 300, "[NaN]", "[1,]"], ids=len)
def test_what_is_refused_is_also_refused_beside_token_ids(text):
    for has_token_ids in False, True:
        with pytest.raises(ValueError, match="line 1"):
            parse_json(text, has_token_ids=has_token_ids)


def test_a_byte_order_mark_is_skipped():
    assert parse_json(b'\xef\xbb\xbf{"a": 1}') == {"a": 1}
