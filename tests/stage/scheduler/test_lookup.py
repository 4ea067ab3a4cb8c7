"""Drafts from a request's own text."""

import random
from array import array
from dataclasses import replace

import pytest

from stage.api import Request, SamplingParams
from stage.scheduler.batch import CodaPurpose
from stage.scheduler.speculation.lookup import Match
from tests.support.engines import local


def follow(text, known):
    """Return a match that was given the first tokens at once, and the rest one by one."""
    tokens = array("i", text[:known])
    match = Match(tokens, room=1000)
    for token in text[known:]:
        tokens.append(token)
        match.catch_up()
    return match


@pytest.mark.parametrize("known", [1, 9, 19])
def test_the_longest_match_wins_over_a_more_recent_one(known):
    match = follow([1, 2, 3, 4, 50, 51, 52, 9, 3, 4, 60, 8, 3, 4, 61, 1, 2, 3, 4], known)
    assert [match.token(ahead) for ahead in range(3)] == [50, 51, 52]


def test_a_match_that_reaches_the_end_of_the_text_repeats():
    match = follow([9, 1, 2, 3, 1, 2], 6)
    assert [match.token(ahead) for ahead in range(7)] == [3, 1, 2, 3, 1, 2, 3]


@pytest.mark.parametrize("text", [[0], [0, 0], [1, 0, 2, 0], list(range(500))])
def test_a_text_that_repeats_no_pair_has_no_drafts(text):
    assert follow(text, len(text)).chance(0) == follow(text, 1).chance(3) == 0


def test_trust_falls_while_predictions_fail_and_returns_when_they_come_true():
    fresh = iter(random.Random(0).sample(range(10, 9999), 200))
    failing = [token for _ in range(30) for token in (1, 2, next(fresh))]
    pieces = [[next(fresh) for _ in range(4)] for _ in range(30)]
    copying = [token for piece in pieces for token in piece * 2]
    at_first, failed, recovered = (
        follow([1, 2, 3, *text, 1, 2], 1).chance(0) for text in ([], failing, failing + copying)
    )
    assert failed < at_first / 5 and recovered > at_first


@pytest.fixture(scope="module")
def stages(tiny):
    return [local.load(tiny, speculate=drafts, ridge_rows=1000) for drafts in (0, 4)]


FEW = tuple((token, 6.0) for token in (40, 41, 42))  # so that a random model repeats itself
WAYS = {
    "greedy": {"temperature": 0, "logprobs": 2},
    "seeded": {"temperature": 0.7, "seed": 3, "logit_bias": FEW, "top_k": 3},
    "penalised": {"frequency_penalty": 0.1, "repetition_penalty": 1.1, "logit_bias": FEW},
    "stopping": {"min_tokens": 30, "stop_token_ids": (40,), "logit_bias": FEW},
}


def test_rounds_share_batches_with_plain_tokens_and_change_none(tiny, stages):
    requests = [
        Request(
            f"{name} {grammar}", (5, 40, 41, 42, 40), SamplingParams(60, **way), grammar=grammar
        )
        for name, way in WAYS.items()
        for grammar in (None, "start: /(ab[c-d])+/")
    ]
    plain, drafting = (stage.create_engine(local.NoPeers()) for stage in stages)
    batches, schedule = [], drafting.scheduler.schedule
    drafting.scheduler.schedule = lambda: batches.append(schedule()) or batches[-1]
    expected = local.run(plain, requests, tiny)
    resumed = [
        replace(request, outputs=tuple(o.token.id for o in outputs[:9]), depths=(1,) * 9)
        for request, outputs in zip(requests, expected, strict=True)
    ]
    for given, skipped in (requests, 0), (resumed, 9):
        for ours, theirs in zip(local.run(drafting, given, tiny), expected, strict=True):
            assert [o.token.id for o in ours] == [o.token.id for o in theirs[skipped:]]
            logprobs = [o.token.logprob for o in theirs[skipped:]]
            assert [o.token.logprob for o in ours] == pytest.approx(logprobs, abs=1e-4)
    codas = (b.passes[0] for b in batches if b and b.passes[0].purpose is CodaPurpose.OUTPUT)
    assert any({1, 5} <= {span.stop - span.start for span in coda.spans} for coda in codas)
    assert 20 < drafting.scheduler.speculator.accepted < drafting.scheduler.speculator.drafted
