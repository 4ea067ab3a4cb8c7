"""Tokenizing, detokenizing and counting for clients. Call these off the event loop."""

from dataclasses import dataclass

from router.errors import ApiError
from router.protocols.bodies.generation_body import ConversationBody, ConversationFields
from router.protocols.bodies.schemas import Body, TokenIds
from router.protocols.chat.body import ChatFields, Messages
from router.protocols.prompts import PromptEncoder
from router.text.conversation import Conversation, Json

_LIMIT = 2**18  # these routes also take whole documents


class TokenizeBody(Body, ChatFields):
    prompt: str | None = None
    messages: Messages | None = None
    add_special_tokens: bool | None = None  # None means true for a prompt, false for messages
    return_token_strs: bool = False

    def conversation(self, can_see: bool = False) -> Conversation:
        return self._chat(self.messages or [], can_see)


class DetokenizeBody(Body):
    has_token_ids = True

    tokens: TokenIds


@dataclass(frozen=True)
class Tokenizing:
    encoder: PromptEncoder
    salt: bytes = b""  # under which images are remembered

    def tokenize(self, body: TokenizeBody) -> Json:
        if body.messages is not None and body.prompt is None:
            text, param = self._render(body), "messages"
        elif body.prompt is not None and body.messages is None:
            text, param = body.prompt, "prompt"
            if body.tools:
                raise ApiError(400, "tools go with messages, not with a prompt", "tools")
        else:
            raise ApiError(400, "send either prompt or messages", "prompt")
        special = param == "prompt" if body.add_special_tokens is None else body.add_special_tokens
        tokens = self._encode(text, special, param)
        id_to_token = self.encoder.require_tokenizer(param).id_to_token
        return {
            "count": len(tokens),
            "max_model_len": self.encoder.max_model_len,
            "tokens": tokens,
            "token_strs": list(map(id_to_token, tokens)) if body.return_token_strs else None,
        }

    def count(self, body: ConversationBody) -> Json:
        text = self._render(body)
        return {"input_tokens": len(self._encode(text, body.add_special_tokens, "messages"))}

    def detokenize(self, body: DetokenizeBody) -> Json:
        if len(body.tokens) > self._limit:
            raise self._over_limit("tokens")
        self.encoder.check_ids(body.tokens, "tokens")
        return {"prompt": self.encoder.require_tokenizer("tokens").decode_with_special(body.tokens)}

    @property
    def _limit(self) -> int:
        return max(_LIMIT, self.encoder.max_model_len)

    def _render(self, body: ConversationFields) -> str:
        encoder = self.encoder
        chat = body.conversation(can_see=bool(encoder.images))
        return encoder.with_images(encoder.render(chat).text, chat, self.salt, self._limit)

    def _encode(self, text: str, add_special_tokens: bool, param: str) -> list[int]:
        tokenizer = self.encoder.require_tokenizer(param)
        if tokenizer.surely_exceeds(text, self._limit):
            raise self._over_limit(param)
        tokens = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if len(tokens) > self._limit:
            raise self._over_limit(param)
        return tokens

    def _over_limit(self, param: str) -> ApiError:
        limit = f"this route takes at most {self._limit} tokens"
        return ApiError(400, f"{param} is too long: {limit}; send it in parts", param)
