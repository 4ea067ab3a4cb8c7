"""Steady decoding on a simulated GPU, while real threads copy pages to and from both tiers."""

import random
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from stage.api import PAGE_TOKENS, Request, SamplingParams
from stage.engine import Engine
from stage.scheduler.sources.copier import CopyEnded

from lib.decoding import steady
from lib.timed_cuda import TimedCuda

TOKENS = 96  # of each stream, in a round
LOADED_TOKENS = 512  # of each request that loads
COPIES = "none", "stores", "stores and loads"  # the first shows what this host does without them


class Figures(NamedTuple):
    """The device's idle share, and the GB/s of the copies that ended meanwhile."""

    device_idle: float
    to_host: float
    to_disk: float
    from_host: float
    from_disk: float


def beside_copies(
    cuda: TimedCuda, engine: Engine, streams: int, context: int, copies: str, seed: int
) -> Figures:
    """Run a round. With loads, one request after another loads its prompt from either tier.

    Each round needs a seed of its own, since a tier does not store what it has.
    """
    stores, loads = copies != "none", "loads" in copies
    sources, kv_cache = engine.scheduler.sources, engine.scheduler.kv_cache
    prompt = tuple(random.Random(seed).choices(range(256, 512), k=LOADED_TOKENS + 1))
    loader, loaded = Request("loader", prompt, SamplingParams(1)), Counter[str]()
    if loads:
        _run_and_store(engine, loader)

    def add_loader() -> None:
        """The end of a load from the disk stores the prompt in host memory for the next."""
        with cuda.off_the_clock():
            kv_cache.pool.clear_cache()
            if loaded["host"] >= loaded["disk"]:
                sources.host_pool.clear_cache()
        engine.add(loader)

    stored, end_store = Counter[str](), sources.stores.end

    def count_store(ended: CopyEnded) -> None:
        stored[sources.stores[ended.number].tier.name] += sum(ended.done)
        end_store(ended)

    with steady(engine, streams, context - TOKENS // 2, SamplingParams(512, top_p=0.9), seed):
        end_stores(engine)  # of the prompts, so that all that is counted began in the round
        with (
            cuda.beside_threads(),
            mock.patch.object(sources.stores, "end", count_store),
            nullcontext() if stores else mock.patch.object(kv_cache, "on_cached", lambda *_: None),
        ):
            busy_s, began, left = cuda.busy_s, cuda.free_at, TOKENS * streams
            while left > 0 or loader.id in engine.requests:
                if loads and loader.id not in engine.requests:
                    add_loader()
                for output in engine.step():
                    left -= output.request_id != loader.id
                    if stats := output.prefill_stats:
                        loaded.update(stats.loaded_tokens._asdict())
            busy_s, seconds = cuda.busy_s - busy_s, cuda.free_at - began
    end_stores(engine)
    # A store that was dropped may still be writing a page. This one has to wait for it.
    _run_and_store(engine, replace(loader, prompt=prompt[: PAGE_TOKENS + 1]))
    page_gb = sources.usage["pool"].max_bytes / kv_cache.pool.total / 1e9
    pages = [stored[tier] for tier in ("host", "disk")]
    pages += [loaded[tier] // PAGE_TOKENS for tier in ("host", "disk")]
    assert list(map(bool, pages)) == [stores, stores, loads, loads], (copies, stored, loaded)
    return Figures(max(0, 1 - busy_s / seconds), *(n * page_gb / seconds for n in pages))


def _run_and_store(engine: Engine, request: Request) -> None:
    engine.add(request)
    while engine.requests or not engine.idle or engine.scheduler.sources.is_busy:
        engine.step()
        time.sleep(0.001)


def end_stores(engine: Engine) -> None:
    stores = engine.scheduler.sources.stores
    for number, store in stores.items():
        store.tier.cancel(number)
    while stores:
        engine.scheduler.follow_sources()
