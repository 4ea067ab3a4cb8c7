"""Whole engines on the GPU path: Triton's kernels, buckets, graphs and results that come late."""

import random
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from stage.api import Phase, Request, SamplingParams
from stage.connector import Requested
from stage.scheduler.speculation.shallow_loops import ShallowLoops
from tests.support.devices import gpu
from tests.support.engines import local
from tests.support.models import checkpoints
from tests.support.models.checkpoints import VOCAB, assert_greedy
from tests.support.models.families import FAMILIES, WRAPPERS, save_family
from tests.support.models.looped import save_looped

pytestmark = pytest.mark.slow

# The interpreter takes milliseconds for each head of each layer.
SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
RECURRENT_HEADS = "linear_num_key_heads", "linear_num_value_heads", "n_groups", "mamba_num_heads"
SIZES = {
    "ouro": SMALL,
    "huginn_raven": {"n_heads": 1, "n_layers_in_recurrent_block": 1, "n_layers_in_coda": 1},
}
WAYS = [
    {"temperature": 0},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "logprobs": 3},
    {"temperature": 0, "prompt_logprobs": 2, "max_loops": 2},
    {"temperature": 0.7, "repetition_penalty": 1.4, "frequency_penalty": 0.3, "min_tokens": 4},
    {"temperature": 1.0, "stop_token_ids": tuple(range(0, VOCAB, 4))},
]
GATED = [way | {"exit_threshold": 0.7, "min_loops": 1} for way in WAYS]
SCORED = [way | {"exit_from": 0} for way in GATED[:3]] + GATED[3:]
BIAS = {"logit_bias": ((41, 9.0), (42, 9.0))}  # so that some drafts are right
COPYING = [way | BIAS for way in [*WAYS[:2], SCORED[2], *WAYS[3:]]]
LOOKUP = {"speculate": 2, "ridge_rows": 1000, "proposer": "lookup", "exit_mode": "convergence"}
SCENES = {
    "gates": ("ouro", SCORED, {"policy": "no-refill"}),
    "delayed gates": ("ouro", GATED, {"exit_mode": "delayed"}),
    "speculation": ("ouro", [way | BIAS for way in WAYS], {"speculate": 2, "ridge_rows": 1000}),
    "lookup and convergence": ("huginn_raven", COPYING, LOOKUP),
    "swapping": ("ouro", GATED, {"kv_tokens": 64, "swap_space": 10, "watermark": 0}),
    "replays": ("ouro", GATED, {"kv_tokens": 64, "swap_space": 0, "watermark": 0}),
    "a prelude and a coda": (
        "huginn_raven",
        [way | BIAS | {"max_loops": None} for way in WAYS],
        {"speculate": 2, "ridge_rows": 1000},
    ),
}


def assert_same(tokens, expected):
    def exact(token):
        return token.id, token.depth, [other for other, _ in token.top_logprobs]

    assert list(map(exact, tokens)) == list(map(exact, expected))
    assert_near([token.logprob for token in tokens], [token.logprob for token in expected])


def assert_near(logprobs, expected):
    torch.testing.assert_close(torch.tensor(logprobs), torch.tensor(expected), atol=1e-3, rtol=0)


@pytest.mark.timeout(900)  # the interpreter takes minutes for all cases
@pytest.mark.parametrize("name", ["ouro-tiny", "nanbeige-tiny", "huginn-tiny"])
def test_triton_gives_the_expected_tokens_of_the_reference_checkpoints(name):
    """Midway, with passes queued ahead, intruders preempt the first case and are then aborted."""
    folder = checkpoints.shared(name)
    cases, swap_space = checkpoints.expected_cases(folder), int(name == "ouro-tiny")
    settings = {"max_num_seqs": len(cases), "max_num_batched_tokens": 48, "swap_space": swap_space}
    engine = local.load(folder, gpu.device(), **settings).create_engine(local.NoPeers())
    params, results = SamplingParams(24, temperature=0, prompt_logprobs=0), defaultdict(list)
    for number, case in enumerate(cases):
        own = replace(params, **case["params"])
        engine.add(Request(str(number), tuple(case["prompt"]), own, priority=int(number == 0)))

    def step_until_ahead(name):
        sequence = engine.requests[name]
        while not (len(sequence.depths) > 1 and (sequence.num_tickets > 1 or gpu.IS_REAL)):
            assert name in engine.requests
            step()

    def step():
        for output in engine.step():
            results[output.request_id].append(output)

    step_until_ahead("0")
    intruders = [f"intruder {n}" for n in range(engine.scheduler.kv_cache.slots.num_free + 1)]
    for intruder in intruders:
        engine.add(Request(intruder, (3,), SamplingParams(99)))
    step_until_ahead(intruders[-1])
    for intruder in intruders:
        engine.abort(intruder)
    while engine.requests:
        step()
    assert +Counter(engine.scheduler.preemptions) == {"copy" if swap_space else "replay": 1}

    for number, case in enumerate(cases):
        outputs = results[str(number)]
        tokens = [output.token for output in outputs]
        assert [token.id for token in tokens] == case["token_ids"]
        assert_near([token.logprob for token in tokens], case["logprobs"])
        assert_near(
            [each.logprob for each in outputs[0].prefill_stats.prompt_logprobs],
            case["prompt_logprobs"][1:],
        )
        if "exit_depths" in case:
            assert [token.depth for token in tokens] == case["exit_depths"]


@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in WRAPPERS])
def test_triton_runs_each_family_as_transformers_does(family, tmp_path):
    kv_heads = FAMILIES[family].get("num_key_value_heads", 1)  # few are interpreted sooner
    few = {name: n // 4 for name, n in FAMILIES[family].items() if name in RECURRENT_HEADS}
    model = save_family(tmp_path, family, num_key_value_heads=kv_heads, **few)
    prompts = [list(range(47)), [5]]
    stage = local.load(tmp_path, gpu.device(), max_num_batched_tokens=24)
    engine = stage.create_engine(local.NoPeers())
    for prompt, tokens in zip(prompts, local.generate(engine, prompts, max_tokens=4), strict=True):
        assert_greedy(model, prompt, [t.id for t in tokens], [t.logprob for t in tokens])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("scene", SCENES)
def test_late_triton_results_equal_the_synchronous_ones(scene, seed, tmp_path, monkeypatch):
    """One request is aborted with work in flight, and another of the same id takes its place.

    One of them has a grammar. The loops always draft, whatever the interpreter's timings promise.
    """
    monkeypatch.setattr(ShallowLoops, "plan", lambda _, sequences, *__: [2] * len(sequences))
    model_type, ways, settings = SCENES[scene]
    folder, rng = save_looped(tmp_path, model_type, **SIZES[model_type]), random.Random(seed)
    settings = settings | {"max_num_batched_tokens": 24, "max_num_seqs": 6}
    requests = [
        Request(
            str(number),
            tuple(rng.choices(range(VOCAB), k=length)),
            SamplingParams(max_tokens=8, seed=seed, **way),
            grammar="start: /([a-f][0-9])+/" if number == seed % 4 else None,
        )
        for number, (length, way) in enumerate(zip([12, 1, 29, 14, 13], ways, strict=True))
    ]
    reference = local.load(folder, kernels="reference", **settings).create_engine(local.NoPeers())
    expected = local.run(reference, requests, folder)

    engine = local.load(folder, gpu.device(gpu.cuda(seed)), **settings).create_engine(
        local.NoPeers()
    )
    for request in [replace(requests[0], prompt=(7, 8, 9)), *requests[1:]]:
        local.add(engine, request, folder)
    doomed, outputs = engine.requests["0"], defaultdict(list)
    while engine.requests or not engine.idle:
        for output in engine.step():
            outputs[output.request_id].append(output)
        if doomed and doomed.depths and (doomed.num_tickets or gpu.IS_REAL):
            engine.abort("0")
            local.add(engine, requests[0], folder)
            doomed, outputs["0"] = None, []
    assert doomed is None

    for request, theirs in zip(requests, expected, strict=True):
        ours = outputs[request.id]
        assert_same([each.token for each in ours], [each.token for each in theirs])
        assert_same(ours[0].prefill_stats.prompt_logprobs, theirs[0].prefill_stats.prompt_logprobs)
    scheduler = engine.scheduler
    assert bool(scheduler.speculator.drafted) == ("speculate" in settings)
    assert bool(scheduler.speculator.accepted) == ("speculate" in settings)
    assert bool(scheduler.preemptions["copy"]) == (scene == "swapping")
    assert bool(scheduler.preemptions["replay"]) == (scene == "replays")
    assert not scheduler.kv_cache.pool.num_used


@pytest.mark.skipif(gpu.IS_REAL, reason="a card's last bits may round a key to another step")
@pytest.mark.parametrize("bits", ["int8", "fp8"])
def test_triton_gives_the_tokens_of_the_reference_with_8_bit_weights_and_kv(bits, tmp_path):
    """A prompt comes in chunks, and tokens that leave early have their KV copied."""
    folder = save_looped(tmp_path, "ouro", **SMALL)
    settings = {"quantization": bits, "kv_cache_dtype": bits, "max_num_batched_tokens": 12}
    way = {"exit_threshold": 0.45, "min_loops": 1}
    stages = (
        local.load(folder, gpu.device(), **settings),
        local.load(folder, kernels="reference", **settings),
    )
    ours, expected = (
        local.generate(stage.create_engine(local.NoPeers()), [range(14)], max_tokens=6, **way)
        for stage in stages
    )
    assert stages[0].buffers.kv.is_quantized
    assert any(one.depth < after.depth for one, after in pairwise(ours[0]))
    assert_same(ours[0], expected[0])


@pytest.mark.parametrize("seed", range(3))
def test_triton_offers_only_pages_that_the_device_has_written(seed, tmp_path):
    stage = local.load(
        save_looped(tmp_path, "ouro", **SMALL),
        gpu.device(gpu.cuda(seed)),
        max_num_batched_tokens=16,
    )
    events, offered, shared = [], [], stage.buffers.transfer_regions

    def offer(_, pages):
        offered.append(bool(shared["pages"][pages].isfinite().all()))

    def commit(lease, pages, row, _):
        offer(lease, pages)
        offered.append(bool(shared["rows"][row].isfinite().all()))

    def poll():
        return [events.pop()] if events else []

    engine = stage.create_engine(SimpleNamespace(poll=poll, offer=offer, commit=commit))
    for tensor in shared.values():
        tensor.fill_(torch.nan)
    events.append(
        Requested("a", "peer", Request("a", tuple(range(48)), SamplingParams(), phase=Phase.EXPORT))
    )
    while events or not engine.idle:
        engine.step()
    assert offered == [True] * 4
