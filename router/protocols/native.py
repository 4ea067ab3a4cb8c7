"""The private bodies and replies of the Python API. Its replies key log-probs by id."""

from pydantic import Field

from router.dispatch.generation import Generation, OutputDelta
from router.errors import ApiError
from router.protocols.bodies.generation_body import GenerationBody, NumLogprobs, Scoring
from router.protocols.chat.body import ChatBody
from router.protocols.choices_reply import ChoicesReply, finite, fold_deltas
from router.protocols.completions.body import CompletionBody
from router.text.conversation import Json
from stage.api import Token


class _NativeFields(GenerationBody):
    max_tokens: int | None = Field(None, ge=0)
    prompt_logprobs: NumLogprobs | None = None
    exit_from: int | None = None

    def scoring(self) -> Scoring:
        is_wanted = self.prompt_logprobs is not None or self.exit_from is not None
        if self.max_tokens == 0 and not is_wanted:
            message = "max_tokens must be at least 1, unless prompt_logprobs or exit_from is set"
            raise ApiError(400, message, "max_tokens")
        return Scoring(self.prompt_logprobs, self.exit_from, is_wanted)


class NativeCompletionBody(_NativeFields, CompletionBody):
    pass


class NativeChatBody(_NativeFields, ChatBody):
    def custom_tools(self) -> frozenset[str]:
        """A `ToolCall` has only arguments, so a custom tool's input stays inside them."""
        return frozenset()


class NativeReply(ChoicesReply):
    whole_object = chunk_object = "native"

    def _envelope(self, kind: str, is_first: bool) -> Json:
        prompt = {"prompt_token_ids": self.parsed.generations[0].request.prompt} if is_first else {}
        return super()._envelope(kind, is_first) | prompt

    def _content(self, generation: Generation, deltas: list[OutputDelta], is_first: bool) -> Json:
        reasoning, text, calls = fold_deltas(deltas)
        content: Json = {"text": text, "reasoning": reasoning, "logprobs": None}
        content["tool_calls"] = [
            {"index": number, "arguments": "".join(call.arguments)}
            | ({"id": call.start.id, "name": call.start.name} if call.start else {})
            for number, call in calls.items()
        ]
        if generation.request.params.logprobs is not None:
            content["logprobs"] = [self._logprobs(delta.token) for delta in deltas if delta.token]
        if is_first and generation.choice == 0 and self.parsed.is_scored:
            content["prompt_exit_depths"] = self._prompt_exit_depths(generation)
            if generation.request.params.prompt_logprobs is not None:
                scored = generation.prefill_stats.prompt_logprobs
                content["prompt_logprobs"] = [None, *map(self._logprobs, scored)]
        return content

    def _logprobs(self, token: Token) -> dict[int, Json]:
        """Return log-probs by id, the chosen token first. Only the top tokens have a known rank."""
        ranks = {other: rank for rank, (other, _) in enumerate(token.top_logprobs, 1)}
        return {
            token_id: {
                "logprob": finite(logprob),
                "rank": ranks.get(token_id),
                "decoded_token": self._token_text(token_id),
            }
            for token_id, logprob in ((token.id, token.logprob), *token.top_logprobs)
        }
