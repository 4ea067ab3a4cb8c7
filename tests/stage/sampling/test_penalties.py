"""Penalties against their definitions, and under everything that reorders a request's work."""

from collections import Counter

import pytest
import transformers

from tests.support.engines import local
from tests.support.models.checkpoints import logprobs_after
from tests.support.models.looped import save_looped

PROMPTS = [[5, 6, 7, 5], list(range(20, 55))]
CASES = [
    {"repetition_penalty": 1.8},
    {"repetition_penalty": 0.6},
    {"presence_penalty": 1.5},
    {"presence_penalty": -2.0, "frequency_penalty": 0.7},
    {"logit_bias": ((9, 6.0), (30, 5.0)), "repetition_penalty": 1.3, "frequency_penalty": 0.4},
]


def by_definition(logits, prompt, outputs, logit_bias=(), **penalties):
    repetition, counts = penalties.get("repetition_penalty", 1), Counter(outputs)
    for token, score in enumerate(logits.tolist()):
        score += dict(logit_bias).get(token, 0)
        if token in prompt or token in counts:
            score = score / repetition if score > 0 else score * repetition
        score -= penalties.get("frequency_penalty", 0) * counts[token]
        yield score - penalties.get("presence_penalty", 0) * (token in counts), token


@pytest.fixture(scope="module")
def engine(tiny):
    return local.load(tiny).create_engine(local.NoPeers())


@pytest.mark.parametrize("params", CASES, ids=str)
def test_penalties_change_the_choice_as_defined_and_leave_the_logprobs(engine, tiny, params):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    results = local.generate(engine, PROMPTS, max_tokens=40, **params)
    assert results != local.generate(engine, PROMPTS, max_tokens=40)
    for prompt, tokens in zip(PROMPTS, results, strict=True):
        ids = [token.id for token in tokens]
        logits = model(model.dummy_inputs["input_ids"].new_tensor([prompt + ids])).logits[0]
        for at, chosen in enumerate(ids):
            scores = by_definition(logits[len(prompt) + at - 1], prompt, ids[:at], **params)
            assert chosen == max(scores)[1]
        expected = logprobs_after(model, prompt, ids)[range(40), ids].tolist()
        assert [token.logprob for token in tokens] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("temperature", [0, 0.8])
def test_speculation_and_replay_change_no_penalised_token(tmp_path, temperature):
    folder = save_looped(tmp_path, "ouro")
    params = CASES[-1] | {"presence_penalty": 0.5, "temperature": temperature, "min_p": 0.02}
    params |= {"max_tokens": 40, "min_tokens": 25, "stop_token_ids": (9,)}

    def run(**settings):
        engine = local.load(folder, **settings).create_engine(local.NoPeers())
        results = local.generate(engine, PROMPTS * 2, **params)
        return [[token.id for token in tokens] for tokens in results], engine.scheduler

    plain, _ = run()
    assert all(len(ids) > 25 and 9 not in ids[:25] for ids in plain)
    drafted, scheduler = run(speculate=4, ridge_rows=1000)
    assert drafted == plain
    assert 0 < scheduler.speculator.accepted < scheduler.speculator.drafted
    replayed, scheduler = run(kv_tokens=112, swap_space=0, watermark=0)
    assert replayed == plain
    assert scheduler.preemptions["replay"]


def test_a_slot_keeps_nothing_of_the_request_that_had_it_before(tiny):
    ways = [CASES[-1] | {"min_tokens": 9, "stop_token_ids": (9,)}, {}, CASES[2], CASES[-1]]
    settings = {"max_num_seqs": 1, "enable_prefix_caching": False}

    def run(*ways):
        engine = local.load(tiny, **settings).create_engine(local.NoPeers())
        return [local.generate(engine, PROMPTS, max_tokens=12, **way) for way in ways]

    assert run(*ways) == [run(way)[0] for way in ways]
