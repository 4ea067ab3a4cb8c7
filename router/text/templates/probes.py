"""Finding out what a template can write, by rendering chats whose texts are numbered tags."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import count

from router.errors import ApiError
from router.text.conversation import Json
from router.text.templates.history import Ability

Render = Callable[[list[Json], Sequence[Json]], str]  # from turns and tools

_PARAMETERS = {"type": "object", "properties": {"key": {"type": "string", "description": "?"}}}
_FUNCTION = {"name": "probe", "description": "a-description", "parameters": _PARAMETERS}
PROBE_TOOLS: list[Json] = [{"type": "function", "function": _FUNCTION}]
PROBE_CALL = {"name": "probe", "arguments": {"key": "value"}}
_CALL = {"id": "123456789", "type": "function", "function": PROBE_CALL}
_UNDESCRIBED = {"type": "function", "function": {"name": "probe", "parameters": _PARAMETERS}}
_TURNS: dict[str, Json] = {
    "system": {"role": "system", "content": "a-rule"},
    "user": {"role": "user", "content": "a-question"},
    "reply": {"role": "assistant", "content": "a-reply"},
    "empty": {"role": "assistant", "content": ""},
    "call": {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    "calls": {"role": "assistant", "content": "", "tool_calls": [_CALL, _CALL]},
    "reply+call": {"role": "assistant", "content": "a-reply", "tool_calls": [_CALL]},
    "result": {"role": "tool", "tool_call_id": "123456789", "name": "probe", "content": "a-result"},
}
_SAMPLES = {
    Ability.SEVERAL_CALLS: ["user calls result result"],
    Ability.TEXT_BESIDE_CALLS: ["user reply+call result", "user reply+call result reply user"],
    Ability.USER_AFTER_RESULT: ["user call result user"],
    Ability.SYSTEM: ["system user"],
    Ability.SEVERAL_SYSTEMS: ["system system user"],
    Ability.LATE_SYSTEM: ["system user reply system user", "user reply user system"],
    Ability.REPEATED_USER: ["user user"],
    Ability.REPEATED_ASSISTANT: ["user reply reply user"],
    Ability.OPENING_ASSISTANT: ["reply user", "system reply user"],
    Ability.EMPTY_ASSISTANT: ["user empty user"],
}
_TAG = re.compile(r"text-(\d+)-tag")
_SOUGHT = 64  # characters of a text, since a search for all of it is slow to set up


def sample(names: str) -> list[Json]:
    return [_TURNS[name] for name in names.split()]


def find_abilities(render: Render, tools: Sequence[Json]) -> Ability:
    """Return a template's abilities, but for `TOOLS` and `CALLS`, which depend on the form."""
    found = Ability.TURNS  # the renderer gives this up only if no other mending helps
    for ability, samples in _SAMPLES.items():
        with suppress(ApiError):
            if all(keeps_texts(render, sample(each), tools, in_order=True) for each in samples):
                found |= ability
    if render(sample("user"), [_UNDESCRIBED]):
        found |= Ability.UNDESCRIBED_TOOLS
    return found


def keeps_texts(
    render: Render, turns: list[Json], tools: Sequence[Json], *, in_order: bool = False
) -> bool:
    """Tell whether every text, call and tool of a chat of this shape reaches the prompt.

    Unlike the texts themselves, tags are found even if the template trims or escapes them, and are
    not found by chance.
    """
    numbers = count()

    def tag() -> str:
        return f"text-{next(numbers)}-tag"

    def with_function(item: Json, **fields: object) -> Json:
        return item | {"function": item["function"] | fields}

    def tagged(turn: Json) -> Json:
        turn = turn | {"content": tag()} if turn["content"].strip() else turn
        if calls := turn.get("tool_calls"):
            return turn | {
                "tool_calls": [with_function(c, arguments={"key": tag()}) for c in calls]
            }
        return turn

    tools = [with_function(tool, description=tag()) for tool in tools]
    prompt = render([tagged(turn) for turn in turns], tools)
    found = list(dict.fromkeys(map(int, _TAG.findall(prompt))))
    of_turns = [number for number in found if number >= len(tools)]
    is_whole = set(found).issuperset(range(next(numbers)))
    return is_whole and (not in_order or of_turns == sorted(of_turns))


def shows_texts(prompt: str, turns: list[Json]) -> bool:
    """Tell whether a prompt has every turn's text and the names of its calls, whole and in order.

    This takes no rendering, but it misses a text that the template has changed or moved.
    """
    at = 0
    for turn in turns:
        names = [call["function"]["name"] for call in turn.get("tool_calls") or ()]
        for text in turn["content"].strip(), *names:
            at = prompt.find(text[:_SOUGHT], at)
            if at < 0 or not prompt.startswith(text, at):
                return False
            at += len(text)
    return True
