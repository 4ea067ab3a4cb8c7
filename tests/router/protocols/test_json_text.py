"""Clients' JSON: halves of characters, and the count of its values."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from router.errors import ApiError
from router.protocols.json_text import limit_values, parse_json

TRICKY = st.lists(st.sampled_from(["\\", '"', "[", "{", "u", "ud83d", "😀", "a"])).map("".join)
HALVES = st.lists(TRICKY | st.sampled_from(["\ud83d", "\ude00"])).map("".join)
VALUES = st.recursive(
    TRICKY | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(TRICKY, inner, max_size=4),
    max_leaves=10,
)


def count(value):
    if isinstance(value, dict):
        return 1 + len(value) + sum(map(count, value.values()))
    return 1 + sum(map(count, value)) if isinstance(value, list) else isinstance(value, str)


@given(HALVES)
def test_half_of_a_pair_reads_as_the_replacement_character_and_all_else_as_itself(text):
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_json(json.dumps(text)) == expected


@given(VALUES)
def test_exactly_the_strings_lists_and_objects_count_against_the_limit(value):
    text = json.dumps([value])
    with limit_values(1 + count(value)):
        assert parse_json(text) == [value]
    with limit_values(count(value)), pytest.raises(ApiError, match=f"limit of {count(value)} "):
        parse_json(text)


def test_a_byte_order_mark_is_skipped():
    assert parse_json(b'\xef\xbb\xbf{"a": 1}') == {"a": 1}
