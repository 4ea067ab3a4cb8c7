"""The markers that models write around thoughts and calls. Any of them may be a special token."""

from typing import NamedTuple


class ThoughtMarkers(NamedTuple):
    opening: str
    closing: str


THINK, END_THINK = "<think>", "</think>"
THINK_TAGS = ThoughtMarkers(THINK, END_THINK)
THOUGHT_MARKERS = THINK_TAGS, ThoughtMarkers("[THINK]", "[/THINK]")
TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS, ARGS = "[TOOL_CALLS]", "[ARGS]"

MARKERS = frozenset({TOOL_CALL, END_TOOL_CALL, PYTHON_TAG, TOOL_CALLS, ARGS}).union(
    *THOUGHT_MARKERS
)
