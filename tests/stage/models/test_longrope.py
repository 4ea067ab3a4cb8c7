"""LongRoPE changes its factors when a sequence passes the original length, as in transformers."""

from dataclasses import replace

import pytest
import torch

from stage.api import Request, SamplingParams
from tests.support.devices import gpu
from tests.support.engines import local
from tests.support.models.checkpoints import VOCAB, assert_greedy
from tests.support.models.families import LONGROPE, ORIGINAL, save_family
from tests.support.models.looped import save_looped

pytestmark = pytest.mark.slow

TEXT = [(7 * i + 3) % VOCAB for i in range(70)]
# All share a first page. Their replies stay short, cross the original length, or begin past it.
PROMPTS = [TEXT[:n] for n in (17, 70, ORIGINAL - 6, ORIGINAL + 1, ORIGINAL - 1, ORIGINAL)]
GREEDY = SamplingParams(12, temperature=0)


@pytest.fixture(scope="module")
def phi(tmp_path_factory):
    folder = tmp_path_factory.mktemp("phi")
    return folder, save_family(folder, "phi3", num_key_value_heads=1, eos_token_id=None)


def start(folder, device=None, **settings):
    return local.load(folder, device, **settings).create_engine(local.NoPeers())


def assert_right(model, engine, prompts=PROMPTS, **params):
    results = local.generate(engine, prompts, **{"max_tokens": 12} | params)
    for prompt, tokens in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, [t.id for t in tokens], [t.logprob for t in tokens])
    return [[token.id for token in tokens] for tokens in results]


def test_short_and_long_requests_in_one_batch_get_the_tokens_of_transformers_generate(phi):
    folder, model = phi
    for prompt, tokens in zip(PROMPTS, assert_right(model, start(folder)), strict=True):
        made = model.generate(torch.tensor([prompt]), max_new_tokens=12, do_sample=False)
        assert tokens == made[0, len(prompt) :].tolist()


def test_triton_changes_factors_too(phi):
    folder, model = phi
    engine = start(folder, gpu.device(), max_num_batched_tokens=40, max_num_seqs=2)
    assert_right(model, engine, [TEXT[:2], TEXT[: ORIGINAL - 1]], max_tokens=4)


def test_a_cached_page_serves_only_the_factors_that_made_it(phi):
    folder, model = phi
    engine, cached = start(folder), []
    for prompt in [TEXT[:17], TEXT[:40]] * 2:
        (outputs,) = local.run(engine, [Request("r", tuple(prompt), GREEDY)])
        tokens = [output.token for output in outputs]
        assert_greedy(model, prompt, [t.id for t in tokens], [t.logprob for t in tokens])
        cached.append(outputs[0].prefill_stats.cached_tokens)
    assert cached == [0, 0, 16, 32]


@pytest.mark.parametrize(("mode", "swap_space"), [("copy", 9), ("replay", 0)])
def test_preemption_changes_no_token(phi, mode, swap_space):
    folder, model = phi
    engine = start(folder, kv_tokens=96, swap_space=swap_space, watermark=0)
    assert_right(model, engine, [TEXT[n : n + 14] for n in range(5)], max_tokens=24)
    assert engine.scheduler.preemptions[mode]


def test_drafts_stop_short_of_the_original_length(phi):
    folder, _ = phi
    params = {"max_tokens": 24, "logit_bias": ((41, 50.0),)}  # so that drafts are right
    engine = start(folder, speculate=5, ridge_rows=1000)
    drafted, plain = (local.generate(each, PROMPTS, **params) for each in (engine, start(folder)))
    assert engine.scheduler.speculator.accepted
    logprobs = ([[token.logprob for token in tokens] for tokens in run] for run in (drafted, plain))
    torch.testing.assert_close(*logprobs, atol=1e-3, rtol=0)


def test_a_request_resumes_with_the_same_tokens_on_either_side_of_the_original_length(phi):
    folder, model = phi
    engine, prompt = start(folder), TEXT[: ORIGINAL - 6]
    (whole,) = assert_right(model, engine, [prompt])
    for made in range(5, 9):
        request = Request("r", tuple(prompt), GREEDY, outputs=tuple(whole[:made]))
        (outputs,) = local.run(engine, [replace(request, depths=(1,) * made)])
        assert [output.token.id for output in outputs] == whole[made:]


def test_a_worker_whose_whole_context_is_short_agrees_with_one_that_changes_factors(phi):
    folder, model = phi
    stage = local.load(folder, max_model_len=ORIGINAL)
    assert_right(model, stage.create_engine(local.NoPeers()), PROMPTS[:1])
    assert stage.weights.signature == local.load(folder).weights.signature


def test_each_gate_reaches_its_own_request_in_a_batch_of_short_and_long_ones(tmp_path):
    save_looped(tmp_path, "ouro")
    pairs = local.load(tmp_path).model.config.head_dim // 2
    rope = LONGROPE | {"partial_rotary_factor": 1, "short_factor": [1] * pairs}
    engine = start(tmp_path, hf_overrides={"rope_scaling": rope | {"long_factor": [5] * pairs}})

    def run(prompts):
        results = local.generate(engine, prompts, max_tokens=12, exit_threshold=0.7, min_loops=1)
        return [[(token.id, token.depth) for token in tokens] for tokens in results]

    together = run(PROMPTS)
    assert together == [run([prompt])[0] for prompt in PROMPTS]
    assert len({depth for tokens in together for _, depth in tokens}) > 1
