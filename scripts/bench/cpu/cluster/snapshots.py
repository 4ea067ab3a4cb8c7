"""Count the prompt tokens that a hybrid and a dense model compute on agents' conversations.

Both are tiny, with random weights, on a split cluster that has room for every conversation:

.venv/bin/python scripts/bench/cpu/cluster/snapshots.py --trace DIR --template qwen3_5.jinja
"""

import argparse
import json
import random
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from string import ascii_lowercase

from pdloop.bench.conversations import from_folder
from pdloop.bench.workload import Workload

sys.path.append(str(Path(__file__).parents[2]))
from lib import tiny
from lib.serving import Server, measure, post, serve
from lib.tables import markdown

CONVERSATIONS, TURNS, MAX_LEN = 8, 12, 2**17
USER_EVERY = 4  # turns; the others bring the result of a call
FAMILIES = {"dense": "qwen3", "hybrid": "qwen3_5_text"}
LETTERS = {tiny.PIECES.index(letter): 100 for letter in ascii_lowercase}
TOOLS = [{"type": "function", "function": {"name": "read", "parameters": {"type": "object"}}}]
CALL = {"id": "call_0", "type": "function", "function": {"name": "read", "arguments": "{}"}}


def chat(server: Server, load: Workload, chain: list[int]) -> int:
    """Hold one conversation with the trace's lengths, and return the prompt tokens computed.

    Each reply is a thought. It is sent back, and the template drops it at the next user's turn.
    """
    messages, computed, rng = list[dict](), 0, random.Random(chain[0])
    for number, turn in enumerate(load.requests[index] for index in chain):
        text = "".join(rng.choices(ascii_lowercase, k=len(turn.prompt)))
        if number % USER_EVERY:
            messages[-1]["tool_calls"] = [CALL]
            messages.append({"role": "tool", "tool_call_id": CALL["id"], "content": text})
        else:
            messages.append({"role": "user", "content": text})
        body = {"max_tokens": turn.output_len, "logit_bias": LETTERS, "seed": number}
        reply = post(server, "/v1/chat/completions", messages=messages, tools=TOOLS, **body)
        thought, usage = reply["choices"][0]["message"]["reasoning_content"], reply["usage"]
        messages.append({"role": "assistant", "reasoning_content": thought, "content": "Done."})
        computed += usage["prompt_tokens"] - usage["prompt_tokens_details"]["cached_tokens"]
    return computed


def computed_tokens(family: str, template: str, loads: list[Workload]) -> list[int]:
    """Return the counts of each load: as token ids, and through the chat API."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(tiny.HYBRID | {"model_type": family}))
        tiny.save_tokenizer(Path(folder), template)
        options = "--load-format", "dummy", "--kv-tokens", 2**20, "--set", "stage.always_load=true"
        with serve(folder, *options) as server, ThreadPoolExecutor(CONVERSATIONS) as clients:
            counts = []
            for load in loads:
                counts.append(measure(server, load, CONVERSATIONS).turns.computed_tokens)
                counts.append(sum(clients.map(partial(chat, server, load), load.chains())))
                post(server, "/reset_prefix_cache")
            return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trace", type=Path, required=True, help="the agents' conversations")
    parser.add_argument("--template", type=Path, required=True, help="Qwen3.5's chat template")
    parser.add_argument("--shrink", type=float, default=8)
    parser.add_argument("--sets", type=int, default=3)
    args = parser.parse_args()
    choose = partial(from_folder, args.trace, conversations=CONVERSATIONS, turns=TURNS, seed=0)
    choose = partial(choose, shrink=args.shrink, max_len=MAX_LEN, vocab_size=len(tiny.PIECES))
    loads = [choose(skip=n * CONVERSATIONS, max_pause=10) for n in range(args.sets)]
    template = args.template.read_text()
    dense, hybrid = (computed_tokens(family, template, loads) for family in FAMILIES.values())
    names = [(str(n + 1), api) for n in range(args.sets) for api in ("completions", "chat")]
    rows = [
        [*name, f"{theirs:,}", f"{ours:,}", f"{ours / theirs:.3f}"]
        for name, theirs, ours in zip(names, dense, hybrid, strict=True)
    ]
    print(markdown(["set", "API", *FAMILIES, "ratio"], rows))


if __name__ == "__main__":
    main()
