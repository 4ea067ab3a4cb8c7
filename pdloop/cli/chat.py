"""A conversation in the terminal."""

import re
import sys
import time
from contextlib import closing, suppress
from typing import Any

from rich.console import Console

from pdloop.client.blocking import BlockingClient
from stage.api import SetupError

# A model must not be able to move the cursor or retitle the window.
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_HELP = "Ctrl-C stops a reply, /clear forgets the conversation, and /exit or Ctrl-D leaves."


class TerminalChat:
    def __init__(self, client: BlockingClient, system: str | None, fields: dict[str, Any]) -> None:
        self._client, self._fields = client, fields
        self._system_messages = [{"role": "system", "content": system}] if system else []
        self._messages = list(self._system_messages)
        self._notes = Console(
            stderr=True, highlight=False, markup=False, emoji=False, soft_wrap=True
        )
        self._is_interactive = sys.stdin.isatty()
        self._is_reasoning = False

    def run(self) -> None:
        """Talk until the input ends. From a pipe, each line is a turn and an error is final."""
        self._greet()
        while (line := self._read()) not in (None, "/exit"):
            if line == "/clear":
                self._messages = list(self._system_messages)
                self._print_note("The conversation is forgotten.")
            elif line:
                self._take_turn(line)

    def _greet(self) -> None:
        try:
            model = self._client.request("/v1/models")["data"][0]["id"]
        except (ValueError, RuntimeError, LookupError, TypeError) as error:
            advice = "check the URL and --api-key, or start a server with `pdloop serve`"
            raise SetupError(
                f"cannot ask for the model ({strip_controls(str(error))}); {advice}"
            ) from None
        self._fields["model"] = model
        self._print_note(f"Talking to {model}. {_HELP}")
        if self._is_interactive:
            with suppress(ImportError):
                import readline  # noqa: F401  (gives `input` line editing and history)

    def _read(self) -> str | None:
        try:
            return input("> " if self._is_interactive else "").strip()
        except EOFError:
            self._print_note("")
            return None
        except KeyboardInterrupt:
            self._print_note("")
            return "" if self._is_interactive else None

    def _take_turn(self, line: str) -> None:
        messages = [*self._messages, {"role": "user", "content": line}]
        try:
            self._messages = [*messages, {"role": "assistant", "content": self._reply(messages)}]
        except (ValueError, RuntimeError) as error:
            if not self._is_interactive:
                raise SetupError(strip_controls(str(error))) from None
            self._print_note(f"{error} (that turn is dropped; /clear starts over)", "red")

    def _reply(self, messages: list[dict[str, str]]) -> str:
        parts, arrivals, ending, began = [], [], "stopped", time.monotonic()
        events = self._client.events("/v1/chat/completions", self._fields | {"messages": messages})
        try:
            with closing(events):
                for choice in (choice for event in events for choice in event["choices"]):
                    self._print_reasoning(choice["delta"].get("reasoning") or "")
                    parts.append(choice["delta"].get("content") or "")
                    if parts[-1]:
                        self._end_reasoning()
                    arrivals.append(time.monotonic())
                    ending = choice.get("finish_reason") or ending
                    print(strip_controls(parts[-1]), end="", flush=True)
        except KeyboardInterrupt:
            if not self._is_interactive:
                raise
        finally:
            self._end_reasoning()
            if parts:
                print(flush=True)
        if len(arrivals) > 1:
            rate = (len(arrivals) - 1) / (arrivals[-1] - arrivals[0])
            cut = {"length": ", cut off at the limit", "stopped": ", stopped"}.get(ending, "")
            self._print_note(
                f"first token after {arrivals[0] - began:.2f} s, then {rate:.0f} a second{cut}"
            )
        return "".join(parts)

    def _print_reasoning(self, text: str) -> None:
        """Show reasoning dimmed, on standard error so that a pipe gets only the replies."""
        if text:
            self._is_reasoning = True
            self._notes.print(strip_controls(text), style="dim", end="")

    def _end_reasoning(self) -> None:
        if self._is_reasoning:
            self._is_reasoning = False
            self._notes.print()

    def _print_note(self, text: str, style: str = "dim") -> None:
        if self._is_interactive:
            self._notes.print(strip_controls(text), style=style)


def strip_controls(text: str) -> str:
    return _CONTROLS.sub("", text)
