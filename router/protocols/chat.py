"""OpenAI's chat completions."""

from collections.abc import Sequence

from router.dispatch.generation import Generation, Piece
from router.protocols.reply import Json, Reply, finite


class ChatReply(Reply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _envelope(self, kind: str, is_first: bool) -> Json:
        envelope = super()._envelope(kind, is_first)
        if is_first and self.order.has_token_ids:
            envelope["prompt_token_ids"] = self.order.generations[0].request.prompt
        return envelope

    def _content(self, generation: Generation, pieces: Sequence[Piece], is_first: bool) -> Json:
        message = {"role": "assistant"} if is_first else {}
        message["content"] = "".join(piece.text for piece in pieces)
        content: Json = {
            "delta" if self.order.is_streamed else "message": message,
            "logprobs": None,
        }
        if generation.request.params.logprobs is not None:
            entries = [
                self._entry(token.id, token.logprob)
                | {"top_logprobs": [self._entry(*other) for other in token.alternatives]}
                for piece in pieces
                if (token := piece.token)
            ]
            content["logprobs"] = {"content": entries}
        return content

    def _entry(self, token: int, logprob: float) -> Json:
        spelled = {"token": self._spell(token), "bytes": list(self._bytes(token))}
        return spelled | {"logprob": finite(logprob)}
