"""Count the reply tokens that a chat's next turn finds cached, and why it misses the rest.

SmolLM2 writes the replies, which go back through the chat API as text:
.venv/bin/python scripts/bench/cpu/cluster/replies.py [serve options]
"""

import argparse
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import chain, pairwise, takewhile
from operator import eq
from pathlib import Path
from typing import NamedTuple

from stage.api import PAGE_TOKENS

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, post, serve
from lib.tables import markdown

TEMPERATURES = 0, 0.8  # sampling is likelier to spell a text with other tokens than a tokenizer's
CHATS = [
    [
        "Write a Python function that counts the words in a text file.",
        "Make it ignore case and punctuation.",
        "Add two unit tests for it.",
        "Why should I open the file in a with statement?",
    ],
    [
        "I have three days in Lisbon in May. What should I see?",
        "It will rain on the second day. Change the plan.",
        "List five dishes to try there.",
        "How do I say thank you?",
    ],
    [
        "A train covers 180 km in 2.5 hours. What is its mean speed? Show the steps.",
        "How long does it need for 450 km?",
        "Put both results in a Markdown table.",
        "Now give them as JSON.",
    ],
    [
        "Write a short poem about a lighthouse in winter.",
        "Turn it into a story for a child of six, with some dialogue.",
        "Suggest three titles.",
        "Which is the best, and why?",
    ],
    [
        "Draft an email to my landlord: the heating has been broken since Monday.",
        "Make it shorter and firmer.",
        "Translate it into French.",
        "What can I do if nobody answers?",
    ],
    [
        "Why is the sky blue?",
        "Then why are sunsets red?",
        "Sum that up in one sentence, with an emoji.",
        "Describe an experiment that shows it at home.",
    ],
]


def shared_length(first: list[int], second: list[int]) -> int:
    return sum(takewhile(bool, map(eq, first, second)))


class Turn(NamedTuple):
    prompt: list[int]
    reply: list[int]
    cached: int


class Reuse(NamedTuple):
    """The tokens of a reply that are left after each loss."""

    made: int
    in_pages: int  # that are full. The last token is never fed back, so it has no KV.
    repeated: int  # in those pages that the next prompt has with the same ids
    found: int

    @classmethod
    def of(cls, turn: Turn, following: Turn) -> "Reuse":
        computed = turn.prompt + turn.reply[:-1]
        lengths = len(computed), shared_length(computed, following.prompt)
        ends = (length // PAGE_TOKENS * PAGE_TOKENS for length in lengths)
        counts = (max(0, end - len(turn.prompt)) for end in (*ends, following.cached))
        return cls(len(turn.reply), *counts)


def converse(server: Server, questions: list[str], **fields: object) -> Iterator[Turn]:
    messages = []
    for question in questions:
        messages.append({"role": "user", "content": question})
        answer = post(
            server, "/v1/chat/completions", messages=messages, return_token_ids=True, **fields
        )
        (choice,), usage = answer["choices"], answer["usage"]["prompt_tokens_details"]
        messages.append({"role": "assistant", "content": choice["message"]["content"]})
        yield Turn(answer["prompt_token_ids"], choice["token_ids"], usage["cached_tokens"])


def partings(server: Server, pairs: list[tuple[Turn, Turn]]) -> Iterator[str]:
    """Yield the tokens at each place where a prompt parts from the reply that it repeats."""
    for turn, following in pairs:
        made = turn.prompt + turn.reply
        if (at := shared_length(made, following.prompt)) < len(made) - 1:
            ours, theirs = (
                [post(server, "/detokenize", tokens=[id])["prompt"] for id in ids[at : at + 3]]
                for ids in (made, following.prompt)
            )
            place = f"token {at - len(turn.prompt)} of {len(turn.reply)}"
            yield f"- at {place}, {ours} came back as {theirs}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--chats", type=int, default=len(CHATS), choices=range(1, len(CHATS) + 1))
    parser.add_argument("--outputs", type=int, default=256, help="the most tokens of a reply")
    parser.add_argument("--sampling-seed", type=int, default=0)
    args, options = parser.parse_known_args()

    rows, notes = [], []
    with serve(SMOLLM, *options) as server, ThreadPoolExecutor(args.chats) as pool:
        for temperature in TEMPERATURES:
            fields = {"max_tokens": args.outputs, "seed": args.sampling_seed}
            fields |= {"temperature": temperature, "cache_salt": str(temperature)}
            chats = pool.map(list, map(partial(converse, server, **fields), CHATS[: args.chats]))
            pairs = list(chain.from_iterable(map(pairwise, chats)))
            total = Reuse(*map(sum, zip(*(Reuse.of(*pair) for pair in pairs), strict=True)))
            shares = total.found, total.in_pages, *(a - b for a, b in pairwise(total))
            counts = f"{temperature:g}", str(len(pairs)), f"{total.made:,}"
            rows.append([*counts, *(f"{each / total.made:.1%}" for each in shares)])
            notes += (f"{each}, at temperature {temperature:g}" for each in partings(server, pairs))
    header = ["temperature", "replies", "tokens", "found", f"at most, in pages of {PAGE_TOKENS}"]
    header += ["lost: in the last page", "lost: came back as other tokens", "lost: not loaded"]
    print(markdown(header, rows), "", *notes, sep="\n")


if __name__ == "__main__":
    main()
