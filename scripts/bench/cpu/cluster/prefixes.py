"""Count the prefix hits of two prefill workers, against those of one cache as large as both.

.venv/bin/python scripts/bench/cpu/cluster/prefixes.py mooncake_conversation.jsonl
"""

import argparse
import sys
from pathlib import Path

from pdloop.bench import workload
from stage.api import PAGE_TOKENS, max_cached_pages, prefix_hashes
from stage.cache.eviction import ReuseHistory
from stage.cache.groups import CacheGroups
from stage.cache.layout import pages_for
from stage.cache.page_pool import PagePool

sys.path.append(str(Path(__file__).parents[2]))
from lib import SMOLLM
from lib.serving import measure, serve


def hits_of_one_cache(load: workload.Workload, pages: int) -> int:
    """Count one LRU cache's hits in the best case, where each request finds all earlier ones."""
    pool, found = PagePool(pages, 1, ReuseHistory()), 0
    for request in load.requests:
        hashes, needed = prefix_hashes(list(request.prompt)), pages_for(len(request.prompt))
        hit = CacheGroups().longest_hit(
            hashes[: max_cached_pages(len(request.prompt))], pool.cached
        )
        pool.hold(hits := [pool.cached[0][prefix] for prefix in hashes[:hit]])
        held = hits + pool.allocate(needed - hit)
        pool.cache({(0, each): held[at] for at, each in enumerate(hashes)}, is_spare=False)
        pool.free(held)
        found += len(hits) * PAGE_TOKENS
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path, help="Mooncake's conversation trace")
    parser.add_argument("model", nargs="?", default=SMOLLM)
    parser.add_argument("--requests", type=int, default=600)
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--shrink", type=float, default=32, help="32 makes a block one page")
    args = parser.parse_args()
    load = workload.from_trace(args.trace, requests=args.requests, shrink=args.shrink)

    with serve(args.model, "--prefill", 2, "--decode", 1) as server:
        summary = measure(server, load, args.clients)
    pages = sum(worker["pages_total"] for worker in server.workers if worker["role"] == "prefill")
    best = hits_of_one_cache(load, pages)
    print(
        f"of {summary.input_tokens:,} prompt tokens, two caches served {summary.cached_tokens:,}, "
        f"and one of {pages * PAGE_TOKENS:,} tokens would serve {best:,}: "
        f"{summary.cached_tokens / best:.1%}"
    )


if __name__ == "__main__":
    main()
