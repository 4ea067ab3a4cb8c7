"""What a worker has cached, and what its unfinished prompts will cache."""

import random

from router.fleet.load import LoadEstimate, WorkerLoad
from stage.api import prefix_hashes

CHAINS = [prefix_hashes([0] * 48 + [number] * 1200) for number in range(3)]


def test_a_page_is_expected_while_it_is_cached_or_a_waiting_prompt_has_it():
    rng, load, cached, waiting = random.Random(0), WorkerLoad(), set(), {}
    for _ in range(600):
        chain, length, choice = rng.choice(CHAINS), rng.randrange(len(CHAINS[0])), rng.random()
        if choice < 0.2:
            waiting[estimate := LoadEstimate(chain[:length], 1, 1, 1, 1)] = chain[:length]
            load.add_prompt(estimate, 0)
        elif choice < 0.5 and waiting:
            load.end_prompt(estimate := rng.choice(list(waiting)), 0)
            del waiting[estimate]
        elif choice < 0.75:
            load.apply_cache_events(dict.fromkeys(chain[:length], True))
            cached.update(chain[:length])
        else:  # a page is evicted with all that follow it
            gone = [p for each in CHAINS if each[length] == chain[length] for p in each[length:]]
            load.apply_cache_events(dict.fromkeys(gone, False))
            cached.difference_update(gone)
        expected = cached.union(*waiting.values())
        assert {*load.prefixes} == expected
        assert load.cached_tokens(chain) == 16 * len(expected.intersection(chain))


def test_a_later_turn_is_counted_only_by_its_new_pages():
    load, estimate = WorkerLoad(), LoadEstimate(CHAINS[0], 1, 1, 1, 1)
    load.apply_cache_events(dict.fromkeys(CHAINS[0][:-2], True))
    load.add_prompt(estimate, 0)
    assert estimate.prefixes == CHAINS[0][-2:]
