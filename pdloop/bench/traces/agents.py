"""Agents' conversations: a folder with one JSON file for each."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple, TypeVar

import msgspec
from msgspec import Meta, Struct, field

from pdloop import checks
from pdloop.bench.traces.rows import normalise
from stage.api import SetupError

_Length = Annotated[int, Meta(ge=0, le=10**8)]
_T = TypeVar("_T")


class TraceTurn(Struct, frozen=True, kw_only=True):
    input_len: _Length = field(name="in")
    output_len: _Length = field(name="out")
    hash_ids: list[int]
    think_time: Annotated[float, Meta(ge=0, lt=1e9)] | None = None  # seconds before this turn


class _Agent(Struct):
    """An agent is a whole file, or an entry among another agent's requests."""

    requests: list[Any]
    block_size: Annotated[int, Meta(ge=1)] = 64


class TraceConversation(NamedTuple):
    block_tokens: int  # the prompt tokens that one hash id stands for
    turns: list[TraceTurn]


class _PlaceError(Exception):
    """Something is wrong at one place of a file. The message begins with that place."""


_NAMES = {
    normalise(name): name
    for name in (*TraceTurn.__struct_encode_fields__, *_Agent.__struct_encode_fields__)
}


def files_in(folder: Path) -> list[Path]:
    """Return the folder's conversations in the order of their names, without hidden files."""
    try:
        paths = sorted(path for path in folder.iterdir() if _is_conversation(path))
    except OSError as error:
        raise SetupError(f"cannot read {folder}: {error.strerror}") from None
    if not paths:
        raise SetupError(f"{folder} holds no .json file; give the folder of the conversations")
    return paths


def _is_conversation(path: Path) -> bool:
    return path.suffix.lower() == ".json" and not path.name.startswith(".")


def read(path: Path) -> TraceConversation:
    """Read one conversation. A nested agent's turns take its place among the others."""
    data = checks.read(path)
    try:
        # Only ASCII matters in a conversation, so a name in any code page does no harm.
        raw = json.loads(data.decode(json.detect_encoding(data), errors="replace"))
        agent = _convert(raw, _Agent, "the top level")
        turns = list(_turns(agent, "", agent.block_size))
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise SetupError(f"{path}, {place}: not valid JSON: {error.msg}") from None
    except (ValueError, RecursionError) as error:
        raise SetupError(f"{path} cannot be read as JSON: {error}") from None
    except _PlaceError as error:
        raise SetupError(f"{path}, {error}") from None
    if not turns:
        raise SetupError(f"{path} holds no requests")
    return TraceConversation(agent.block_size, turns)


def _turns(agent: _Agent, parent: str, block_tokens: int) -> Iterator[TraceTurn]:
    for number, raw in enumerate(agent.requests):
        place = f"{parent}requests[{number}]"
        if isinstance(raw, dict) and "requests" in map(normalise, raw):
            yield from _turns(_convert(raw, _Agent, place), f"{place}.", block_tokens)
            continue
        turn = _convert(raw, TraceTurn, place)
        # A last block that is not full may have an id or not.
        if abs(len(turn.hash_ids) * block_tokens - turn.input_len) >= block_tokens:
            raise _PlaceError(
                f"{place}: {len(turn.hash_ids):,} hash_ids do not fit {turn.input_len:,} tokens"
                f" in blocks of {block_tokens}"
            )
        yield turn


def _convert(raw: Any, kind: type[_T], place: str) -> _T:
    if isinstance(raw, dict):
        raw = {_NAMES.get(normalise(name), name): value for name, value in raw.items()}
    try:
        return msgspec.convert(raw, kind, strict=False)
    except msgspec.ValidationError as error:
        raise _PlaceError(f"{place}: {error}") from None
