"""Grammars in a real engine, under everything that reorders a request's work."""

import re
from dataclasses import replace

import pytest

from pd.worker import matcher
from stage.api import FinishReason, Request, SamplingParams
from tests.support.engines import local
from tests.support.models.looped import save_looped

PATTERN = "([a-z]{2}[0-9]){12}"
GRAMMAR = f"start: /{PATTERN}/"
WAYS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 5, "top_p": 0.8, "frequency_penalty": 0.4},
    {"temperature": 1, "exit_threshold": 0.6, "min_loops": 1, "logit_bias": ((0, 100), (5, 100))},
]
REQUESTS = [
    Request(f"{n} {bool(grammar)}", tuple(range(5, 9 + 9 * n)), params, grammar=grammar)
    for n, way in enumerate(WAYS)
    for params in [SamplingParams(40, seed=n, stop_token_ids=(0,), **way)]
    for grammar in (GRAMMAR, None)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_looped(tmp_path_factory.mktemp("looped"), "ouro")


def run(folder, requests=REQUESTS, **settings):
    engine = local.load(folder, **settings).create_engine(local.NoPeers())
    return local.run(engine, requests, folder), engine.scheduler


def ids(results):
    return [[output.token.id for output in outputs] for outputs in results]


@pytest.fixture(scope="module")
def plain(folder):
    return run(folder)[0]


def test_masked_requests_fit_their_grammar_and_end_with_it_whatever_the_bias(folder, plain):
    decode = local.load_vocabulary(folder).decode_str
    for request, outputs, tokens in zip(REQUESTS, plain, ids(plain), strict=True):
        assert bool(re.fullmatch(PATTERN, decode(tokens))) == bool(request.grammar)
        assert outputs[-1].finish_reason is FinishReason.STOP or not request.grammar


def test_masked_requests_change_nothing_for_the_others(folder, plain):
    assert ids(run(folder, REQUESTS[1::2])[0]) == ids(plain)[1::2]


@pytest.mark.slow
@pytest.mark.parametrize("swap_space", [0, 10])
@pytest.mark.parametrize("speculate", [0, 3])
def test_drafts_and_preemption_change_no_masked_token(folder, plain, speculate, swap_space):
    settings = {"speculate": speculate, "ridge_rows": 1000, "swap_space": swap_space}
    results, scheduler = run(folder, kv_tokens=144, watermark=0, **settings)
    assert ids(results) == ids(plain)
    assert scheduler.preemptions["copy" if swap_space else "replay"]


def test_drafts_under_a_grammar_are_kept_or_rolled_back(folder, plain):
    results, scheduler = run(folder, REQUESTS[:1], speculate=3, ridge_rows=1000)
    assert ids(results) == ids(plain)[:1]
    assert 0 < scheduler.speculator.accepted < scheduler.speculator.drafted


def test_a_resumed_request_goes_on_under_its_grammar(folder, plain):
    made = [output.token for output in plain[2][:17]]
    outputs, depths = tuple(t.id for t in made), tuple(t.depth for t in made)
    results, _ = run(folder, [replace(REQUESTS[2], outputs=outputs, depths=depths)])
    assert ids(results)[0] == ids(plain)[2][17:]


@pytest.mark.parametrize("fault", ["a dead end", "too slow"])
def test_a_grammar_that_fails_fails_only_its_request(folder, plain, fault, monkeypatch):
    doomed = replace(REQUESTS[0], id="doomed")
    if fault == "too slow":
        monkeypatch.setattr(matcher, "_MAX_MASK_S", -1)
    else:
        digits = local.load_vocabulary(folder).tokenize_str("0123456789")
        doomed = replace(doomed, params=replace(doomed.params, stop_token_ids=tuple(digits)))
    (failed, other), _ = run(folder, [doomed, REQUESTS[1]])
    assert failed[-1].finish_reason is FinishReason.ERROR
    assert "the grammar cannot go on" in failed[-1].error
    assert ids([other]) == ids(plain)[1:2]
