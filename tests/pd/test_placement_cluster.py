"""Placement in a real cluster: it changes where a request runs, never what it returns."""

import pytest

from tests.support.models.checkpoints import VOCAB
from tests.support.serving.cluster import PATIENT, at_once, placed_together, serve

pytestmark = pytest.mark.slow


def prompt(seed, length):
    return [(seed + 7 * i) % VOCAB for i in range(length)]


@pytest.fixture(scope="module")
def adaptive(tiny):
    roles = ["--prefill", 2, "--decode", 1, "--placement", "adaptive"]
    with serve(tiny, "--dtype", "float32", "--kv-tokens", 2048, *roles, *PATIENT) as running:
        yield running


def test_adaptive_uses_every_worker_and_gives_the_tokens_of_split(adaptive, server):
    shapes = [(3, 120), (200, 4), (20, 60), (150, 30)] * 4
    requests = [{"prompt": prompt(i, n), "max_tokens": m} for i, (n, m) in enumerate(shapes)]
    ours = placed_together(adaptive, lambda fields: adaptive.complete(**fields), requests)
    split = at_once(lambda fields: server.complete(**fields), requests)
    assert [choice["token_ids"] for choice in ours] == [choice["token_ids"] for choice in split]
    used = {choice["pdloop"][role] for choice in ours for role in ("prefill", "decode")}
    assert used == {worker["id"] for worker in adaptive.workers()}
    assert any(choice["pdloop"]["prefill"] == choice["pdloop"]["decode"] for choice in ours)


def test_the_router_learns_which_worker_has_a_prefix(adaptive):
    texts = [prompt(40 + i, 192) for i in range(6)]
    first = placed_together(adaptive, lambda text: adaptive.complete(text, max_tokens=1), texts)
    assert len({choice["pdloop"]["prefill"] for choice in first}) > 1
    adaptive.http.get("/debug/trace")  # each worker answers after it has reported its cache
    for text in texts:
        usage = adaptive.post([*text, 1], max_tokens=1).json()["usage"]
        assert usage["prompt_tokens_details"]["cached_tokens"] == 192
