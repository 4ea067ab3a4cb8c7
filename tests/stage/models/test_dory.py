"""Dory's loops against transformers. The tests of all families cover its full depth."""

import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from stage.api import Request, SamplingParams, SetupError
from stage.scheduler.batching.policy import POLICIES
from tests.support.engines import local
from tests.support.engines.pair import split
from tests.support.models.checkpoints import assert_greedy, edit_config
from tests.support.models.families import LONG_PROMPTS, save_family

pytestmark = pytest.mark.slow

OUTPUTS = 24  # more than the window


@torch.inference_mode()
def greedy_with(model, prompt, max_loops):
    """Return tokens and log-probs, with the prompt at full depth and the outputs at `max_loops`."""
    config, tokens, logprobs = model.config, [], []
    result, loops = model(torch.tensor([prompt]), use_cache=True), config.n_recurrent_loops
    config.n_recurrent_loops = max_loops
    for _ in range(OUTPUTS):
        logprob, token = result.logits[0, -1].log_softmax(dim=0).max(dim=0)
        tokens.append(int(token)), logprobs.append(float(logprob))
        result = model(token.view(1, 1), cache=result.cache, use_cache=True)
    config.n_recurrent_loops = loops
    return tokens, logprobs


@pytest.fixture(scope="module")
def dory(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dory")
    model = save_family(folder, "dory")
    cases = [(prompt, loops) for prompt in LONG_PROMPTS for loops in (1, 2, 3)]
    return folder, {(tuple(p), loops): greedy_with(model, p, loops) for p, loops in cases}


def assert_runs(engine, cases):
    requests = [
        Request(str(number), prompt, SamplingParams(OUTPUTS, temperature=0, max_loops=loops))
        for number, (prompt, loops) in enumerate(cases)
    ]
    for outputs, ((_, loops), expected) in zip(
        local.run(engine, requests), cases.items(), strict=True
    ):
        ids, depths, logprobs, _ = map(list, zip(*(each.token for each in outputs), strict=True))
        assert (ids, depths) == (expected[0], [3] + [loops] * (OUTPUTS - 1))
        assert logprobs == pytest.approx(expected[1], abs=1e-3)


@pytest.mark.parametrize("policy", POLICIES)
def test_every_policy_mixes_depths_behind_the_hand_off_cold_and_cached(dory, policy):
    folder, cases = dory
    with split(folder, policy=policy, max_num_batched_tokens=24) as pair:
        for _ in range(2):
            assert_runs(pair, cases)


def test_drafts_from_the_first_loops_change_no_token(dory):
    folder, cases = dory
    with split(folder, (2, 1), speculate=3, draft_loops=2, ridge_rows=1000) as pair:
        speculator = pair.decode.scheduler.speculator
        speculator.proposer.plan = lambda sequences, *_: [3] * len(sequences)
        assert_runs(pair, cases)
        assert 0 < speculator.accepted < speculator.drafted


def test_weights_load_under_their_published_names(tmp_path):
    def published(name):
        if found := re.match(r"model\.layers\.(\d+)\.(self_attn|mlp|lambda_1|lambda_2)(.*)", name):
            is_mlp = found[2] in ("mlp", "lambda_2")
            part = {"lambda_1": "attn_alpha", "lambda_2": "mlp_alpha"}.get(found[2], "mixer")
            rest = found[3] if is_mlp else found[3].replace("gate_proj", "g_proj")
            return f"backbone.layers.{2 * int(found[1]) + is_mlp}.{part}{rest}"
        return name.replace("model.embed_tokens", "backbone.embeddings")

    model, path = save_family(tmp_path, "dory"), tmp_path / "model.safetensors"
    model.save_pretrained(tmp_path, save_original_format=False)
    save_file({published(name): each for name, each in load_file(path).items()}, path)
    theirs = type(model).from_pretrained(tmp_path)  # which shows that these are the names
    engine, prompt = local.load(tmp_path).create_engine(local.NoPeers()), LONG_PROMPTS[0]
    (tokens,) = local.generate(engine, [prompt], max_tokens=3)
    assert_greedy(theirs, prompt, [t.id for t in tokens], [t.logprob for t in tokens])


def test_one_kv_cache_for_the_last_loop_is_refused(tmp_path):
    save_family(tmp_path, "dory")
    edit_config(tmp_path, recurrent_kv_cache_mode="last_loop")
    with pytest.raises(SetupError, match="recurrent_kv_cache_mode 'last_loop'"):
        local.load(tmp_path)
