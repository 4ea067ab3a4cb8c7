"""From a body to generations that are sure to fit on any worker."""

import hashlib
import secrets
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from router.dispatch.generation import Generation, Timeline
from router.errors import ApiError
from router.protocols.prompts import PromptEncoder
from router.protocols.schemas import ChatBody, CompletionBody, GenerationBody, SamplingFields
from router.settings import RouterSettings
from router.text.detokenizer import Detokenizer
from router.text.stop_strings import StopStrings
from stage.api import LoopLimits, ParamError, Request, SamplingParams, prefix_hashes

_SEED_BITS = 53  # a JavaScript client must be able to hold a seed and send it back


@dataclass(frozen=True)
class ParsedRequest:
    """All that is kept of a body."""

    id: str
    stream: bool
    include_usage: bool
    continuous_usage_stats: bool
    return_token_ids: bool
    return_tokens_as_token_ids: bool  # in log-probs, in place of text
    generations: list[Generation] = field(default_factory=list)  # by prompt, then by seed


@dataclass(frozen=True)
class InputProcessor:
    """For one request. Its methods tokenize, so call them off the event loop."""

    encoder: PromptEncoder
    eos_token_ids: frozenset[int]
    defaults: Mapping[str, Any]  # the model's, for the fields of `SamplingFields`
    limits: LoopLimits
    settings: RouterSettings
    arrived: float

    def completion(self, body: CompletionBody) -> ParsedRequest:
        if body.max_tokens == 0 and not body.echo:
            raise ApiError(400, "max_tokens must be at least 1, unless echo is set", "max_tokens")
        parsed, tokens = self._parsed_request("cmpl", body, len(body.prompt)), 0
        params = replace(
            self._params(body, self.eos_token_ids),
            logprobs=body.logprobs,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        for number, given in enumerate(body.prompt):
            try:
                prompt = given
                if isinstance(given, str):
                    prompt = self.encoder.encode(given, body.add_special_tokens, "prompt")
                fitted = self._fit(params, prompt, body.max_tokens, "prompt")
            except ApiError as error:
                which = f"prompt {number}: " if len(body.prompt) > 1 else ""
                raise ApiError(error.status, f"{which}{error}", error.param, error.code) from None
            self._check_size(tokens := tokens + len(prompt) * body.n, "prompt")
            echo = self._shares(given, body.add_special_tokens) if body.echo else ()
            self._add_choices(parsed, body, tuple(prompt), fitted, context=prompt, echo=echo)
        return parsed

    def chat(self, body: ChatBody) -> ParsedRequest:
        if body.top_logprobs and not body.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
        parsed = self._parsed_request("chatcmpl", body, 1)
        eos = self.eos_token_ids | self.encoder.require_tokenizer("messages").end_of_turn
        params = replace(
            self._params(body, eos), logprobs=body.top_logprobs if body.logprobs else None
        )
        text = self.encoder.render(body.messages, body)
        prompt = self.encoder.encode(text, body.add_special_tokens, "messages")
        params = self._fit(
            params, prompt, body.max_completion_tokens or body.max_tokens, "messages"
        )
        self._check_size(len(prompt) * body.n, "n")
        context = prompt if body.continue_final_message else ()
        self._add_choices(parsed, body, tuple(prompt), params, context=context, echo=())
        return parsed

    def _parsed_request(self, kind: str, body: GenerationBody, prompts: int) -> ParsedRequest:
        most = min(self.settings.max_sequences, self.settings.max_waiting)
        if prompts * body.n > most:
            message = f"the request asks for {prompts * body.n} sequences, but the limit is {most}"
            raise ApiError(400, message, "prompt" if prompts > most else "n")
        usage = body.stream_options
        return ParsedRequest(
            id=f"{kind}-{uuid.uuid4().hex}",
            stream=body.stream,
            include_usage=usage.include_usage,
            continuous_usage_stats=usage.include_usage and usage.continuous_usage_stats,
            return_token_ids=body.return_token_ids,
            return_tokens_as_token_ids=body.return_tokens_as_token_ids,
        )

    def _check_size(self, tokens: int, param: str) -> None:
        if tokens > (most := self.settings.max_waiting_tokens):
            message = f"the request's sequences have more than the limit of {most} prompt tokens"
            raise ApiError(400, f"{message}; send them in parts", param)

    def _params(self, body: GenerationBody, eos: frozenset[int]) -> SamplingParams:
        """Those that do not depend on the prompt or on the choice."""
        vocab = self.encoder.vocab
        self.encoder.check_ids(body.stop_token_ids, "stop_token_ids")
        self.encoder.check_ids(body.logit_bias, "logit_bias")
        if any(body.stop):
            self.encoder.require_tokenizer("stop")
        ends = {
            *body.stop_token_ids,
            *(token for token in eos if token < vocab and not body.ignore_eos),
        }
        if body.min_tokens and len(ends) == vocab:
            raise ApiError(400, "min_tokens needs a token that does not stop", "min_tokens")
        sampling = {name: getattr(body, name) for name in SamplingFields.model_fields}
        sampling |= {k: v for k, v in self.defaults.items() if k not in body.model_fields_set}
        if not 0 < sampling["top_k"] < vocab:
            sampling["top_k"] = 0
        params = SamplingParams(
            **sampling,
            min_tokens=body.min_tokens,
            logit_bias=tuple(body.logit_bias.items()),
            stop_token_ids=tuple(ends),
            min_loops=body.min_loops,
            max_loops=body.max_loops,
            exit_threshold=body.exit_threshold,
        )
        try:
            return self.limits.resolve(params)
        except ParamError as error:
            raise ApiError(400, str(error), error.param) from None

    def _fit(
        self, params: SamplingParams, prompt: list[int], max_tokens: int | None, param: str
    ) -> SamplingParams:
        most = self.encoder.check(prompt, max_tokens, param)
        if params.min_tokens > most:
            message = f"min_tokens is {params.min_tokens}, but max_tokens is {most}"
            raise ApiError(400, message, "min_tokens")
        return replace(params, max_tokens=most)

    def _add_choices(
        self,
        parsed: ParsedRequest,
        body: GenerationBody,
        prompt: tuple[int, ...],
        params: SamplingParams,
        context: Sequence[int],
        echo: Sequence[str],
    ) -> None:
        """`context` holds the tokens whose text the reply continues."""
        decode, first = lambda _: "", len(parsed.generations)
        if tokenizer := self.encoder.tokenizer:
            decode = tokenizer.decode if body.skip_special_tokens else tokenizer.decode_with_special
        seed = secrets.randbits(_SEED_BITS) if body.seed is None else body.seed
        prefixes, stops = prefix_hashes(prompt), [stop for stop in body.stop if stop]
        for index in range(body.n):
            own = replace(params, seed=seed)
            if index:
                own = replace(params, seed=_derived(seed, index), prompt_logprobs=None)
            generation = Generation(
                Request(f"{parsed.id}-{first + index}", prompt, own, body.priority),
                prefixes,
                Detokenizer(decode, context),
                StopStrings(stops, is_included=body.include_stop_str_in_output),
                choice=first + index,
                is_follower=index > 0,
                echo=echo,
                timeline=Timeline(self.arrived),
            )
            parsed.generations.append(generation)
        parsed.generations[first].followers = parsed.generations[first + 1 :]

    def _shares(self, prompt: str | list[int], add_special_tokens: bool) -> list[str]:
        """Each token's share of the prompt's text."""
        if (tokenizer := self.encoder.tokenizer) is None:
            return [""] * len(prompt)
        if isinstance(prompt, str):
            return tokenizer.split(prompt, add_special_tokens=add_special_tokens)
        detokenizer = Detokenizer(tokenizer.decode_with_special, ())
        shares = [detokenizer.push(token) for token in prompt]
        shares[-1] += detokenizer.flush()
        return shares


def _derived(seed: int, index: int) -> int:
    """Hashed, so that requests with neighbouring seeds share no choices."""
    digest = hashlib.sha256(f"{seed} {index}".encode()).digest()
    return int.from_bytes(digest) % (1 << _SEED_BITS)
