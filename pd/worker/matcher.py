"""Requests' grammars, which llguidance compiles beside the engine and then follows inside it."""

import heapq
import itertools
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from router.text.grammars.budget import ThoughtBudget, unpack
from router.text.grammars.vocabulary import create_matcher, matcher_error
from stage.api import GRAMMAR_ERROR, Request
from stage.grammar import Mask
from transport.mailbox import Mailbox

_THREADS = 4  # so that one slow grammar does not hold up the next
_STACK_BYTES = 2**24  # more than a builder has, so what did not crash there cannot crash a worker
_MAX_MASK_S = 0.25  # of the engine's CPU time; a thousand times what a mask usually takes


def _compile(vocabulary: LLTokenizer, grammar: str) -> LLMatcher | None:
    return create_matcher(vocabulary, grammar) if grammar else None


class Matcher:
    """A matcher is the `Grammar` of one request. It allows stop tokens where the text may end.

    A request whose thought has a budget may have no grammar besides, and is then otherwise free.
    """

    def __init__(
        self,
        vocabulary: LLTokenizer,
        request: Request,
        vocab: int,
        compiled: LLMatcher | None = None,
    ) -> None:
        """`compiled` is the request's grammar at its start, if that is at hand. It is copied."""
        assert request.grammar is not None
        grammar, self._budget = unpack(request.grammar)
        self._vocabulary = vocabulary
        self._matcher = compiled.deep_copy() if compiled else _compile(vocabulary, grammar)
        self._num_outputs, self._min_tokens = len(request.outputs), request.params.min_tokens
        self._cause = "it needs a token that stops the reply, such as one of `stop_token_ids`, "
        self._cause += "or that the model lacks"
        allowed = np.zeros((2, -(-vocab // 32) * 32), bool)
        stops, text = allowed
        stops[list(request.params.stop_token_ids)] = True
        text[: min(vocab, vocabulary.eos_token) if grammar else vocab] = True
        text &= ~stops
        self._stops, self._text = np.packbits(allowed, axis=1, bitorder="little").view(np.int32)
        if self._matcher and request.outputs:
            self._matcher.consume_tokens(list(request.outputs))
        for token in request.outputs:
            self._budget = self._spend(self._budget, token)
        self._next, self.is_complete = self._compute(self._num_outputs, self._budget)

    @property
    def error(self) -> str:
        if self._next.any() and not (self._matcher and self._matcher.is_error()):
            return ""
        if self._matcher and (error := matcher_error(self._matcher)):
            return f"{GRAMMAR_ERROR}: a pattern or rule is too hard to follow: {error}"
        return f"{GRAMMAR_ERROR}: {self._cause}"

    def accept(self, token: int) -> None:
        began = time.thread_time()
        if self._matcher:
            self._matcher.consume_token(token)
        self._num_outputs += 1
        self._budget = self._spend(self._budget, token)
        self._next, self.is_complete = self._compute(self._num_outputs, self._budget)
        if time.thread_time() - began > _MAX_MASK_S:  # every other stream has had to wait
            self._next, self._cause = np.zeros_like(self._next), "it is too slow to follow"

    def masks(self, drafts: Sequence[int]) -> list[Mask]:
        masks, budget = [self._next], self._budget
        for draft in drafts:
            word, bit = divmod(draft, 32)
            if not (masks[-1][word] & self._text[word]) >> bit & 1:
                break
            if self._matcher:
                self._matcher.consume_token(draft)
            budget = self._spend(budget, draft)
            masks.append(self._compute(self._num_outputs + len(masks), budget)[0])
        if self._matcher and len(masks) > 1:
            self._matcher.rollback(len(masks) - 1)
        return masks

    def _spend(self, budget: ThoughtBudget | None, token: int) -> ThoughtBudget | None:
        if budget is None:
            return None
        has_text = token < self._vocabulary.eos_token
        return budget.after(self._vocabulary.decode_bytes([token]) if has_text else b"")

    def _compute(self, num_outputs: int, budget: ThoughtBudget | None) -> tuple[Mask, bool]:
        """Return the mask for the matcher's state, and whether the text can only end there."""
        mask, is_complete = self._grammar_mask(num_outputs)
        if not (budget and budget.is_spent):
            return mask, is_complete
        closing = np.zeros(mask.size * 32, bool)
        closing[budget.closing_tokens(self._vocabulary)] = True
        return mask & np.packbits(closing, bitorder="little").view(np.int32), is_complete

    def _grammar_mask(self, num_outputs: int) -> tuple[Mask, bool]:
        stops = self._stops if num_outputs >= self._min_tokens else 0
        if self._matcher is None:
            return self._text | stops, False
        size = self._text.nbytes
        bits = self._matcher.compute_bitmask()[:size].ljust(size, b"\0")
        if self._matcher.is_error():
            return np.zeros_like(self._text), False
        mask = np.frombuffer(bits, np.int32) & self._text
        if not self._matcher.is_accepting():
            return mask, False
        return mask | stops, not mask.any()


class GrammarCompiler:
    """The compiler holds requests back until their matchers are ready, so no stream has to wait.

    Grammars are compiled in order of priority, once for all the requests that wait for them.
    """

    def __init__(self, vocabulary: LLTokenizer | None, vocab: int) -> None:
        self.ready = Mailbox[tuple[Request, Future[Matcher]]]()
        self._vocabulary, self._vocab = vocabulary, vocab
        threading.stack_size(_STACK_BYTES)
        self._threads = ThreadPoolExecutor(_THREADS, "grammar")
        self.compiling: dict[str, Future[Matcher]] = {}
        self._lock, self._arrivals = threading.Lock(), itertools.count()
        self._queue: list[tuple[int, int, str]] = []  # a heap of priorities, arrivals and grammars
        self._waiting: dict[str, list[tuple[Request, Future[Matcher]]]] = {}
        self._begun: set[str] = set()

    def add(self, request: Request) -> None:
        assert self._vocabulary is not None, "the router sends no grammar to such a model"
        assert request.grammar is not None
        future = self.compiling[request.id] = Future()
        future.add_done_callback(lambda done: self.ready.put((request, done)))
        with self._lock:
            self._waiting.setdefault(request.grammar, []).append((request, future))
            heapq.heappush(self._queue, (request.priority, next(self._arrivals), request.grammar))
        self._threads.submit(self._compile_next)

    def _compile_next(self) -> None:
        with self._lock:
            packed = heapq.heappop(self._queue)[-1]
            if packed in self._begun or packed not in self._waiting:
                return
            if all(future.cancelled() for _, future in self._waiting[packed]):
                del self._waiting[packed]
                return
            self._begun.add(packed)
        assert self._vocabulary is not None
        compiled = _compile(self._vocabulary, unpack(packed)[0])
        with self._lock:
            self._begun.remove(packed)
            waiting = self._waiting.pop(packed)
        for request, future in sorted(waiting, key=lambda each: each[0].priority):
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(Matcher(self._vocabulary, request, self._vocab, compiled))
                except Exception as error:  # it is raised again when the result is taken
                    future.set_exception(error)

    def abort(self, request_id: str) -> None:
        if future := self.compiling.pop(request_id, None):
            future.cancel()

    def take_compiled(self) -> list[tuple[Request, Matcher]]:
        done = self.ready.take_all()
        return [(r, future.result()) for r, future in done if self.compiling.pop(r.id, None)]
