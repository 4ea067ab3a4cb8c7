"""A response, and the events that stream it. Each block is an item of its output."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import NamedTuple

from router.errors import ApiError
from router.protocols.blocks_reply import BlocksReply, ReplyBlock
from router.protocols.input_processor import ParsedRequest
from router.text.conversation import Json
from router.text.events import CallStart, ReasoningDelta
from router.text.tokenizer import Tokenizer


class ItemKind(NamedTuple):
    type: str
    id_prefix: str
    events: str  # what the names of its `delta` and `done` events begin with
    field: str  # the field of its `done` event that holds its text


_THOUGHT = ItemKind("reasoning", "rs", "response.reasoning_text", "text")
_MESSAGE = ItemKind("message", "msg", "response.output_text", "text")
_CALL = ItemKind("function_call", "fc", "response.function_call_arguments", "arguments")
_CUSTOM_CALL = ItemKind("custom_tool_call", "ctc", "response.custom_tool_call_input", "input")


class ResponsesReply(BlocksReply):
    def __init__(
        self,
        parsed: ParsedRequest,
        model: str,
        tokenizer: Tokenizer | None,
        store: Callable[[ParsedRequest, Json], None],
    ) -> None:
        super().__init__(parsed, model, tokenizer)
        self._store = None if parsed.items_to_store is None else store
        self._sequence_number = -1

    def stream_error(self, error: ApiError) -> bytes:
        """Agents look for a failed response, and OpenAI's library for an `error` field."""
        failure = {"error": {"code": "server_error", "message": str(error)}}
        failed = {"type": "response.failed", "response": self._response("failed") | failure}
        last = error.body["error"] | error.body | {"type": "error"}
        return b"".join(map(self._frame, chain(self._begin_once(), [failed, last])))

    def _whole(self) -> Json:
        usage = self._usage()
        return self._response("incomplete" if self._is_cut else "completed") | {
            "incomplete_details": {"reason": "max_output_tokens"} if self._is_cut else None,
            "output": [self._item(block, is_done=True) for block in self._blocks],
            "usage": {
                "input_tokens": usage.prompt,
                "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
                "output_tokens": usage.output,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning},
                "total_tokens": usage.prompt + usage.output,
            },
        }

    def _begin(self) -> Iterator[Json]:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._response("in_progress")}

    def _open(self, block: ReplyBlock) -> Iterator[Json]:
        item = self._item(block, is_done=False)
        yield {"type": "response.output_item.added", "output_index": block.number, "item": item}
        if not isinstance(block.first, CallStart):
            yield self._event("response.content_part.added", block, part=_part(block))

    def _extend(self, block: ReplyBlock, text: str) -> Json:
        return self._event(f"{self._kind(block).events}.delta", block, delta=text)

    def _close(self, block: ReplyBlock) -> Iterator[Json]:
        kind, item = self._kind(block), self._item(block, is_done=True)
        fields = {kind.field: block.text} | ({"name": item["name"]} if kind is _CALL else {})
        yield self._event(f"{kind.events}.done", block, **fields)
        if not isinstance(block.first, CallStart):
            yield self._event("response.content_part.done", block, part=_part(block))
        yield {"type": "response.output_item.done", "output_index": block.number, "item": item}

    def _end(self) -> Iterator[Json]:
        response = self._whole()
        if self._store:
            self._store(self.parsed, response)
        yield {"type": f"response.{response['status']}", "response": response}

    def _frame(self, event: Json) -> bytes:
        self._sequence_number += 1
        return super()._frame(event | {"sequence_number": self._sequence_number})

    def _response(self, status: str) -> Json:
        params = self._generation.request.params
        return {
            "temperature": params.temperature,
            "top_p": params.top_p,
            **self.parsed.echoed_fields,
            "id": self.parsed.id,
            "object": "response",
            "created_at": self._created,
            "model": self._model,
            "status": status,
            "store": self._store is not None,
            "output": [],
            **dict.fromkeys(["error", "incomplete_details", "usage"]),
        }

    def _item(self, block: ReplyBlock, is_done: bool) -> Json:
        status = "incomplete" if block.is_cut else "completed" if is_done else "in_progress"
        kind = self._kind(block)
        item = {"type": kind.type, "id": self._item_id(block), "status": status}
        if isinstance(call := block.first, CallStart):
            return item | {"call_id": call.id, **self._names(call.name), kind.field: block.text}
        content = [_part(block)] if is_done else []
        if kind is _THOUGHT:
            return {**item, "summary": [], "content": content}
        return {**item, "role": "assistant", "content": content}

    def _kind(self, block: ReplyBlock) -> ItemKind:
        if isinstance(call := block.first, CallStart):
            return _CUSTOM_CALL if call.name in self.parsed.custom_tools else _CALL
        return _THOUGHT if isinstance(block.first, ReasoningDelta) else _MESSAGE

    def _names(self, name: str) -> Json:
        """Return a tool's name, and its namespace if it has one. The tool need not be listed."""
        tools = self.parsed.echoed_fields["tools"]
        if not any(tool["name"] == name and tool["type"] != "namespace" for tool in tools):
            spaces = [tool["name"] for tool in tools if tool["type"] == "namespace"]
            if matches := [space for space in spaces if name.startswith(f"{space}.")]:
                space = max(matches, key=len)
                return {"namespace": space, "name": name.removeprefix(f"{space}.")}
        return {"name": name}

    def _item_id(self, block: ReplyBlock) -> str:
        own = self.parsed.id.partition("_")[2]
        return f"{self._kind(block).id_prefix}_{own}{block.number}"

    def _event(self, kind: str, block: ReplyBlock, **fields: object) -> Json:
        event: Json = {"type": kind, "item_id": self._item_id(block), "output_index": block.number}
        if not isinstance(block.first, CallStart):
            event["content_index"] = 0
        if kind.startswith(_MESSAGE.events):
            event["logprobs"] = []
        return event | fields


def _part(block: ReplyBlock) -> Json:
    if isinstance(block.first, ReasoningDelta):
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}
