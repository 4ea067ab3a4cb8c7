"""Mending a chat's turns for a template that cannot take them as they are.

A turn is mended by what comes before it and never by what follows, so that a longer conversation
keeps the prompt of a shorter one as its prefix.
"""

import json
import re
import uuid
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from enum import Flag, auto
from itertools import chain, groupby

from router.text.conversation import Json
from router.text.markers import END_THINK, THINK
from router.text.parsers.forms import ToolForm

_INSTRUCTIONS = """\
You can call these tools. Each line describes one, with a JSON schema of its parameters.
<tools>
{tools}
</tools>

To call a tool, write its name and its arguments like this:
{example}

When you have the results that you need, answer in plain words."""

_SYSTEM_ROLES = "system", "developer"  # templates know only the older name
_FILLERS: dict[str, Json] = {  # the turn that goes before one of this role, to keep alternating
    "user": {"role": "assistant", "content": "Noted."},
    "assistant": {"role": "user", "content": ""},
}
# A template gets these stand-ins in place of text that it would drop. Clients cannot guess them.
_TEXT_BEFORE_CALL, _QUOTED_END_THINK = uuid.uuid4().hex, uuid.uuid4().hex
_TEXT_STAND_IN = re.compile(rf"({_TEXT_BEFORE_CALL}\d+_)")


class Ability(Flag):
    """An ability is something that a template can write, in its place and without loss."""

    TURNS = auto()  # more than one
    TOOLS = auto()  # their declarations
    UNDESCRIBED_TOOLS = auto()
    CALLS = auto()  # and their results
    SEVERAL_CALLS = auto()
    TEXT_BESIDE_CALLS = auto()
    USER_AFTER_RESULT = auto()
    SYSTEM = auto()
    SEVERAL_SYSTEMS = auto()
    LATE_SYSTEM = auto()
    REPEATED_USER = auto()
    REPEATED_ASSISTANT = auto()
    OPENING_ASSISTANT = auto()
    EMPTY_ASSISTANT = auto()


class MendedChat:
    """A history is a chat's turns and tools, rewritten to need only the abilities in `can`."""

    def __init__(
        self, messages: list[Json], tools: Sequence[Json], form: ToolForm, can: Ability
    ) -> None:
        self._form, self._can = form, can
        self._texts_before_calls: dict[str, str] = {}  # by their stand-ins
        self.tools = tools if Ability.TOOLS in can else ()
        if Ability.UNDESCRIBED_TOOLS not in can:
            self.tools = [t | {"function": {"description": ""} | t["function"]} for t in self.tools]
        described = _describe(tools, form) if tools and not self.tools else ""
        turns = self._place_system_turns(messages, described)
        turns = self._fit_calls(turns) if Ability.CALLS in can else self._write_calls(turns)
        self.turns = list(map(_quote_markers, self._alternate(self._join_repeats(turns))))
        if Ability.TURNS not in can and len(self.turns) > 1:
            lines = (f"{turn['role']}: {turn['content']}" for turn in self.turns)
            self.turns = [{"role": "user", "content": "\n\n".join(lines)}]

    def complete(self, prompt: str) -> str:
        """Replace the stand-ins in a rendered prompt with the texts that they stand for."""
        *pieces, rest = _TEXT_STAND_IN.split(prompt.replace(_QUOTED_END_THINK, END_THINK))
        texts, parts = dict(self._texts_before_calls), []
        for piece, stand_in in zip(pieces[::2], pieces[1::2], strict=True):
            text = texts.pop(stand_in, "")  # a template may name the tool again at its result
            parts.append(self._form.put_text_before_call(piece, text) if text else piece)
        return "".join([*parts, rest])

    def _place_system_turns(self, messages: list[Json], described: str) -> Iterator[Json]:
        """Leave each system turn where it is, as a user's text if need be."""
        can = self._can
        others = (i for i, turn in enumerate(messages) if turn["role"] not in _SYSTEM_ROLES)
        count = next(others, len(messages))
        leading, rest = [turn | {"role": "system"} for turn in messages[:count]], messages[count:]
        if described or (count > 1 and Ability.SEVERAL_SYSTEMS not in can):
            added = [{"role": "system", "content": described}] if described else []
            leading = [_join(leading + added, "\n\n")]
        if leading and Ability.SYSTEM not in can:
            taken = int(bool(rest) and rest[0]["role"] == "user")
            leading, rest = [_join(leading + rest[:taken], "\n\n") | {"role": "user"}], rest[taken:]
        yield from leading
        late = {"role": "system" if Ability.LATE_SYSTEM in can else "user"}
        yield from (turn | late if turn["role"] in _SYSTEM_ROLES else turn for turn in rest)

    def _fit_calls(self, turns: Iterable[Json]) -> Iterator[Json]:
        template_id, ids, index = self._form.template_id, dict[str, str](), 0
        for turn in turns if Ability.SEVERAL_CALLS in self._can else _split_calls(turns):
            calls = []
            for call in turn.get("tool_calls") or ():
                ids[call["id"]] = template_id(call["id"], call["function"]["name"], index)
                calls.append(call | {"id": ids[call["id"]]})
                index += 1
            if calls:
                yield from self._fit_turn(turn, calls)
            elif turn["role"] == "tool":
                given = turn["tool_call_id"]
                yield turn | {"tool_call_id": ids.get(given) or template_id(given, "tool", index)}
            else:
                yield turn

    def _fit_turn(self, turn: Json, calls: list[Json]) -> Iterator[Json]:
        if Ability.TEXT_BESIDE_CALLS not in self._can:
            text, turn = turn["content"], turn | {"content": ""}
            if text.strip() and self._form.marker:  # it goes where the model wrote it
                stand_in = f"{_TEXT_BEFORE_CALL}{len(self._texts_before_calls)}_"
                self._texts_before_calls[stand_in] = text
                function = calls[0]["function"]
                marked = function | {"name": stand_in + function["name"]}
                calls[0] = calls[0] | {"function": marked}
            elif text.strip():  # such a call must begin its turn
                yield {"role": "assistant", "content": text}
        yield turn | {"tool_calls": calls}

    def _write_calls(self, turns: Iterable[Json]) -> Iterator[Json]:
        """Write calls into the assistant's text, and each run of results into one user's turn."""
        for are_results, run in groupby(turns, lambda turn: turn["role"] == "tool"):
            if are_results:
                texts = (f"<tool_response>\n{turn['content']}\n</tool_response>" for turn in run)
                yield {"role": "user", "content": "\n".join(texts)}
            else:
                yield from map(self._with_written_calls, run)

    def _with_written_calls(self, turn: Json) -> Json:
        if not (calls := turn.get("tool_calls")):
            return turn
        written = self._form.write([call["function"] for call in calls])
        # A template may take all that comes before this marker for a thought, and drop it.
        written = written.replace(END_THINK, _QUOTED_END_THINK)
        text = turn["content"]
        return {"role": "assistant", "content": f"{text}\n{written}" if text else written}

    def _join_repeats(self, turns: Iterable[Json]) -> Iterator[Json]:
        needs = {"user": Ability.REPEATED_USER, "assistant": Ability.REPEATED_ASSISTANT}
        for role, run in groupby(turns, _speaker):
            if role and needs[role] not in self._can:
                yield _join(list(run), "\n")
            else:
                yield from run

    def _alternate(self, turns: Iterable[Json]) -> Iterator[Json]:
        """Add the turns that a template demands at the start, and around calls and results."""
        can, last_speaker, follows_call = self._can, "", False
        for turn in turns:
            role = _speaker(turn)
            if role == "assistant" and not last_speaker and Ability.OPENING_ASSISTANT not in can:
                yield _FILLERS["assistant"]
            if role and role == last_speaker and follows_call:
                yield from [] if Ability.USER_AFTER_RESULT in can else [_FILLERS[role]]
            is_empty = role == "assistant" and not turn["content"]
            yield (
                turn | {"content": " "} if is_empty and Ability.EMPTY_ASSISTANT not in can else turn
            )
            last_speaker, follows_call = role or last_speaker, not role and turn["role"] != "system"


def _split_calls(turns: Iterable[Json]) -> Iterator[Json]:
    """Give each call a turn, with its result next, since only their order can then pair them."""
    rest = deque(turns)
    while rest:
        turn = rest.popleft()
        if len(calls := turn.get("tool_calls") or ()) < 2:
            yield turn
            continue
        results = defaultdict[str, deque[Json]](deque)
        while rest and rest[0]["role"] == "tool":
            results[rest[0]["tool_call_id"]].append(rest.popleft())
        for call in calls:
            yield turn | {"tool_calls": [call]}
            turn = {"role": "assistant", "content": ""}
            if answers := results[call["id"]]:
                yield answers.popleft()
        yield from chain.from_iterable(results.values())


def _speaker(turn: Json) -> str:
    """Return the role of a turn that counts where roles must alternate, or else ""."""
    return turn["role"] if turn["role"] in _FILLERS and not turn.get("tool_calls") else ""


def _quote_markers(turn: Json) -> Json:
    """Hide each `</think>` that a reply only mentions, since templates drop the text before one.

    Only the first can close a thought, and only if the reply has no thought apart from its text.
    If the prompt had opened that thought, the marker begins or ends a line.
    """
    if turn["role"] != "assistant" or END_THINK not in turn["content"]:
        return turn
    before, marker, after = turn["content"].partition(END_THINK)
    is_at_edge = before[-1:] in ("", "\n") or after[:1] in ("", "\n")
    is_thought = before.lstrip().startswith(THINK) if THINK in before else is_at_edge
    if turn.get("reasoning_content") or not is_thought:
        marker = _QUOTED_END_THINK
    return turn | {"content": before + marker + after.replace(END_THINK, _QUOTED_END_THINK)}


def _join(turns: list[Json], separator: str) -> Json:
    if len(turns) == 1:
        return turns[0]
    joined = dict(turns[0])
    for key in ("content", "reasoning_content"):
        if texts := [turn[key] for turn in turns if turn.get(key) and isinstance(turn[key], str)]:
            joined[key] = separator.join(texts)
    return joined


def _describe(tools: Sequence[Json], form: ToolForm) -> str:
    return _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=form.write([{"name": "tool_name", "arguments": {"parameter_name": "value"}}]),
    )
