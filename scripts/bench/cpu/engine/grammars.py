"""Measure what a JSON schema costs its own streams, and what it costs the others.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/engine/grammars.py [MODEL]
"""

import argparse
import random
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import mean

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, serve, token_times
from lib.tables import markdown, spread

STREAMS, PROMPT, OUTPUTS = 8, 32, 128
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["engineer", "teacher", "farmer"]},
        "born": {"type": "string", "format": "date"},
        "about": {"type": "string"},
    },
    "required": ["name", "age", "role", "born", "about"],
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 50}  # so that no reply ends early


def rates(server: Server, masked: int) -> list[float]:
    """Return each stream's tokens a second, from sending it to its end. The masked come first."""

    def stream(number: int) -> float:
        prompt, began = random.choices(range(1000, 20_000), k=PROMPT), time.perf_counter()
        fields = {"temperature": 0.8, "guided_json": SCHEMA if number < masked else None}
        return OUTPUTS / (token_times(server, prompt, OUTPUTS, **fields)[-1] - began)

    with ThreadPoolExecutor(STREAMS) as pool:
        return list(pool.map(stream, range(STREAMS)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    measured = defaultdict(list)
    with serve(args.model) as server:
        rates(server, STREAMS)  # starts the processes that build grammars
        for _ in range(args.rounds):
            for masked in random.sample([0, 1, STREAMS], 3):
                measured[masked].append(mean(rates(server, masked)[masked == 1 :]))
    names = {0: "none", STREAMS: f"all {STREAMS}", 1: f"one; the other {STREAMS - 1} are counted"}
    rows = []
    for masked, name in names.items():
        ratios = [ours / free for ours, free in zip(measured[masked], measured[0], strict=True)]
        rows.append([name, spread(measured[masked]), spread(ratios, 2) if masked else ""])
    print(markdown(["streams under a schema", "tokens/s of a stream", "against none"], rows))


if __name__ == "__main__":
    main()
