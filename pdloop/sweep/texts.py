"""Reading the user's file: plain text, or JSON Lines of prompts and chats."""

import io
import json
from pathlib import Path
from typing import Any, NamedTuple

from pdloop import checks
from stage.api import SetupError

_JSON_SUFFIXES = ".jsonl", ".ndjson", ".json"
_FORMS = 'a line should be one object with "prompt", "text" or "messages"'


class ScoredText(NamedTuple):
    """A text or token ids to score. With a completion, only that is scored."""

    place: str  # for messages
    prompt: str | list[int]
    completion: str | None = None


class Chat(NamedTuple):
    place: str
    messages: list[dict[str, Any]]
    tools: Any = None


def read_texts(path: Path) -> list[ScoredText | Chat]:
    data = checks.read(path)
    try:
        text = io.StringIO(data.decode(json.detect_encoding(data)), newline=None).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise SetupError(f"{path}, line {line}: it is not UTF-8 text; save it as that") from None
    if not text.strip():
        raise SetupError(f"{path} is empty")
    if path.suffix.lower() not in _JSON_SUFFIXES:
        return [ScoredText(str(path), text.strip("\n"))]
    lines = enumerate(text.split("\n"), start=1)
    return [_parse(f"{path}, line {number}", line) for number, line in lines if line.strip()]


def _parse(place: str, line: str) -> ScoredText | Chat:
    try:
        value = json.loads(line)
    except (ValueError, RecursionError) as error:
        cause = getattr(error, "msg", error)
        raise SetupError(
            f"{place}: it is not JSON ({cause}); put each whole value on one line"
        ) from None
    match value:
        case {"messages": [dict(), *_] as messages}:
            return Chat(place, list(messages), value.get("tools"))
        case [{"role": _}, *_]:
            return Chat(place, list(value))
        case {"prompt": str(prompt), "completion": str(completion)}:
            return ScoredText(place, prompt, completion)
        case {"completion": _}:
            raise SetupError(f'{place}: "completion" and its "prompt" should both be strings')
        case {"prompt": str(text)} | {"text": str(text)} | str(text):
            return ScoredText(place, text)
        case {"prompt": list(tokens)} if all(type(token) is int for token in tokens):
            return ScoredText(place, tokens)
    raise SetupError(f"{place}: {_FORMS}")
