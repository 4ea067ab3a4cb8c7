"""OpenAI's completions."""

from collections.abc import Sequence
from itertools import accumulate

from router.dispatch.generation import Generation, Piece
from router.protocols.reply import Json, Reply, finite
from stage.api import Token


class CompletionReply(Reply):
    whole_object = chunk_object = "text_completion"

    def _content(self, generation: Generation, pieces: Sequence[Piece], is_first: bool) -> Json:
        echo = "".join(generation.echo) if is_first else ""
        content: Json = {"text": echo + "".join(piece.text for piece in pieces), "logprobs": None}
        if generation.request.params.logprobs is not None:
            content["logprobs"] = self._logprobs(generation, pieces, is_first)
        if is_first and self.order.has_token_ids:
            content["prompt_token_ids"] = generation.request.prompt
        return content

    def _logprobs(self, generation: Generation, pieces: Sequence[Piece], is_first: bool) -> Json:
        echoed = sum(map(len, generation.echo))
        tokens: list[Token | None] = [piece.token for piece in pieces if piece.token]
        offsets = [echoed + piece.offset for piece in pieces if piece.token]
        if is_first and generation.echo:
            tokens[:0] = None, *generation.report.scores  # nothing predicts the first token
            offsets[:0] = accumulate(map(len, generation.echo[:-1]), initial=0)
        return {
            "tokens": [self._spell(t.id if t else generation.request.prompt[0]) for t in tokens],
            "token_logprobs": [token and finite(token.logprob) for token in tokens],
            "top_logprobs": [token and self._top(token) for token in tokens],
            "text_offset": offsets,
        }

    def _top(self, token: Token) -> dict[str, float]:
        """The chosen token is always among them. Of two that read alike, the likelier stays."""
        top: dict[str, float] = {}
        for candidate, logprob in (*token.alternatives, (token.id, token.logprob)):
            top.setdefault(self._spell(candidate), finite(logprob))
        return top
