"""Replies that are a list of choices, as OpenAI's completions and chats are."""

import asyncio
from abc import abstractmethod
from collections.abc import AsyncIterator
from functools import partial

from msgspec.json import encode
from msgspec.structs import replace

from router.dispatch.generation import Generation, OutputDelta
from router.dispatch.output_queue import OutputQueue
from router.errors import ApiError
from router.fleet.placement import WorkerPair
from router.protocols.reply import Reply, data_event
from router.text.conversation import Json
from router.text.events import Fold, TextDelta, fold

_MIN_LOGPROB = -9999.0  # OpenAI's value for a probability of zero, since JSON has no infinity
_HOLE = "\0"


class ChoicesReply(Reply):
    """This reply formats a long choice in a thread, so as not to stall streams."""

    whole_object: str
    chunk_object: str

    async def whole(self, outputs: OutputQueue) -> AsyncIterator[bytes]:
        choices: list[list[OutputDelta]] = [[] for _ in self.parsed.generations]
        async for delta in self._deltas(outputs):
            choices[delta.choice].append(delta)
        envelope = self._envelope(self.whole_object, is_first=True) | self._usage_field()
        prefix = encode(envelope).removesuffix(b"}") + b',"choices":['
        for deltas in choices:
            part = await asyncio.to_thread(lambda items: encode(self._choice(items, True)), deltas)
            yield prefix + part + (b"]}" if deltas is choices[-1] else b"")
            prefix = b","

    async def stream(self, outputs: OutputQueue) -> AsyncIterator[bytes]:
        # For each choice that has begun: the bytes around the text, if only that differs.
        frames: dict[int, tuple[bytes, bytes] | None] = {}
        async for delta in self._deltas(outputs):
            if (frame := frames.get(delta.choice)) and not delta.finish_reason:
                match delta.events:
                    case (TextDelta() as event,):
                        yield frame[0] + encode(event.text) + frame[1]
                        continue
            is_first = delta.choice not in frames
            make = partial(self._chunk, delta, is_first, begins_reply=not frames)
            yield await asyncio.to_thread(make) if is_first and self.parsed.is_scored else make()
            if is_first:
                frames[delta.choice] = None if delta.finish_reason else self._frame(delta)
        if self.parsed.include_usage:
            usage: Json = {"choices": []} | self._usage_field()
            yield data_event(self._envelope(self.chunk_object, False) | usage)
        yield b"data: [DONE]\n\n"

    def stream_error(self, error: ApiError) -> bytes:
        return data_event(error.body)

    @abstractmethod
    def _content(self, generation: Generation, deltas: list[OutputDelta], is_first: bool) -> Json:
        """Return the fields of a choice that hold its text and log-probs."""

    def _chunk(self, delta: OutputDelta, is_first: bool, begins_reply: bool) -> bytes:
        chunk = self._envelope(self.chunk_object, begins_reply)
        chunk["choices"] = [self._choice([delta], is_first)]
        if self.parsed.include_usage:
            chunk |= self._usage_field() if self.parsed.continuous_usage_stats else {"usage": None}
        return data_event(chunk)

    def _frame(self, like: OutputDelta) -> tuple[bytes, bytes] | None:
        """Return the bytes before and after the text in a choice's later chunks, if fixed."""
        parsed, params = self.parsed, self.parsed.generations[like.choice].request.params
        if parsed.return_token_ids or parsed.continuous_usage_stats or params.logprobs is not None:
            return None
        chunk = self._chunk(replace(like, events=(TextDelta(_HOLE),)), False, begins_reply=False)
        before, _, after = chunk.rpartition(encode(_HOLE))
        return before, after

    def _envelope(self, kind: str, is_first: bool) -> Json:
        return {
            "id": self.parsed.id,
            "created": self._created,
            "model": self._model,
            "object": kind,
        }

    def _choice(self, deltas: list[OutputDelta], is_first: bool) -> Json:
        index, finish_reason = deltas[-1].choice, deltas[-1].finish_reason
        generation = self.parsed.generations[index]
        content = self._content(generation, deltas, is_first)
        choice = {"index": index, **content, "finish_reason": finish_reason}
        if finish_reason and generation.ends_with_calls:
            choice["finish_reason"] = "tool_calls"
        if self.parsed.return_token_ids:
            tokens = [delta.token for delta in deltas if delta.token]
            choice["token_ids"] = [token.id for token in tokens]
            choice["exit_depths"] = [token.depth for token in tokens]
        if finish_reason and generation.pair:
            choice["pdloop"] = _describe(generation, generation.pair)
        return choice

    def _prompt_exit_depths(self, generation: Generation) -> list[int | None]:
        """Return the depth behind each prompt token, which is the loops run on the one before."""
        exited = generation.prefill_stats.exit_depths
        full = [self.parsed.loops] * (len(generation.request.prompt) - len(exited))
        return [None, *full, *exited][:-1]

    def _usage_field(self) -> Json:
        usage = self._usage()
        fields = {
            "prompt_tokens": usage.prompt,
            "completion_tokens": usage.output,
            "total_tokens": usage.prompt + usage.output,
            "prompt_tokens_details": {"cached_tokens": usage.cached},
        }
        if self._leaders[0].parser:
            fields["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning}
        return {"usage": fields}

    def _token_bytes(self, token: int) -> bytes:
        return self._tokenizer.token_bytes(token) if self._tokenizer else b""

    def _token_text(self, token: int) -> str:
        if self.parsed.return_tokens_as_token_ids or self._tokenizer is None:
            return f"token_id:{token}"
        return self._token_bytes(token).decode(errors="replace")


def _describe(generation: Generation, pair: WorkerPair) -> Json:
    """Return the `pdloop` field of a finished choice."""
    versions = generation.versions
    fields = {
        "prefill": pair.prefill.id,
        "decode": pair.decode.id,
        "transferred_tokens": generation.prefill_stats.transferred_tokens,
        "loaded_tokens": generation.prefill_stats.loaded_tokens._asdict(),
        "resumes": generation.resumes,
        "seed": generation.request.params.seed,
        "weight_version": versions[-1].name,
    }
    if len(versions) > 1:
        fields["weight_versions"] = [
            {"version": name, "first_token": at} for name, _, at in versions
        ]
    if adapter := generation.request.namespace.adapter:
        fields["adapter_hash"] = f"{adapter:016x}"
    return fields


def finite(logprob: float) -> float:
    return max(logprob, _MIN_LOGPROB)


def fold_deltas(deltas: list[OutputDelta]) -> Fold:
    return fold(event for delta in deltas for event in delta.events)
