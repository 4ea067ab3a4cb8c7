"""A message, and the events that stream it."""

from collections.abc import Iterator

from router.errors import ApiError
from router.protocols.blocks_reply import BlocksReply, ReplyBlock
from router.protocols.bodies.tools import as_object
from router.protocols.messages.errors import error_body
from router.text.conversation import Json
from router.text.events import CallStart, ReasoningDelta, TextDelta

_DELTAS = {
    ReasoningDelta: ("thinking_delta", "thinking"),
    TextDelta: ("text_delta", "text"),
    CallStart: ("input_json_delta", "partial_json"),
}


class MessagesReply(BlocksReply):
    def stream_error(self, error: ApiError) -> bytes:
        return self._frame(error_body(error))

    def _whole(self) -> Json:
        return self._message() | self._ending() | {"content": list(map(_content, self._blocks))}

    def _begin(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self._message()}

    def _open(self, block: ReplyBlock) -> Iterator[Json]:
        start = {"type": "content_block_start", "index": block.number}
        yield start | {"content_block": _content(block)}

    def _extend(self, block: ReplyBlock, text: str) -> Json:
        kind, field = _DELTAS[type(block.first)]
        delta = {"type": kind, field: text}
        return {"type": "content_block_delta", "index": block.number, "delta": delta}

    def _close(self, block: ReplyBlock) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.number}

    def _end(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._message()["usage"]}
        yield {"type": "message_stop"}

    def _message(self) -> Json:
        usage = self._usage()
        return {
            "id": self.parsed.id,
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {
                "input_tokens": usage.prompt - usage.cached,
                "cache_read_input_tokens": usage.cached,
                "cache_creation_input_tokens": 0,
                "output_tokens": usage.output,
            },
        }

    def _ending(self) -> Json:
        generation, reason = self._generation, "max_tokens" if self._is_cut else "end_turn"
        if generation.stops.matched:
            reason = "stop_sequence"
        elif generation.ends_with_calls:
            reason = "tool_use"
        return {"stop_reason": reason, "stop_sequence": generation.stops.matched}


def _content(block: ReplyBlock) -> Json:
    if isinstance(call := block.first, CallStart):
        arguments = as_object(block.text, may_be_cut=block.is_cut)
        return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
    if isinstance(block.first, ReasoningDelta):
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    return {"type": "text", "text": block.text}
