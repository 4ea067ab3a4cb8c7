"""The fields that every request for text has, and those that every conversation has."""

import re
from abc import abstractmethod
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import pydantic
from pydantic import BeforeValidator, Field

from router.errors import ApiError
from router.protocols.bodies.formats import FormatFields
from router.protocols.bodies.schemas import Body, Object, TokenIds, to_api_error
from router.protocols.bodies.turns import Turns
from router.text.conversation import Conversation, Json
from stage.api import MAX_LOGPROBS, SetupError

MAX_MESSAGES = 16384
MESSAGE_LIST = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
_MAX_TOKEN_IDS = 1024  # for `logit_bias` and `stop_token_ids`
_MAX_STOPS, _MAX_STOP_LENGTH = 64, 1024


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _parse_bias_keys(biases: Any) -> Any:
    if not isinstance(biases, dict):
        return biases
    if len(biases) > _MAX_TOKEN_IDS:
        raise ValueError(f"it should have at most {_MAX_TOKEN_IDS} entries")
    if not all(re.fullmatch(r"-?[0-9]{1,100}", key) for key in biases):
        raise ValueError("its keys should be token ids")
    return {int(key): bias for key, bias in biases.items()}


Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=_MAX_STOP_LENGTH)]],
    Field(max_length=_MAX_STOPS, fail_fast=True),
    BeforeValidator(_as_list, str | list[str]),
]
Biases = Annotated[
    dict[int, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_parse_bias_keys)
]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
ThoughtBudget = Annotated[int, Field(ge=-1, lt=2**31)]  # -1 is no limit, as in vLLM


class SamplingFields(Object):
    """A model's generation_config.json may give defaults for these fields."""

    temperature: float = Field(1.0, ge=0, le=100)
    top_p: float = Field(1.0, ge=0, le=1)
    top_k: int = Field(0, ge=-1)
    min_p: float = Field(0.0, ge=0, le=1)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float = Field(1.0, ge=0.01, le=100)

    @staticmethod
    def defaults(generation_config: Mapping[str, Any]) -> dict[str, Any]:
        try:
            checked = SamplingFields.model_validate(dict(generation_config))
        except pydantic.ValidationError as error:
            problem = f"generation_config.json has a bad {to_api_error(error)}"
            raise SetupError(f"{problem}; change or remove that entry") from None
        return checked.model_dump(include=set(SamplingFields.model_fields), exclude_unset=True)


class Scoring(NamedTuple):
    """What a request wants to know about its prompt's tokens."""

    prompt_logprobs: int | None = None
    exit_from: int | None = None
    is_wanted: bool = False


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationBody(Body, SamplingFields, FormatFields):
    """Every API takes these fields, beside its own."""

    reply_id_prefix: ClassVar[str] = "cmpl-"
    n: int = Field(1, ge=1, lt=2**63)
    max_tokens: int | None = Field(None, ge=1)  # None means the rest of the context
    min_tokens: int = Field(0, ge=0)
    seed: Int64 | None = None  # -1 is none, as other servers have it
    cache_salt: str | None = Field(None, min_length=1)
    logit_bias: Biases = Field({})
    stop: Stops = Field([])
    stop_token_ids: TokenIds = Field([], max_length=_MAX_TOKEN_IDS)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    min_loops: int | None = None
    max_loops: int | None = None
    exit_threshold: float | None = None
    priority: Int64 = 0
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    def echoed_fields(self) -> Json:
        """Return the fields that the reply repeats."""
        return {}

    def custom_tools(self) -> frozenset[str]:
        """Return the names of the tools whose calls the reply gives as raw text."""
        return frozenset()

    def items_to_store(self, can_see: bool) -> list[bytes] | None:
        """Return the history that is stored with the reply, or None if the reply is not stored."""
        return None

    def scoring(self) -> Scoring:
        return Scoring()


class Thinking(Object):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"] = "enabled"
    budget_tokens: ThoughtBudget | None = None


class ConversationFields(Object):
    """These fields control how messages become a prompt."""

    add_generation_prompt: bool | None = None  # None means true, unless `continue_final_message`
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field({})
    thinking: Thinking | None = None
    enable_thinking: bool | None = None
    thinking_token_budget: ThoughtBudget | None = None
    separate_reasoning: bool = True

    @abstractmethod
    def conversation(self, can_see: bool = False) -> Conversation:
        """Return the request's messages and tools in the form that templates read."""

    def _conversation(self, turns: Turns, **fields: Any) -> Conversation:
        continues = self.continue_final_message
        if continues and self.add_generation_prompt:
            param = "add_generation_prompt"
            raise ApiError(400, f"{param} must be false with continue_final_message", param)
        is_on = self.thinking.type != "disabled" if self.thinking else self.enable_thinking
        switch = {} if is_on is None else {"enable_thinking": is_on}
        budgets = [each for each in self._thought_budgets() if each is not None and each >= 0]
        return Conversation(
            turns.messages,
            images=turns.images,
            add_generation_prompt=not continues and self.add_generation_prompt is not False,
            continue_final_message=continues,
            variables=switch | self.chat_template_kwargs,
            thought_budget=min(budgets, default=None),
            splits_reasoning=self.separate_reasoning,
            **fields,
        )

    def _thought_budgets(self) -> list[int | None]:
        """Return the budget in each of its spellings. The smallest holds."""
        return [self.thinking_token_budget, self.thinking.budget_tokens if self.thinking else None]


class ConversationBody(GenerationBody, ConversationFields):
    add_special_tokens: bool = False

    def output_limit(self) -> int | None:
        return self.max_tokens

    def num_logprobs(self) -> int | None:
        return None
