"""Which workers a request gets."""

from collections import Counter
from dataclasses import replace

import pytest

from router.fleet.handle import WorkerHandle
from router.fleet.index import WorkerIndex
from router.fleet.load import WorkerLoad
from router.fleet.placement import PairSelector, WorkerPair
from router.messages import WorkerInfo
from router.supervision import LoadTotals, Role, WorkerState
from stage.api import (
    Costs,
    EngineStats,
    LoopLimits,
    Namespace,
    Request,
    SamplingParams,
    prefix_hashes,
    snapshot_name,
)
from stage.scheduler.batching.cost_model import CostModel
from tests.stage.scheduler.test_cost_model import CODA, loop, seconds

# About those of a small model on one core: a step takes 12 ms, and a prompt 1 ms a token.
COSTS = Costs(coda=2e-3, loop=9e-3, row=1e-3, kv_read=1e-6, attention=3e-7)
INFO = WorkerInfo({}, None, {}, 8, 8192, LoopLimits(1, False, 1, 1, 1.0), 100, COSTS)


class Cluster:
    """Workers whose role is the first letter of their name."""

    def __init__(self, *names, adaptive=False, **joined):
        roles = {role[0]: role for role in Role}
        info = replace(INFO, gap_target=4 if adaptive else None, **joined)
        self.workers = {name: WorkerHandle(name, roles[name[0]], info=info) for name in names}
        self.adaptive, self.now, self._texts = adaptive, 0.0, iter(range(1, 1000))

    def text(self, length):
        return (next(self._texts),) * length

    def selector(self, prompt, outputs=(), **options):
        request = Request("r", prompt, SamplingParams(100), outputs=outputs)
        index = WorkerIndex(self.workers.values())
        return PairSelector(request, prefix_hashes(prompt), index, self.now, **options)

    def place(self, prompt, outputs=100, streaming=False, **params):
        prompt = self.text(prompt) if isinstance(prompt, int) else prompt
        request = Request("r", prompt, SamplingParams(outputs, **params))
        selector = PairSelector(
            request, prefix_hashes(prompt), WorkerIndex(self.workers.values()), self.now
        )
        pair = selector.select(self.adaptive)
        estimate = selector.estimate(pair)
        pair.prefill.load.add_prompt(estimate, self.now)
        pair.decode.load.add_stream(estimate)
        if streaming:
            pair.prefill.load.end_prompt(estimate, self.now)
            pair.decode.load.count_token(estimate)
        return pair.prefill.id, pair.decode.id

    def cache(self, name, prompt, present=True):
        self.workers[name].load.apply_cache_events(dict.fromkeys(prefix_hashes(prompt), present))


def streaming(*names):
    """An adaptive cluster whose decode workers run streams that came from long prompts."""
    cluster = Cluster(*names, adaptive=True)
    cluster.adaptive = False
    for _ in range(6):
        cluster.place(1000, 200, streaming=True)
    cluster.adaptive = True
    return cluster


def test_split_spreads_prompts_by_their_time_and_streams_by_their_steps():
    cluster = Cluster("p0", "p1", "d0", "d1")
    pairs = [cluster.place(length) for length in (2000, 100, 100, 100)]
    assert [prefill for prefill, _ in pairs] == ["p0", "p1", "p1", "p1"]
    assert [decode for _, decode in pairs[:3]] == ["d0", "d1", "d1"]


@pytest.mark.parametrize("length", [1, 2000])
def test_split_always_splits_while_both_roles_have_somebody(length):
    cluster = Cluster("p0", "d0")
    assert {cluster.place(length, streaming=index % 2) for index in range(20)} == {("p0", "d0")}


@pytest.mark.parametrize("names", [("p0", "p1"), ("d0", "d1"), ("b0", "b1"), ("p0", "b0")])
def test_with_no_pair_to_split_over_every_worker_runs_requests_whole(names):
    cluster = Cluster(*names)
    assert {cluster.place(100) for _ in range(4)} == {(name, name) for name in names}


def test_a_worker_of_both_roles_shares_the_load_of_a_pair():
    cluster = Cluster("p0", "d0", "b0")
    assert {cluster.place(100) for _ in range(4)} == {("p0", "d0"), ("b0", "b0")}


def test_the_backlog_shrinks_as_the_oldest_prompt_runs_but_by_no_more_than_that_prompt():
    cluster = Cluster("p0", "d0")
    cluster.place(1000)
    cluster.place(1000)
    backlog = cluster.workers["p0"].load.backlog_s
    assert backlog(0.5) == pytest.approx(backlog(0) - 0.5)
    assert backlog(1e6) == pytest.approx(backlog(0) / 2)


def test_a_prompt_goes_to_its_cached_prefix_until_that_is_evicted():
    cluster = Cluster("p0", "p1", "d0", "d1")
    known = cluster.text(640)
    for name in ("p1", "d1"):
        cluster.cache(name, known)
    assert cluster.place((*known, 0)) == ("p1", "d1")
    cluster = Cluster("p0", "p1", "d0")
    cluster.cache("p1", known)
    cluster.cache("p1", known, present=False)
    assert cluster.place((*known, 0))[0] == "p0"


def test_with_a_recurrent_state_pages_count_only_up_to_a_snapshot():
    cluster = Cluster("p0", "p1", "d0", state_pages=3)
    prompt = cluster.text(1000)
    for name, pages, snapshot in [("p0", 62, 5), ("p1", 41, 40)]:
        cluster.cache(name, prompt[: 16 * pages])
        events = {snapshot_name(prefix_hashes(prompt)[snapshot - 1]): True}
        cluster.workers[name].load.apply_cache_events(events)
    holder = cluster.selector(prompt).holder_for(cluster.workers["p0"])
    assert (holder.worker.id, holder.pages, holder.usable) == ("p1", 41, 40)
    cluster.workers["p0"].avoided_until["p1"] = 1
    assert cluster.place(prompt)[0] == "p1"


def test_a_prefix_that_is_still_being_computed_counts_as_cached():
    cluster = Cluster("p0", "p1", "d0")
    shared = cluster.text(1000)
    cluster.place(1500)
    assert {cluster.place((*shared, index))[0] for index in range(4)} == {"p1"}


def test_a_popular_prefix_does_not_leave_another_worker_idle():
    cluster = Cluster("p0", "p1", "d0")
    shared = cluster.text(1600)
    cluster.cache("p0", shared)
    chosen = [cluster.place(shared + cluster.text(400))[0] for _ in range(20)]
    assert chosen[:2] == ["p0", "p1"], "the second loads the prefix, and does not wait"
    assert chosen.count("p1") >= 7


def test_a_worker_is_told_the_peer_whose_pool_has_the_most_unless_their_link_has_failed():
    cluster = Cluster("p0", "p1", "d0")
    p0, p1, d0 = cluster.workers.values()
    text = cluster.text(1000)
    cluster.cache("p0", text[:320])
    cluster.cache("d0", text[:640])
    assert cluster.selector(text).holder_for(p0) == (d0, 40, 40)
    assert cluster.selector(text).holder_for(d0) is None
    assert cluster.selector(cluster.text(1000)).holder_for(p0) is None
    d0.avoided_until["p1"] = 5
    assert cluster.selector(text).holder_for(p1) is None


def test_a_prompt_goes_to_the_worker_that_has_it_in_host_memory():
    cluster = Cluster("p0", "p1", "d0")
    cluster.workers["p1"].offloaded.update(prefix_hashes(known := cluster.text(640)))
    assert cluster.place((*known, 0))[0] == "p1"


def test_a_new_prefix_goes_where_it_evicts_least():
    cluster = Cluster("b0", "b1", "b2", pages=500)
    cluster.cache("b0", cluster.text(6000))
    cluster.cache("b1", cluster.text(7000))
    cluster.cache("b2", cluster.text(3000))
    assert cluster.place(3000) == ("b2", "b2")


def test_the_side_that_has_kept_a_prompt_keeps_it_and_new_ones_are_divided_by_pool_size():
    cluster = Cluster("p0", "d0", pages=100)
    pair = WorkerPair(*cluster.workers.values())
    for holder in (pair.prefill, pair.decode):
        cluster.cache(holder.id, known := cluster.text(64))
        assert cluster.selector(known + known[:20]).keeper(pair) is holder
    pair.decode.info = replace(pair.decode.info, pages=300)
    keepers = Counter(cluster.selector(cluster.text(32)).keeper(pair).id for _ in range(400))
    assert 70 < keepers["p0"] < 130
    for text in (cluster.text(500) for _ in range(20)):  # decode's reply changes no choice
        first = cluster.selector(text[:260]).keeper(pair)
        cluster.cache("p0", text[:260])
        cluster.cache("d0", text[:400])
        assert cluster.selector(text).keeper(pair) is first


@pytest.mark.parametrize(("state", "moves"), [("draining", True), ("down", False)])
def test_a_stream_goes_straight_to_a_decode_worker_if_its_last_one_can_give_it_its_kv(state, moves):
    cluster = Cluster("p0", "d0", "d1")
    cluster.cache("d1", prompt := cluster.text(160))
    (last := cluster.workers.pop("d1")).state = WorkerState(state)
    selector = cluster.selector(prompt, outputs=(1,) * 40, moves_from=last)
    pair = selector.select(adaptive=False)
    assert (pair.prefill.id, pair.decode.id) == ("d0" if moves else "p0", "d0")
    assert selector.holder_for(pair.prefill) == ((last, 12, 12) if moves else None)


def test_a_short_cached_prefix_is_not_worth_a_long_wait():
    cluster = Cluster("p0", "p1", "d0")
    known = cluster.text(32)
    cluster.cache("p0", known)
    assert [cluster.place(known + cluster.text(1000))[0] for _ in range(2)] == ["p0", "p1"]


@pytest.mark.parametrize(
    ("joined", "params"), [({"caches_prefixes": False}, {}), ({}, {"prompt_logprobs": 0})]
)
def test_a_request_that_can_take_no_hit_is_not_drawn_to_one(joined, params):
    cluster = Cluster("p0", "p1", "d0", **joined)
    prompt = cluster.text(1000)
    assert [cluster.place(prompt, **params)[0] for _ in range(2)] == ["p0", "p1"]


@pytest.mark.parametrize("pages", [0, 1, 2, 7, 8])
def test_the_router_finds_the_longest_cached_prefix(pages):
    load, hashes = WorkerLoad(), prefix_hashes(range(128))
    load.apply_cache_events(dict.fromkeys(hashes[:pages], True))
    assert load.cached_tokens(hashes) == 16 * pages


def test_adaptive_keeps_a_long_prompt_away_from_streams():
    assert streaming("p0", "d0").place(1000) == ("p0", "d0")


def test_adaptive_runs_a_short_or_mostly_cached_prompt_on_its_decode_worker():
    cluster = streaming("p0", "d0")
    known = cluster.text(1000)
    cluster.cache("d0", known)
    assert cluster.place((*known, 0)) == ("d0", "d0")
    assert streaming("p0", "d0").place(8) == ("d0", "d0")


def test_adaptive_gives_prompts_to_a_decode_worker_once_prefill_is_far_behind():
    cluster = streaming("p0", "d0")
    assert {cluster.place(1000)[0] for _ in range(12)} == {"p0", "d0"}


def test_adaptive_shares_prompts_evenly_when_streams_are_short():
    cluster = Cluster("p0", "d0", adaptive=True)
    assert sorted(cluster.place(2048, 16)[0] for _ in range(8)) == ["d0"] * 4 + ["p0"] * 4


def test_adaptive_gives_an_idle_prefill_worker_whole_requests():
    cluster = Cluster("p0", "d0", adaptive=True)
    pairs = [cluster.place(32, 256, streaming=True) for _ in range(8)]
    assert 3 <= pairs.count(("p0", "p0")) <= 4
    assert ("d0", "p0") not in pairs


def test_adaptive_keeps_streams_off_a_prefill_worker_that_lends_its_cores():
    cluster = Cluster("p0", "d0", adaptive=True)
    cluster.workers["p0"].lends_cores = True
    assert {cluster.place(32, 256, streaming=True)[1] for _ in range(8)} == {"d0"}
    del cluster.workers["d0"]
    assert cluster.place(32) == ("p0", "p0")


def test_among_hundreds_of_workers_the_idle_one_and_the_one_with_the_prefix_are_found():
    cluster = Cluster(*(f"{role}{number}" for role in "pd" for number in range(200)))
    for _ in range(199):
        cluster.place(100)
    known = cluster.text(4000)
    cluster.cache("p77", known[:64])
    cluster.cache("p150", known)
    assert cluster.place((*known, 1)) == ("p150", "d199")
    assert cluster.place(100)[0] == "p199"


@pytest.mark.parametrize("decodes", [(), ("d0",)])
def test_streams_spread_over_more_prefill_workers_than_are_priced(decodes):
    cluster = Cluster(*(f"p{number}" for number in range(8)), *decodes, adaptive=True)
    streams = Counter(cluster.place(32, 256, streaming=True)[1] for _ in range(90))
    assert min(streams[name] for name in cluster.workers) >= 9


def test_the_only_pair_with_a_link_is_found_behind_idle_workers_that_have_none():
    cluster = Cluster(*(f"{role}{number}" for role in "pd" for number in range(8)))
    for number in range(8):
        cluster.workers[f"d{number}"].avoided_until = {f"p{source}": 10 for source in range(8)}
    del cluster.workers["d6"].avoided_until["p7"]
    assert {cluster.place(500) for _ in range(10)} == {("p7", "d6")}


def run_role(worker, guess):
    """Let the worker time 300 batches of its role's work, which truly cost `COSTS`."""
    model, now = CostModel(guess), 0
    is_prefill = worker.role is Role.PREFILL
    spans = [(0, 256)] if is_prefill else [(100, 101)]
    for _ in range(300):
        model.observe(loop(*spans), now, now := now + seconds(spans))
        if not is_prefill:
            model.observe(CODA, now, now := now + COSTS.coda)
    timed = {"timed_chunks" if is_prefill else "timed_steps": 300}
    worker.stats = EngineStats(costs=model.costs, **timed)
    worker.load.prompt_s = worker.load.context = 1


@pytest.mark.parametrize("newcomers", [0, 1, 20])
@pytest.mark.parametrize("error", [0.1, 10])
def test_a_workers_guess_of_work_that_it_has_never_run_stays_out_of_the_prices(newcomers, error):
    """Prefill never runs a step, and twenty idle newcomers fill the whole shortlist."""
    guess = Costs(*(cost * error for cost in COSTS))
    names = [f"{role}{number}" for number in range(newcomers) for role in "pd"]
    workers = Cluster(*names, "p", "d", costs=guess).workers
    for name in names:
        workers[name].stats = EngineStats(costs=guess)
    for name in "pd":
        run_role(workers[name], guess)
    selector = PairSelector(
        Request("r", (1,), SamplingParams()), [], WorkerIndex(workers.values()), 0
    )
    assert selector.step_costs.step(1, 1, 100) == pytest.approx(COSTS.step(1, 1, 100), rel=0.02)
    assert selector.prompt_costs == pytest.approx(workers["p"].stats.costs)


@pytest.mark.parametrize("adaptive", [False, True])
def test_a_request_that_only_scores_its_prompt_runs_whole(adaptive):
    prefill, decode = Cluster("p", "d", adaptive=adaptive).place(4000, outputs=0)
    assert prefill == decode and (adaptive or prefill == "p")


@pytest.mark.parametrize(("pages_used", "chosen"), [(100, "d0"), (999, "d1")])
def test_a_decode_worker_without_free_pages_is_passed_over(pages_used, chosen):
    cluster = Cluster("p", "d0", "d1", pages=1000)
    assert [cluster.place(1000, streaming=True)[1] for _ in range(2)] == ["d0", "d1"]
    cluster.workers["d1"].load.others = LoadTotals(streams=1, context=500, streaming=1)
    cluster.workers["d0"].stats = EngineStats(pages_used=pages_used)
    assert cluster.place(4000)[1] == chosen


def test_pages_behind_a_window_are_not_counted_as_lacking():
    cluster = Cluster("p", "d0", "d1", pages=1000, max_import_pages=(512, 8, 8, 8))
    assert [cluster.place(1000, streaming=True)[1] for _ in range(2)] == ["d0", "d1"]
    cluster.workers["d1"].load.others = LoadTotals(streams=1, context=500, streaming=1)
    cluster.workers["d0"].stats = EngineStats(pages_used=600)
    assert cluster.place(4000)[1] == "d0"


@pytest.mark.parametrize("length", [2048, 3000, 5000, 7777])
def test_a_prompt_goes_to_the_worker_that_has_only_the_window_at_its_end(length):
    cluster = Cluster("p0", "p1", "d")
    text = cluster.text(length)
    cluster.cache("p1", text)
    cluster.cache("p1", text[:-2000], present=False)
    assert cluster.workers["p1"].load.cached_tokens(prefix_hashes(text * 2)) == length // 16 * 16
    assert cluster.place(text + cluster.text(100))[0] == "p1"


def test_a_request_goes_to_the_worker_that_holds_its_adapter():
    cluster = Cluster("b0", "b1", "b2", settings={"max_loras": 2})
    cluster.workers["b2"].stats = EngineStats(adapters={7: 0})
    request = Request("r", cluster.text(20), SamplingParams(10), namespace=Namespace(adapter=7))
    selector = PairSelector(request, [], WorkerIndex(cluster.workers.values()), 0.0)
    assert selector.select(False).decode.id == "b2"
