"""Groups of ranks give the outputs of one rank, for every family and every format of weights."""

from dataclasses import replace

import pytest
import torch

from stage.api import Request, SamplingParams, SetupError
from stage.kernels.quantization import QuantizedWeight
from stage.models.checkpoint import Checkpoint
from stage.startup.opening import check_model
from tests.support.devices import gpu
from tests.support.engines import local
from tests.support.engines.ranks import group
from tests.support.models.checkpoints import edit_config, save_dense
from tests.support.models.families import FAMILIES, LONG_PROMPTS, save_family
from tests.support.models.looped import CONFIGS, save_looped
from tests.support.models.quantized import WAYS, assert_serves, save_quantized

pytestmark = pytest.mark.slow

SEEDED = {"temperature": 0.9, "top_p": 0.9, "seed": 5, "repetition_penalty": 1.3, "logprobs": 3}
SEEDED |= {"logit_bias": ((258, 2.0),), "min_tokens": 3, "stop_token_ids": (7,)}
EXITS = {"exit_threshold": 0.7, "min_loops": 1}
REFERENCE = {"kernels": "reference"}  # they need no compiling, and a slice is like any weight


def outputs(stage, folder, max_tokens=8, **params):
    """Run a greedy request that scores its prompt, a seeded one, and one under a grammar."""
    greedy = SamplingParams(max_tokens, temperature=0, **params)
    first, second = map(tuple, LONG_PROMPTS)
    requests = [
        Request("greedy", first, replace(greedy, prompt_logprobs=1)),
        Request("seeded", second, replace(greedy, **SEEDED)),
        Request("masked", first[:5], greedy, grammar="start: /([a-f][0-9])+/"),
    ]
    stage.engine = stage.create_engine(local.NoPeers())
    results = local.run(stage.engine, requests, folder)
    scored = results[0][0].prefill_stats.prompt_logprobs
    return [*scored, *(output.token for each in results for output in each)]


def assert_same(tokens, expected, tolerance=1e-4):
    assert [(t.id, t.depth) for t in tokens] == [(t.id, t.depth) for t in expected]
    assert [t.logprob for t in tokens] == pytest.approx(
        [t.logprob for t in expected], abs=tolerance
    )


def assert_like_one_rank(folder, degree, params=None, **settings):
    alone = local.load(folder, peer_degrees=[degree], **settings)
    with group(folder, degree, peer_degrees=[1], **settings) as stage:
        assert_same(outputs(stage, folder, **params or {}), outputs(alone, folder, **params or {}))
    assert stage.weights.signature == alone.weights.signature
    return stage


@pytest.mark.parametrize("degree", [2, 4])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_splits_also_over_more_ranks_than_it_has_kv_heads(tmp_path, family, degree):
    """The vocabulary of 259 divides by neither."""
    save_family(tmp_path, family)
    assert_like_one_rank(tmp_path, degree, **REFERENCE if degree == 4 else {})


def test_a_bias_is_added_once_and_an_untied_head_is_split_too(tmp_path):
    save_dense(tmp_path, attention_bias=True, mlp_bias=True, tie_word_embeddings=False)
    assert_like_one_rank(tmp_path, 2, **REFERENCE)


@pytest.mark.parametrize("speculate", [0, 2])
@pytest.mark.parametrize("family", CONFIGS)
def test_a_looped_model_exits_and_drafts_alike_on_every_rank(tmp_path, family, speculate):
    params = {} if speculate else EXITS if family == "ouro" else {"max_loops": 1, "min_loops": 1}
    settings = {"speculate": speculate, "ridge_rows": 1000, "max_num_batched_tokens": 24}
    assert_like_one_rank(save_looped(tmp_path, family), 2, params, **settings)


@pytest.mark.parametrize("swap_space", [0, 10])
def test_preemption_moves_the_pages_of_every_rank_and_leaves_no_copy(tmp_path, swap_space):
    settings = {"kv_tokens": 144, "swap_space": swap_space, "watermark": 0}
    params = EXITS | {"max_tokens": 40}
    stage = assert_like_one_rank(save_looped(tmp_path, "ouro"), 2, params, **settings)
    assert stage.engine.scheduler.preemptions["copy" if swap_space else "replay"]
    assert not stage.engine.scheduler.kv_cache._swap_space.num_used


def test_when_a_batch_has_ended_on_rank_0_no_rank_still_writes(tiny):
    """The others cannot run while the test does, and store a token after their last gather."""
    with group(tiny, 4, **REFERENCE) as stage:
        engine = stage.create_engine(local.NoPeers())
        engine.add(Request("r", (1, 2, 3), SamplingParams(20, temperature=1)))
        while engine.requests:
            engine.step()
            for secondary in stage.secondaries:
                assert torch.equal(secondary._programs.buffers.tokens, stage.buffers.tokens)


@pytest.mark.parametrize("way", WAYS)
def test_each_format_of_weights_splits_into_the_dequantised_model(tmp_path, way):
    """Slices of 16 and of 24 inputs end inside the groups of most ways."""
    save_family(tmp_path / "plain", "qwen3_moe", moe_intermediate_size=32)
    folder, dequantized = save_quantized(tmp_path / "plain", tmp_path, WAYS[way])
    with group(folder, 4, **{} if "reordered" in way else REFERENCE) as stage:
        assert_serves(stage, dequantized)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_weights_that_are_rounded_at_load_get_the_scales_of_whole_rows(tmp_path, kind):
    save_family(tmp_path, "qwen3_moe")
    assert_like_one_rank(tmp_path, 2, quantization=kind, **REFERENCE)


def test_a_tied_head_that_differs_in_one_slice_is_untied_on_every_rank(tmp_path):
    """Only a tied embedding is rounded, so a rank that kept the tie would give other log-probs."""
    model = save_dense(tmp_path, tie_word_embeddings=False)
    model.lm_head.weight.data[:-1] = model.model.embed_tokens.weight.data[:-1]
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    assert_like_one_rank(tmp_path, 2, quantization="int8", **REFERENCE)


def test_random_weights_are_the_same_at_any_degree(tiny):
    assert_like_one_rank(tiny, 2, load_format="dummy", **REFERENCE)


@pytest.mark.parametrize(("group_size", "bits"), [(32, 4), (40, 8), (96, 4), (8, 8)])
@pytest.mark.parametrize("parts", [2, 3, 4])
def test_the_columns_of_a_quantised_weight_are_exact(group_size, bits, parts):
    torch.manual_seed(0)
    groups = -(-96 // group_size)
    values, zeros = (torch.randint(16, (5, n), dtype=torch.uint8) for n in (12 * bits, groups))
    weight = QuantizedWeight(values * 13, torch.rand(5, groups), group_size, bits, zeros)
    width = 96 // parts
    slices = [weight.columns(range(at, at + width)) for at in range(0, 96, width)]
    assert torch.equal(torch.cat([each.dequantize() for each in slices], 1), weight.dequantize())


def test_the_fingerprint_covers_the_slices_of_every_rank(tmp_path):
    def fingerprint():
        with group(tmp_path, 2, **REFERENCE) as stage:
            return stage.weights.signature["weights fingerprint"]

    model, seen = save_dense(tmp_path, vocab_size=9000), set()
    for row in (0, 0, 8999):
        seen.add(fingerprint())
        model.model.embed_tokens.weight.data[row, 0] += 1
        model.save_pretrained(tmp_path)
    assert len(seen | {fingerprint()}) == 4


def test_a_rank_holds_its_share_of_the_kv(tiny):
    whole = local.load(tiny, **REFERENCE).buffers.kv.pages.nbytes
    with group(tiny, 2, **REFERENCE) as stage:
        assert stage.buffers.kv.pages.nbytes == whole / 2


@pytest.mark.parametrize(
    ("sizes", "degree", "choices"),
    [
        ({}, 3, "1, 2, 4"),
        ({}, 8, "1, 2, 4"),
        ({"num_attention_heads": 6, "head_dim": 8}, 3, "1, 2, 6"),
        ({"intermediate_size": 90}, 4, "1, 2"),
    ],
)
def test_a_degree_that_does_not_divide_is_refused_with_those_that_do(
    tmp_path, sizes, degree, choices
):
    save_dense(tmp_path, hidden_size=48, **sizes)
    with pytest.raises(SetupError, match=f"degree of {degree} does not .* one of: {choices}$"):
        check_model(Checkpoint(tmp_path), None, degrees=[1, degree])


def test_a_slice_of_quantised_inputs_must_be_whole_loads(tmp_path):
    save_dense(tmp_path / "plain", intermediate_size=48)
    folder, _ = save_quantized(tmp_path / "plain", tmp_path, WAYS["gptq"])
    with pytest.raises(SetupError, match=r"quantised in runs of 8; choose one of: 1, 2$"):
        check_model(Checkpoint(folder), None, degrees=[4])


class PromptCuda(gpu.LateCuda):
    """A secondary's device runs by itself, since no engine there ever waits for it."""

    def run_some(self):
        self.run_until(self.launches)


def on_gpu(rank):
    return gpu.device(PromptCuda())


@pytest.mark.skipif(gpu.IS_REAL, reason="threads cannot stand in for ranks inside real graphs")
class TestTriton:
    def test_graphs_hold_the_collectives_through_exits_and_swaps(self, tmp_path):
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "total_ut_steps": 2}
        folder = save_looped(tmp_path, "ouro", **sizes)
        settings = {"kv_tokens": 48, "swap_space": 10, "watermark": 0, "max_num_seqs": 2}
        settings["max_num_batched_tokens"] = 8
        prompts, params = [[3] * 15, [4] * 15], {"max_tokens": 10, "exit_threshold": 0.5}

        def tokens(stage):
            engine = stage.create_engine(local.NoPeers())
            first, second = local.generate(engine, prompts, min_loops=1, **params)
            assert engine.scheduler.preemptions["copy"]
            return first + second

        with group(folder, 2, on_gpu, **settings) as stage:
            assert_same(tokens(stage), tokens(local.load(folder, **settings)), 1e-3)

    def test_reordered_int4_experts_split(self, tmp_path):
        sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
        save_family(
            tmp_path / "plain", "qwen3_moe", num_experts=3, moe_intermediate_size=32, **sizes
        )
        way = WAYS["packed int4 reordered with zeros"]
        folder, dequantized = save_quantized(tmp_path / "plain", tmp_path, way)
        with group(folder, 2, on_gpu, max_num_batched_tokens=24, max_num_seqs=1) as stage:
            assert_serves(stage, dequantized, max_tokens=2)


def test_ranks_agree_on_drafts_from_the_text_and_on_exits_within_a_prompt(tmp_path):
    folder, settings = save_looped(tmp_path, "huginn_raven"), {"exit_mode": "convergence"}
    assert_like_one_rank(folder, 2, {"exit_threshold": 0.5, "exit_from": 2}, **settings)
    params = {"max_tokens": 24, "logit_bias": ((41, 9.0), (42, 9.0))}
    stage = assert_like_one_rank(folder, 2, params, speculate=3, proposer="lookup", ridge_rows=99)
    assert stage.engine.scheduler.speculator.accepted
