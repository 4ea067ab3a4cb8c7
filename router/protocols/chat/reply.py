"""The reply to a chat."""

from functools import cached_property

from router.dispatch.generation import Generation, OutputDelta
from router.protocols.choices_reply import ChoicesReply, finite, fold_deltas
from router.text.conversation import Json
from router.text.events import ParsedCall


class ChatReply(ChoicesReply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    @cached_property
    def _custom_calls(self) -> set[tuple[int, int]]:
        """The choice and the number of each call to a custom tool so far."""
        return set()

    def _envelope(self, kind: str, is_first: bool) -> Json:
        envelope = super()._envelope(kind, is_first)
        if is_first and self.parsed.return_token_ids:
            envelope["prompt_token_ids"] = self.parsed.generations[0].request.prompt
        return envelope

    def _content(self, generation: Generation, deltas: list[OutputDelta], is_first: bool) -> Json:
        reasoning, text, calls = fold_deltas(deltas)
        message: Json = {"role": "assistant"} if is_first else {}
        message["content"] = text or (None if generation.parser else "")
        if reasoning:
            message["reasoning"] = message["reasoning_content"] = reasoning
        if calls:
            message["tool_calls"] = [self._call(generation, at, call) for at, call in calls.items()]
        content: Json = {"delta" if self.parsed.stream else "message": message, "logprobs": None}
        if generation.request.params.logprobs is not None:
            entries = [
                self._logprob_entry(token.id, token.logprob)
                | {"top_logprobs": [self._logprob_entry(*other) for other in token.top_logprobs]}
                for delta in deltas
                if (token := delta.token)
            ]
            content["logprobs"] = {"content": entries}
        return content

    def _call(self, generation: Generation, number: int, call: ParsedCall) -> Json:
        """Return a call, or in a stream what is new of it. Its id and name come only once."""
        start, place = call.start, (generation.choice, number)
        if start and start.name in self.parsed.custom_tools:
            self._custom_calls.add(place)
        kind, key = (
            ("custom", "input") if place in self._custom_calls else ("function", "arguments")
        )
        fields: Json = {"index": number} if self.parsed.stream else {}
        inner = {key: "".join(call.arguments)}
        if start:
            fields |= {"id": start.id, "type": kind}
            inner = {"name": start.name} | inner
        return fields | {kind: inner}

    def _logprob_entry(self, token: int, logprob: float) -> Json:
        entry = {"token": self._token_text(token), "bytes": list(self._token_bytes(token))}
        return entry | {"logprob": finite(logprob)}
