"""What the scripted model must know of each agent: its tools, and how it asks for a summary."""

import json
from dataclasses import dataclass


@dataclass(frozen=True)
class Tool:
    name: str
    parameter: str
    value: str = "{path}"

    def call_on(self, path: str) -> str:
        call = {"name": self.name, "arguments": {self.parameter: self.value.format(path=path)}}
        return f"<tool_call>\n{json.dumps(call)}\n</tool_call>"


@dataclass(frozen=True)
class Agent:
    title: str  # of its section in the manual
    text_tool: Tool
    picture_tool: Tool
    summary_request: str  # a phrase that it sends only to ask for a summary
    status_after_refusal: int = 0  # its exit status once it has recovered from a refused request


AGENTS = {
    "claude-code": Agent(
        "Claude Code",
        Tool("Read", "file_path"),
        Tool("Read", "file_path"),
        "create a detailed summary of",
    ),
    "codex": Agent(
        "Codex",
        Tool("exec_command", "cmd", "cat {path}"),
        Tool("view_image", "path"),
        "CONTEXT CHECKPOINT COMPACTION",
    ),
    "opencode": Agent(
        "opencode",
        Tool("read", "filePath"),
        Tool("read", "filePath"),
        "You are a context summarization agent",
        status_after_refusal=1,
    ),
    "ai-sdk": Agent(
        "Vercel AI SDK", Tool("read", "path"), Tool("read", "path"), "Summarize the work so far"
    ),
}
