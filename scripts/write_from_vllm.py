"""Rewrite the tables of docs/from-vllm.md from the one that `pdloop serve` follows."""

from collections.abc import Iterable
from pathlib import Path

from pd.config import as_flag, vllm

PAGE = Path(__file__).parents[1] / "docs" / "from-vllm.md"
MARK = "<!-- scripts/write_from_vllm.py writes the rest of this page. -->\n"


def code(words: Iterable[str]) -> str:
    return ", ".join(f"`{word}`" for word in words)


def table(title: str, header: list[str], rows: Iterable[list[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in (header, *rows)]
    return "\n".join([f"\n## {title}\n", lines[0], "|---" * len(header) + "|", *lines[1:], ""])


def describe(row: vllm.Row) -> list[str]:
    short = {long: f"{long}`, `{short}" for short, long in vllm.SHORT_FLAGS.items()}
    flags = code(short.get(flag, flag) for flag in map(as_flag, row.names))
    if row.accepted is vllm.ANY:
        return [flags, row.instead]
    values = row.accepted
    accepted = f"`{values[0]}` to `{values[-1]}`" if len(values) > 3 else code(values)
    return [flags, accepted or "nothing", row.instead]


def render() -> str:
    values = (
        [code([f"{as_flag(name)} {theirs}"]), code([ours]) if ours else "the default"]
        for name, spellings in vllm.VALUES.items()
        for theirs, ours in spellings.items()
    )
    ignored = (describe(row) for row in vllm.ROWS if row.accepted is vllm.ANY)
    refused = (describe(row) for row in vllm.ROWS if row.accepted is not vllm.ANY)
    return (
        PAGE.read_text().partition(MARK)[0]
        + MARK
        + table("Values", ["vLLM's", "is read as"], values)
        + table("Flags that change nothing", ["flags", "why"], ignored)
        + table("Flags that are refused", ["flags", "but for", "in pdloop"], refused)
    )


if __name__ == "__main__":
    PAGE.write_text(render())
