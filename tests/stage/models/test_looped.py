"""The looped families on the real runner, against their arithmetic written out."""

import gc
from dataclasses import replace
from itertools import count

import pytest
from numba.core.runtime import _nrt_python, rtsys

from stage.api import Request, SamplingParams, SetupError
from stage.scheduler.batching.policy import POLICIES
from stage.scheduler.sequence import WorkKey
from tests.support.engines import local
from tests.support.models import checkpoints
from tests.support.models.checkpoints import VOCAB, edit_config
from tests.support.models.looped import CONFIGS, Naive, save_looped

pytestmark = pytest.mark.slow

PROMPTS = [tuple((5 * i + n) % VOCAB for i in range(n)) for n in (1, 14, 16, 35)]
GREEDY = SamplingParams(max_tokens=22, temperature=0, prompt_logprobs=0)
EXITS = {
    "ouro": [{"exit_threshold": 0.7, "min_loops": 1}, {"exit_threshold": 0.8, "max_loops": 3}],
    "nanbeige": [{"max_loops": 1}],
    "huginn_raven": [{"max_loops": 2}],
}


def start(folder, **settings):
    return local.load(folder, **{"max_num_batched_tokens": 12} | settings).create_engine(
        local.NoPeers()
    )


def cases_for(folder, exits=({},), **naive):
    return [
        (
            Request(f"{len(prompt)} {each}", prompt, replace(GREEDY, **each)),
            Naive(folder, **naive).generate(prompt, 22, **each),
        )
        for prompt in PROMPTS
        for each in exits
    ]


def assert_runs(engine, cases):
    results = local.run(engine, [request for request, _ in cases])
    for outputs, (_, (scores, expected)) in zip(results, cases, strict=True):
        assert [(o.token.id, o.token.depth) for o in outputs] == [each[:2] for each in expected]
        assert [o.token.logprob for o in outputs] == pytest.approx(
            [e[2] for e in expected], abs=1e-3
        )
        assert [t.logprob for t in outputs[0].prefill_stats.prompt_logprobs] == pytest.approx(
            scores, abs=1e-3
        )


@pytest.fixture(scope="module", params=CONFIGS)
def model(request, tmp_path_factory):
    folder = save_looped(tmp_path_factory.mktemp(request.param), request.param)
    return folder, cases_for(folder, [{}, *EXITS[request.param]])


@pytest.mark.parametrize("name", ["ouro-tiny", "nanbeige-tiny", "huginn-tiny"])
def test_the_written_out_arithmetic_gives_the_reference_outputs(name):
    folder = checkpoints.shared(name)
    for case in [case for case in checkpoints.expected_cases(folder) if len(case["prompt"]) < 70]:
        _, outputs = Naive(folder).generate(case["prompt"], 24, **case["params"])
        assert [logprob for *_, logprob in outputs] == pytest.approx(case["logprobs"], abs=1e-3)


@pytest.mark.parametrize("made", [1, 2, 21])
def test_a_request_that_arrives_with_outputs_replays_them_and_goes_on(model, made):
    folder, cases = model
    resumed = []
    for request, (_, expected) in cases:
        outputs, depths, _ = zip(*expected[:made], strict=True)
        resumed.append((replace(request, outputs=outputs, depths=depths), ([], expected[made:])))
    assert_runs(start(folder), resumed)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(("mode", "swap_space"), [("copy", 10), ("replay", 0)])
def test_preempted_requests_go_on_with_the_same_output(model, policy, mode, swap_space):
    folder, cases = model
    engine = start(folder, policy=policy, kv_tokens=96, swap_space=swap_space, watermark=0)
    assert_runs(engine, cases)
    evictions = engine.scheduler.preemptions
    assert evictions[mode] == sum(evictions.values()) > 0


@pytest.mark.parametrize("swap_space", [10, 0], ids=["copy", "replay"])
def test_a_request_may_be_preempted_for_priority_at_any_point_of_a_token(model, swap_space):
    folder, cases = model
    engine = start(folder, max_num_seqs=1, swap_space=swap_space, speculate=2)
    step, urgent, works = engine.step, count(), set()

    def interrupt():
        """After each step, until it has been preempted once at this work, depth and position."""
        outputs = step()
        for sequence in list(engine.scheduler.queues.running):
            point = sequence.request.id, sequence.state, sequence.depth, sequence.num_computed // 8
            if sequence.request.priority == 0 and point not in works:
                works.add(point)
                engine.add(Request(f"urgent {next(urgent)}", (7,), SamplingParams(2), priority=-1))
        return outputs

    engine.step = interrupt
    assert_runs(engine, cases[-3:])
    assert {WorkKey.DECODE_RECURRENT, WorkKey.DECODE_CODA} <= {point[1] for point in works}
    assert sum(engine.scheduler.preemptions.values()) > 10


@pytest.mark.parametrize("drafts", [1, 4])
def test_speculation_gives_the_same_output_beside_requests_that_cannot_speculate(model, drafts):
    folder, cases = model
    engine = start(folder, speculate=drafts, ridge_rows=1000, kv_tokens=160)
    assert_runs(engine, cases)
    assert_runs(engine, [case for case in cases if case[0].params == GREEDY])
    assert 0 < engine.scheduler.speculator.accepted < engine.scheduler.speculator.drafted


@pytest.mark.parametrize("loops", [1, 5])
def test_loops_sets_the_depth_of_prompts_too(model, loops):
    folder, _ = model
    assert_runs(start(folder, loops=loops), cases_for(folder, loops=loops))


def test_kernels_free_all_that_they_allocate(model):
    folder, cases = model
    assert_runs(engine := start(folder), cases)
    gc.collect()  # or earlier tests' arrays could be freed in between
    _nrt_python.memsys_enable_stats()
    before = rtsys.get_allocation_stats()
    assert_runs(engine, cases)
    after = rtsys.get_allocation_stats()
    assert after.alloc - before.alloc == after.free - before.free > 0


def test_the_shared_layout_keeps_one_plane_whatever_the_chunk_size(model):
    folder, _ = model
    cases = cases_for(folder, [{}, {"max_loops": 1}], shared_kv=True)
    assert_runs(start(folder, kv_layout="shared"), cases)
    shared, one_loop = local.load(folder, kv_layout="shared"), local.load(folder, loops=1)
    assert shared.buffers.kv.pages.shape == one_loop.buffers.kv.pages.shape


def test_nanbeige_may_keep_its_last_norm_for_the_coda_and_count_loops_by_their_losses(tmp_path):
    save_looped(tmp_path, "nanbeige", skip_loop_final_norm=True, loop_loss_weights=[0.1, 0.2])
    assert_runs(start(tmp_path), cases_for(tmp_path, loops=3))


def test_random_lookahead_varies_the_depth_of_a_model_with_no_gate(tmp_path):
    engine = start(save_looped(tmp_path, "nanbeige"), loops=4, exit_mode="random_lookahead")
    outputs = local.generate(engine, PROMPTS, max_tokens=30, exit_threshold=0.5)
    assert {token.depth for tokens in outputs for token in tokens} == {2, 3, 4}


def test_the_servers_exit_defaults_apply_unless_a_request_has_its_own(tmp_path):
    engine = start(save_looped(tmp_path, "ouro"), max_loops=3, min_loops=1, exit_threshold=0)

    def depths(**params):
        return [token.depth for token in local.generate(engine, [[1]], max_tokens=3, **params)[0]]

    assert (depths(), depths(exit_threshold=1)) == ([4, 1, 1], [4, 3, 3])


@pytest.mark.parametrize(
    ("model_type", "settings", "message"),
    [
        ("llama", {"speculate": 2, "proposer": "loops"}, "loops needs a model with several loops"),
        ("llama", {"loops": 2}, "--loops 2 needs a looped model"),
        ("llama", {"exit_mode": "random_lookahead"}, "needs a model with several loops"),
        ("llama", {"kv_layout": "shared"}, "needs a model with several loops"),
        ("llama", {"speculate": 2, "draft_loops": 1}, "draft_loops needs drafts from the loops"),
        ("llama", {"exit_mode": "convergence"}, "needs a model with several loops"),
        ("ouro", {"speculate": 2, "kv_layout": "shared"}, "needs stage.kv_layout last_exited"),
        ("ouro", {"speculate": 2, "draft_loops": 4}, "stage.draft_loops needs to be below 4"),
        ("ouro", {"exit_mode": "trace"}, "stage.exit_trace need each other"),
        ("ouro", {"exit_mode": "trace", "exit_trace": (0,)}, "depths from 1 to 4"),
        ("ouro", {"exit_mode": "trace", "exit_trace": (2, 5)}, "depths from 1 to 4"),
        ("ouro", {"min_loops": 5}, "stage.min_loops needs to be at most 4"),
        ("ouro", {"max_loops": 5}, "stage.max_loops is 5"),
        ("nanbeige", {"exit_threshold": 0.5}, "stage.exit_threshold must be 1"),
        ("nanbeige", {"exit_mode": "delayed"}, "needs a model with an exit gate"),
    ],
)
def test_a_setting_that_the_model_cannot_honour_is_refused_by_name(
    tiny, tmp_path, model_type, settings, message
):
    folder = tiny if model_type == "llama" else save_looped(tmp_path, model_type)
    with pytest.raises(SetupError, match=message):
        local.load(folder, **settings)


@pytest.mark.parametrize(
    ("model_type", "option"), [("nanbeige", "loop_share_kv"), ("huginn_raven", "injection_type")]
)
def test_an_option_that_a_family_does_not_implement_is_refused(tmp_path, model_type, option):
    edit_config(save_looped(tmp_path, model_type), **{option: "on"})
    with pytest.raises(SetupError, match=option):
        local.load(tmp_path)
