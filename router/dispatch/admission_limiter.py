"""Limits on the sequences that await their first token, which also bound every worker's queue."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from router.dispatch.generation import Generation
from router.errors import overloaded
from router.settings import RouterSettings


class AdmissionLimiter:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._waiting: set[Generation] = set()
        self._tokens = self._prompt_logprobs = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self, sequences: int = 1, tokens: int = 1, logprobs: int = 0) -> None:
        settings = self._settings
        for count, more, limit, unit in (
            (len(self), sequences, settings.max_waiting, "sequences"),
            (self._tokens, tokens, settings.max_waiting_tokens, "prompt tokens"),
            (self._prompt_logprobs, logprobs, settings.max_prompt_logprobs, "prompt log-probs"),
        ):
            if count + more > limit:
                raise overloaded(f"{count} {unit} are waiting, and the limit is {limit}")

    @contextmanager
    def admit(self, generations: Sequence[Generation]) -> Iterator[None]:
        """Count a request's choices until `discard`, and their prompts' log-probs for the block."""
        tokens = sum(len(generation.request.prompt) for generation in generations)
        logprobs = sum(generation.num_prompt_logprobs for generation in generations)
        self.check_room(len(generations), tokens, logprobs)
        self._waiting.update(generations)
        self._tokens += tokens
        self._prompt_logprobs += logprobs
        try:
            yield
        finally:
            self._prompt_logprobs -= logprobs

    def discard(self, generation: Generation) -> None:
        if generation in self._waiting:
            self._waiting.remove(generation)
            self._tokens -= len(generation.request.prompt)
