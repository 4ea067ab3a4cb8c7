"""Weights that are stored in place give what a worker that has loaded them anew gives."""

import shutil
from pathlib import Path
from types import CellType

import pytest
import torch

from stage.api import Namespace, NeedsRestart, Request, SamplingParams, SetupError
from stage.kernels.cpu import onednn
from stage.runner.ranks import Overwrite
from tests.support.devices import gpu
from tests.support.engines import local
from tests.support.engines.ranks import group
from tests.support.models import looped
from tests.support.models.adapters import save_changed
from tests.support.models.checkpoints import edit_config, save_dense
from tests.support.models.drafting import Drafting
from tests.support.models.families import FAMILIES, PROMPTS, save_family
from tests.support.models.seeing import Seeing

pytestmark = pytest.mark.slow

WRITTEN = Path(__file__).parents[1] / "loading/written_by"
SETTINGS = {"kv_tokens": 256, "max_num_batched_tokens": 40}


def tokens(engine, **params):
    return local.generate(engine, PROMPTS[1:3], **{"max_tokens": 3} | params)


def update(stage, engine, folder):
    fingerprint = stage.weights.check(folder)
    engine.scheduler.drop_cache()
    stage.weights.change(Overwrite(str(folder)))
    assert stage.weights.fingerprint == fingerprint


def assert_updates(old, new, params=(), **settings):
    """The first tokens record graphs, which must then read the new weights."""
    stage, fresh = (local.load(each, **SETTINGS | settings) for each in (old, new))
    engine, expected = (each.create_engine(local.NoPeers()) for each in (stage, fresh))
    before = tokens(engine, **dict(params))
    update(stage, engine, new)
    assert before != tokens(engine, **dict(params)) == tokens(expected, **dict(params))
    assert stage.weights.signature == fresh.weights.signature


def tensors_of(root):
    """Return all tensors that layers hold, even in closures, in an order that depends on no id."""
    found, seen, stack = [], set(), [root]
    while stack:
        if id(item := stack.pop()) in seen or type(item).__name__.endswith(("Loader", "Kernels")):
            continue
        seen.add(id(item))
        if torch.is_tensor(item):
            found.append(item.contiguous().view(torch.uint8))
        elif isinstance(item, list | tuple):
            stack += item
        elif hasattr(item, "__closure__"):
            stack += [cell.cell_contents for cell in item.__closure__ or () if cell != CellType()]
        elif type(item).__module__.startswith("stage.") and hasattr(item, "__dict__"):
            stack += [value for name, value in vars(item).items() if name != "context"]
    return found


@pytest.mark.parametrize("family", [*FAMILIES, *looped.CONFIGS])
def test_each_family_takes_new_weights_in_place(tmp_path, family):
    (old := tmp_path / "old").mkdir()
    (looped.save_looped if family in looped.CONFIGS else save_family)(old, family)
    params = {"exit_threshold": 0.5, "min_loops": 1} if family == "ouro" else {}
    assert_updates(old, save_changed(old, tmp_path / "new"), params)


@pytest.mark.parametrize("kernels", ["reference", "triton"])
@pytest.mark.parametrize(
    "family", ["gpt_oss", "glm_moe_dsa", "nemotron_h", "dory", "ouro", "qwen3_vl", "gemma3"]
)
def test_no_tensor_of_the_other_kernels_keeps_an_old_value(tmp_path, family, kernels, monkeypatch):
    (old := tmp_path / "old").mkdir()
    if family in ("glm_moe_dsa", "nemotron_h"):
        Drafting(old, family)
    else:
        saves = {"ouro": looped.save_looped, "qwen3_vl": Seeing, "gemma3": Seeing}
        saves.get(family, save_family)(old, family)
    monkeypatch.setattr("stage.runner.model_runner.ModelRunner.capture_graphs", lambda *_, **k: 0)
    settings = {"speculate": 1, "quantization": "int8" if family == "gpt_oss" else None}
    stage, fresh = (
        local.load(
            each, gpu.device() if kernels == "triton" else None, kernels="reference", **settings
        )
        for each in (old, save_changed(old, tmp_path / "new"))
    )
    expected = tensors_of(fresh.model)
    assert not any(
        map(torch.equal, tensors_of(stage.model.lm_head), tensors_of(fresh.model.lm_head))
    )
    stage.weights.change(Overwrite(str(tmp_path / "new")))
    for ours, theirs in zip(tensors_of(stage.model), expected, strict=True):
        assert torch.equal(ours, theirs)


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_new_weights_are_rounded_as_at_the_start(tiny, tmp_path, quantization):
    assert_updates(tiny, save_changed(tiny, tmp_path), quantization=quantization)


@pytest.mark.parametrize("writer", sorted(each.name for each in WRITTEN.iterdir() if each.is_dir()))
def test_a_quantised_checkpoint_takes_new_weights_in_place(tmp_path, writer, monkeypatch):
    monkeypatch.setitem(globals(), "PROMPTS", [[], [1, 2, 3], [4]])
    assert_updates(WRITTEN / writer, save_changed(WRITTEN / writer, tmp_path))


@pytest.mark.skipif(not onednn.is_available(torch.float32), reason="torch has no oneDNN")
def test_weights_that_onednn_has_packed_are_replaced_too(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(onednn, "is_faster", lambda _: True)
    assert_updates(tiny, save_changed(tiny, tmp_path))


def test_all_ranks_take_new_weights(tmp_path):
    save_family(old := tmp_path / "old", "minimax_m2")
    with group(new := save_changed(old, tmp_path / "new"), 2) as fresh:
        expected = tokens(fresh.create_engine(local.NoPeers()))
    with group(old, 2) as stage:
        engine = stage.create_engine(local.NoPeers())
        assert tokens(engine) != expected
        update(stage, engine, new)
        assert tokens(engine) == expected


def test_no_tier_serves_the_old_weights_kv_and_the_disk_keeps_it_for_a_rollback(tiny, tmp_path):
    tiers = {
        "kv_offloading_size": 0.01,
        "kv_disk_path": str(tmp_path / "disk"),
        "always_load": True,
    }
    stage = local.load(tiny, **tiers)
    engine = stage.create_engine(local.NoPeers())

    def cached_tokens():
        ((output,),) = local.run(engine, [Request("r", tuple(PROMPTS[3]), SamplingParams(1))])
        local.settle(engine)
        return output.prefill_stats.cached_tokens

    assert (cached_tokens(), cached_tokens()) == (0, 80)
    old = Namespace(weights=stage.weights.fingerprint)
    update(stage, engine, save_changed(tiny, tmp_path / "new"))
    assert cached_tokens() == 0
    engine.add(Request("late", (1,), SamplingParams(1), namespace=old))
    assert [output.error for output in engine.step()] == ["model is no longer loaded"]
    update(stage, engine, tiny)
    assert cached_tokens() == 80


NORM = "model.layers.1.input_layernorm.weight"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda w: w.pop(NORM), f"{NORM} is missing"),
        (lambda w: w.update({NORM: torch.ones(65)}), rf"{NORM} has shape \[65\]"),
        (lambda w: w.update(extra=torch.ones(1)), "extra has no place"),
        (lambda w: w["lm_head.weight"][200].fill_(torch.nan), "lm_head.weight holds NaN"),
        (lambda w: w[NORM][:1].fill_(-torch.inf), f"{NORM} holds NaN or infinity"),
        (lambda w: w["lm_head.weight"][0].fill_(1e6), "too large for torch.float16"),
        ({"rms_norm_eps": 0.5}, r"its eps differs \(0.5 in place of 1e-06\)"),
        ({"model_type": "mistral"}, "its model_type differs"),
        ({"rope_parameters": {"rope_theta": 5.0}}, "its attention differs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_weights_are_refused_with_their_cause(tiny, tmp_path, edit, words):
    save_changed(tiny, tmp_path, edit=edit if callable(edit) else None)
    if not callable(edit):
        edit_config(tmp_path, **edit)
    with pytest.raises(SetupError, match=words):
        local.load(tiny, dtype="float16", kernels="reference").weights.check(tmp_path)


def test_weights_that_take_another_form_in_memory_ask_for_a_restart(tiny, tmp_path):
    narrow = shutil.copytree(tiny, tmp_path / "narrow")
    save_dense(tmp_path / "wide").bfloat16().save_pretrained(narrow)
    stage = local.load(narrow)
    stage.weights.check(tiny)
    with pytest.raises(NeedsRestart):
        stage.weights.change(Overwrite(str(tiny)))


def test_random_weights_give_way_to_real_ones(tiny):
    stage = local.load(tiny, load_format="dummy")
    update(stage, engine := stage.create_engine(local.NoPeers()), tiny)
    assert tokens(engine) == tokens(local.load(tiny).create_engine(local.NoPeers()))
