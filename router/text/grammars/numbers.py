"""Keeping a schema's numbers exact, though llguidance holds each of them in a float."""

import math
from decimal import Context, Decimal
from typing import Any, TypeGuard

from router.text.conversation import Json
from router.text.json_schema import listed_values

_LARGEST = 2**53 - 1  # of the integers that a float tells from their neighbours
_NEAREST_TO_ZERO = 1e-20
_SAFE_DIGITS = Context(prec=15)  # decimals of this length stay distinct as floats
_BOUNDS = (("minimum", "exclusiveMinimum", 1), ("maximum", "exclusiveMaximum", -1))


def tighten_bounds(node: Json) -> None:
    """Make bounds inclusive, and no wider than llguidance can count.

    Its exclusive bounds let in `0`, `-0`, and decimals that round to the bound when they are read.
    """
    for inclusive, exclusive, inwards in _BOUNDS:
        if node.get(exclusive) is True and inclusive in node:  # as draft 4 and OpenAPI write it
            node[exclusive] = node.pop(inclusive)
        bounds = [node[inclusive]] if _is_number(node.get(inclusive)) else []
        if _is_number(node.get(exclusive)):
            bounds.append(_step(node.pop(exclusive), inwards))
        if bounds:
            node[inclusive] = inwards * max(-_LARGEST, *(inwards * bound for bound in bounds))
            if _is_inexact(node[inclusive]):
                node[inclusive] = _step(node[inclusive], inwards)


def inexact_keywords(node: Json) -> list[str]:
    """Return the keywords that hold a number which llguidance would round."""
    keywords = ["minimum", "maximum", *(["const", "enum"] if listed_values(node) else [])]
    return [keyword for keyword in keywords if _is_inexact(node.get(keyword))]


def short_decimals(node: Json) -> list[float]:
    """Return the beginnings of a long bound, such as 0.9 of 0.999, which llguidance leaves out."""
    low, high = (node.get(inclusive) for inclusive, _, _ in _BOUNDS)
    found = set[float]()
    for bound, outwards in ((low, -1), (high, 1)):
        if isinstance(bound, float) and bound * outwards > 0:
            whole, _, fraction = f"{Decimal(repr(bound)):f}".partition(".")
            found |= {float(f"{whole}.{fraction[:size]}") for size in range(1, len(fraction))}
    low, high = (low if _is_number(low) else -math.inf), (high if _is_number(high) else math.inf)
    return sorted(each for each in found if low <= each <= high and not each.is_integer())


def _step(bound: float, direction: int) -> float:
    """Return a number just beside a bound, which no reader of JSON takes for the bound."""
    if abs(bound) >= 10 ** (_SAFE_DIGITS.prec - 1):
        return (math.floor(bound) if direction > 0 else math.ceil(bound)) + direction
    if not bound:
        return direction * _NEAREST_TO_ZERO
    return float(Decimal(repr(bound)).next_toward(direction * _LARGEST, _SAFE_DIGITS))


def _is_inexact(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_is_inexact, value.values() if isinstance(value, dict) else value))
    if not _is_number(value):
        return False
    if abs(value) > _LARGEST:
        return True
    # llguidance reads the digits into a float and then divides it, which rounds twice.
    decimal = Decimal(repr(value))
    places = -int(decimal.as_tuple().exponent)
    return bool(float(decimal.scaleb(places)) / float(f"1e{places}") != value)


def _is_number(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float)
