"""The index of workers, against a scan of them all."""

import random

from router.fleet.handle import WorkerHandle
from router.fleet.index import WorkerIndex
from router.supervision import LoadTotals, Role
from stage.api import prefix_hashes

TEXTS = [prefix_hashes([0] * 32 + [number] * 64) for number in range(5)]


def test_it_finds_the_least_loaded_and_the_longest_prefix_after_any_changes():
    rng, index = random.Random(0), WorkerIndex()
    workers = [WorkerHandle(str(number), rng.choice(list(Role))) for number in range(60)]
    for _ in range(3000):
        worker, text = rng.choice(workers), rng.choice(TEXTS)
        if worker not in index:
            index.add(worker)
        elif rng.random() < 0.1:
            index.remove(worker)
        else:
            gone = [*worker.load.cached]
            events = dict.fromkeys(gone, False) | dict.fromkeys(text[: rng.randrange(7)], True)
            worker.load.apply_cache_events(events)
            worker.load.others = LoadTotals(context=rng.randrange(99), backlog_s=rng.random())
            index.update(worker, events)
        if same_role := [each for each in index if each.role is worker.role]:
            shortlist = index.shortlist(worker.role, text, bool)
            assert set(shortlist) <= set(same_role) and len(shortlist) <= 5 + len(text)
            for figure in (
                lambda each: each.load.others.context,
                lambda each: each.load.others.backlog_s,
                lambda each, text=text: -each.load.cached_tokens(text),
            ):
                assert min(map(figure, shortlist)) == min(map(figure, same_role))
