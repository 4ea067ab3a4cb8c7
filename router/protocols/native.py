"""The private shape that the Python API reads: one for prompts and chats, with ids in log-probs."""

from collections.abc import Sequence

from router.dispatch.generation import Generation, OutputDelta
from router.protocols.reply import Json, Reply, finite
from stage.api import Token


class NativeReply(Reply):
    whole_object = chunk_object = "native"

    def _envelope(self, kind: str, is_first: bool) -> Json:
        prompt = {"prompt_token_ids": self.parsed.generations[0].request.prompt} if is_first else {}
        return super()._envelope(kind, is_first) | prompt

    def _content(
        self, generation: Generation, deltas: Sequence[OutputDelta], is_first: bool
    ) -> Json:
        content: Json = {"text": "".join(delta.text for delta in deltas), "logprobs": None}
        if generation.request.params.logprobs is not None:
            content["logprobs"] = [self._candidates(delta.token) for delta in deltas if delta.token]
        return content

    def _candidates(self, token: Token) -> dict[int, Json]:
        """The chosen token comes first. Its rank is known only if it is among the likeliest."""
        ranks = {other: rank for rank, (other, _) in enumerate(token.top_logprobs, 1)}
        return {
            each: {
                "logprob": finite(logprob),
                "rank": ranks.get(each),
                "decoded_token": self._token_text(each),
            }
            for each, logprob in ((token.id, token.logprob), *token.top_logprobs)
        }
