"""The markers that models write around thoughts and calls. Any of them may be a special token."""

from typing import NamedTuple


class ThoughtMarkers(NamedTuple):
    opening: str
    closing: str


THINK, END_THINK = "<think>", "</think>"
THINK_TAGS = ThoughtMarkers(THINK, END_THINK)
THINK_BRACKETS = ThoughtMarkers("[THINK]", "[/THINK]")
THOUGHT_MARKERS = THINK_TAGS, THINK_BRACKETS
TOOL_CALL, END_TOOL_CALL = "<tool_call>", "</tool_call>"
PYTHON_TAG = "<|python_tag|>"
TOOL_CALLS, ARGS = "[TOOL_CALLS]", "[ARGS]"

# In Harmony, a message is: START, a role, CHANNEL, a channel, MESSAGE, a text, END.
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"
CONSTRAIN = "<|constrain|>"
NEXT_MESSAGE, COMMENTARY = f"{START}assistant", f"{CHANNEL}commentary"
HARMONY = ThoughtMarkers(f"{CHANNEL}analysis{MESSAGE}", END)
