"""Measure drafts from the text against plain decoding, on two clusters that take turns.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/engine/lookup.py [MODEL] [-- SERVE FLAGS]
"""

import argparse
import colorsys
import inspect
import sys
import textwrap
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, chunks, metrics, post, serve
from lib.tables import markdown, spread

OUTPUTS = 192
PASSAGE = " ".join(inspect.getdoc(textwrap.TextWrapper).split()[:170])
CODE = inspect.getsource(colorsys.rgb_to_hsv)
TOPICS = "a lighthouse", "bread", "the moon", "a fox", "rivers", "a violin", "winter", "chess"
STORIES = [f"Write a long story about {topic}." for topic in TOPICS]
SAMPLED, TO_THE_END = {"temperature": 1, "seed": 1}, {"ignore_eos": False}
# For each task: what is asked of each stream, how its reply begins, and the request's fields.
TASKS = {
    "copy a passage": ([f"Repeat this text exactly.\n\n{PASSAGE}"], PASSAGE[:40], TO_THE_END),
    "rename a variable": (
        [f"Rename maxc to highest in this function.\n\n```python\n{CODE}```"],
        "```python\ndef rgb_to_hsv(r, g, b):\n    highest =",
        TO_THE_END,
    ),
    "a story": (STORIES[:1], "", SAMPLED),
    "eight stories": (STORIES, "", SAMPLED),
}


def encode(server: Server, question: str, beginning: str) -> list[int]:
    asked = post(server, "/tokenize", messages=[{"role": "user", "content": question}])
    begun = post(server, "/tokenize", prompt=beginning, add_special_tokens=False)
    return asked["tokens"] + begun["tokens"]


def decode(server: Server, prompts: list[list[int]], fields: dict) -> tuple[float, list[list[int]]]:
    """Return the tokens a second once every stream has begun, and the streams' tokens."""
    streams: list[list[int]] = [[] for _ in prompts]
    for chunk in chunks(server, prompts, OUTPUTS, return_token_ids=True, **fields):
        (choice,), is_starting = chunk["choices"], not all(streams)
        streams[choice["index"]] += choice["token_ids"]
        if is_starting:
            began, early = time.perf_counter(), sum(map(len, streams))
    return (sum(map(len, streams)) - early) / (time.perf_counter() - began), streams


def compare(plain: Server, drafting: Server, name: str, rounds: int) -> list[str]:
    questions, beginning, fields = TASKS[name]
    prompts = [encode(plain, question, beginning) for question in questions]
    before, rates, ratios, is_same = metrics(drafting), [], [], True
    for turn in range(rounds + 1):  # the first fills the caches
        order = (plain, drafting) if turn % 2 else (drafting, plain)
        runs = {server.url: decode(server, prompts, fields) for server in order}
        (rate, expected), (faster, tokens) = runs[plain.url], runs[drafting.url]
        rates.append(rate)
        ratios.append(faster / rate)
        is_same &= tokens == expected
    time.sleep(1)  # for the last statistics to arrive
    counted = metrics(drafting) - before
    drafted, kept = (counted[f"spec_decode_num_{n}_tokens_total"] for n in ("draft", "accepted"))
    drafts = f"{kept / (rounds + 1):.0f} of {drafted / (rounds + 1):.0f}"
    return [name, spread(rates[1:], 0), spread(ratios[1:], 2), drafts, "yes" if is_same else "no"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("flags", nargs="*", default=["--dtype", "float32"])
    parser.add_argument("--drafts", type=int, default=15)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    options = args.model, "--both", 1, "--kv-tokens", 4096, *args.flags
    with serve(*options) as plain, serve(*options, "--speculate", args.drafts) as drafting:
        rows = [compare(plain, drafting, name, args.rounds) for name in TASKS]
    header = "task", "plain tokens/s", "with drafts, over plain", "drafts kept", "same tokens"
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
