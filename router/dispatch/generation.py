"""A request's truth. Workers hold only attempts at it, each under an id of its own."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from router.fleet.load import LoadEstimate
from router.fleet.placement import WorkerPair
from router.text.detokenizer import Detokenizer
from router.text.stop_strings import StopStrings
from stage.api import FinishReason, Output, PrefillStats, Request, Token


class OutputDelta(NamedTuple):
    """One output and the text that it sets free."""

    choice: int
    token: Token | None  # none if no tokens were asked for
    text: str
    offset: int  # where the token's own text begins
    finish_reason: FinishReason | None


@dataclass(slots=True)
class Timeline:
    """By the router's monotonic clock. The marks after the first come with the first token."""

    arrived: float = field(default_factory=time.monotonic)
    started: float = 0.0  # computing the prompt
    computed: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0

    def mark_prompt(self, prefill_stats: PrefillStats, now: float, is_split: bool) -> None:
        """A worker's wall clock may differ from ours, so its marks are kept in order by force."""
        offset = now - time.time()
        self.first_token = now
        self.computed = (
            min(max(prefill_stats.computed_at + offset, self.arrived), now) if is_split else now
        )
        self.started = min(max(prefill_stats.started_at + offset, self.arrived), self.computed)

    @property
    def intervals(self) -> dict[str, float]:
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
    pair: WorkerPair | None = None
    estimate: LoadEstimate = field(init=False)

    attempts: int = 0
    resumes: int = 0  # the attempts that a fault has ended
    crashes: int = 0  # workers lost under it since its last token
    failed_handoffs: int = 0  # likewise

    prefill_stats: PrefillStats = field(default_factory=PrefillStats)
    tokens: list[int] = field(default_factory=list)  # its outputs so far
    depths: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    _characters: int = 0

    @property
    def num_outputs(self) -> int:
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

    def add_output(self, output: Output, now: float) -> OutputDelta:
        """Count in a token, a good end, or both. A stop string may bring the end sooner."""
        token, finish_reason = output.token, output.finish_reason
        if output.prefill_stats:
            self._take_report(output.prefill_stats, now)
        self.timeline.last_token = now
        if token:
            self.tokens.append(token.id)
            self.depths.append(token.depth)

        new = ""
        if token and (output.finish_reason is not FinishReason.STOP or self.stops.is_included):
            new = self.detokenizer.push(token.id)
        if finish_reason:
            new += self.detokenizer.flush()
        offset, self._characters = self._characters, self._characters + len(new)
        may_match = self.num_outputs > self.request.params.min_tokens
        text = self.stops.push(new, may_match=may_match, is_last=finish_reason is not None)
        return OutputDelta(
            self.choice,
            token,
            text,
            offset,
            FinishReason.STOP if self.stops.has_matched else finish_reason,
        )

    def _take_report(self, prefill_stats: PrefillStats, now: float) -> None:
        """Followers use their leader's scores, since a prompt that is scored can take no hit."""
        assert self.pair is not None
        self.crashes = self.failed_handoffs = 0
        if self.tokens:  # the client has had the first report
            self.prefill_stats = replace(
                self.prefill_stats, transferred_tokens=prefill_stats.transferred_tokens
            )
            return
        self.prefill_stats = replace(
            prefill_stats,
            prompt_logprobs=prefill_stats.prompt_logprobs or self.prefill_stats.prompt_logprobs,
        )
        self.timeline.mark_prompt(prefill_stats, now, self.pair.is_split)
        for follower in self.followers:
            follower.prefill_stats = PrefillStats(prompt_logprobs=prefill_stats.prompt_logprobs)
            follower.pair = self.pair  # where their prompt is cached now
