"""The reply to a completion."""

from itertools import accumulate

from router.dispatch.generation import Generation, OutputDelta
from router.protocols.choices_reply import ChoicesReply, finite, fold_deltas
from router.text.conversation import Json
from router.text.detokenizer import INCOMPLETE
from stage.api import Token


class CompletionReply(ChoicesReply):
    whole_object = chunk_object = "text_completion"

    def _content(self, generation: Generation, deltas: list[OutputDelta], is_first: bool) -> Json:
        echo = "".join(generation.echo) if is_first else ""
        content: Json = {"text": echo + fold_deltas(deltas).text, "logprobs": None}
        if generation.request.params.logprobs is not None:
            content["logprobs"] = self._logprobs(generation, deltas, is_first)
        if is_first and self.parsed.return_token_ids:
            content["prompt_token_ids"] = generation.request.prompt
            if self.parsed.is_scored:
                content["prompt_exit_depths"] = self._prompt_exit_depths(generation)
        return content

    def _logprobs(self, generation: Generation, deltas: list[OutputDelta], is_first: bool) -> Json:
        echoed = sum(map(len, generation.echo))
        tokens: list[Token | None] = [delta.token for delta in deltas if delta.token]
        offsets = [echoed + delta.offset for delta in deltas if delta.token]
        if is_first and generation.echo:
            # The first prompt token has no log-prob, since nothing predicts it.
            tokens[:0] = None, *generation.prefill_stats.prompt_logprobs
            offsets[:0] = accumulate(map(len, generation.echo[:-1]), initial=0)
        first_id = generation.request.prompt[0]
        return {
            "tokens": [self._token_text(token.id if token else first_id) for token in tokens],
            "token_logprobs": [token and finite(token.logprob) for token in tokens],
            "top_logprobs": [token and self._top_logprobs(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top_logprobs(self, token: Token) -> dict[str, float]:
        """Return the top log-probs and the chosen token's. A repeated text gives way to its id."""
        chosen, top = self._token_text(token.id), dict[str, float]()
        for candidate, logprob in (*token.top_logprobs, (token.id, token.logprob)):
            text = self._token_text(candidate)
            is_repeat = candidate != token.id and (text == chosen or text in top)
            top[f"token_id:{candidate}" if is_repeat else text] = finite(logprob)
        return top

    def _token_text(self, token: int) -> str:
        """Write part of a character as its bytes, as OpenAI does, so that such tokens differ."""
        text = super()._token_text(token)
        if INCOMPLETE in text and (data := self._token_bytes(token)) != text.encode():
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)
        return text
