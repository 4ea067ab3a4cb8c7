"""Drafts from a checkpoint's MTP layer are that layer's own, wherever their sequence has been."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest

from stage.api import Request, SamplingParams, SetupError
from stage.models.checkpoint import Checkpoint
from stage.scheduler.batch import CodaPurpose
from stage.settings import StageSettings
from stage.startup.opening import check_model
from tests.support.devices import gpu
from tests.support.engines import local
from tests.support.engines.pair import split
from tests.support.models.checkpoints import logprobs_after
from tests.support.models.drafting import DRAFTING, Drafting
from tests.support.models.families import LONG_PROMPTS, save_family

pytestmark = pytest.mark.slow

SETTINGS = {"kv_tokens": 1024, "max_num_batched_tokens": 21, "speculate": 2}
CHOICE = 41, 42  # with only two tokens to choose from, about half of the drafts are kept


@contextmanager
def checked_drafts(engine, drafting, every=1):
    """Have every round draft all that it may, and compare its drafts with transformers'."""
    scheduler, seen = engine.scheduler, []
    update = scheduler.update

    def noting(batch, results):
        for each, result in zip(batch.passes, results, strict=True):
            if each.purpose is not CodaPurpose.DRAFT:
                continue
            for span, (token,) in zip(each.spans, result.tokens, strict=True):
                earlier = seen[-1][2] if span.start >= len(span.sequence.tokens) else []
                seen.append((span.sequence.tokens.tolist(), token, [*earlier, token.id]))
        update(batch, results)

    def plan(sequences, *_):
        return [2 * (each.request.priority == 0) for each in sequences]

    with (
        patch.object(scheduler, "update", noting),
        patch.object(scheduler.speculator.proposer, "plan", plan),
    ):
        yield
    assert len(seen) > 3
    for text, token, drafts in seen[::every]:
        assert token.logprob == pytest.approx(
            drafting.logprobs(text, drafts[:-1])[token.id].item(), abs=1e-3
        )


def reply(engine, drafting, prompt, max_tokens=20, **fields):
    """Return the tokens, which must be the model's own, and the count of cached tokens."""
    params = SamplingParams(max_tokens, 0, logit_bias=tuple((token, 99.0) for token in CHOICE))
    (outputs,) = local.run(engine, [Request("a", tuple(prompt), params, **fields)])
    tokens = [*fields.get("outputs", ()), *(each.token.id for each in outputs)]
    best = logprobs_after(drafting.model, prompt, tokens)[:, CHOICE].argmax(dim=1)
    assert tokens == [CHOICE[index] for index in best]
    return tokens, outputs[0].prefill_stats.cached_tokens


@pytest.mark.parametrize(("number", "family"), list(enumerate(DRAFTING)), ids=list(DRAFTING))
def test_drafts_are_the_layers_own_between_unequal_degrees_cold_and_cached(
    tmp_path, number, family
):
    drafting, prompt = Drafting(tmp_path, family), LONG_PROMPTS[0]
    with split(tmp_path, [(1, 2), (2, 1)][number % 2], **SETTINGS) as pair:
        with checked_drafts(pair.decode, drafting, every=3):
            assert [reply(pair, drafting, prompt, 18)[1] for _ in range(2)] == [0, 32]
        speculator = pair.decode.scheduler.speculator
        assert 0 < speculator.accepted < speculator.drafted


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_so_they_are_in_the_next_turn_from_a_disk_and_after_a_resume(tmp_path, family):
    drafting, prompt = Drafting(tmp_path, family), LONG_PROMPTS[0]
    settings = SETTINGS | {"kv_disk_path": str(tmp_path / "disk"), "always_load": True}
    first, second = (local.load(tmp_path, **settings).create_engine(local.NoPeers()) for _ in "12")
    tokens, _ = reply(first, drafting, prompt)
    local.settle(first)
    with checked_drafts(second, drafting):
        assert reply(second, drafting, prompt + tokens, 6)[1] == 48
        resumed = {"outputs": tuple(tokens[:7]), "depths": (1,) * 7}
        assert reply(second, drafting, prompt, 13, **resumed)[0] == tokens[:13]


@pytest.mark.parametrize(("swap_space", "mode"), [(2, "copy"), (0, "replay")])
def test_so_they_are_when_every_round_is_preempted(tmp_path, swap_space, mode):
    drafting = Drafting(tmp_path, "qwen3_5_text")
    stage = local.load(tmp_path, **SETTINGS, max_num_seqs=1, swap_space=swap_space)
    engine = stage.create_engine(local.NoPeers())
    step = engine.step

    def intruding():
        outputs = step()
        if any(each.request_id == "a" for each in outputs) and "a" in engine.requests:
            engine.add(Request("urgent", (5, 6), SamplingParams(2), priority=-1))
        return outputs

    with patch.object(engine, "step", intruding), checked_drafts(engine, drafting):
        reply(engine, drafting, LONG_PROMPTS[0][:27], 12)
    assert engine.scheduler.preemptions[mode] > 3


def test_the_gpu_path_drafts_as_the_cpu_does(tmp_path):
    small = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 2}
    small |= {"layer_types": ["linear_attention", "full_attention"]}
    drafting = Drafting(
        tmp_path, "qwen3_5_text", **small, linear_num_key_heads=1, linear_num_value_heads=1
    )
    runs = []
    for device in (None, gpu.device()):
        engine = local.load(tmp_path, device, **SETTINGS, max_num_seqs=2).create_engine(
            local.NoPeers()
        )
        engine.scheduler.speculator.proposer.plan = lambda sequences, *_: [2] * len(sequences)
        hits = [reply(engine, drafting, LONG_PROMPTS[0][:27], 9)[1] for _ in range(2)]
        runs.append(
            (hits, engine.scheduler.speculator.drafted, engine.scheduler.speculator.accepted)
        )
    assert runs[0] == runs[1]
    assert runs[0][0] == [0, 16] and runs[0][2]


def test_the_layer_is_loaded_only_to_draft_with_it(tmp_path):
    Drafting(tmp_path, "qwen3_5_text")
    for settings, proposer in [
        ({}, "auto"),
        ({"speculate": 2, "proposer": "lookup"}, "lookup"),
        ({"speculate": 2}, "mtp"),
    ]:
        stage = local.load(tmp_path, kernels="reference", **settings)
        assert (stage.settings.proposer, bool(stage.model.draft_layer)) == (
            proposer,
            proposer == "mtp",
        )


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text"])
def test_asking_for_a_layer_that_is_not_there_is_refused(tmp_path, family):
    save_family(tmp_path, family)
    assert local.load(tmp_path, speculate=2, kernels="reference").model.draft_layer is None
    with pytest.raises(SetupError, match="MTP layer were asked for, but this checkpoint has none"):
        local.load(tmp_path, speculate=2, proposer="mtp")


def test_a_family_without_such_a_layer_is_refused_before_its_weights_are_fetched(tmp_path):
    save_family(tmp_path, "llama")
    with pytest.raises(SetupError, match="MTP layer"):
        check_model(Checkpoint(tmp_path), None, StageSettings(speculate=2, proposer="mtp"))
