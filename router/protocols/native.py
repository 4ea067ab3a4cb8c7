"""The private reply format of the Python API, for prompts and chats. It keys log-probs by id."""

from router.dispatch.generation import Generation, OutputDelta
from router.protocols.choices_reply import ChoicesReply, finite, fold_deltas
from router.text.conversation import Json
from stage.api import Token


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
