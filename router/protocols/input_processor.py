"""Turning a request body into generations that are sure to fit on any worker."""

import hashlib
import secrets
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import msgspec

from router.dispatch.generation import Generation, Timeline
from router.errors import ApiError, refusal
from router.images.prompt import Media
from router.protocols.bodies.generation_body import ConversationBody, GenerationBody, SamplingFields
from router.protocols.completions.body import CompletionBody
from router.protocols.prompts import PromptEncoder
from router.settings import RouterSettings
from router.supervision import Serving
from router.text.conversation import Json
from router.text.detokenizer import Detokenizer
from router.text.grammars.spec import GrammarSpec
from router.text.markers import HARMONY
from router.text.parsers.reply_parser import ReplyParser, Thought
from router.text.prompt_cache import EncodedPrompt, salt_of
from router.text.stop_strings import StopStrings
from stage.api import (
    PAGE_TOKENS,
    LoopLimits,
    Namespace,
    ParamError,
    Request,
    SamplingParams,
    check_exit_from,
)

_SEED_BITS = 53  # a JavaScript client must be able to hold a seed and send it back
_NO_MEDIA = Media()


@dataclass(frozen=True)
class ParsedRequest:
    """A parsed request holds all that the router keeps of a body."""

    id: str
    tenant: str
    stream: bool
    include_usage: bool
    continuous_usage_stats: bool
    return_token_ids: bool
    return_tokens_as_token_ids: bool  # in log-probs, in place of text
    is_scored: bool  # whether the reply describes the prompt's tokens too
    loops: int  # the model's full depth
    echoed_fields: Json
    custom_tools: frozenset[str]
    items_to_store: list[bytes] | None
    grammar_spec: bytes | None  # a `GrammarSpec` as JSON, from which their grammar must be built
    image_bytes: int = 0  # of the files that its generations hold
    generations: list[Generation] = field(default_factory=list)  # by prompt, then by choice

    @property
    def leaders(self) -> list[Generation]:
        """Return the first choice of each prompt. Only these count as computing it."""
        return [each for each in self.generations if not each.is_follower]

    @property
    def prompt_tokens(self) -> int:
        return sum(len(each.request.prompt) for each in self.leaders)

    @property
    def completion_tokens(self) -> int:
        return sum(each.num_outputs for each in self.generations)


@dataclass(frozen=True)
class InputProcessor:
    """An input processor validates and tokenizes one request. Call it off the event loop."""

    encoder: PromptEncoder
    eos_token_ids: frozenset[int]
    defaults: Mapping[str, Any]  # the model's defaults for the fields of `SamplingFields`
    limits: LoopLimits
    settings: RouterSettings
    arrived: float
    log_id: str
    tenant: str
    cache_epoch: int = 0
    short_context: int = 0
    keeps_snapshots: bool = False  # whether the model has a recurrent state
    serving: Serving = field(default_factory=Serving)
    adapter_for: Callable[[str | None], str] = lambda _: ""  # the name, given a body's `model`

    def completion(self, body: CompletionBody) -> ParsedRequest:
        spec = GrammarSpec(body.output_format(), self.settings.max_schema_depth)
        parsed, tokens = self._parsed_request(body, len(body.prompt), spec), 0
        params = replace(self._sampling_params(body, self.eos_token_ids), logprobs=body.logprobs)
        salt = self._salt(body)
        for number, given in enumerate(body.prompt):
            try:
                if isinstance(given, str):
                    prompt = self.encoder.encode(given, body.add_special_tokens, salt, "prompt")
                else:
                    prompt = self.encoder.cache.from_ids(given, salt)
                prompt_params = self._fit_to_prompt(params, prompt, body.max_tokens, "prompt")
            except ApiError as error:
                if len(body.prompt) > 1:
                    error.add_place(f"prompt {number}")
                raise
            self._check_total_tokens(tokens := tokens + len(prompt.tokens) * body.n, "prompt")
            echo = self._token_texts(given, body.add_special_tokens) if body.echo else ()
            self._add_choices(parsed, body, prompt, prompt_params, prompt.tokens, echo=echo)
        return self._check_logprobs(parsed)

    def chat(self, body: ConversationBody) -> ParsedRequest:
        chat = body.conversation(can_see=bool(self.encoder.images))
        eos = self.eos_token_ids | self.encoder.require_tokenizer(chat.param).end_of_turn
        params = replace(self._sampling_params(body, eos), logprobs=body.num_logprobs())
        text, form, thought, tools, markers = self.encoder.render(chat)
        # Some models have no switch, and begin a thought whatever the request says.
        is_unwanted = chat.is_thinking_off and (thought is Thought.OPEN or markers == HARMONY)
        spec = GrammarSpec(
            format=body.output_format(),
            max_depth=self.settings.max_schema_depth,
            thought=thought,
            tools=tools,
            form=type(form).__name__,
            markers=markers,
            thought_budget=0 if is_unwanted else chat.thought_budget,
        )
        if chat.continue_final_message and spec.holds_answer and chat.messages[-1]["content"]:
            problem = (
                "a format or a forced call begins a reply, so it cannot continue the last turn"
            )
            raise refusal(f"{spec.place}: {problem}")
        parsed = self._parsed_request(body, 1, spec)
        salt = self._salt(body)
        if chat.images and params.exit_from is not None:
            raise refusal("exit_from: it cannot be used with images")
        text = self.encoder.with_images(text, chat, salt, self.encoder.max_model_len)
        prompt = self.encoder.encode(text, body.add_special_tokens, salt, chat.param)
        media = self.encoder.media(chat, prompt)
        max_tokens = self.encoder.cut_to_room(prompt.tokens, body.output_limit())
        params = self._fit_to_prompt(params, prompt, max_tokens, chat.param)
        self._check_total_tokens(len(prompt.tokens) * body.n, "n")
        context = prompt.tokens if chat.continue_final_message else ()
        if not (chat.splits_reasoning or spec.holds_answer):  # a thought fits no schema
            thought = Thought.NONE
        is_plain = thought is Thought.NONE and not tools.declarations and markers != HARMONY
        opening = self.encoder.generation_prompt_len(chat) if self.keeps_snapshots else 0
        parser = partial(ReplyParser, thought, form, tools, bool(spec.format), markers)
        self._add_choices(
            parsed,
            body,
            prompt,
            params,
            context,
            create_parser=None if is_plain else parser,
            media=media,
            generation_prompt_len=opening,
            ends_with_user=chat.messages[-1]["role"] == "user",
        )
        return self._check_logprobs(replace(parsed, image_bytes=media.held_bytes))

    def _salt(self, body: GenerationBody) -> bytes:
        return salt_of(self.settings.cache_owner(self.tenant), body.cache_salt)

    def _parsed_request(
        self, body: GenerationBody, prompts: int, spec: GrammarSpec
    ) -> ParsedRequest:
        limit = min(self.settings.max_sequences, self.settings.max_waiting)
        if prompts * body.n > limit:
            message = f"the request asks for {prompts * body.n} sequences, but the limit is {limit}"
            raise ApiError(400, message, "prompt" if prompts > limit else "n")
        usage, can_see = body.stream_options, bool(self.encoder.images)
        items = body.items_to_store(can_see) if self.settings.max_stored_bytes else None
        return ParsedRequest(
            id=body.reply_id_prefix + uuid.uuid4().hex,
            tenant=self.tenant,
            stream=body.stream,
            include_usage=usage.include_usage,
            continuous_usage_stats=usage.include_usage and usage.continuous_usage_stats,
            return_token_ids=body.return_token_ids,
            return_tokens_as_token_ids=body.return_tokens_as_token_ids,
            is_scored=body.scoring().is_wanted,
            loops=self.limits.loops,
            echoed_fields=body.echoed_fields(),
            custom_tools=body.custom_tools(),
            items_to_store=items,
            grammar_spec=self._encode_spec(spec, prompts * body.n) if spec.is_needed else None,
        )

    def _encode_spec(self, spec: GrammarSpec, sequences: int) -> bytes:
        self.encoder.require_tokenizer(spec.place.partition(".")[0])
        encoded = msgspec.json.encode(replace(spec, tools=replace(spec.tools, declarations=())))
        if len(encoded) > (limit := self.settings.max_grammar_bytes):
            raise refusal(f"{spec.place}: it is larger than the limit of {limit} bytes")
        if len(encoded) * sequences > (limit := self.settings.max_body_bytes):
            problem = f"its copies for {sequences} sequences are over the limit of {limit} bytes"
            raise refusal(f"{spec.place}: {problem}")
        return encoded

    def _check_logprobs(self, parsed: ParsedRequest) -> ParsedRequest:
        logprobs = sum(generation.num_prompt_logprobs for generation in parsed.generations)
        if logprobs > (limit := self.settings.max_prompt_logprobs):
            message = f"scoring takes {logprobs} log-probs, but the limit is {limit}"
            raise ApiError(400, f"{message}; send fewer prompts, or lower logprobs", "logprobs")
        return parsed

    def _check_total_tokens(self, tokens: int, param: str) -> None:
        if tokens > (limit := self.settings.max_waiting_tokens):
            message = f"the request's sequences have more than the limit of {limit} prompt tokens"
            raise ApiError(400, f"{message}; send them in parts", param)

    def _sampling_params(self, body: GenerationBody, eos: frozenset[int]) -> SamplingParams:
        """Build the sampling parameters that do not depend on the prompt or on the choice."""
        vocab = self.encoder.vocab
        self.encoder.check_ids(body.stop_token_ids, "stop_token_ids")
        self.encoder.check_ids(body.logit_bias, "logit_bias")
        if any(body.stop):
            self.encoder.require_tokenizer("stop")
        eos_ids = () if body.ignore_eos else [token for token in eos if token < vocab]
        stop_ids = {*body.stop_token_ids, *eos_ids}
        if body.min_tokens and len(stop_ids) == vocab:
            raise ApiError(400, "min_tokens needs a token that does not stop", "min_tokens")
        sampling = {name: getattr(body, name) for name in SamplingFields.model_fields}
        sampling |= {k: v for k, v in self.defaults.items() if k not in body.model_fields_set}
        if not 0 < sampling["top_k"] < vocab:
            sampling["top_k"] = 0
        if sampling["top_p"] * vocab <= 1:  # the likeliest token alone has that much chance
            sampling |= {"temperature": 0.0, "top_p": 1.0}
        scoring = body.scoring()
        params = SamplingParams(
            **sampling,
            min_tokens=body.min_tokens,
            logit_bias=tuple(body.logit_bias.items()),
            stop_token_ids=tuple(stop_ids),
            min_loops=body.min_loops,
            max_loops=body.max_loops,
            exit_threshold=body.exit_threshold,
            prompt_logprobs=scoring.prompt_logprobs,
            exit_from=scoring.exit_from,
        )
        try:
            return self.limits.resolve(params)
        except ParamError as error:
            raise ApiError(400, str(error), error.param) from None

    def _fit_to_prompt(
        self, params: SamplingParams, prompt: EncodedPrompt, max_tokens: int | None, param: str
    ) -> SamplingParams:
        limit = self.encoder.check(prompt, max_tokens, param)
        if params.min_tokens > limit:
            message = f"min_tokens is {params.min_tokens}, but max_tokens is {limit}"
            raise ApiError(400, message, "min_tokens")
        try:
            check_exit_from(params, len(prompt.tokens))
        except ParamError as error:
            raise ApiError(400, str(error), error.param) from None
        return replace(params, max_tokens=limit)

    def _add_choices(
        self,
        parsed: ParsedRequest,
        body: GenerationBody,
        prompt: EncodedPrompt,
        params: SamplingParams,
        context: Sequence[int],
        echo: Sequence[str] = (),
        create_parser: Callable[[], ReplyParser] | None = None,
        media: Media = _NO_MEDIA,
        **of_request: Any,
    ) -> None:
        """Add a prompt's `n` generations. The reply continues the text of the `context` tokens."""
        decode, first = lambda _: "", len(parsed.generations)
        stops, hidden, known = [stop for stop in body.stop if stop], {}, None
        if tokenizer := self.encoder.tokenizer:
            has_markers = create_parser or parsed.grammar_spec
            decode = tokenizer.decode_with_markers if has_markers else tokenizer.decode
            decode = decode if body.skip_special_tokens else tokenizer.decode_with_special
            known = tokenizer.known_texts[decode]
            named = tokenizer.special_tokens_in("".join(stops)) if stops else {}
            hidden = {token: text for token, text in named.items() if not decode([token])}
        seed = secrets.randbits(_SEED_BITS) if body.seed is None or body.seed == -1 else body.seed
        salt, tokens = self._salt(body), prompt.tokens
        adapter_name, is_short = self.adapter_for(body.model), len(tokens) <= self.short_context
        served = self.serving.weights, self.serving.adapters.get(adapter_name, 0)
        namespace = Namespace(salt, self.cache_epoch, is_short, *served)
        prefixes = self.encoder.cache.page_hashes(prompt, namespace.root, media.frames)
        if params.exit_from is not None:
            del prefixes[params.exit_from // PAGE_TOKENS :]
        priority = self.settings.limit_priority(self.tenant, body.priority)
        request = partial(Request, priority=priority, namespace=namespace, log_id=self.log_id)
        weight = self.settings.weights[self.tenant]
        request = partial(request, tenant=self.tenant, weight=weight, own_priority=body.priority)
        request = partial(request, media=media.frames, **of_request)
        params = replace(params, seed=seed)
        for index in range(body.n):
            if index:
                params = replace(params, seed=_choice_seed(seed, index), prompt_logprobs=None)
            generation = Generation(
                request(f"{parsed.id}-{first + index}", tokens, params),
                prefixes,
                Detokenizer(decode, context, known),
                StopStrings(stops, hidden, include_in_output=body.include_stop_str_in_output),
                create_parser() if create_parser else None,
                choice=first + index,
                is_follower=index > 0,
                echo=echo,
                pixels=media.pixels,
                adapter_name=adapter_name,
                timeline=Timeline(self.arrived),
            )
            parsed.generations.append(generation)
        parsed.generations[first].followers = parsed.generations[first + 1 :]

    def _token_texts(self, prompt: str | list[int], add_special_tokens: bool) -> list[str]:
        """Split the prompt's text into one string for each token."""
        if (tokenizer := self.encoder.tokenizer) is None:
            return [""] * len(prompt)
        if isinstance(prompt, str):
            return tokenizer.split(prompt, add_special_tokens=add_special_tokens)
        detokenizer = Detokenizer(tokenizer.decode_with_special, ())
        texts = [detokenizer.push(token) for token in prompt]
        texts[-1] += detokenizer.flush()
        return texts


def _choice_seed(seed: int, index: int) -> int:
    """Derive a choice's seed by hashing, so that requests with adjacent seeds share no choices."""
    digest = hashlib.sha256(f"{seed} {index}".encode()).digest()
    return int.from_bytes(digest) % (1 << _SEED_BITS)
