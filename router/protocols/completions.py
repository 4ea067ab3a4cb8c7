"""OpenAI's completions."""

from collections.abc import Sequence
from itertools import accumulate

from router.dispatch.generation import Generation, OutputDelta
from router.protocols.reply import Json, Reply, finite
from stage.api import Token


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def _content(
        self, generation: Generation, deltas: Sequence[OutputDelta], is_first: bool
    ) -> Json:
        echo = "".join(generation.echo) if is_first else ""
        content: Json = {"text": echo + "".join(delta.text for delta in deltas), "logprobs": None}
        if generation.request.params.logprobs is not None:
            content["logprobs"] = self._logprobs(generation, deltas, is_first)
        if is_first and self.parsed.return_token_ids:
            content["prompt_token_ids"] = generation.request.prompt
        return content

    def _logprobs(
        self, generation: Generation, deltas: Sequence[OutputDelta], is_first: bool
    ) -> Json:
        echoed = sum(map(len, generation.echo))
        tokens: list[Token | None] = [delta.token for delta in deltas if delta.token]
        offsets = [echoed + delta.offset for delta in deltas if delta.token]
        if is_first and generation.echo:
            tokens[:0] = (
                None,
                *generation.prefill_stats.prompt_logprobs,
            )  # nothing predicts the first token
            offsets[:0] = accumulate(map(len, generation.echo[:-1]), initial=0)
        return {
            "tokens": [
                self._token_text(t.id if t else generation.request.prompt[0]) for t in tokens
            ],
            "token_logprobs": [token and finite(token.logprob) for token in tokens],
            "top_logprobs": [token and self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, float]:
        """The chosen token is always among them. Of two that read alike, the likelier stays."""
        top: dict[str, float] = {}
        for candidate, logprob in (*token.top_logprobs, (token.id, token.logprob)):
            top.setdefault(self._token_text(candidate), finite(logprob))
        return top
