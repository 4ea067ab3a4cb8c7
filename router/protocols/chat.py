"""OpenAI's chat completions."""

from router.dispatch.generation import Generation, OutputDelta
from router.protocols.reply import Json, Reply, finite


class ChatReply(Reply):
    whole_object, chunk_object = "chat.completion", "chat.completion.chunk"

    def _envelope(self, kind: str, is_first: bool) -> Json:
        envelope = super()._envelope(kind, is_first)
        if is_first and self.parsed.return_token_ids:
            envelope["prompt_token_ids"] = self.parsed.generations[0].request.prompt
        return envelope

    def _content(self, generation: Generation, deltas: list[OutputDelta], is_first: bool) -> Json:
        message = {"role": "assistant"} if is_first else {}
        message["content"] = "".join(delta.text for delta in deltas)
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

    def _logprob_entry(self, token: int, logprob: float) -> Json:
        entry = {"token": self._token_text(token), "bytes": list(self._token_bytes(token))}
        return entry | {"logprob": finite(logprob)}
