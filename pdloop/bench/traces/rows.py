"""What the readers of all trace formats share."""

import re
from typing import NamedTuple

BLOCK_TOKENS = 512  # the prompt tokens that one of Mooncake's hash ids stands for


class TraceRow(NamedTuple):
    time_s: float  # from any origin
    input_len: int
    output_len: int
    hash_ids: tuple[int, ...] = ()


class Cell(NamedTuple):
    line: int
    text: str


class LineError(Exception):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


def normalise(name: str) -> str:
    """Return a field's name in lower case, without spaces and punctuation."""
    return re.sub(r"[\W_]", "", name).lower()
