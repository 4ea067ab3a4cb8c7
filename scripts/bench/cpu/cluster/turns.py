"""The router's CPU time for a later turn of an agent's conversation, against simulated workers.

Run it on a quiet machine with two cores or more.
"""

import argparse
import json
import random
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.parse import urlsplit

from router_ceiling import Routers, serve
from tokenizers import Tokenizer

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.tables import markdown, spread

SHORT, LONG, NEW = 1400, 80_000, 705  # tokens; the last two are those of an agent's median turn
SAID = 40  # tokens that the assistant writes before a call
USER_EVERY = 8  # the user speaks again after this many calls
SETTLE_S = 0.015  # the router goes on working for a moment after a reply's last byte


class Step(NamedTuple):
    """A step is a call with its result, and what the user says after it, if anything."""

    id: str
    said: str
    tool: str
    arguments: dict
    result: str
    user: str


class Chat(NamedTuple):
    system: str
    tools: list[dict]
    task: str
    steps: list[Step]


class Writer:
    """A writer makes conversations from Python's own source, and never repeats a text."""

    def __init__(self) -> None:
        self.tokenizer, self._rng = Tokenizer.from_pretrained(SMOLLM), random.Random(0)
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-d]*.py"))
        self._source = "".join(file.read_text(encoding="utf-8") for file in files)
        self._starts = [start for start, _ in self.tokenizer.encode(self._source).offsets]

    def text(self, tokens: int) -> str:
        first = self._rng.randrange(len(self._starts) - tokens)
        source = self._source[self._starts[first] : self._starts[first + tokens]]
        return f"{self._rng.randrange(10**4)} → {source}"

    def step(self, number: int, result: int) -> Step:
        arguments = {"path": f"src/{self._rng.randrange(10**4)}.py", "limit": 200}
        user = "" if (number + 1) % USER_EVERY else "ok, go on"
        return Step(f"call{number:05}", self.text(SAID), "read", arguments, self.text(result), user)

    def chat(self, is_long: bool, steps: int, result: int) -> Chat:
        """A long chat has the instructions and tools of a coding agent, and a short one a few."""
        system, tools, described = (3000, 16, 300) if is_long else (100, 1, 20)
        kinds = {"path": "string", "limit": "integer"}
        fields = {name: {"type": kind, "description": name} for name, kind in kinds.items()}
        schema = {"type": "object", "properties": fields, "required": ["path"]}
        names = ["read", *(f"tool_{number}" for number in range(1, tools))]
        offer = [
            {"name": name, "description": self.text(described), "parameters": schema}
            for name in names
        ]
        history = [self.step(number, result) for number in range(steps)]
        return Chat(self.text(system), offer, self.text(30), history)


def as_chat(chat: Chat, _: Writer) -> tuple[str, dict]:
    messages = [{"role": "system", "content": chat.system}, {"role": "user", "content": chat.task}]
    for step in chat.steps:
        function = {"name": step.tool, "arguments": json.dumps(step.arguments)}
        call = {"id": step.id, "type": "function", "function": function}
        messages.append({"role": "assistant", "content": step.said, "tool_calls": [call]})
        messages.append({"role": "tool", "tool_call_id": step.id, "content": step.result})
        messages += [{"role": "user", "content": step.user}] if step.user else []
    tools = [{"type": "function", "function": tool} for tool in chat.tools]
    return "/v1/chat/completions", {"messages": messages, "tools": tools}


def as_response(chat: Chat, _: Writer) -> tuple[str, dict]:
    items = [{"role": "user", "content": chat.task}]
    for step in chat.steps:
        call = {"call_id": step.id, "name": step.tool, "arguments": json.dumps(step.arguments)}
        items.append({"role": "assistant", "content": [{"type": "output_text", "text": step.said}]})
        items.append({"type": "function_call", **call})
        items.append({"type": "function_call_output", "call_id": step.id, "output": step.result})
        items += [{"role": "user", "content": step.user}] if step.user else []
    tools = [{"type": "function", **tool} for tool in chat.tools]
    return "/v1/responses", {"instructions": chat.system, "input": items, "tools": tools}


def as_message(chat: Chat, _: Writer) -> tuple[str, dict]:
    messages = [{"role": "user", "content": chat.task}]
    for step in chat.steps:
        call = {"type": "tool_use", "id": step.id, "name": step.tool, "input": step.arguments}
        result = {"type": "tool_result", "tool_use_id": step.id, "content": step.result}
        said, user = ({"type": "text", "text": text} for text in (step.said, step.user))
        messages.append({"role": "assistant", "content": [said, call]})
        messages.append({"role": "user", "content": [result, user] if step.user else [result]})
    tools = [
        {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
        for t in chat.tools
    ]
    return "/v1/messages", {"system": chat.system, "messages": messages, "tools": tools}


def as_text(chat: Chat, _: Writer) -> tuple[str, dict]:
    """Write a transcript that has no special tokens."""
    steps = (f"{s.said}\n{s.tool}({s.arguments})\n{s.result}\n{s.user}\n" for s in chat.steps)
    head = f"{chat.system}\n{chat.tools}\n{chat.task}\n"
    return "/v1/completions", {"prompt": head + "".join(steps)}


def as_ids(chat: Chat, writer: Writer) -> tuple[str, dict]:
    path, body = as_text(chat, writer)
    return path, {"prompt": writer.tokenizer.encode(body["prompt"]).ids}


Api = Callable[[Chat, Writer], tuple[str, dict]]
APIS = {
    "chat": as_chat,
    "responses": as_response,
    "messages": as_message,
    "text": as_text,
    "ids": as_ids,
}


class Turn(NamedTuple):
    tokens: int
    cpu_ms: float


class Agent:
    """An agent sends turns over one connection, and reads the router's CPU clock around each."""

    def __init__(self, routers: Routers, writer: Writer, api: Api) -> None:
        self._writer, self._api = writer, api
        self._connection = HTTPConnection(urlsplit(routers.url).netloc)
        self._clock = ~routers.processes[0].pid << 3 | 2  # as `clock_getcpuclockid` makes it

    def send(self, chat: Chat) -> Turn:
        path, body = self._api(chat, self._writer)
        data = json.dumps(body | {"max_tokens": 1}, ensure_ascii=False).encode()
        before = time.clock_gettime(self._clock)
        self._connection.request("POST", path, data)
        reply = json.load(self._connection.getresponse())
        time.sleep(SETTLE_S)
        cpu_ms = 1e3 * (time.clock_gettime(self._clock) - before)
        if not (usage := reply.get("usage")):
            sys.exit(f"{path} failed: {reply}")
        tokens = usage.get("prompt_tokens") or usage["input_tokens"]
        return Turn(tokens + usage.get("cache_read_input_tokens", 0), cpu_ms)

    def converse(self, tokens: int, steps: int, turns: int) -> Iterator[Turn]:
        """Send a new chat, and then turns whose middle one has about so many tokens and steps."""
        writer, is_long, old = self._writer, tokens == LONG, steps - (turns + 1) // 2
        bare = self.send(writer.chat(is_long, steps, 0)).tokens
        new = NEW - (self.send(writer.chat(is_long, steps + 1, 0)).tokens - bare)
        chat = writer.chat(is_long, old, max(0, tokens - bare - (steps - old) * new) // old)
        yield self.send(chat)
        for number in range(old, old + turns):
            chat.steps.append(writer.step(number, new))
            yield self.send(chat)


def measure(agent: Agent, steps: list[int], turns: int) -> list[list[str]]:
    """Let short and long turns alternate, so that a drift of speed affects both alike."""
    rows = []
    for count in steps:
        cold = next(later := agent.converse(LONG, count, turns))
        pairs = [([*agent.converse(SHORT, 2, 1)][-1], turn) for turn in later]
        short, long = zip(*pairs, strict=True)
        (few, short_ms), (many, long_ms) = (zip(*each, strict=True) for each in (short, long))
        sizes = f"{median(few):,.0f}, {median(many):,.0f}"
        times = spread(short_ms), spread(long_ms), f"{median(long_ms) / median(short_ms):.1f}"
        rows.append([str(count), sizes, *times, f"{cold.cpu_ms:.0f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--apis", nargs="+", choices=APIS, default=list(APIS))
    parser.add_argument("--steps", type=int, nargs="+", default=[30, 100], help="calls so far")
    parser.add_argument("--turns", type=int, default=9, help="that are timed for each figure")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--chat-template", help="a file, in place of SmolLM2's template")
    args = parser.parse_args()
    writer, rows = Writer(), []
    given = {"chat_template": args.chat_template} if args.chat_template else {}
    with serve(args.workers, **given) as routers:
        for name in args.apis:
            agent = Agent(routers, writer, APIS[name])
            rows += ([name, *row] for row in measure(agent, args.steps, args.turns))
    header = ["API", "calls", "tokens", "short turn, ms", "long turn, ms", "ratio", "cold, ms"]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
