"""Rewriting a chat's messages for templates that cannot take them as they are."""

import json
from collections.abc import Sequence

from router.text.conversation import Json
from router.text.parsers.forms import ToolForm

_INSTRUCTIONS = """\
You can call these tools. Each line describes one, with a JSON schema of its parameters.
<tools>
{tools}
</tools>

To call a tool, write its name and its arguments like this:
{example}

When you have the results that you need, answer in plain words."""


def with_system_role(messages: list[Json]) -> list[Json]:
    """Turn developer turns into system turns, since templates know only the older name."""
    return [m | {"role": "system"} if m["role"] == "developer" else m for m in messages]


def with_one_system_turn(messages: list[Json]) -> list[Json]:
    """Join the system and developer turns into one that leads."""
    roles = "system", "developer"
    if not any(m["role"] in roles for m in messages[1:]):
        return messages
    texts = [m["content"] for m in messages if m["role"] in roles]
    return _add_to_system_turn([m for m in messages if m["role"] not in roles], texts)


def with_one_call_a_turn(messages: list[Json]) -> list[Json]:
    turns = []
    for message in messages:
        first, *others = message.get("tool_calls") or [None]
        turns.append(message | {"tool_calls": [first]} if others else message)
        turns += ({"role": "assistant", "content": "", "tool_calls": [call]} for call in others)
    return turns


def with_template_ids(messages: list[Json], form: ToolForm) -> list[Json]:
    def convert(message: Json) -> Json:
        if calls := message.get("tool_calls"):
            return message | {"tool_calls": [c | {"id": form.template_id(c["id"])} for c in calls]}
        if message["role"] == "tool":
            return message | {"tool_call_id": form.template_id(message["tool_call_id"])}
        return message

    return list(map(convert, messages))


def with_tools_as_text(
    messages: list[Json], tools: Sequence[Json], form: ToolForm, has_system_role: bool
) -> list[Json]:
    """Describe the tools in the system turn, and write calls and results into plain turns."""
    turns, follows_result = list[Json](), False
    for message in messages:
        role, text = message["role"], message["content"]
        if calls := message.get("tool_calls"):
            written = form.write([call["function"] for call in calls])
            turns.append({"role": role, "content": f"{text}\n{written}" if text else written})
        elif role == "tool" or (role == "user" and follows_result):
            text = f"<tool_response>\n{text}\n</tool_response>" if role == "tool" else text
            if follows_result:  # some templates demand that the roles alternate
                text = f"{turns.pop()['content']}\n{text}"
            turns.append({"role": "user", "content": text})
        else:
            turns.append(message)
        follows_result = role == "tool"
    if not tools:
        return turns
    text = _INSTRUCTIONS.format(
        tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
        example=form.write([{"name": "tool_name", "arguments": {"parameter_name": "value"}}]),
    )
    if has_system_role:
        return _add_to_system_turn(turns, [text])
    return [turns[0] | {"content": f"{text}\n\n{turns[0]['content']}"}, *turns[1:]]


def _add_to_system_turn(messages: list[Json], texts: list[str]) -> list[Json]:
    if messages and messages[0]["role"] == "system":
        texts, messages = [messages[0]["content"], *texts], messages[1:]
    return [{"role": "system", "content": "\n\n".join(texts)}, *messages]
