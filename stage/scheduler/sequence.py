"""A request inside an engine: where it is in its life, and what it needs next."""

from dataclasses import dataclass, field
from enum import Enum, auto

from stage.api import Leg, Request
from stage.cache.layout import pages_for


class RequestStatus(Enum):
    WAITING = auto()  # for an offer, for pages or for a slot
    RECEIVING = auto()  # an import has its pages, and reads are filling them
    ACTIVE = auto()  # it has a slot and runs
    TRANSFERRING = auto()  # an export is computed, and its pages wait to be read
    FINISHED = auto()


class WorkKey(Enum):
    PROMPT_ATOMIC = auto()  # a chunk of the prompt, through the prelude and every loop
    DECODE_PRELUDE = auto()
    DECODE_RECURRENT = auto()
    DECODE_CODA = auto()


@dataclass(eq=False, slots=True)
class Sequence:
    """Compared by identity, so a late result cannot reach a new request with the same id."""

    request: Request
    arrival: int
    status: RequestStatus = RequestStatus.WAITING
    work: WorkKey | None = None
    pages: list[int] = field(default_factory=list)
    slot: int | None = None

    # Progress, counted when work is submitted.
    computed: int = 0  # tokens that have been through every loop
    depth: int = 0  # loops run on the newest token

    # Who else may be touching its pages.
    tickets: int = 0
    lease: str | None = None

    @property
    def order(self) -> tuple[int, int]:
        return self.request.priority, self.arrival

    @property
    def prompt_len(self) -> int:
        return len(self.request.prompt)

    @property
    def prompt_pages(self) -> list[int]:
        return self.pages[: pages_for(self.prompt_len)]

    @property
    def final_len(self) -> int:
        """The most tokens that it will ever keep KV for. The last output is never fed back."""
        if self.request.leg is Leg.EXPORT:
            return self.prompt_len
        return self.prompt_len + self.request.params.max_tokens - 1
