"""Limits on the sequences that await their first token, which also bound every worker's queue."""

from collections.abc import Sequence

from router.dispatch.generation import Generation
from router.errors import ApiError
from router.settings import RouterSettings

_RETRY_AFTER_S = 1


class AdmissionLimiter:
    def __init__(self, settings: RouterSettings) -> None:
        self._settings = settings
        self._waiting: set[Generation] = set()
        self._tokens = 0

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self, sequences: int = 1, tokens: int = 1) -> None:
        for count, more, limit, unit in (
            (len(self), sequences, self._settings.max_waiting, "sequences"),
            (self._tokens, tokens, self._settings.max_waiting_tokens, "prompt tokens"),
        ):
            if count + more > limit:
                message = f"{count} {unit} are waiting, and the limit is {limit}; try again later"
                headers = {"Retry-After": str(_RETRY_AFTER_S)}
                raise ApiError(429, message, code="rate_limit_exceeded", headers=headers)

    def add(self, generations: Sequence[Generation]) -> None:
        tokens = sum(len(generation.request.prompt) for generation in generations)
        self.check_room(len(generations), tokens)
        self._waiting.update(generations)
        self._tokens += tokens

    def discard(self, generation: Generation) -> None:
        if generation in self._waiting:
            self._waiting.remove(generation)
            self._tokens -= len(generation.request.prompt)
