"""A request's truth. Workers hold only attempts at it, each under an id of its own."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from typing import NamedTuple

from router.fleet.load import Booking
from router.fleet.placement import Route
from router.text.detokenizer import Detokenizer, StopStrings
from stage.api import Finish, Output, PromptReport, Request, Token


class Ending(StrEnum):
    STOP = "stop"
    LENGTH = "length"
    ABORT = "abort"  # its client left, or another choice of its request failed
    ERROR = "error"


class Piece(NamedTuple):
    """One output and the text that it sets free."""

    choice: int
    token: Token | None  # none if no tokens were asked for
    text: str
    offset: int  # where the token's own text begins
    finish: Ending | None


@dataclass(slots=True)
class Timeline:
    """By the router's monotonic clock. The marks after the first come with the first token."""

    arrived: float = field(default_factory=time.monotonic)
    started: float = 0.0  # computing the prompt
    computed: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0

    def mark_prompt(self, report: PromptReport, now: float, is_split: bool) -> None:
        """A worker's wall clock may differ from ours, so its marks are kept in order by force."""
        offset = now - time.time()
        self.first_token = now
        self.computed = (
            min(max(report.computed_at + offset, self.arrived), now) if is_split else now
        )
        self.started = min(max(report.started_at + offset, self.arrived), self.computed)

    @property
    def phases(self) -> dict[str, float]:
        """The seconds of each, in order."""
        return {
            "queue": self.started - self.arrived,
            "prefill": self.computed - self.started,
            "transfer": self.first_token - self.computed,
            "decode": self.last_token - self.first_token,
        }


@dataclass(eq=False)
class Generation:
    """One choice. Of those with the same prompt, the first leads and the others follow it."""

    request: Request
    prefixes: Sequence[bytes]
    detokenizer: Detokenizer
    stops: StopStrings = field(default_factory=StopStrings)
    choice: int = 0
    is_follower: bool = False
    followers: list["Generation"] = field(default_factory=list)
    echo: Sequence[str] = ()  # each prompt token's share of the text, if the reply begins with it
    timeline: Timeline = field(default_factory=Timeline)

    # Its latest attempt.
    attempt: str = ""
    route: Route | None = None
    booking: Booking = field(init=False)

    attempts: int = 0
    resumes: int = 0  # the attempts that a fault has ended
    crashes: int = 0  # workers lost under it since its last token
    failed_handoffs: int = 0  # likewise

    report: PromptReport = field(default_factory=PromptReport)
    tokens: list[int] = field(default_factory=list)  # its outputs so far
    depths: list[int] = field(default_factory=list)
    ending: Ending | None = None
    _characters: int = 0

    @property
    def outputs(self) -> int:
        return len(self.tokens)

    def next_attempt(self) -> Request:
        """A prompt is scored only once, so that a later attempt can use the prefix cache."""
        request = self.request
        return replace(
            request,
            id=f"{request.id}.{self.attempts}",
            params=replace(request.params, prompt_logprobs=None) if self.tokens else request.params,
            is_resumed=self.attempts > 0,
            outputs=tuple(self.tokens),
            depths=tuple(self.depths),
        )

    def take(self, output: Output, now: float) -> Piece:
        """Count in a token, a good end, or both. A stop string may bring the end sooner."""
        token, finish = output.token, Ending(output.finish) if output.finish else None
        if output.prompt:
            self._take_report(output.prompt, now)
        self.timeline.last_token = now
        if token:
            self.tokens.append(token.id)
            self.depths.append(token.depth)

        new = ""
        if token and (output.finish is not Finish.STOP or self.stops.is_included):
            new = self.detokenizer.push(token.id)
        if finish:
            new += self.detokenizer.rest()
        offset, self._characters = self._characters, self._characters + len(new)
        may_match = self.outputs > self.request.params.min_tokens
        text = self.stops.push(new, may_match=may_match, is_last=finish is not None)
        return Piece(
            self.choice, token, text, offset, Ending.STOP if self.stops.has_matched else finish
        )

    def _take_report(self, report: PromptReport, now: float) -> None:
        """Followers use their leader's scores, since a prompt that is scored can take no hit."""
        assert self.route is not None
        self.crashes = self.failed_handoffs = 0
        if self.tokens:  # the client has had the first report
            self.report = replace(self.report, transferred_tokens=report.transferred_tokens)
            return
        self.report = replace(report, scores=report.scores or self.report.scores)
        self.timeline.mark_prompt(report, now, self.route.is_split)
        for follower in self.followers:
            follower.report = PromptReport(scores=report.scores)
            follower.route = self.route  # where their prompt is cached now
