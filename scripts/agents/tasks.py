"""The tasks: trails of files, in which each step holds the clue that leads to the next."""

import random
import string
import struct
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from scripts.agents.agents import AGENTS
from scripts.agents.checkpoint import Rule

SUMMARY = "The trail goes on from"
_PICTURE_NOTE = "[The image is left out, since this model reads only text.]"
_WORDS = ["request", "worker", "prompt", "stream", "cache", "router", "model", "the", "of", "with"]


def _png(side: int = 64) -> bytes:
    def chunk(data: bytes) -> bytes:
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    rows = zlib.compress((b"\0" + bytes(range(side))) * side)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + rows, b"IEND")))


def _lines(pieces: Sequence[str], separator: str, seed: str) -> str:
    """Return 9,000 characters, which is few enough that no agent cuts them short."""
    text = separator.join(random.Random(seed).choices(pieces, k=9000))[:9000]
    return "".join(text[start : start + 100] + "\n" for start in range(0, len(text), 100))


@dataclass(frozen=True)
class Task:
    agent: str
    name: str
    steps: list[list[str]]  # the files that the model reads in each turn

    @property
    def request(self) -> str:
        return f"Follow the trail from {self.clue(0)}."

    @property
    def answer(self) -> str:
        return f"The {self.name} trail of {self.agent} ends here."

    def clue(self, step: int) -> str:
        """Return the text that makes the model take that step, or answer after the last."""
        return f"clue-{self.agent}-{self.name}-{step:02}"

    def files(self) -> dict[str, bytes]:
        """The last file of a step begins with the next clue, unless it is a picture."""
        return {
            path: self._content(path, f"{self.clue(step + 1)}\n" if path == paths[-1] else "")
            for step, paths in enumerate(self.steps)
            for path in paths
        }

    def _content(self, path: str, clue: str) -> bytes:
        match Path(path).suffix:
            case ".png":
                return _png()
            case ".md":  # about 1,800 tokens
                return (clue + _lines(_WORDS, " ", path)).encode()
            case ".csv":  # about 8,000 tokens, over three times what an agent would guess
                return (clue + _lines(string.ascii_letters + string.digits, "", path)).encode()
        return clue.encode()

    def rules(self) -> list[Rule]:
        """At each step the model reads on, or is asked for a summary and gives its last clue."""
        agent, rules, phrases = AGENTS[self.agent], [], (self.clue(0),)
        for step, paths in enumerate([*self.steps, []]):
            is_picture = any(path.endswith(".png") for path in paths)
            tool = agent.picture_tool if is_picture else agent.text_tool
            thought = f"<think>\nThis is step {step} of {self.name} for {self.agent}.\n</think>\n\n"
            action = "\n".join(map(tool.call_on, paths)) or self.answer
            summary = f"<summary>{SUMMARY} {phrases[0]}.</summary>"
            rules.append(Rule(phrases, thought + action, needs_tools=True))
            rules.append(Rule((*phrases, agent.summary_request), thought + summary))
            phrases = (*phrases, _PICTURE_NOTE) if is_picture else (self.clue(step + 1),)
        return rules


def tasks_of(agent: str, context: int) -> list[Task]:
    """The last two are longer than the context. One nears its end slowly, and one leaps past it."""

    def steps(count: int, width: int, suffix: str) -> list[list[str]]:
        return [[f"{step}-{part}{suffix}" for part in range(width)] for step in range(count)]

    return [
        Task(agent, "loop", steps(3, 1, ".txt")),
        Task(agent, "picture", [["picture.png"], ["after.txt"]]),
        Task(agent, "compaction", steps(context // 7000 + 1, 4, ".md")),
        Task(agent, "overflow", steps(context // 24000 + 1, 3, ".csv")),
    ]
