"""Engines give transformers' replies to images, and encode no frame that they have the KV of."""

import json
from dataclasses import replace
from itertools import pairwise

import pytest
from safetensors.torch import load_file, save_file

from stage.api import Request, SamplingParams, SetupError
from stage.models.checkpoint import Checkpoint
from stage.startup.opening import check_model
from tests.support.devices import gpu
from tests.support.engines import local
from tests.support.engines.pair import split
from tests.support.engines.ranks import group
from tests.support.models.families import save_family
from tests.support.models.seeing import SEEING, Seeing, picture

pytestmark = pytest.mark.slow

WIDE, TALL, OTHER = picture(90, 41), picture(30, 53, seed=1), picture(90, 41, seed=2)
CHUNKS = {"max_num_batched_tokens": 27}  # which has room for one of Gemma's frames


def start(folder, device=None, **settings):
    stage = local.load(folder, device, **CHUNKS | settings)
    return stage, stage.create_engine(local.NoPeers())


@pytest.mark.parametrize(("number", "family"), list(enumerate(SEEING)), ids=list(SEEING))
def test_each_family_sees_as_transformers_does_between_unequal_degrees(tmp_path, number, family):
    seeing, stage = Seeing(tmp_path, family), local.load(tmp_path, kernels="reference")
    request = seeing.request(stage, "a", "Is", WIDE, TALL, "one picture, or are they two?")
    with split(tmp_path, [(1, 2), (2, 1)][number % 2], **CHUNKS) as pair:
        for _ in ("cold", "cached"):
            (outputs,) = seeing.run(pair, [request])
            seeing.assert_right(request, [WIDE, TALL], outputs)
        assert outputs[0].prefill_stats.cached_tokens > request.media[-1].stop
        encoded = [each.scheduler.encoder.num_encoded for each in (pair.prefill, pair.decode)]
        assert encoded == [len(request.media), 0]


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_pictures_of_one_size_share_no_kv_and_a_hit_may_end_inside_one(tmp_path, family, kernels):
    seeing, (stage, engine) = Seeing(tmp_path, family), start(tmp_path, kernels=kernels)
    turns = [(WIDE, "?"), (OTHER, "?"), (WIDE, "!")]
    requests = [seeing.request(stage, "a", "So then:", *turn) for turn in turns]
    hits = []
    for request, (image, _) in zip(requests, turns, strict=True):
        (outputs,) = seeing.run(engine, [request])
        seeing.assert_right(request, [image], outputs)
        hits.append(outputs[0].prefill_stats.cached_tokens)
    (frame,) = requests[0].media
    assert requests[0].prompt == requests[1].prompt
    assert hits[1] <= frame.start < hits[2] < frame.stop


@pytest.mark.parametrize("swap_space", [0, 2])
@pytest.mark.parametrize(
    ("family", "policy"),
    [("idefics3", "refill"), ("gemma3", "mixed"), ("qwen3_vl", "split-prefill")],
)
def test_many_at_once_are_right_when_urgent_ones_take_their_place(
    tmp_path, family, policy, swap_space
):
    seeing, settings = Seeing(tmp_path, family), {"policy": policy, "swap_space": swap_space}
    stage, engine = start(tmp_path, kv_tokens=208, max_num_seqs=3, speculate=2, **settings)
    images = [picture(50, 20 + 3 * n, seed=n % 4) for n in range(6)]
    requests = [
        seeing.request(stage, str(n), "Hm", image, "?" * n, max_tokens=12, priority=-n)
        for n, image in enumerate(images)
    ]
    outputs = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
        for _ in range(7):
            seeing.serve_pixels(engine)
            for output in engine.step():
                outputs[output.request_id].append(output)
    while engine.requests:
        seeing.serve_pixels(engine)
        for output in engine.step():
            outputs[output.request_id].append(output)
    assert any(engine.scheduler.preemptions.values())
    for request, image in zip(requests, images, strict=True):
        seeing.assert_right(request, [image], outputs[request.id])


def test_a_stream_gets_a_token_after_each_small_part_of_an_encoding(tmp_path):
    seeing, (stage, engine) = Seeing(tmp_path, "qwen3_vl"), start(tmp_path)
    engine.add(Request("stream", (5,), SamplingParams(999)))
    engine.add(request := seeing.request(stage, "a", WIDE))
    submit, costs, spent = stage.runner.submit, [], [0]

    def noting(batch):
        costs.extend(each.piece.cost for each in batch.passes if each.piece)
        return submit(batch)

    stage.runner.submit = noting
    while "a" in engine.requests:
        seeing.serve_pixels(engine)
        spent += [sum(costs) for output in engine.step() if output.request_id == "stream"]
    assert sum(costs) == pytest.approx(request.media[0].cost) and sum(costs) > 60
    assert max(after - before for before, after in pairwise(spent)) <= 27


def test_text_goes_on_while_pixels_are_late_and_an_abort_frees_the_tower(tmp_path):
    seeing, (stage, engine) = Seeing(tmp_path, "qwen3_vl"), start(tmp_path)
    first, second = seeing.request(stage, "a", WIDE), seeing.request(stage, "b", TALL)
    engine.add(first)
    engine.add(second)
    engine.add(Request("text", (5,) * 40, SamplingParams(3)))
    while not engine.idle or not engine.steps:
        engine.step()
    ((owner, _),) = engine.scheduler.encoder.missing
    assert engine.requests.keys() == {"a", "b"}
    engine.abort(owner.id)
    seeing.run(engine, [])
    assert engine.scheduler.encoder.num_encoded == 1 and not engine.scheduler.kv_cache.pool.num_used


@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_triton_sees_as_transformers_does(tmp_path, family):
    small = {"num_attention_heads": 2, "num_key_value_heads": 1}
    seeing, image = Seeing(tmp_path, family, **small), picture(40, 24)
    stage, engine = start(tmp_path, gpu.device(), max_num_batched_tokens=64, max_num_seqs=1)
    request = seeing.request(stage, "a", image, max_tokens=2)
    seeing.assert_right(request, [image], *seeing.run(engine, [request]))


@pytest.mark.parametrize(
    "settings",
    [{"quantization": "int8"}, {"kv_cache_dtype": "int8"}, {"dtype": "bfloat16"}],
    ids=str,
)
@pytest.mark.parametrize("family", ["gemma3", "qwen3_vl"])
def test_low_bits_move_the_logprobs_less_than_another_picture_does(tmp_path, family, settings):
    seeing = Seeing(tmp_path, family)

    def scores(image, **settings):
        stage, engine = start(tmp_path, **settings)
        request = seeing.request(stage, "a", image, "What is this?")
        request = replace(request, params=SamplingParams(0, prompt_logprobs=0))
        ((output,),) = seeing.run(engine, [request])
        return [each.logprob for each in output.prefill_stats.prompt_logprobs]

    def distance(others):
        return sum(abs(ours - theirs) for ours, theirs in zip(exact, others, strict=True))

    exact = scores(WIDE)
    assert 0 < distance(scores(WIDE, **settings)) < distance(scores(OTHER)) / 3


def test_experts_that_are_stored_transposed_as_qwen_publishes_them_are_read(tmp_path):
    seeing = Seeing(tmp_path, "qwen3_vl_moe", moe_intermediate_size=24)
    weights = load_file(path := tmp_path / "model.safetensors")
    stacks = {name: each.mT.contiguous() for name, each in weights.items() if ".experts." in name}
    assert len(stacks) == 4
    save_file(weights | stacks, path)
    stage, engine = start(tmp_path)
    request = seeing.request(stage, "a", TALL)
    seeing.assert_right(request, [TALL], *seeing.run(engine, [request]))


def without_tower(folder):
    weights = load_file(path := folder / "model.safetensors")
    save_file({name: each for name, each in weights.items() if "vision" not in name}, path)


def with_crops(folder):
    (folder / "preprocessor_config.json").write_text(json.dumps({"do_pan_and_scan": True}))


@pytest.mark.parametrize(
    ("change", "settings", "reason"),
    [
        (lambda folder: (folder / "preprocessor_config.json").unlink(), {}, "no preprocessor_c"),
        (without_tower, {}, "no weights of its tower"),
        (with_crops, {}, "do_pan_and_scan"),
        (str, {"max_num_batched_tokens": 24}, "raise --max-num-batched-tokens"),
        (lambda folder: save_family(folder, "mistral3"), {}, "family's images are not supported"),
        (str, {"language_model_only": True}, None),
    ],
)
def test_a_model_that_will_not_see_serves_text_and_says_why(
    tmp_path, caplog, change, settings, reason
):
    Seeing(tmp_path, "gemma3")
    change(tmp_path)
    stage = local.load(tmp_path, kernels="reference", **settings)
    assert stage.vision is stage.model.tower is None
    notes = [line for line in caplog.messages if "only text is served" in line]
    assert [reason in line for line in notes] == [True] * bool(reason)


def test_the_processors_settings_can_be_replaced_and_are_checked(tmp_path):
    Seeing(tmp_path, "qwen3_vl")
    with group(tmp_path, 1, mm_processor_kwargs={"max_pixels": 1024, "fps": 2}) as stage:
        assert stage.vision.areas == (256, 1024)
    for given in [{"max_pixel": 9}, {"max_pixels": "many"}, {"image_std": [1, 0, 1]}]:
        with pytest.raises(SetupError, match=f"--mm-processor-kwargs.*{next(iter(given))}"):
            local.load(tmp_path, mm_processor_kwargs=given)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_the_headers_alone_show_that_a_tower_lacks_a_weight(tmp_path, family):
    Seeing(tmp_path, family)
    headers = {
        name: ("F32", w.shape) for name, w in load_file(tmp_path / "model.safetensors").items()
    }
    check_model(Checkpoint(tmp_path), headers)
    del headers[next(name for name in headers if name.endswith("fc2.bias"))]
    with pytest.raises(SetupError, match=r"fc2\.bias is missing"):
        check_model(Checkpoint(tmp_path), headers)
