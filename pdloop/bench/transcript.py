"""What one conversation has said so far, and the prompts that follow from it. No I/O."""

from typing import NamedTuple

import numpy as np

from pdloop.bench.prompts import Tokens
from pdloop.bench.workload import Turn


class TurnPrompt(NamedTuple):
    tokens: Tokens
    ideal_tokens: int  # how many of them a cache with no limit and no pages would compute


class Transcript:
    def __init__(self, turns: list[Turn]) -> None:
        self._last_use = {turn.base: turn.number for turn in turns if turn.kept}
        self._said: dict[int, Tokens] = {}  # the prompt and reply of each turn that is still needed
        self._computed: dict[int, int] = {}  # how many of those tokens the server has had KV for

    def next_prompt(self, turn: Turn, new: Tokens) -> TurnPrompt:
        if not turn.kept:
            return TurnPrompt(new, len(new))
        kept = self._said[turn.base][: turn.kept]
        reusable = min(len(kept), self._computed[turn.base])
        self._computed[turn.base] = max(len(kept), self._computed[turn.base])
        if self._last_use[turn.base] == turn.number:
            del self._said[turn.base]
        tokens = np.concatenate([kept, new])
        # Even a prompt that is wholly cached needs its last token run, for the logits.
        return TurnPrompt(tokens, max(1, len(tokens) - reusable))

    def add(self, turn: Turn, prompt: Tokens, reply: list[int] | None, reply_len: int) -> None:
        """Remember a turn. If the server named no tokens, random ones stand in for its reply."""
        if turn.number not in self._last_use:
            return
        tokens = turn.stand_in[:reply_len] if reply is None else np.array(reply, np.int32)
        self._said[turn.number] = np.concatenate([prompt, tokens])
        # A reply's last token was never run, so it has no KV.
        self._computed[turn.number] = len(prompt) + (len(reply) - 1 if reply else 0)
