"""How tenants share a device, on a fake one whose batches take what the cost model predicts."""

import random
from collections import Counter
from dataclasses import replace
from itertools import count

import pytest

from stage.scheduler.batch import Operation
from stage.scheduler.batching.policy import POLICIES
from stage.scheduler.sequence import Wait
from tests.support.engines.simulation import VOCAB, World, request


class Tenants:
    """Each keeps so many requests open on the node "d". If split, "p" computes their prompts."""

    def __init__(self, is_split=False, pages=400, loops=1, **settings):
        self.world = World(loops, **{"watermark": 0} | settings)
        self.source = self.world.add_node("p", pages) if is_split else None
        self.node, self.loads, self.sent = self.world.add_node("d", pages), {}, []
        self._numbers, self._rng = count(), random.Random(0)

    @property
    def seconds(self):
        return Counter(self.node.scheduler.shares.seconds)

    def add(self, tenant, prompt, outputs, weight=1, **fields):
        name, source = f"{tenant}{next(self._numbers)}", self.source and "p"
        added = request(name, 0, self._rng.randint(outputs * 4 // 5 or 1, outputs), source)
        prompt = tuple(self._rng.choices(range(VOCAB), k=prompt))
        self.sent.append(replace(added, prompt=prompt, tenant=tenant, weight=weight, **fields))
        self.node.engine.add(self.sent[-1])
        return name

    def turn(self):
        held = Counter(each.request.tenant for each in self.node.engine.requests.values())
        for tenant, (clients, *shape) in self.loads.items():
            for _ in range(clients - held[tenant]):
                self.add(tenant, *shape)
        before = self.seconds.total()
        self.world.turn()
        self.world.now += max(1e-3, self.seconds.total() - before)

    def run(self, seconds):
        """Return each tenant's device time in these seconds."""
        before, end = self.seconds, self.world.now + seconds
        while self.world.now < end:
            self.turn()
        return self.seconds - before

    def first_token_s(self, *shape):
        began, name = self.world.now, self.add(*shape)
        while not self.world.outputs[name]:
            self.turn()
        return self.world.now - began

    def finish(self):
        self.loads.clear()
        self.world.run_until(self.world.is_empty, turns=100_000)
        self.world.assert_right(*self.sent[:: len(self.sent) // 12 + 1])


@pytest.mark.parametrize("is_split", [False, True])
@pytest.mark.parametrize(
    "scarce", [{"max_num_seqs": 8}, {"pages": 30}, {"max_num_seqs": 128}], ids=str
)
def test_saturating_tenants_get_device_time_by_their_weights(is_split, scarce):
    tenants = Tenants(is_split, **scarce)
    tenants.loads = {"long": (40, 4, 40, 1), "short": (40, 4, 10, 1 / 3)}
    tenants.run(3)
    used = tenants.run(15)
    assert used["long"] / used["short"] == pytest.approx(3, rel=0.1)
    tenants.finish()


@pytest.mark.parametrize("weights", [(3, 1), (10, 1), (0.03, 0.01), (300, 100)])
@pytest.mark.parametrize("clients", [6, 40])
def test_weights_of_any_size_hold_for_prompts_that_all_have_room(weights, clients):
    tenants = Tenants(max_num_seqs=128)
    tenants.loads = {name: (clients, 200, 1, w) for name, w in zip("ab", weights, strict=True)}
    tenants.run(5)
    used = tenants.run(8 * weights[0] / weights[1])
    assert used["a"] / used["b"] == pytest.approx(weights[0] / weights[1], rel=0.1)


def test_long_and_short_prompts_get_equal_time_and_a_latecomer_has_no_credit():
    tenants = Tenants(max_num_seqs=8)
    tenants.loads = {"long": (6, 200, 2), "short": (6, 10, 2)}
    tenants.run(3)
    used = tenants.run(10)
    assert used["long"] == pytest.approx(used["short"], rel=0.1)
    tenants.loads["late"] = 6, 50, 2
    used = tenants.run(9)
    assert all(each == pytest.approx(3, abs=0.5) for each in used.values()) and len(used) == 3


def test_a_tenant_that_has_used_little_for_long_has_saved_nothing():
    tenants = Tenants(max_num_seqs=8)
    tenants.loads = {"busy": (20, 4, 20), "quiet": (1, 4, 20)}
    tenants.run(15)
    tenants.loads["quiet"] = 20, 4, 20
    used = tenants.run(8)
    assert used["quiet"] == pytest.approx(used["busy"], abs=1)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("flood", "settings"),
    [
        ((6, 300, 2), {}),
        ((60, 2, 60), {}),
        ((8, 2, 300), {"max_num_seqs": 2}),
        ((8, 100, 100), {"pages": 14}),
    ],
    ids=["prompts", "streams", "slots", "pages"],
)
def test_a_light_tenant_does_not_wait_for_a_flood(policy, flood, settings):
    tenants = Tenants(loops=2, policy=policy, **settings)
    alone = tenants.first_token_s("light", 16, 1)
    tenants.loads = {"flood": flood}
    times = []
    for _ in range(5):
        tenants.run(1)
        times.append(tenants.first_token_s("light", 16, 1))
    assert max(times) <= 3 * alone
    tenants.finish()


def test_exports_that_a_full_importer_leaves_unread_keep_no_other_tenant_out():
    tenants = Tenants(is_split=True, pages=40, max_num_seqs=2)
    tenants.loads = {"flood": (30, 60, 200)}
    tenants.run(2)
    assert tenants.source.queues[Wait.ADMISSION]
    assert tenants.first_token_s("light", 16, 1) < 0.2


def test_no_stream_stalls_however_far_its_tenants_prompts_have_put_it_ahead():
    tenants = Tenants(pages=900)
    stream = tenants.add("flood", 1, 400)
    tenants.loads = {"flood": (4, 300, 1), "other": (30, 1, 100, 1)}
    for _ in range(4):
        before = len(tenants.world.outputs[stream])
        tenants.run(1)
        assert len(tenants.world.outputs[stream]) > before


def test_a_lone_tenant_gets_whole_batches_again():
    def most_rows():
        tenants.node.device.history.clear()
        tenants.run(1)
        passes = (each for batch in tenants.node.device.history for each in batch.passes)
        return max(len(each.spans) for each in passes if each.operation is Operation.RECURRENT)

    tenants = Tenants()
    tenants.loads = {"flood": (40, 1, 100)}
    tenants.first_token_s("light", 1, 1)
    tenants.run(1)
    assert most_rows() < 25
    tenants.world.now += 30
    assert most_rows() == 40


def test_tenants_that_each_fill_the_pool_do_not_preempt_each_other_for_ever():
    tenants = Tenants(pages=20, swap_space=0, enable_prefix_caching=False)
    for tenant in "abab":
        tenants.add(tenant, 280, 12)
    tenants.run(30)
    assert tenants.world.is_empty() and tenants.node.preemptions["replay"]
    tenants.finish()


def test_a_priority_beyond_the_tenants_limit_still_orders_its_own_requests():
    tenants = Tenants(max_num_seqs=1)
    names = [tenants.add("a", 4, 1, own_priority=priority) for priority in (0, -1, -2)]
    tenants.world.settle()
    assert list(tenants.world.outputs) == names[::-1]
