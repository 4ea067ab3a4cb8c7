"""Turning clients' text and messages into valid token ids."""

from collections.abc import Collection
from dataclasses import dataclass, field

from router.errors import ApiError, ContextLengthError
from router.images.prompt import ImagePrompt, Media
from router.text.conversation import Conversation
from router.text.prompt_cache import EncodedPrompt, PromptCache
from router.text.templates.chat_renderer import RenderedChat
from router.text.tokenizer import Tokenizer

_LEAST_ROOM = 1 / 8  # of the context


@dataclass(frozen=True)
class PromptEncoder:
    """A prompt encoder renders, tokenizes and checks prompts. Call it off the event loop."""

    tokenizer: Tokenizer | None
    vocab: int
    max_model_len: int
    cache: PromptCache = field(default_factory=lambda: PromptCache(0))
    images: ImagePrompt | None = None  # if the model can see; it serves only one request

    def require_tokenizer(self, param: str | None) -> Tokenizer:
        if self.tokenizer is None:
            raise ApiError(400, "this model has no tokenizer, so it takes only token ids", param)
        return self.tokenizer

    def render(self, chat: Conversation) -> RenderedChat:
        try:
            return self.require_tokenizer("messages").chats.render(chat)
        except ApiError as error:
            error.param = chat.param if error.param == "messages" else error.param
            raise

    def with_images(self, text: str, chat: Conversation, salt: bytes, max_tokens: int) -> str:
        """Return a rendered chat with the text of its images' frames in their places."""
        if not (chat.images and self.images):
            return text
        return self.images.expand(text, chat.images, salt, max_tokens)

    def media(self, chat: Conversation, prompt: EncodedPrompt) -> Media:
        return self.images.locate(prompt.tokens) if chat.images and self.images else Media()

    def generation_prompt_len(self, chat: Conversation) -> int:
        tokenizer = self.require_tokenizer(chat.param)
        text = tokenizer.chats.generation_prompt(chat)
        return len(tokenizer.encode(text, add_special_tokens=False))

    def encode(self, text: str, add_special_tokens: bool, salt: bytes, param: str) -> EncodedPrompt:
        tokenizer, limit = self.require_tokenizer(param), self.max_model_len
        prompt = self.cache.encode(tokenizer, text, salt, limit, add_special_tokens)
        if prompt is None:
            raise ContextLengthError(limit, None, None, param)
        return prompt

    def cut_to_room(self, prompt: Collection[int], max_tokens: int | None) -> int | None:
        """Cut a conversation's cap to the room left, since agents send one cap with every turn.

        In a nearly full context the cap stays, so that it is refused and the client compacts.
        """
        room = self.max_model_len - len(prompt)
        if max_tokens is None or room < self.max_model_len * _LEAST_ROOM:
            return max_tokens
        return min(max_tokens, room)

    def check(self, prompt: EncodedPrompt, max_tokens: int | None, param: str) -> int:
        """Check that a prompt is valid and fits, and return how many tokens may be generated."""
        room = self.max_model_len - len(prompt.tokens)
        if not prompt.tokens:
            raise ApiError(400, "the prompt is empty; send at least one token", param)
        if room < (1 if max_tokens is None else max_tokens):
            blamed = "max_tokens" if room > 0 else param
            raise ContextLengthError(self.max_model_len, len(prompt.tokens), max_tokens, blamed)
        self.check_ids(prompt.extremes, param)
        return room if max_tokens is None else max_tokens

    def check_ids(self, tokens: Collection[int], param: str) -> None:
        for token in (min(tokens, default=0), max(tokens, default=0)):
            if not 0 <= token < self.vocab:
                message = f"token id {token} is outside the vocabulary of 0 to {self.vocab - 1}"
                raise ApiError(400, message, param)
