"""Parsing clients' JSON in bounded memory, also where a string of a body holds more of it."""

import codecs
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import msgspec
from pydantic_core import from_json

from router.errors import ApiError

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_PAIR = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))
# A number, true, false or null is the only value that ends in a digit, an e or an l.
_MARKS = bytes.maketrans(b"123456789el]}{", b"00000000000,,[")
_NOT_MARKS = bytes(set(range(256)) - set(b'"[{]},0123456789el'))
_SAFE_DEPTH = 100  # `from_json` refuses twice this nesting, but msgspec has no limit of its own


@dataclass
class _Budget:
    limit: int
    used: int = 0
    uncounted: list[tuple[bytes, bool]] = field(default_factory=list)
    uncounted_bytes: int = 0

    def charge(self, data: bytes, has_token_ids: bool) -> None:
        """Count only once the limit is within reach. No text has more values than bytes."""
        self.uncounted.append((data, has_token_ids))
        self.uncounted_bytes += len(data)
        while self.uncounted and self.used + self.uncounted_bytes > self.limit:
            data, has_token_ids = self.uncounted.pop()
            self.uncounted_bytes -= len(data)
            _count_values(data, self, has_token_ids)


_budget: ContextVar[_Budget | None] = ContextVar("budget", default=None)


@contextmanager
def limit_values(limit: int) -> Iterator[None]:
    """Limit the values and keys of all the JSON that is parsed in this block."""
    token = _budget.set(_Budget(limit))
    try:
        yield
    finally:
        _budget.reset(token)


def parse_json(
    text: str | bytes | bytearray, *, may_be_cut: bool = False, has_token_ids: bool = False
) -> Any:
    """Parse JSON, or raise `ValueError`. Half of a surrogate pair is read as U+FFFD.

    Where there may be token ids, numbers do not count as values, since ids have their own limit.
    """
    data = text.encode() if isinstance(text, str) else bytes(text).removeprefix(codecs.BOM_UTF8)
    if budget := _budget.get():
        budget.charge(data, has_token_ids)
    if not may_be_cut:
        # Half of a pair is an error here. It is too rare to search for first.
        with suppress(ValueError, msgspec.DecodeError):
            if has_token_ids and data.count(b"[") + data.count(b"{") < _SAFE_DEPTH:
                return msgspec.json.decode(data)  # which reads numbers twice as fast
            return from_json(data, allow_inf_nan=False)
    if b"\\ud" in data or b"\\uD" in data:
        # With escaped backslashes spelled by their code, each backslash begins an escape.
        data = _HALF_PAIR.sub("\ufffd".encode(), data.replace(b"\\\\", b"\\u005c"))
    return from_json(data, allow_inf_nan=False, allow_partial=may_be_cut)


def _count_values(data: bytes, budget: _Budget, has_token_ids: bool) -> None:
    """Count without parsing, since each value takes up to a hundred times its text in memory."""
    marks = data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_MARKS, _NOT_MARKS)
    budget.used += marks.count(b'"') // 2
    if budget.used <= budget.limit:
        outside = b"".join(marks.split(b'"')[::2])
        budget.used += outside.count(b"[") + (0 if has_token_ids else outside.count(b"0,"))
    if budget.used > budget.limit:
        problem = f"more than the limit of {budget.limit} values and keys"
        raise ApiError(400, f"the body has {problem}")
