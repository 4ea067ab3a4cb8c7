"""Scoring a reply with `exit_from` repeats how it was generated."""

from dataclasses import replace

import pytest

from stage.api import Request, SamplingParams
from stage.scheduler.batching.policy import POLICIES
from tests.support.engines import local
from tests.support.models import checkpoints
from tests.support.models.looped import Naive, save_looped

pytestmark = pytest.mark.slow

# For each checkpoint: the settings, and a threshold at which its depths vary.
GATES = {
    "ouro-tiny": ({}, 0.6),
    "nanbeige-tiny": ({"exit_mode": "convergence", "loops": 4}, 0.85),
    "huginn-tiny": ({"exit_mode": "convergence"}, 0.9),
}


def run(engine, prompt, params):
    (outputs,) = local.run(engine, [Request("r", tuple(prompt), params)])
    return outputs[0].prefill_stats, [output.token for output in outputs if output.token]


def assert_scoring_repeats_generating(stage, prompt, threshold):
    generating, scoring = (stage.create_engine(local.NoPeers()) for _ in range(2))
    plain = SamplingParams(40, seed=1)
    for exits in {"max_loops": 1}, {"exit_threshold": threshold, "min_loops": 1}:
        params = replace(plain, **exits)
        _, reply = run(generating, prompt, params)
        text = [*prompt, *(token.id for token in reply[:35])]
        params = replace(params, max_tokens=5, exit_from=len(prompt), prompt_logprobs=0)
        stats, rest = run(scoring, text, params)
        scored = [*stats.prompt_logprobs[len(prompt) - 1 :], *rest]
        assert [t.id for t in scored] == [t.id for t in reply]
        assert [t.logprob for t in scored] == pytest.approx([t.logprob for t in reply], abs=1e-3)
        assert [*stats.exit_depths, *(t.depth for t in rest[1:])] == [t.depth for t in reply[1:]]
    assert len(set(stats.exit_depths)) > 1

    warm, tokens = run(scoring, text, plain)
    # Nor does scoring take up the pages that this request has cached at full depth.
    again, _ = run(scoring, text, replace(params, prompt_logprobs=None))
    assert (again.cached_tokens, again.exit_depths) == (warm.cached_tokens, stats.exit_depths)
    cold, right = run(stage.create_engine(local.NoPeers()), text, plain)  # it overwrites the pool
    assert (cold.cached_tokens, warm.cached_tokens) == (0, len(prompt) // 16 * 16)
    assert [t.logprob for t in tokens] == pytest.approx([t.logprob for t in right], abs=1e-3)


@pytest.mark.parametrize("layout", ["last_exited", "shared"])
@pytest.mark.parametrize("name", GATES)
def test_on_the_reference_checkpoints_in_each_layout(name, layout):
    folder, (settings, threshold) = checkpoints.shared(name), GATES[name]
    prompt = max((case["prompt"] for case in checkpoints.expected_cases(folder)), key=len)[:21]
    stage = local.load(folder, kv_layout=layout, max_num_batched_tokens=24, **settings)
    assert_scoring_repeats_generating(stage, prompt, threshold)


@pytest.mark.parametrize("mode", ["gate", "delayed"])
@pytest.mark.parametrize("policy", POLICIES)
def test_under_each_policy(tmp_path, policy, mode):
    settings = {"policy": policy, "exit_mode": mode, "max_num_batched_tokens": 24}
    stage = local.load(save_looped(tmp_path, "ouro"), **settings)
    assert_scoring_repeats_generating(stage, range(20), 0.7)


@pytest.mark.parametrize(("family", "threshold"), [("nanbeige", 0.3), ("huginn_raven", 0.6)])
def test_a_token_converges_when_its_state_changes_by_less_than_the_threshold_leaves(
    tmp_path, family, threshold
):
    folder = save_looped(tmp_path, family)
    engine = local.load(folder, exit_mode="convergence", loops=6).create_engine(local.NoPeers())
    for each in (0, 1, threshold):
        exits = {"exit_threshold": each, "min_loops": 1}
        (tokens,) = local.generate(engine, [[5, 6, 7]], max_tokens=20, **exits)
        _, expected = Naive(folder, loops=6, converges=True).generate([5, 6, 7], 20, **exits)
        assert [(t.id, t.depth) for t in tokens] == [step[:2] for step in expected]
    assert len({token.depth for token in tokens[1:]}) > 1
