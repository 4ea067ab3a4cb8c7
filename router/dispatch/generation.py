"""The router's state for each choice. Workers hold only attempts, each under its own id."""

import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import Struct

from router.dispatch.suspicion import Suspicion
from router.fleet.load import LoadEstimate
from router.fleet.placement import WorkerPair
from router.messages import attempt_id
from router.text.detokenizer import Detokenizer
from router.text.events import Event, ReasoningDelta, TextDelta
from router.text.parsers.reply_parser import ReplyParser
from router.text.stop_strings import StopStrings
from stage.api import FinishReason, Output, PrefillStats, Request, Token, prefix_hashes

_MAX_INTERRUPTIONS = 4  # that a generation remembers


class OutputDelta(Struct, gc=False):
    """An output delta is one output of a choice, with the events that are now safe to send."""

    choice: int
    token: Token | None  # None if no tokens were asked for
    events: Sequence[Event]
    offset: int  # where the token's own text begins in the choice's text
    finish_reason: FinishReason | None
    is_reasoning: bool  # whether the token is part of the thought


@dataclass(slots=True)
class Timeline:
    """A timeline holds a generation's monotonic times. All but `arrived` are 0 before a token."""

    arrived: float = field(default_factory=time.monotonic)
    started: float = 0.0  # when a worker began to compute the prompt
    computed: float = 0.0  # when the prompt was done
    first_token: float = 0.0
    last_token: float = 0.0

    def record_prefill(self, stats: PrefillStats, now: float, is_split: bool) -> None:
        """Record the prompt's times, clamped into order since a worker's clock may differ."""
        offset = now - time.time()
        self.first_token = now
        self.computed = min(max(stats.computed_at + offset, self.arrived), now) if is_split else now
        self.started = min(max(stats.started_at + offset, self.arrived), self.computed)

    @property
    def intervals(self) -> dict[str, float]:
        """Return the length of each interval in seconds, in chronological order."""
        return {
            "queue": self.started - self.arrived,
            "prefill": self.computed - self.started,
            "transfer": self.first_token - self.computed,
            "decode": self.last_token - self.first_token,
        }


@dataclass(frozen=True)
class Interruption:
    """An interruption is the end of an attempt that another attempt has to continue."""

    after_s: float  # since the generation arrived
    outputs: int  # so far
    prefill: str
    decode: str
    cause: str
    stalled_s: float | None = None  # until the next token


class Version(NamedTuple):
    name: str
    weights: int  # their fingerprint, since a name may be used again
    first_output: int


@dataclass(eq=False, slots=True)
class Generation:
    """A generation is one choice of a request. Each prompt's first choice leads the others."""

    request: Request
    prefixes: Sequence[bytes]
    detokenizer: Detokenizer
    stops: StopStrings = field(default_factory=StopStrings)
    parser: ReplyParser | None = None  # None if the reply is plain text
    choice: int = 0
    is_follower: bool = False
    followers: list["Generation"] = field(default_factory=list)
    echo: Sequence[str] = ()  # the text of each prompt token, if the reply echoes the prompt
    pixels: Sequence[Callable[[], Awaitable[bytes]]] = ()  # of each frame of its request
    adapter_name: str = ""
    versions: list[Version] = field(default_factory=list)
    timeline: Timeline = field(default_factory=Timeline)

    # The latest attempt.
    attempt: str = ""
    pair: WorkerPair | None = None
    estimate: LoadEstimate = field(init=False)

    attempts: int = 0
    resumes: int = 0  # the attempts that a fault has ended
    interruptions: tuple[Interruption, ...] = ()  # the latest ones, oldest first
    suspicion: Suspicion = field(default_factory=Suspicion)
    failed_handoffs: int = 0  # since its last token

    prefill_stats: PrefillStats = field(default_factory=PrefillStats)
    tokens: list[int] = field(default_factory=list)  # the outputs so far
    depths: list[int] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    _text_length: int = 0

    @property
    def tenant(self) -> str:
        return self.request.tenant

    @property
    def num_outputs(self) -> int:
        return len(self.tokens)

    @property
    def num_prompt_logprobs(self) -> int:
        """The log-probs that scoring its prompt makes, with the alternatives."""
        alternatives = self.request.params.prompt_logprobs
        return 0 if alternatives is None else len(self.request.prompt) * (1 + alternatives)

    @property
    def ends_with_calls(self) -> bool:
        """Whether the model has ended its turn by itself, having called a tool."""
        has_stopped = self.finish_reason is FinishReason.STOP and not self.stops.matched
        return has_stopped and bool(self.parser and self.parser.num_calls)

    @property
    def awaits_scores(self) -> bool:
        """Whether its reply must begin with something about the prompt that has yet to come."""
        params = self.request.params
        is_scored = params.prompt_logprobs is not None or params.exit_from is not None
        return is_scored and not self.timeline.first_token

    def next_attempt(self, router: str) -> Request:
        """Build the next attempt. Prompt log-probs are requested once, as they bypass the cache."""
        request = self.request
        attempt = attempt_id(router, request.id, self.attempts)
        return replace(
            request,
            id=attempt,
            attempt=attempt,
            params=replace(request.params, prompt_logprobs=None) if self.tokens else request.params,
            is_resumed=self.attempts > 0,
            outputs=tuple(self.tokens),
            depths=tuple(self.depths),
            page_hashes=b"".join(self.prefixes),
        )

    def record_interruption(self, cause: str) -> None:
        assert self.pair is not None
        after_s, pair = time.monotonic() - self.timeline.arrived, self.pair
        latest = Interruption(after_s, self.num_outputs, pair.prefill.id, pair.decode.id, cause)
        self.interruptions = (*self.interruptions, latest)[-_MAX_INTERRUPTIONS:]

    def add_output(self, output: Output, now: float) -> OutputDelta:
        """Add a token, a normal finish, or both. Its text may finish the generation early."""
        token, finish_reason = output.token, output.finish_reason
        if output.prefill_stats:
            self._record_prefill(output.prefill_stats, now)
        self.timeline.last_token = now
        new_text, hidden_text, params, stops = "", "", self.request.params, self.stops
        if token:
            self.tokens.append(token.id)
            self.depths.append(token.depth)
            if token.id not in params.stop_token_ids:
                new_text = self.detokenizer.push(token.id)
                hidden_text = stops.hidden.get(token.id, "")
            elif stops.include_in_output:
                new_text = self.detokenizer.push(token.id)
        if finish_reason:
            new_text += self.detokenizer.flush()
        offset = self._text_length
        self._text_length += len(new_text)
        text, is_last, parser = new_text, finish_reason is not None, self.parser
        reasoning, is_reasoning = "", False
        if parser and not (thought := parser.thought).is_over:
            was_thinking = thought.is_thinking
            reasoning, text = thought.push(text, is_last, finish_reason is FinishReason.LENGTH)
            is_reasoning = was_thinking or thought.is_thinking
        if stops.strings:  # they see only the answer
            may_match = self.num_outputs > params.min_tokens
            hidden_text = "" if is_reasoning else hidden_text
            text = stops.push(text, hidden_text, may_match=may_match, is_last=is_last)
            if stops.matched:
                finish_reason = FinishReason.STOP
        events: Sequence[Event] = (TextDelta(text),) if text else ()
        if parser and (answer := parser.answer).tools:
            ends_turn = finish_reason is FinishReason.STOP and not stops.matched
            events = answer.push(text, finish_reason is not None, ends_turn)
            if answer.is_done and not finish_reason:
                finish_reason = FinishReason.STOP
        if reasoning:
            events = (ReasoningDelta(reasoning), *events)
        return OutputDelta(self.choice, token, events, offset, finish_reason, is_reasoning)

    def _record_prefill(self, stats: PrefillStats, now: float) -> None:
        assert self.pair is not None
        self.failed_handoffs = 0
        known, since = self.prefill_stats, now - self.timeline.arrived
        self.interruptions = tuple(
            replace(each, stalled_s=each.stalled_s or since - each.after_s)
            for each in self.interruptions
        )
        if self.tokens:  # resumed: the client has already seen the first attempt's stats
            self.prefill_stats = replace(known, transferred_tokens=stats.transferred_tokens)
            return
        logprobs = stats.prompt_logprobs or known.prompt_logprobs
        self.prefill_stats = replace(stats, prompt_logprobs=logprobs)
        self.timeline.record_prefill(stats, now, self.pair.is_split)
        # Followers reuse the leader's prompt log-probs, since computing them bypasses the cache.
        for follower in self.followers:
            follower.prefill_stats = PrefillStats(prompt_logprobs=stats.prompt_logprobs)
            follower.pair = self.pair  # these workers now have the prompt cached


def bind(choices: Sequence[Generation], version: str, **of_namespace: int) -> None:
    """Give a request's next tokens to these weights, or to this adapter, and rename its pages."""
    renamed: dict[int, list[bytes]] = {}  # by the identity of a prompt, which its choices share
    for choice in (each for each in choices if not each.finish_reason):
        earlier = [each for each in choice.versions if each.first_output < choice.num_outputs]
        latest = Version(version, of_namespace["weights"], choice.num_outputs)
        choice.versions = (
            earlier if earlier and earlier[-1][:2] == latest[:2] else [*earlier, latest]
        )
        request = choice.request
        if (namespace := replace(request.namespace, **of_namespace)) != request.namespace:  # type: ignore[arg-type]
            if (key := id(request.prompt)) not in renamed:
                renamed[key] = prefix_hashes(request.prompt, namespace.root, request.media)
                del renamed[key][len(choice.prefixes) :]
            choice.request, choice.prefixes = replace(request, namespace=namespace), renamed[key]
