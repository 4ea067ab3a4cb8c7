"""The matrices of families, formats, policies and degrees, each behind the hand-off."""

from itertools import count, product
from unittest.mock import patch

import pytest

from stage.api import Request, SamplingParams
from stage.scheduler.batching.policy import POLICIES
from tests.support.engines import local
from tests.support.engines.pair import split
from tests.support.models import checkpoints
from tests.support.models.families import FAMILIES, LONG_PROMPTS, PROMPTS, save_family
from tests.support.models.quantized import MAIN_WAYS, WAYS, assert_logprobs, save_quantized

pytestmark = pytest.mark.slow

SMALL = {"kv_tokens": 1024, "max_num_batched_tokens": 48}
DEGREES = [(1, 2), (2, 1), (2, 2), (1, 4), (4, 1), (2, 4)]


def run(engine, prompts, **params):
    """Return each prompt's token ids, their log-probs and depths, and the prompt's figures."""
    params = SamplingParams(**{"temperature": 0} | params)
    requests = [Request(str(n), tuple(prompt), params) for n, prompt in enumerate(prompts)]
    return list(map(columns, local.run(engine, requests)))


def columns(outputs):
    ids, depths, logprobs, _ = map(list, zip(*(each.token for each in outputs), strict=True))
    return ids, logprobs, depths, outputs[0].prefill_stats


def cacheable(prompt):
    return (len(prompt) - 1) // 16 * 16


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_gives_the_tokens_of_transformers_cold_and_cached(tmp_path, family):
    model = save_family(tmp_path, family)
    prompts = [*LONG_PROMPTS, PROMPTS[2]]  # whose reply makes LongRoPE change its factors
    with split(tmp_path, **SMALL) as pair:
        for is_cached in (False, True):
            results = run(pair, prompts, max_tokens=20)
            for prompt, (ids, logprobs, _, stats) in zip(prompts, results, strict=True):
                checkpoints.assert_greedy(model, prompt, ids, logprobs)
                assert stats.cached_tokens == is_cached * cacheable(prompt)
                assert stats.transferred_tokens


@pytest.mark.parametrize(("number", "family"), list(enumerate(FAMILIES)), ids=list(FAMILIES))
def test_each_family_gives_them_preempted_with_drafts_and_between_unequal_degrees(
    tmp_path, number, family
):
    model = save_family(tmp_path, family)
    urgent = {"max_num_seqs": 1, "speculate": 3}
    with split(tmp_path, DEGREES[number % 2], **SMALL, **urgent, swap_space=2) as pair:
        scheduler, (prompt, _) = pair.decode.scheduler, LONG_PROMPTS
        ((right, *_),) = run(pair, [prompt], max_tokens=20)
        scheduler.speculator.proposer = TwoRightDrafts(prompt + right)
        for swap_out, mode in [(lambda _: False, "replay"), (scheduler.kv_cache.swap_out, "copy")]:
            with patch.object(scheduler.kv_cache, "swap_out", swap_out):
                ((ids, logprobs, *_),) = run_with_intruder(pair, [prompt])
            checkpoints.assert_greedy(model, prompt, ids, logprobs)
            assert scheduler.preemptions[mode]
        assert 0 < scheduler.speculator.accepted < scheduler.speculator.drafted


class TwoRightDrafts:
    """A random model seldom repeats itself, so this proposer knows the text. Its third is wrong."""

    def __init__(self, text):
        self._text = text

    def plan(self, sequences, streams, others):
        return [3] * len(sequences)

    def propose(self, sequences):
        for each in sequences:
            right = self._text[each.num_computed + 1 :][: each.num_drafts]
            each.drafts[:] = [token ^ (n == 2) for n, token in enumerate(right)]
        return []

    def observe(self, drafted, accepted):
        pass


def run_with_intruder(pair, prompts):
    """Every few tokens, a request of higher priority needs the only slot."""
    step, tokens = pair.step, count(1)

    def intruding():
        outputs = step()
        if any(next(tokens) % 9 == 0 for each in outputs if each.request_id.isdecimal()):
            pair.add(Request(f"urgent {next(tokens)}", (5,), SamplingParams(1), priority=-1))
        return outputs

    with patch.object(pair, "step", intruding):
        return run(pair, prompts, max_tokens=20)


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_each_format_gives_the_logprobs_of_its_dequantised_model(tmp_path, way):
    """The model has both dense layers and experts."""
    save_family(tmp_path / "plain", "qwen3_moe", moe_intermediate_size=32)
    folder, dequantized = save_quantized(tmp_path / "plain", tmp_path, WAYS[way])
    with split(folder, **SMALL) as pair:
        results = run(pair, LONG_PROMPTS, max_tokens=8)
    for prompt, (ids, logprobs, _, stats) in zip(LONG_PROMPTS, results, strict=True):
        assert stats.transferred_tokens == len(prompt)
        assert_logprobs(dequantized, prompt, ids, logprobs)


def check_cases(pair, jobs):
    """Run cases of expected.jsonl at once, each scoring its prompt or not. Return their hits."""
    requests = [
        Request(
            str(number),
            tuple(case["prompt"]),
            SamplingParams(24, 0, prompt_logprobs=0 if scores else None, **case["params"]),
        )
        for number, (case, scores) in enumerate(jobs)
    ]
    results = list(map(columns, local.run(pair, requests)))
    for (case, scores), (ids, logprobs, depths, stats) in zip(jobs, results, strict=True):
        assert ids == case["token_ids"]
        expected = case["prompt_logprobs"][1:] * scores + case["logprobs"]
        scored = [token.logprob for token in stats.prompt_logprobs]
        assert scored + logprobs == pytest.approx(expected, abs=1e-3)
        fixed = depths[:1] + [case["params"].get("max_loops", depths[0])] * 23
        assert depths == case.get("exit_depths", fixed)
        assert stats.transferred_tokens
    return [stats.cached_tokens for *_, stats in results]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", ["ouro-tiny", "nanbeige-tiny", "huginn-tiny"])
def test_every_case_under_every_policy_cold_warm_and_preempted(name, policy):
    """Host memory has room for one small victim, so the others must replay."""
    cases = checkpoints.expected_cases(folder := checkpoints.shared(name))
    settings = SMALL | {"kv_tokens": 336, "policy": policy, "swap_space": 0.2, "shortest_first": 0}
    with split(folder, **settings) as pair:
        for case in cases:
            assert check_cases(pair, [(case, False)]) == [0]
            assert check_cases(pair, [(case, False)]) == [cacheable(case["prompt"])]
        check_cases(pair, list(product(cases, (False, True))))
        assert pair.decode.scheduler.preemptions["copy"]
        assert pair.decode.scheduler.preemptions["replay"]


def assert_like_one_rank(folder, degrees, prompts, params=None, **settings):
    """Greedy and then seeded, so the second of each prompt finds its prefix cached."""
    alone = local.load(folder, **SMALL, **settings).create_engine(local.NoPeers())
    with split(folder, degrees, **SMALL, **settings) as pair:
        for is_cached, way in enumerate([{}, {"temperature": 0.9, "top_p": 0.9, "seed": 3}]):
            given = {"max_tokens": 6} | way | (params or {})
            results = run(pair, prompts, **given), run(alone, prompts, **given)
            for prompt, ours, theirs in zip(prompts, *results, strict=True):
                assert (ours[0], ours[2]) == (theirs[0], theirs[2])
                assert ours[3].cached_tokens == is_cached * cacheable(prompt)
                assert ours[3].transferred_tokens == len(prompt) - ours[3].cached_tokens


@pytest.mark.parametrize("degrees", DEGREES, ids=str)
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
def test_pages_of_each_kind_pass_between_any_degrees(tmp_path, family, degrees):
    save_family(tmp_path, family)
    assert_like_one_rank(tmp_path, degrees, [[5], *LONG_PROMPTS])


@pytest.mark.parametrize("degrees", DEGREES, ids=str)
def test_reordered_int4_experts_with_fp8_kv_pass_between_any_degrees(tmp_path, degrees):
    save_family(tmp_path / "plain", "qwen3_moe", moe_intermediate_size=32)
    way = WAYS["packed int4 reordered with zeros"]
    folder, _ = save_quantized(tmp_path / "plain", tmp_path, way)
    assert_like_one_rank(folder, degrees, LONG_PROMPTS, kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    ("name", "degrees"),
    [
        *product(["ouro-tiny"], DEGREES),
        *product(["nanbeige-tiny"], DEGREES[:3]),  # 4 does not divide its 6 heads
        *product(["huginn-tiny"], [(1, 3), (3, 1), (3, 3)]),
    ],
    ids=str,
)
def test_a_looped_checkpoint_gives_its_expected_tokens_between_any_degrees(name, degrees):
    cases = checkpoints.expected_cases(folder := checkpoints.shared(name))
    with split(folder, degrees, **SMALL) as pair:
        check_cases(pair, [(case, False) for case in cases if len(case["prompt"]) < 100])
