"""Turning texts into windows of tokens that fit the model's context."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from pdloop.sweep.server import Server
from pdloop.sweep.texts import Chat, ScoredText

_PIECE_CHARACTERS = 2**15  # few enough for one call of /tokenize


class ScoringWindow(NamedTuple):
    place: str
    tokens: list[int]
    first: int  # the first token that is scored; those before it are its prompt


def cut_windows(
    server: Server, texts: Iterable[ScoredText | Chat], size: int, max_tokens: int | None
) -> Iterator[ScoringWindow]:
    """Yield windows in which each token is scored once, up to `max_tokens` of them.

    Nothing predicts a window's first token, so a window begins with the last of the one before.
    """
    left = max_tokens
    for text in texts:
        tokens, first = _chat(server, text) if isinstance(text, Chat) else _prompt(server, text)
        first, stop = max(first, 1), len(tokens)
        if left is not None:
            stop = min(stop, first + left)
            left -= max(0, stop - first)
        start = max(0, min(first - max(1, size // 2), stop - size))
        while first < stop:
            end = min(stop, start + size)
            yield ScoringWindow(text.place, tokens[start:end], first - start)
            start, first = end - 1, end
        if left == 0:
            return


def _prompt(server: Server, text: ScoredText) -> tuple[list[int], int]:
    if not isinstance(text.prompt, str):
        server.check_ids(text.place, text.prompt)
        return text.prompt, 0
    prompt = _encode(server, text.place, text.prompt)
    if text.completion is None:
        return prompt, 0
    tokens = _encode(server, text.place, text.prompt + text.completion)
    return tokens, _shared(tokens, prompt)


def _chat(server: Server, chat: Chat) -> tuple[list[int], int]:
    """Return the tokens, and where the assistant's last turn begins, if that ends the chat."""

    def render(messages: list[dict[str, Any]], is_open: bool) -> list[int]:
        fields = {"messages": messages, "tools": chat.tools, "add_generation_prompt": is_open}
        return server.tokenize(chat.place, fields)

    tokens, (*earlier, last) = render(chat.messages, is_open=False), chat.messages
    has_reply = earlier and last["role"] == "assistant"
    return tokens, _shared(tokens, render(earlier, is_open=True)) if has_reply else 0


def _encode(server: Server, place: str, text: str) -> list[int]:
    """Tokenize a long text in pieces. Each but the first begins with a space, as a word does."""
    tokens, start = list[int](), 0
    while start < len(text):
        stop = start + _PIECE_CHARACTERS
        if stop < len(text) and (space := text.rfind(" ", start, stop)) > start:
            stop = space
        fields = {"prompt": text[start:stop], "add_special_tokens": not start}
        tokens, start = tokens + server.tokenize(place, fields), stop
    return tokens


def _shared(tokens: list[int], context: list[int]) -> int:
    pairs = enumerate(zip(tokens, context, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), len(context))
