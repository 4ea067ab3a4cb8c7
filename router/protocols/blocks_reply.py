"""Replies that are a row of blocks, each a thought, a text or a call: Responses and Messages."""

from abc import abstractmethod
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field

from msgspec.json import encode

from router.dispatch.generation import Generation, OutputDelta
from router.dispatch.output_queue import OutputQueue
from router.errors import ABORTED, ApiError
from router.protocols.input_processor import ParsedRequest
from router.protocols.reply import Reply, named_event
from router.text.conversation import Json
from router.text.events import ArgumentsDelta, CallStart, Event
from router.text.tokenizer import Tokenizer
from stage.api import FinishReason


@dataclass
class ReplyBlock:
    number: int
    first: Event  # whose type is the block's
    parts: list[str] = field(default_factory=list)
    is_cut: bool = False  # by `max_tokens`, or a call by a stop string

    @property
    def text(self) -> str:
        return "".join(self.parts)


class BlocksReply(Reply):
    """One block is open at a time. A subclass gives the events of each step in a block's life."""

    def __init__(self, parsed: ParsedRequest, model: str, tokenizer: Tokenizer | None) -> None:
        super().__init__(parsed, model, tokenizer)
        self._blocks: list[ReplyBlock] = []
        self._has_begun = False

    async def whole(self, outputs: OutputQueue) -> AsyncIterator[bytes]:
        async for delta in self._deltas(outputs):
            for _ in self._translate(delta):
                pass
        yield encode(self._whole())

    async def stream(self, outputs: OutputQueue) -> AsyncIterator[bytes]:
        async for delta in self._deltas(outputs):
            yield b"".join(map(self._frame, self._translate(delta)))

    @abstractmethod
    def _whole(self) -> Json: ...

    @abstractmethod
    def _begin(self) -> Iterator[Json]: ...

    @abstractmethod
    def _open(self, block: ReplyBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _extend(self, block: ReplyBlock, text: str) -> Json: ...

    @abstractmethod
    def _close(self, block: ReplyBlock) -> Iterator[Json]: ...

    @abstractmethod
    def _end(self) -> Iterator[Json]: ...

    @property
    def _generation(self) -> Generation:
        return self.parsed.generations[0]

    def _frame(self, event: Json) -> bytes:
        return named_event(event)

    def _begin_once(self) -> Iterator[Json]:
        if not self._has_begun:
            self._has_begun = True
            yield from self._begin()

    def _translate(self, delta: OutputDelta) -> Iterator[Json]:
        if delta.finish_reason is FinishReason.ABORT:  # these APIs have no such reason
            raise ApiError(503, ABORTED)
        blocks = self._blocks
        yield from self._begin_once()
        for event in delta.events:
            if not (blocks and _continues(blocks[-1], event)):
                if blocks:
                    yield from self._close(blocks[-1])
                blocks.append(ReplyBlock(len(blocks), event))
                yield from self._open(blocks[-1])
            if not isinstance(event, CallStart):
                blocks[-1].parts.append(event.text)
                yield self._extend(blocks[-1], event.text)
        if delta.finish_reason:
            if blocks:
                is_call = isinstance(blocks[-1].first, CallStart)
                blocks[-1].is_cut = self._is_cut or (
                    is_call and bool(self._generation.stops.matched)
                )
                yield from self._close(blocks[-1])
            yield from self._end()

    @property
    def _is_cut(self) -> bool:
        return self._generation.finish_reason is FinishReason.LENGTH


def _continues(block: ReplyBlock, event: Event) -> bool:
    is_same_kind = type(event) is type(block.first) and not isinstance(event, CallStart)
    return is_same_kind or isinstance(event, ArgumentsDelta)
