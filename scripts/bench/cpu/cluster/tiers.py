"""Measure what a disk tier costs SmolLM2 with nothing to reuse, and what it saves after a restart.

Run it on a quiet machine:
.venv/bin/python scripts/bench/cpu/cluster/tiers.py [--folder DIR] [serve options]
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

from pdloop.bench import workload

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import Server, chunks, measure, serve, workers
from lib.tables import markdown, spread

CLIENTS, REPLY, NEW = 8, 32, 24  # the last two are a conversation's tokens after its first prompt


def text(length: int) -> list[int]:
    return random.choices(range(20000), k=length)


def settle(server: Server) -> None:
    """Wait until all is on the disk, so that no cluster's writes slow the next measurement."""
    time.sleep(0.3)  # workers report five times a second
    while any(worker["pages_used"] for worker in workers(server)):
        time.sleep(0.1)
    os.sync()


def forget(folder: Path) -> None:
    """Drop the folder's files from the kernel's cache, so that the disk itself is read."""
    for path in filter(Path.is_file, folder.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def rates(servers: dict[str, Server], args: argparse.Namespace) -> dict[str, list[float]]:
    """Return the requests a second of each cluster. They take turns on new prompts."""
    found, order = defaultdict(list), list(servers)
    for server in servers.values():
        measure(server, workload.fixed(128, 16, 2), 2)
    for _ in range(args.rounds):
        load = workload.fixed(args.prompt, args.outputs, args.requests)
        for name in order:
            found[name].append(measure(servers[name], load, CLIENTS).requests_per_s)
            settle(servers[name])
        order.reverse()
    return found


def next_prompt(server: Server, prompt: list[int]) -> list[int]:
    choices = (each["choices"][0] for each in chunks(server, prompt, REPLY, return_token_ids=True))
    return [*prompt, *(token for each in choices for token in each["token_ids"]), *text(NEW)]


def first_token(server: Server, prompt: list[int], **fields: object) -> tuple[float, int]:
    """Return the seconds to the first token, and the tokens that came from the disk."""
    began = time.perf_counter()
    timed = [(time.perf_counter(), chunk) for chunk in chunks(server, prompt, 1, **fields)]
    settle(server)
    return timed[0][0] - began, timed[-1][1]["choices"][0]["pdloop"]["loaded_tokens"]["disk"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--folder", type=Path, help="on the disk to use; by default that of /tmp")
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--outputs", type=int, default=32)
    parser.add_argument("--requests", type=int, default=16)
    parser.add_argument("--conversation", type=int, default=2000, help="tokens of its first turn")
    parser.add_argument("--rounds", type=int, default=4)
    args, options = parser.parse_known_args()
    if args.folder and not args.folder.is_dir():
        parser.error(f"--folder {args.folder} is not a folder")

    with tempfile.TemporaryDirectory(dir=args.folder) as folder:
        with_disk = SMOLLM, *options, "--kv-disk-path", folder
        with serve(SMOLLM, *options) as plain, serve(*with_disk) as server:
            rate = rates({"none": plain, "a disk": server}, args)
            turns = [next_prompt(server, text(args.conversation)) for _ in range(args.rounds)]
            settle(server)
        forget(Path(folder))
        with serve(*with_disk) as server:
            first_token(server, text(128))
            both = [
                (first_token(server, t), first_token(server, t, cache_salt="cold")) for t in turns
            ]

    ratios = [disk / none for disk, none in zip(rate["a disk"], rate["none"], strict=True)]
    print(markdown(["tier", "requests/s"], [[name, spread(own, 3)] for name, own in rate.items()]))
    print(f"\nWith nothing to reuse, a disk leaves {spread(ratios, 3)} of the throughput.\n")
    header = [f"a turn of {len(turns[0]):,} tokens", "first token, s", "tokens from the disk"]
    rows = [
        [name, *map(spread, zip(*own, strict=True), (3, 0))]
        for name, own in zip(("after a restart", "cold"), zip(*both, strict=True), strict=True)
    ]
    print(markdown(header, rows))


if __name__ == "__main__":
    main()
