"""Real engines give a cold worker's tokens, whichever source their pages come from."""

import shutil
import threading
from dataclasses import replace
from unittest.mock import patch

import pytest
from safetensors.torch import load_file, save_file

from stage.api import Holder, Request, SamplingParams, SetupError
from stage.tiers.folder import EntryFolder
from tests.support.devices import gpu
from tests.support.engines import local
from tests.support.engines.pair import split
from tests.support.engines.ranks import group
from tests.support.models.checkpoints import VOCAB, edit_config
from tests.support.models.families import ORIGINAL, save_family
from tests.support.models.looped import save_looped

pytestmark = pytest.mark.slow

SMALL = {"kv_tokens": 256, "max_num_batched_tokens": 48, "always_load": True}
PROMPT = tuple((7 * i + 3) % VOCAB for i in range(70))


def start(folder, device=None, **settings):
    return local.load(folder, device, **SMALL | settings).create_engine(local.NoPeers())


def ask(engine, prompt=PROMPT, max_tokens=6, **fields):
    """Return the reply's ids, its log-probs and its prompt's figures, once the tiers have all."""
    request = replace(Request("r", prompt, SamplingParams(max_tokens, temperature=0)), **fields)
    (outputs,) = local.run(engine, [request])
    for each in [engine.prefill, engine.decode] if hasattr(engine, "prefill") else [engine]:
        engine.step()
        local.settle(each)
    logprobs = pytest.approx([each.token.logprob for each in outputs], abs=1e-4)
    return [each.token.id for each in outputs], logprobs, outputs[0].prefill_stats


def assert_like(reply, cold, cached, **loaded):
    assert (reply[0], reply[1].expected) == cold[:2]
    assert reply[2].cached_tokens == cached
    assert {of for of, tokens in reply[2].loaded_tokens._asdict().items() if tokens} == {*loaded}
    assert all(getattr(reply[2].loaded_tokens, of) <= most for of, most in loaded.items())


def forget_pool(engine):
    engine.scheduler.kv_cache.pool.clear_cache()


@pytest.mark.parametrize(
    ("family", "degrees", "settings"),
    [
        ("llama", (1, 1), {"speculate": 2}),
        ("llama", (2, 1), {"kv_cache_dtype": "int8"}),
        ("gemma3_text", (1, 2), {}),
        ("mistral", (4, 2), {"kv_cache_dtype": "fp8"}),
        ("ouro", (1, 1), {"speculate": 2, "ridge_rows": 1000}),
        ("huginn_raven", (1, 1), {}),
        ("glm_moe_dsa", (2, 1), {}),
        ("dory", (1, 2), {}),
    ],
    ids=str,
)
def test_the_next_turn_is_right_from_every_source(tmp_path, family, degrees, settings):
    folder, disk = tmp_path, str(tmp_path / "kv")
    (save_looped if family in ("ouro", "huginn_raven") else save_family)(folder, family)
    tiers = {"kv_offloading_size": 0.01, "kv_disk_path": disk}
    with split(folder, degrees, **SMALL, **tiers, **settings) as pair:
        reply, *_ = ask(pair, max_tokens=30)
        turn = *PROMPT, *reply, 5, 6
        cold = ask(start(folder, **settings), turn)
        assert_like(ask(pair, turn, holder=Holder("decode", 6)), cold, 96, peer=32)
        forget_pool(pair.prefill)
        assert_like(ask(pair, turn), cold, 96, host=96)
    with split(folder, degrees[::-1], **SMALL, kv_disk_path=disk, **settings) as restarted:
        assert_like(ask(restarted, turn), cold, 96, disk=96)


def test_the_gpu_path_loads_from_both_tiers(tmp_path):
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    save_family(tmp_path, "llama", **sizes)
    tiers = {"kv_offloading_size": 0.01, "kv_disk_path": str(tmp_path / "kv")}
    engine = start(tmp_path, gpu.device(), **tiers, max_num_seqs=1, max_num_batched_tokens=4)
    cold = ask(engine, PROMPT[:18], 2)
    forget_pool(engine)
    assert_like(ask(engine, PROMPT[:18], 2), cold, 16, host=16)
    forget_pool(engine)
    engine.scheduler.sources.host_pool.clear_cache()
    assert_like(ask(engine, PROMPT[:18], 2), cold, 16, disk=16)


def change_one_weight(folder):
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.v_proj.weight"][3, 5] += 0.5
    save_file(tensors, folder / "model.safetensors")


STALE = {
    "one weight": (change_one_weight, {}),
    "the config": (lambda folder: edit_config(folder, rms_norm_eps=0.1), {}),
    "an override": (None, {"hf_overrides": {"rope_parameters": {"rope_theta": 50.0}}}),
    "the KV type": (None, {"kv_cache_dtype": "int8"}),
    "the type": (None, {"dtype": "bfloat16"}),
    "rounding": (None, {"quantization": "int8"}),
    "the kernels": (None, {"kernels": "reference"}),
}


@pytest.mark.parametrize("change", STALE)
def test_pages_that_were_made_another_way_are_not_read(tiny, tmp_path, change):
    folder, (edit, settings) = shutil.copytree(tiny, tmp_path / "model"), STALE[change]
    ask(start(folder, kv_disk_path=str(tmp_path)))
    if edit:
        edit(folder)
    assert ask(start(folder, kv_disk_path=str(tmp_path), **settings))[2].cached_tokens == 0
    assert ask(start(folder, kv_disk_path=str(tmp_path), **settings))[2].cached_tokens == 64


def test_pages_with_longropes_short_factors_are_not_read_for_a_long_prompt(tmp_path):
    save_family(tmp_path, "phi3", eos_token_id=None)
    disk = {"kv_disk_path": str(tmp_path / "kv")}
    ask(start(tmp_path, max_model_len=ORIGINAL, **disk), PROMPT[:17], 1)
    assert_like(ask(start(tmp_path, **disk)), ask(start(tmp_path)), 0)


@pytest.mark.parametrize("how", ["cut", "flip"])
def test_spoiled_files_are_computed_again_and_replaced(tiny, tmp_path, how):
    cold = ask(start(tiny, kv_disk_path=str(tmp_path)))
    for file in tmp_path.rglob("*.kv"):
        content = file.read_bytes()
        file.write_bytes(content[:-9] if how == "cut" else content[:-1] + bytes([content[-1] ^ 1]))
    assert_like(ask(start(tiny, kv_disk_path=str(tmp_path))), cold, 0)
    assert_like(ask(start(tiny, kv_disk_path=str(tmp_path))), cold, 64, disk=64)


def test_a_page_that_one_rank_cannot_read_is_a_miss_for_all(tiny, tmp_path):
    with group(tiny, 2, **SMALL, kv_disk_path=str(tmp_path)) as stage:
        cold = ask(engine := stage.create_engine(local.NoPeers()))
        forget_pool(engine)
        with patch.object(stage.ranks[1].weights.disk, "read", return_value=False):
            assert_like(ask(engine), cold, 0)


def test_a_read_that_returns_after_it_was_given_up_does_not_touch_the_pool(tiny, tmp_path):
    cold = ask(engine := start(tiny, kv_disk_path=str(tmp_path), always_load=True))
    forget_pool(engine)
    may_return, has_returned = threading.Event(), threading.Event()

    def hang(self, key, target):
        may_return.wait(60)
        target[:] = b"\xff" * len(target)
        has_returned.set()
        return True

    with (
        patch.object(EntryFolder, "read", hang),
        patch.object(engine.scheduler.loads, "_min_patience_s", 0.05),
    ):
        assert_like(ask(engine), cold, 0)
        may_return.set()
        assert has_returned.wait(60)
    assert_like(ask(engine), cold, 64)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"kv_offloading_size": 1e-6}, "--kv-offloading-size 1e-06 GiB is less than two pages"),
        ({"kv_offloading_size": 1e3}, "1000.00 GiB for --kv-offloading-size .* lower --kv-off"),
        ({"kv_disk_path": "/proc/kv"}, "--kv-disk-path /proc/kv cannot be used"),
    ],
)
def test_a_tier_that_cannot_be_is_refused_at_the_start(tiny, settings, words):
    with pytest.raises(SetupError, match=words):
        local.load(tiny, **settings)
