"""Limits on the sequences that await their first token, which also bound every worker's queue."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from router.dispatch.generation import Generation
from router.errors import overloaded
from router.settings import RouterSettings
from router.usage import Resource, Usage


class AdmissionLimiter:
    """The limits hold for all routers together. Its length is this router's own sequences."""

    def __init__(self, settings: RouterSettings, usage: Usage) -> None:
        self._usage = usage
        self._waiting: set[Generation] = set()
        self._limits = {
            Resource.SEQUENCES: (settings.max_waiting, "sequences"),
            Resource.PROMPT_TOKENS: (settings.max_waiting_tokens, "prompt tokens"),
            Resource.PROMPT_LOGPROBS: (settings.max_prompt_logprobs, "prompt log-probs"),
        }

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self) -> None:
        """Refuse if there is no room for even the smallest request."""
        self._take(1, 1, 0)
        self._add(-1, -1, 0)

    @contextmanager
    def admit(self, generations: Sequence[Generation]) -> Iterator[None]:
        """Count a request's choices until `discard`, and their prompts' log-probs for the block."""
        tokens = sum(len(generation.request.prompt) for generation in generations)
        logprobs = sum(generation.num_prompt_logprobs for generation in generations)
        self._take(len(generations), tokens, logprobs)
        self._waiting.update(generations)
        try:
            yield
        finally:
            self._add(0, 0, -logprobs)

    def discard(self, generation: Generation) -> None:
        if generation in self._waiting:
            self._waiting.remove(generation)
            self._add(-1, -len(generation.request.prompt), 0)

    def _take(self, *amounts: int) -> None:
        """Add first and check then, so that two routers cannot both take the last of the room."""
        self._add(*amounts)
        for (resource, (limit, unit)), amount in zip(self._limits.items(), amounts, strict=True):
            if (total := self._usage.total(resource)) > limit:
                self._add(*(-amount for amount in amounts))
                raise overloaded(f"{total - amount} {unit} are waiting, and the limit is {limit}")

    def _add(self, *amounts: int) -> None:
        for resource, amount in zip(self._limits, amounts, strict=True):
            self._usage.add(resource, amount)
