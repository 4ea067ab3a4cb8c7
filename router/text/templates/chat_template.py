"""Chat templates, which transformers renders in Jinja's sandbox."""

import inspect
import json
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import jinja2

from router.errors import ApiError
from router.text.conversation import IMAGE_STAND_IN, image_stand_in
from router.text.templates.sandbox import compile_template
from stage.api import SetupError

_THOUGHT_FIELDS = "reasoning_content", "thinking", "reasoning"  # the first that a turn has counts
_CALL = {"id": "123456789", "type": "function", "function": {"name": "f", "arguments": {}}}
_PARTS = [{"type": "text", "text": "two-"}, {"type": "text", "text": "parts"}]
_CALLING = {"role": "assistant", "content": "", "tool_calls": [_CALL]}


def read_template(option: str) -> str:
    """Return the template that `--chat-template` gives, as a file's path or as Jinja text."""
    if "{{" in option or "{%" in option:
        return option
    try:
        source = Path(option).expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        cause = getattr(error, "strerror", error)
        problem = f"cannot read --chat-template {option} ({cause})"
        raise SetupError(f"{problem}; give a UTF-8 file or a Jinja template") from None
    if not source.strip():
        raise SetupError(f"--chat-template {option} is empty; give a Jinja template")
    return source


class ChatTemplate:
    def __init__(self, tokenizer: Any, override: str | None) -> None:
        self.source = override or tokenizer.chat_template
        self._apply = tokenizer.apply_chat_template
        self._override, self._choose = override, tokenizer.get_chat_template
        self._compile, self._special_tokens = cache(compile_template), tokenizer.special_tokens_map
        # Through these, a client could replace the template or change what rendering returns.
        self._reserved = {*inspect.signature(self._apply).parameters, "messages", "conversations"}
        self._needs_parts = False
        if override:
            self._check_syntax()
        # Those of models that see may take a list of parts, or even nothing else.
        self._needs_parts = self._writes(_PARTS, "user") and not self._writes("two-parts", "user")
        self._roles_with_parts = {role for role in ("user", "tool") if self._writes(_PARTS, role)}
        # Some templates loop over `tools` without asking whether there are any.
        self._no_tools: list[Any] | None = None if self._takes(None) or not self._takes([]) else []
        # DeepSeek's join a call's arguments to a text, and so fail on an object.
        self._needs_json_text = not self._takes(self._no_tools, _CALLING) and self._takes(
            self._no_tools, _with_json_text(_CALLING)
        )

    def render(
        self,
        messages: list[dict[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] = (),
        variables: Mapping[str, Any] | None = None,
        has_images: bool = False,
    ) -> str:
        """Render messages as a prompt. The template writes any special tokens itself."""
        if not self.source:
            advice = "use /v1/completions, or start the server with --chat-template"
            raise ApiError(400, f"this model has no chat template; {advice}", "messages")
        if reserved := sorted(self._reserved.intersection(variables or ())):
            param = "chat_template_kwargs"
            raise ApiError(400, f"{param} may not set {reserved[0]}", param)
        if has_images:
            roles = self._roles_with_parts
            messages = [_with_parts(turn) if turn["role"] in roles else turn for turn in messages]
        try:
            return self._render(
                list(map(_with_json_text, messages)) if self._needs_json_text else messages,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=list(tools) or self._no_tools,
                **variables or {},
            )
        except Exception as error:  # a template can fail in any way that Python can
            raise ApiError(400, f"the chat template refused: {error}", "messages") from None

    def _render(self, messages: list[dict[str, Any]], /, **options: Any) -> str:
        """Render as `apply_chat_template` does, but without its two deep copies of the chat."""
        messages = [
            turn if turn.keys().isdisjoint(_THOUGHT_FIELDS) else _with_thought_aliases(turn)
            for turn in messages
        ]
        if self._needs_parts:
            messages = [_with_parts(turn, is_needed=True) for turn in messages]
        source = self._choose(self._override, options.get("tools"))
        template, continues = self._compile(source), options.pop("continue_final_message", False)
        if continues or not (template and messages):
            options |= {"continue_final_message": continues, "tokenize": False}
            return str(self._apply(messages, chat_template=source, **options))
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        return template.render(self._special_tokens | defaults | options, messages=messages)

    def _writes(self, content: object, role: str) -> bool:
        turn = {"role": role, "content": content, "tool_call_id": _CALL["id"]}
        before: list[Any] = [{"role": "user", "content": "?"}, _CALLING] if role == "tool" else []
        try:
            return "two-parts" in self._render([*before, turn], tools=[])
        except Exception:
            return False

    def _takes(self, tools: list[Any] | None, *turns: dict[str, Any]) -> bool:
        try:
            self._render([{"role": "user", "content": "?"}, *turns], tools=tools)
        except Exception:
            return False
        return True

    def _check_syntax(self) -> None:
        try:
            self._render([{"role": "user", "content": "?"}])
        except jinja2.TemplateSyntaxError as error:
            problem = f"line {error.lineno}: {error.message}"
            raise SetupError(f"--chat-template is not valid Jinja: {problem}") from None
        except Exception:  # a valid template may reject this sample chat and accept others
            return


def _with_parts(turn: dict[str, Any], is_needed: bool = False) -> dict[str, Any]:
    """Give a turn with images a list of parts, in which each image is followed by its stand-in."""
    if not isinstance(turn["content"], str):
        return turn
    first, *rest = IMAGE_STAND_IN.split(turn["content"])
    parts = [{"type": "text", "text": first}] if first or not rest else []
    for number, text in zip(rest[::2], rest[1::2], strict=True):
        texts = filter(None, [image_stand_in(number), text])
        parts += {"type": "image"}, *({"type": "text", "text": each} for each in texts)
    return turn | {"content": parts} if rest or is_needed else turn


def _with_json_text(turn: dict[str, Any]) -> dict[str, Any]:
    """Give a turn's calls their arguments as JSON text."""
    calls = []
    for call in turn.get("tool_calls") or ():
        text = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append(call | {"function": call["function"] | {"arguments": text}})
    return turn | {"tool_calls": calls} if calls else turn


def _with_thought_aliases(turn: dict[str, Any]) -> dict[str, Any]:
    """Give a turn's thought the names under which templates look for it."""
    thought = next(turn[name] for name in _THOUGHT_FIELDS if name in turn)
    return {"thinking": thought, **turn, "reasoning_content": thought}
