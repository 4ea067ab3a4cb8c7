"""The looped reference checkpoints through whole clusters, behind the hand-off."""

from itertools import product

import pytest

from stage.api import Request, SamplingParams
from stage.scheduler.batching.policy import POLICIES
from tests.support.engines import local
from tests.support.models import checkpoints
from tests.support.models.looped import Naive, save_looped
from tests.support.serving.cluster import at_once, serve, until

pytestmark = pytest.mark.slow

MODELS = ["ouro-tiny", "nanbeige-tiny", "huginn-tiny"]
SMALL = ["--dtype", "float32", "--kv-tokens", 336, "--max-num-batched-tokens", 48]


def check(server, case, echo=False):
    """Run a case of expected.jsonl, and return how many of its tokens were cached."""
    reply = server.post(case["prompt"], max_tokens=24, echo=echo, **case["params"]).json()
    (choice,) = reply["choices"]
    scores = case["prompt_logprobs"] * echo + case["logprobs"]
    assert choice["token_ids"] == case["token_ids"]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(scores, abs=1e-3)
    full = choice["exit_depths"][0]
    fixed = [full] + [case["params"].get("max_loops", full)] * 23
    assert choice["exit_depths"] == case.get("exit_depths", fixed)
    assert choice["pdloop"]["resumes"] == 0
    assert choice["pdloop"]["transferred_tokens"] > 0
    return reply["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("name", MODELS)
def test_every_case_under_every_policy_in_one_engine_that_must_preempt(name, policy):
    cases = checkpoints.expected_cases(folder := checkpoints.shared(name)) * 2
    settings = {"kv_tokens": 336, "max_num_batched_tokens": 48, "swap_space": 0.2, "watermark": 0}
    engine = local.load(folder, policy=policy, **settings).create_engine(local.NoPeers())
    requests = [
        Request(str(number), tuple(case["prompt"]), SamplingParams(24, 0, **case["params"]))
        for number, case in enumerate(cases)
    ]
    for case, outputs in zip(cases, local.run(engine, requests), strict=True):
        assert [each.token.id for each in outputs] == case["token_ids"]
        assert [each.token.logprob for each in outputs] == pytest.approx(case["logprobs"], abs=1e-3)
    assert sum(engine.scheduler.preemptions.values())


# test_split_engines.py has every pair of a model and a policy.
@pytest.mark.parametrize(
    ("name", "policy"), [*zip(MODELS, ["refill", "no-refill", "mixed"], strict=True)]
)
def test_every_case_cold_warm_and_preempted(name, policy):
    folder = checkpoints.shared(name)
    cases = checkpoints.expected_cases(folder)
    # Host memory has room for one small victim, so the others must replay.
    with serve(folder, *SMALL, "--policy", policy, "--set", "stage.swap_space=0.2") as server:
        for case in cases:
            assert check(server, case) == 0
            assert check(server, case) == (len(case["prompt"]) - 1) // 16 * 16

        def both_were_counted():
            """Which requests meet depends on timing, so it may take several rounds."""
            at_once(lambda job: check(server, *job), list(product(cases, (False, True))))
            server.assert_nothing_held()
            return all(server.count("num_preemptions", mode=mode) for mode in ("copy", "replay"))

        until(both_were_counted, seconds=120)


@pytest.mark.parametrize("name", MODELS)
def test_speculation_gives_the_tokens_of_plain_decoding_greedy_and_seeded(name):
    folder = checkpoints.shared(name)
    cases = checkpoints.expected_cases(folder)

    prompts = [case["prompt"] for case in cases]
    fields = {"max_tokens": 24, "temperature": 0.8, "top_p": 0.95, "seed": 11}
    plain = local.generate(local.load(folder).create_engine(local.NoPeers()), prompts, **fields)
    # With a far ridge, drafts go on however the requests happen to meet.
    with serve(folder, *SMALL, "--speculate", 3, "--set", "stage.ridge_rows=1000") as server:
        seeded = at_once(lambda prompt: server.complete(prompt, **fields)["token_ids"], prompts)
        assert seeded == [[token.id for token in tokens] for tokens in plain]
        server.assert_nothing_held()
        until(lambda: server.count("spec_decode_num_accepted_tokens"))
        drafted = server.count("spec_decode_num_draft_tokens")
        for case in cases:
            check(server, case)
        at_once(lambda case: check(server, case), cases)
        server.assert_nothing_held()
        until(lambda: server.count("spec_decode_num_draft_tokens") > drafted)


def test_a_random_looped_model_with_the_flags_for_loops_layout_and_cache(tmp_path):
    folder, prompt = save_looped(tmp_path, "ouro"), list(range(40))
    exits = {"exit_threshold": 0.7, "min_loops": 1}
    options = ["--loops", 5, "--no-enable-prefix-caching", "--set", "stage.kv_layout=shared"]
    with serve(folder, *SMALL, *options) as server:
        assert "changes the model's outputs" in server.log
        first, second = (server.complete(prompt, **exits) for _ in range(2))
        assert second["pdloop"]["transferred_tokens"] == 40
    _, outputs = Naive(folder, loops=5, shared_kv=True).generate(prompt, 16, **exits)
    assert list(zip(first["token_ids"], first["exit_depths"], strict=True)) == [
        o[:2] for o in outputs
    ]
