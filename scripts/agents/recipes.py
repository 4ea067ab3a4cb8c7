"""The recipes of the manual's page on coding agents, read from that page."""

import re
import shlex
from dataclasses import dataclass

from tests.support import ROOT

PAGE = ROOT / "docs/coding-agents.md"
_REQUEST = '"Explain this project."'
_BLOCK = re.compile(r"(?:`([^`\n]+)`:\n\n)?```(\w+)\n(.*?)```", re.S)


@dataclass(frozen=True)
class Recipe:
    files: dict[str, str]  # by their paths, which start at `~` or in the project
    commands: str

    def commands_for(self, request: str) -> str:
        return self.commands.replace(_REQUEST, shlex.quote(request))


def read_recipe(title: str) -> Recipe:
    """Read a section. A block is a file if the sentence before it ends with a path and a colon."""
    section = PAGE.read_text().partition(f"\n## {title}\n")[2].partition("\n## ")[0]
    blocks = _BLOCK.findall(section)
    commands = "".join(text for _, language, text in blocks if language == "sh")
    files = {path: text for path, language, text in blocks if language != "sh"}
    if commands.count(_REQUEST) != 1 or "" in files:
        raise ValueError(f"{PAGE}: {title} needs one {_REQUEST}, and a path before each file")
    return Recipe(files, commands)


def read_server_options() -> list[str]:
    """Return the options that the page starts its server with, without the model."""
    return shlex.split(re.search(r"^scripts/launch.sh \S+ (.*)", PAGE.read_text(), re.M)[1])
