"""The rules of a grammar that is being written, and the trial that each of its parts must pass."""

import json
import random
from collections.abc import Iterable

import numpy as np
from llguidance import LLTokenizer

from router.text.conversation import Json
from router.text.grammars.vocabulary import create_matcher, matcher_error
from router.text.parsers.frames import FIELD

ANY = "/(?s:.*)/"


def literal(value: object) -> str:
    """Write a value as JSON. A text's JSON is also its literal in Lark, which must escape DEL."""
    return json.dumps(value, ensure_ascii=False).replace("\x7f", r"\u007f")


class GrammarError(ValueError):
    def __init__(self, place: str, problem: str) -> None:
        super().__init__(f"{place[:500]}: {problem[:500]}")


class Rules:
    def __init__(self) -> None:
        self._lines: dict[str, None] = {}  # in Lark
        self._parts: dict[str, Json] = {}  # grammars of their own, which the lines refer to
        self._num_names = 0

    def new_name(self) -> str:
        self._num_names += 1
        return f"rule{self._num_names}"

    def add(self, *lines: str) -> None:
        """Add the lines that the grammar does not have yet."""
        self._lines |= dict.fromkeys(lines)

    def name(self, body: str) -> str:
        self.add(f"{(name := self.new_name())}: {body}")
        return name

    def terminal(self, body: str) -> str:
        self.add(f"{(name := self.new_name().upper())}: {body}")
        return name

    def frame(self, frame: str, **fields: str) -> str:
        """Return a terminal for a frame, given what each of its fields may be."""
        parts = filter(None, FIELD.split(frame))
        return self.terminal(" ".join(fields.get(part) or literal(part) for part in parts))

    def one_of(self, texts: Iterable[str]) -> str:
        """Return one terminal for some texts, since the parser can weigh only so many at once."""
        return self.terminal(" | ".join(map(literal, texts)))

    def part(self, grammar: Json) -> str:
        """Return a reference to a grammar. Equal grammars are compiled once."""
        named = grammar | {"name": f"part{len(self._parts)}"}
        return f"@{self._parts.setdefault(json.dumps(grammar), named)['name']}"

    def dump(self) -> str:
        lark = {"lark_grammar": "\n".join(self._lines)}
        return json.dumps({"grammars": [lark, *self._parts.values()]})


def without(*markers: str) -> str:
    """Return an expression for any text that holds none of these markers."""
    return f"({ANY} & ~({ANY} ({' | '.join(map(literal, markers))}) {ANY}))"


def unless_empty(text: str) -> str:
    """Return the text as a literal, or nothing, since Lark has no empty literal."""
    return literal(text) if text else ""


def trial_error(vocabulary: LLTokenizer, grammar: str, steps: int = 1) -> str:
    """Compile a grammar, take some tokens and take one back, as a worker will."""
    matcher, rng = create_matcher(vocabulary, grammar), random.Random(0)
    for step in range(steps):
        bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
        if matcher.is_error():
            return matcher_error(matcher)
        allowed = np.flatnonzero(bits[: vocabulary.eos_token])
        if not allowed.size:
            return "" if step else "it allows no text"
        # A quote opens a string. Then words and spaces keep it open, as a model's would.
        wanted = vocabulary.greedy_tokenize(rng.choice(("a", " ", " a")) if step else '"')[0]
        matcher.consume_token(wanted if bits[wanted] else int(rng.choice(allowed)))
    matcher.rollback(min(steps, 1))
    return matcher_error(matcher)
