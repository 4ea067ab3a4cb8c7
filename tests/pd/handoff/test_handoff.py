"""The hand-off's rules, with each order of events forced."""

from contextlib import nullcontext
from dataclasses import replace

import pytest

from pd.handoff.importer import Importer
from pd.handoff.messages import Ack, Borrow, Cancel, Commit, Gone, Offer
from stage.api import FinishReason, Holder
from stage.connector import Cause, Released
from stage.scheduler.sequence import Wait, WorkKey
from tests.support.engines.simulation import World, request


@pytest.fixture
def world():
    return World(policy="refill", page_growth="reserved", watermark=0, max_bypass=0)


@pytest.fixture
def prefill(world):
    return world.add_node("p", pages=8, max_num_batched_tokens=24)


@pytest.fixture
def decode(world, prefill):
    return world.add_node("d", pages=8)


def start(decode, name, prompt_len, max_tokens=4):
    decode.engine.add(started := request(name, prompt_len, max_tokens, source="p"))
    return started


def sent(world, kind):
    return [message for message in world.sent if type(message) is kind]


def reading(node, region):
    return [read for read in node.reads if read.region == region and not read.done]


def assert_failed(world, name, reason, finish=FinishReason.HANDOFF_FAILED):
    (output,) = world.outputs[name]
    assert (output.token, output.finish_reason) == (None, finish)
    assert reason in output.error


@pytest.mark.parametrize("prompt_len", [1, 15, 16, 17, 24, 48, 100])
@pytest.mark.parametrize("max_tokens", [1, 5])
def test_an_import_starts_at_the_coda_and_leaves_nothing(
    world, prefill, decode, prompt_len, max_tokens
):
    imported = start(decode, "a", prompt_len, max_tokens)
    world.settle()
    world.assert_right(imported)
    assert {batch.works for batch in prefill.device.history} == {(WorkKey.PROMPT_ATOMIC,)}
    assert decode.device.history[0].works == (WorkKey.DECODE_CODA,)
    assert len(sent(world, Ack)) == 1
    assert not prefill.seals.any()


def test_full_pages_are_read_while_the_prompt_is_still_being_computed(world, decode):
    start(decode, "a", 100)
    world.run_until(lambda: reading(decode, "pages"), reads=False)
    assert not sent(world, Commit)
    assert sum(len(read.ours) for read in decode.reads) == len(sent(world, Offer)[-1].pages)


def test_the_exporter_polls_fast_only_while_an_offer_may_be_being_read(world, prefill, decode):
    start(decode, "a", 100)
    world.run_until(lambda: reading(decode, "pages"), reads=False)
    prefill.step = lambda: None
    for _ in range(3):
        world.turn(reads=False)
        assert prefill.exporter.busy
    world.run_until(lambda: not prefill.exporter.busy, turns=10)
    assert not sent(world, Commit) and not reading(decode, "pages")
    del prefill.step
    world.run_until(lambda: reading(decode, "pages"), reads=False)
    assert prefill.exporter.busy


def test_nothing_is_offered_before_the_device_has_written_it(world, prefill, decode):
    prefill.device.lazy = True
    start(decode, "a", 100)
    world.run_until(lambda: prefill.device.queue)
    prefill.transfer_thread()
    assert not sent(world, Offer)
    world.turn()
    assert sent(world, Offer)


def test_a_committed_export_gives_up_its_slot_and_keeps_its_pages(world, prefill, decode):
    start(decode, "a", 40)
    world.run_until(lambda: sent(world, Commit), reads=False)
    assert not prefill.engine.requests
    assert [len(lease.pinned) for lease in prefill.leases.values()] == [3]
    assert (prefill.kv_cache.slots.num_used, prefill.kv_cache.pool.num_used) == (0, 3)


def test_the_seal_is_read_only_after_every_other_read_and_acked_only_after_that(world, decode):
    start(decode, "a", 40)
    world.run_until(lambda: reading(decode, "rows"), reads=False)
    for read in reversed(list(decode.reads)):
        world.turn(reads=False)
        assert not reading(decode, "seals")
        read.finish()
    world.turn(reads=False)
    assert reading(decode, "seals")
    assert not sent(world, Ack)


def read_stale_pages(world, prefill, decode, reads_before, cause=Cause.LINK):
    """The lease expires, its word of that is lost, and another prompt takes the pages."""
    stale = start(decode, "a", 40)
    world.run_until(lambda: reading(decode, "rows"), reads=False)
    for read in decode.reads[:reads_before]:
        read.finish()
    prefill.exporter.cancel("d/0", "the lease expired", cause)
    world.wires["p", "d"].clear()
    prefill.engine.add(other := request("b", 124))
    world.run_until(lambda: len(world.tokens("b")) == 4, reads=False)
    world.settle()
    world.assert_right(other)
    return stale


@pytest.mark.parametrize("reads_before", [0, 1])
def test_pages_reused_before_or_during_a_read_are_caught_by_the_seal(
    world, prefill, decode, reads_before
):
    stale = read_stale_pages(world, prefill, decode, reads_before)
    assert_failed(world, "a", "let go of the pages")
    decode.engine.add(again := replace(stale, id="again"))
    world.settle()
    world.assert_right(again)


def test_a_reader_that_is_ahead_of_the_news_learns_of_a_revocation_from_the_seal(
    world, prefill, decode
):
    world.assert_right(read_stale_pages(world, prefill, decode, 1, Cause.REVOKED))


def test_without_the_seal_check_stale_pages_give_wrong_tokens(world, prefill, decode, monkeypatch):
    check = Importer._check_seal
    monkeypatch.setattr(Importer, "_check_seal", lambda self, e, c, _: check(self, e, c, c.seal))
    stale = read_stale_pages(world, prefill, decode, 0)
    with pytest.raises(AssertionError, match="wrong"):
        world.assert_right(stale)


def write_late(world, decode, fault):
    """An import ends with reads under way, which land once other requests are running."""
    start(decode, "a", 40)
    world.run_until(lambda: reading(decode, "rows"), reads=False)
    decode.engine.abort("a") if fault == "abort" else decode.reads[-1].finish("broken")
    for _ in range(3):
        world.turn(reads=False)
    others = [request(name, 20, 40) for name in "bc"]
    for other in others:
        decode.engine.add(other)
    world.run_until(lambda: len(world.tokens("b")) > 2, reads=False)
    world.settle()
    world.assert_right(*others)


@pytest.mark.parametrize("fault", ["abort", "failure of one read"])
def test_a_late_write_reaches_no_other_request(world, decode, fault):
    write_late(world, decode, fault)


@pytest.mark.parametrize("fault", ["abort", "failure of one read"])
def test_without_the_quarantine_a_late_write_gives_wrong_tokens(world, decode, fault, monkeypatch):
    def release_at_once(self, entry):
        if self._imports.pop(entry.lease, None):
            self._context.emit(Released(entry.lease))

    monkeypatch.setattr(Importer, "_release_if_reads_done", release_at_once)
    with pytest.raises(AssertionError, match="wrong"):
        write_late(world, decode, fault)


def test_a_read_is_posted_only_after_queued_work_on_its_pages_has_run(world, prefill):
    decode = world.add_node("d", pages=12, lazy=True, enable_prefix_caching=False)
    decode.engine.add(request("h", 8, 100))
    decode.engine.add(request("keeps the device running ahead", 8, 50))
    imported = start(decode, "a", 100)
    hog = decode.engine.requests["h"]
    world.run_until(lambda: sent(world, Commit) and decode.device.queue and hog.num_tickets)
    decode.engine.abort("h")
    decode.engine._collect, collect = lambda keep: None, decode.engine._collect
    for _ in range(3):
        world.turn(reads=False)
    assert not decode.reads
    decode.engine._collect = collect
    world.settle()
    world.assert_right(imported)


def test_a_seal_is_cleared_before_the_engine_may_reuse_its_pages(world, prefill, decode):
    start(decode, "a", 40)
    world.run_until(lambda: sent(world, Commit), reads=False)
    assert prefill.seals.any()
    seen, context = [], prefill.exporter._context
    prefill.exporter._context = replace(context, emit=lambda _: seen.append(prefill.seals.any()))
    world.deliver("d", "p", Cancel("d/0"))
    assert seen == [False]


def test_a_commit_of_a_lease_already_consumed_gives_no_token(world, decode):
    start(decode, "a", 40)
    world.settle()
    (consumed,), deliver = sent(world, Commit), world.deliver
    start(decode, "b", 40)
    world.deliver = lambda *_: None
    world.turn()
    deliver("p", "d", replace(consumed, lease="d/1"))
    world.settle()
    assert_failed(world, "b", "let go of the pages")


def test_a_lease_with_nothing_to_pull_ends_at_once(world, prefill, decode):
    """Time stands still here, so none can have expired."""
    start(decode, "a", 33)
    world.settle()
    cached = start(decode, "again", 33)
    world.settle()
    world.assert_right(cached)
    assert world.outputs["again"][0].prefill_stats.transferred_tokens == 1
    decode.engine.add(request("h", 8, 120))
    start(decode, "refused", 40)
    world.run_until(lambda: len(sent(world, Commit)) == 3)
    decode.engine.abort("refused")
    world.run_until(lambda: not prefill.kv_cache.pool.num_used, turns=4)


@pytest.mark.parametrize("sides", [["d"], ["d", "d"], ["d", "p"], ["p", "d", "p"]], ids="".join)
def test_aborts_at_any_moment_and_on_either_side_leave_nothing(sides):
    stages = set()
    for moment in range(20):
        world = World(policy="refill")
        prefill = world.add_node("p", max_num_batched_tokens=24)
        start(decode := world.add_node("d"), "a", 60)
        other = start(decode, "b", 20)
        for _ in range(moment):
            world.turn()
        stages |= {
            s.blocked_on for node in (prefill, decode) for s in node.engine.requests.values()
        }
        for side in sides:
            world.nodes[side].engine.abort({"d": "a", "p": "d/0"}[side])
        before = world.tokens("a")
        world.settle()
        assert world.tokens("a") == before
        world.assert_right(other)
    assert stages >= {Wait.OFFER, Wait.READS, None}


def test_an_ack_after_expiry_frees_nothing_of_another_lease(world, prefill, decode):
    start(decode, "a", 40)
    world.run_until(lambda: sent(world, Commit), reads=False)
    prefill.exporter.cancel("d/0", "the lease expired", Cause.LINK)
    world.settle()
    other = start(decode, "b", 40)
    world.run_until(lambda: len(sent(world, Commit)) == 2, reads=False)
    world.deliver("d", "p", Ack("d/0"))
    world.turn(reads=False)
    assert prefill.kv_cache.pool.num_used == 3
    world.settle()
    world.assert_right(other)


def test_an_import_over_a_silent_link_fails_but_one_whose_prompt_only_waits_does_not(
    world, prefill, decode
):
    prefill.step = lambda: None
    start(decode, "a", 40)
    for _ in range(50):
        world.now += 1
        world.turn()
    assert not world.outputs["a"]
    world.deliver = lambda *_: None
    for _ in range(15):
        world.now += 1
        world.turn()
    assert_failed(world, "a", "p has not answered for 10 s")


def test_a_failed_read_fails_that_import_alone(world, decode):
    start(decode, "a", 40)
    other = start(decode, "b", 40)
    world.run_until(lambda: decode.reads, reads=False)
    decode.reads[0].finish("broken")
    world.turn(reads=False)
    world.settle()
    assert_failed(world, "a", "broken")
    world.assert_right(other)


def test_an_abort_quarantines_pages_until_their_last_read_has_ended(world, prefill, decode):
    start(decode, "a", 40)
    world.run_until(lambda: reading(decode, "rows"), reads=False)
    decode.engine.abort("a")
    for read in list(decode.reads):
        world.now += 1000
        for _ in range(3):
            world.turn(reads=False)
        assert (prefill.kv_cache.pool.num_used, decode.kv_cache.pool.num_used) == (0, 3)
        assert decode.importer.quarantined_pages == 3
        read.finish()
    world.settle()
    assert len(sent(world, Cancel)) == 1


def test_an_endless_read_fails_the_import_at_its_deadline_and_counts_as_stuck(world, decode):
    start(decode, "a", 40, max_tokens=80)
    world.run_until(lambda: decode.reads, reads=False)
    world.now += world.handoff.read_timeout_s - 1
    world.turn(reads=False)
    assert not world.outputs["a"]
    world.now += 1
    world.run_until(lambda: world.outputs["a"], reads=False)
    assert_failed(world, "a", "timed out")
    assert decode.importer.stuck_pages == decode.kv_cache.pool.num_used == 3
    world.settle()
    assert decode.importer.stuck_pages == 0


def test_pages_of_a_failed_import_stay_out_of_the_cache(world, decode):
    start(decode, "a", 40)
    world.run_until(lambda: reading(decode, "rows"), reads=False)
    for read in decode.reads:
        read.finish()
    world.turn(reads=False)
    reading(decode, "seals")[0].finish("broken")
    world.turn(reads=False)
    world.settle()
    again = start(decode, "again", 40)
    world.settle()
    world.assert_right(again)
    report = world.outputs["again"][0].prefill_stats
    assert (report.cached_tokens, report.transferred_tokens) == (32, 40)


def test_a_lease_is_renewed_while_its_import_waits_for_pages(world, decode):
    decode.engine.add(hog := request("h", 8, 120))
    waiting = start(decode, "a", 40)
    while not world.is_empty():
        world.now += 1
        world.turn()
    assert world.now > 10 * world.handoff.lease_timeout_s
    world.assert_right(hog, waiting)


def test_abandoned_leases_expire_on_time_behind_one_that_is_kept(world, prefill, decode):
    silent = world.add_node("s")
    decode.engine.add(request("h", 8, 120))
    start(decode, "a", 16)
    start(silent, "b", 16)
    world.run_until(lambda: len(sent(world, Commit)) == 2, reads=False)
    silent.transfer_thread = lambda: None
    for _ in range(12):
        world.now += 1
        world.turn(reads=False)
    assert list(prefill.leases) == ["d/0"]
    assert sent(world, Gone) == [Gone("s/0", "the lease expired")]


def test_ack_alone_does_not_free_pages_still_being_written(world, prefill, decode):
    prefill.device.lazy = True
    start(decode, "a", 100)
    world.run_until(lambda: prefill.device.queue)
    being_written = list(prefill.leases["d/0"].pages)
    world.deliver("d", "p", Ack("d/0"))
    prefill.engine.add(request("b", 4))
    prefill.step()
    assert not prefill.leases
    (page,) = prefill.engine.requests["b"].page_tables.pages
    assert page not in being_written


def test_a_lost_commit_is_repeated_at_the_next_renewal(world, decode):
    deliver = world.deliver
    world.deliver = lambda a, b, message: type(message) is Commit or deliver(a, b, message)
    imported = start(decode, "a", 40)
    world.run_until(lambda: sent(world, Commit))
    world.deliver = deliver
    world.now += world.handoff.lease_timeout_s / 2
    world.settle()
    world.assert_right(imported)


def test_repeated_and_late_messages_do_no_harm(world, decode):
    first = start(decode, "a", 100)
    world.settle()
    second = start(decode, "b", 100)
    world.run_until(lambda: decode.reads)
    for message in list(world.sent):
        if isinstance(message, Ack | Offer):
            world.deliver(*(("d", "p") if isinstance(message, Ack) else ("p", "d")), message)
    world.settle()
    world.assert_right(first, second)


@pytest.mark.parametrize("change", [{"tokens": 39}, {"tokens": 41}, {"pages": (0, 1)}])
def test_a_commit_of_another_length_is_refused_though_its_seal_is_good(world, decode, change):
    deliver = world.deliver
    world.deliver = lambda a, b, m: deliver(a, b, replace(m, **change) if type(m) is Commit else m)
    start(decode, "a", 40)
    world.settle()
    assert_failed(world, "a", "for a prompt of 40")


def test_a_prompt_that_prefill_refuses_fails_with_its_reason(world, prefill):
    start(world.add_node("d", pages=64), "a", 200)
    world.settle()
    assert_failed(world, "a", "plus the prompt exceeds", FinishReason.ERROR)


def test_losing_the_peer_ends_its_leases_on_either_side(world, prefill, decode):
    start(decode, "a", 100)
    world.run_until(lambda: sent(world, Offer))
    prefill.exporter.remove_peer("d")
    decode.importer.remove_peer("p")
    world.settle()
    assert_failed(world, "a", "p is down")


def test_full_pools_do_not_wait_on_each_other(world, prefill):
    decoders = [world.add_node(name, pages=8) for name in "de"]
    requests = [start(decoders[i % 2], chr(97 + i), 30 + 7 * i, 20) for i in range(10)]
    world.settle()
    world.assert_right(*requests)


def borrow(world, prefill, decode):
    """`p` starts to load the three pages that `d` has cached."""
    decode.engine.add(request("a", 49, 1))
    world.settle()
    world.outputs.clear()
    prefill.engine.add(loading := replace(request("a", 60), holder=Holder("d", 3)))
    return loading


def assert_loaded(world, loading, tokens):
    world.settle()
    world.assert_right(loading)
    assert world.outputs[loading.id][0].prefill_stats.loaded_tokens.peer == tokens


def test_a_load_takes_three_messages_and_reads_no_hidden_state(world, prefill, decode):
    loading = borrow(world, prefill, decode)
    world.run_until(lambda: prefill.reads, reads=False)
    assert [(read.region, len(read.ours)) for read in prefill.reads] == [("pages", 3)]
    assert (decode.kv_cache.slots.num_used, decode.kv_cache.pool.num_used) == (0, 3)
    assert_loaded(world, loading, 48)
    assert [type(each) for each in world.sent] == [Borrow, Commit, Ack]


def test_a_peer_with_none_of_the_pages_refuses_and_pins_nothing(world, prefill, decode):
    loading = borrow(world, prefill, decode)
    decode.kv_cache.pool.clear_cache()
    world.run_until(lambda: sent(world, Gone), reads=False)
    assert not (sent(world, Commit) or decode.seals.any() or decode.kv_cache.pool.num_used)
    assert_loaded(world, loading, 0)


def test_a_repeated_load_pins_once_and_a_late_one_expires(world, prefill, decode):
    loading = borrow(world, prefill, decode)
    world.run_until(lambda: prefill.reads, reads=False)
    (load,) = sent(world, Borrow)
    world.deliver("p", "d", load)
    assert_loaded(world, loading, 48)
    world.deliver("p", "d", load)
    world.run_until(lambda: decode.kv_cache.pool.num_used == 3)
    world.now += world.handoff.lease_timeout_s
    world.settle()
    assert sent(world, Gone) == [Gone(load.lease, "the lease expired")]


@pytest.mark.parametrize("change", [{"tokens": 48}, {"pages": (0, 1)}, {"pages": (0, 1, 2, 3)}])
def test_a_loan_of_another_length_is_only_a_miss(world, prefill, decode, change):
    loading, deliver = borrow(world, prefill, decode), world.deliver
    world.deliver = lambda a, b, m: deliver(a, b, replace(m, **change) if type(m) is Commit else m)
    assert_loaded(world, loading, 0)
    assert sent(world, Cancel) and not sent(world, Ack)


@pytest.mark.parametrize("checks_seal", [True, False])
def test_only_the_seal_catches_lent_pages_that_were_reused(
    world, prefill, decode, monkeypatch, checks_seal
):
    if not checks_seal:
        check = Importer._check_seal
        monkeypatch.setattr(Importer, "_check_seal", lambda i, e, c, _: check(i, e, c, c.seal))
    loading = borrow(world, prefill, decode)
    world.run_until(lambda: prefill.reads, reads=False)
    decode.exporter.remove_peer("p")  # which says nothing to it
    decode.engine.add(request("b", 124))
    world.run_until(lambda: len(world.tokens("b")) == 4, reads=False)
    with nullcontext() if checks_seal else pytest.raises(AssertionError, match="wrong"):
        assert_loaded(world, loading, 0)
