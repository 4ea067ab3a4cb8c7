"""Limits on the sequences that await their first token, and on what unsent replies hold."""

from collections.abc import Sequence

from router.counters import Resource, SharedCounters
from router.dispatch.generation import Generation
from router.errors import ApiError, overloaded
from router.settings import RouterSettings

_OPEN_ENDED_TOKENS = 1024  # reserved for a choice that only the context limits


class LogprobReservation:
    """A request's count against the limit on log-probs, which lasts until its reply is sent.

    A reply that is not streamed holds a log-prob for each token, and one for each alternative.
    If it reports them, they are reserved at once. Whatever is not reserved counts as it comes.
    """

    def __init__(self, generations: Sequence[Generation], is_streamed: bool, context: int) -> None:
        self.generations, self.is_streamed = generations, is_streamed
        self.tenant = generations[0].tenant
        self._scored = self.logprobs = sum(each.num_prompt_logprobs for each in generations)
        for request in () if is_streamed else (each.request for each in generations):
            tokens, alternatives = request.params.max_tokens, request.params.logprobs
            if len(request.prompt) + tokens == context:
                tokens = min(tokens, _OPEN_ENDED_TOKENS)
            self.logprobs += 0 if alternatives is None else tokens * (1 + alternatives)

    @property
    def held(self) -> int:
        return self._scored + sum(
            each.num_outputs * (1 + (each.request.params.logprobs or 0))
            for each in self.generations
        )


class AdmissionLimiter:
    """The limits hold for all routers together. The length counts only this router's sequences."""

    def __init__(self, settings: RouterSettings, counters: SharedCounters) -> None:
        self._counters, self._max_logprobs = counters, settings.max_prompt_logprobs
        self._waiting: set[Generation] = set()
        self._tenants = settings.tenants or {}
        self._limits = {
            Resource.SEQUENCES: (settings.max_waiting, "sequences"),
            Resource.PROMPT_TOKENS: (settings.max_waiting_tokens, "prompt tokens"),
            Resource.LOGPROBS: (self._max_logprobs, "output and prompt log-probs"),
        }

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self, tenant: str) -> None:
        """Refuse if there is no room for even the smallest request."""
        self._take(tenant, sequences=1, tokens=1, logprobs=0)
        self._add(tenant, sequences=-1, tokens=-1)

    def admit(self, reservation: LogprobReservation) -> None:
        """Count a request's choices until `discard`, and its log-probs until `release`."""
        if reservation.logprobs > self._max_logprobs:
            raise self._too_large(reservation)
        generations = reservation.generations
        tokens = sum(len(generation.request.prompt) for generation in generations)
        self._take(reservation.tenant, len(generations), tokens, reservation.logprobs)
        self._waiting.update(generations)

    def discard(self, generation: Generation) -> None:
        if generation in self._waiting:
            self._waiting.remove(generation)
            self._add(generation.tenant, sequences=-1, tokens=-len(generation.request.prompt))

    def recount(self, reservation: LogprobReservation) -> ApiError | None:
        """Count what a reply has grown by. Return an error if it may grow no further.

        Replies that together pass the limit keep new requests out, and are ended only at twice it.
        """
        if reservation.is_streamed or (growth := reservation.held - reservation.logprobs) <= 0:
            return None
        reservation.logprobs += growth
        self._add(reservation.tenant, logprobs=growth)
        if reservation.logprobs > self._max_logprobs:
            return self._too_large(reservation)
        if self._counters.refuses(Resource.LOGPROBS, 2 * self._max_logprobs, reservation.tenant):
            total = self._counters.total(Resource.LOGPROBS)
            return overloaded(f"replies hold {total} log-probs; the limit is {self._max_logprobs}")
        return None

    def release(self, reservation: LogprobReservation) -> None:
        self._add(reservation.tenant, logprobs=-reservation.logprobs)
        reservation.logprobs = 0

    def _too_large(self, reservation: LogprobReservation) -> ApiError:
        problem = f"the reply takes {reservation.logprobs} log-probs, one for each token and"
        problem += f" alternative, but the limit is {self._max_logprobs}"
        return ApiError(
            400, f"{problem}; stream it, or lower max_tokens, n or logprobs", "logprobs"
        )

    def _take(self, tenant: str, sequences: int, tokens: int, logprobs: int) -> None:
        """Add first and check then, so that two routers cannot both take the last of the room."""
        self._add(tenant, sequences, tokens, logprobs)
        if problem := self._find_excess(tenant, sequences, tokens, logprobs):
            self._add(tenant, -sequences, -tokens, -logprobs)
            raise overloaded(problem)

    def _find_excess(self, tenant: str, *amounts: int) -> str | None:
        counters, named = self._counters, self._tenants.get(tenant)
        if named and (limit := named.max_waiting):
            own = counters.total(Resource.SEQUENCES, tenant)
            if own > max(limit, amounts[0]):
                return (
                    f"{own - amounts[0]} of this tenant's sequences wait, and its limit is {limit}"
                )
        for (resource, (limit, unit)), amount in zip(self._limits.items(), amounts, strict=True):
            if counters.refuses(resource, limit, tenant, amount):
                waiting = counters.total(resource) - amount
                return f"{waiting} {unit} are waiting, and the limit is {limit}"
        return None

    def _add(self, tenant: str, sequences: int = 0, tokens: int = 0, logprobs: int = 0) -> None:
        for resource, amount in zip(self._limits, (sequences, tokens, logprobs), strict=True):
            self._counters.add(resource, amount, tenant)
