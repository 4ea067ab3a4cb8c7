"""Adapters that PEFT has written give PEFT's log-probs, in one batch with others and the base."""

import json
import shutil
from itertools import cycle, islice

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from stage.api import Namespace, Request, SamplingParams, SetupError
from stage.kernels.quantization import quantize
from tests.support.devices import gpu
from tests.support.engines import local
from tests.support.engines.ranks import group
from tests.support.models import adapters, looped
from tests.support.models.adapters import TOWERS, save_adapter
from tests.support.models.checkpoints import assert_greedy, save_dense
from tests.support.models.drafting import Drafting
from tests.support.models.families import FAMILIES, PROMPTS, save_family
from tests.support.models.seeing import Seeing

pytestmark = pytest.mark.slow

SETTINGS = {"enable_lora": True, "max_num_batched_tokens": 40, "kv_tokens": 512}
ROUTERS = "gate", "router"


def everything(model):
    """The fields of a config with which PEFT adapts every matrix in the model's layers."""
    named = [(n, m) for n, m in model.named_modules() if ".layers." in n or ".blocks." in n]
    named = [(name, module) for name, module in named if not name.startswith(("model.vis", "vis"))]
    linears = [name for name, module in named if isinstance(module, torch.nn.Linear)]
    parameters = [
        f"{name}.{own}"
        for name, module in named
        for own, weight in module.named_parameters(recurse=False)
        if (name.endswith(".experts") and weight.ndim == 3)
        or (name.endswith(ROUTERS) and weight.ndim == 2 and name not in linears)
    ]
    if model.config.model_type == "nemotron_h":  # PEFT refuses it, as a fused kernel would skip it
        linears = [name for name in linears if not name.endswith("out_proj")]
    return {"target_modules": linears, "target_parameters": parameters or None}


def assert_as_peft(stage, models, prompts=PROMPTS, **params):
    """`models` has PEFT's model for each adapter's folder, and the base under None."""
    hashes = [adapters.add(stage, folder) if folder else 0 for folder in models]
    turns = list(islice(cycle(zip(hashes, models.values(), strict=True)), len(prompts)))
    engine = stage.create_engine(local.NoPeers())
    results = adapters.generate(engine, prompts, [adapter for adapter, _ in turns], **params)
    for (_, model), prompt, tokens in zip(turns, prompts, results, strict=True):
        assert_greedy(model, prompt, [t.id for t in tokens], [t.logprob for t in tokens])
    assert not engine.scheduler.kv_cache.adapters.users
    return engine


def two_and_the_base(model, folder):
    whole, few = folder / "whole", folder / "few"
    last = next(n for n, _ in reversed(list(model.named_modules())) if n.endswith("o_proj"))
    return {
        whole: save_adapter(model, whole, strength=0.05, **everything(model)),
        None: model,
        few: save_adapter(model, few, 1, r=3, target_modules=[last]),
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_adapters_of_each_family_equal_peft(tmp_path, family):
    models = two_and_the_base(save_family(tmp_path, family), tmp_path)
    assert_as_peft(local.load(tmp_path, **SETTINGS), models)


@pytest.mark.parametrize("family", ["gpt_oss", "deepseek_v32", "nemotron_h"])
def test_adapters_equal_peft_on_the_reference_kernels_and_across_ranks(tmp_path, family):
    models = two_and_the_base(save_family(tmp_path, family), tmp_path)
    with group(tmp_path, 2, kernels="reference", **SETTINGS) as stage:
        assert_as_peft(stage, models)


def test_adapters_equal_peft_in_tritons_graphs(tmp_path):
    model = save_family(tmp_path, "deepseek_v3", num_hidden_layers=1, first_k_dense_replace=0)
    settings = SETTINGS | {"max_num_batched_tokens": 8, "max_num_seqs": 4, "max_loras": 1}
    stage = local.load(tmp_path, gpu.device(), **settings)
    prompts = [[3, 4, 5], [9], [7, 7]]
    assert_as_peft(stage, two_and_the_base(model, tmp_path), prompts, max_tokens=2)


@pytest.mark.parametrize("family", looped.CONFIGS)
def test_an_adapter_of_a_looped_family_acts_in_every_loop_also_with_drafts(tmp_path, family):
    (base := tmp_path / "base").mkdir()
    adapters.save_looped_adapter(looped.save_looped(base, family), tmp_path / "adapter")
    stage = local.load(base, speculate=2, ridge_rows=99, **SETTINGS)
    hashes = adapters.add(stage, tmp_path / "adapter"), 0
    results = adapters.generate(stage.create_engine(local.NoPeers()), PROMPTS[1:3], hashes)
    folders = tmp_path / "adapter/merged", base
    for folder, prompt, tokens in zip(folders, PROMPTS[1:3], results, strict=True):
        ids, _, logprobs = zip(*looped.Naive(folder).generate(prompt, 8)[1], strict=True)
        assert [token.id for token in tokens] == list(ids)
        assert [token.logprob for token in tokens] == pytest.approx(logprobs, abs=1e-3)


@pytest.mark.parametrize("family", ["deepseek_v3", "qwen3_5_text"])
def test_drafts_from_an_mtp_layer_change_no_token_of_an_adapter(tmp_path, family):
    model = Drafting(tmp_path, family).model
    models = {tmp_path / "a": save_adapter(model, tmp_path / "a", target_modules=["o_proj"])}
    engine = assert_as_peft(local.load(tmp_path, speculate=2, ridge_rows=99, **SETTINGS), models)
    assert engine.scheduler.speculator.drafted


def test_an_adapter_on_v_proj_alone_works_with_more_ranks_than_kv_heads(tmp_path):
    model = save_dense(tmp_path, num_key_value_heads=1)
    merged = save_adapter(model, tmp_path / "v", target_modules=["v_proj"]).merge_and_unload()
    with group(tmp_path, 4, **SETTINGS) as stage:
        assert_as_peft(stage, {tmp_path / "v": merged, None: model})


def test_an_adapter_works_over_rounded_weights(tmp_path):
    model = save_dense(tmp_path)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = quantize(module.weight.data, torch.int8).dequantize()
    models = {tmp_path / "a": save_adapter(model, tmp_path / "a")}
    settings = SETTINGS | {"quantization": "int8", "kernels": "reference"}
    assert_as_peft(local.load(tmp_path, **settings), models)


@pytest.fixture(scope="module")
def base(tiny):
    return transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype="float32")


@pytest.fixture(scope="module")
def stage(tiny):
    return local.load(tiny, max_loras=2, **SETTINGS)


def test_more_adapters_than_slots_each_get_their_options(stage, base, tmp_path):
    patterns = {
        "rank_pattern": {"v_proj": 7, r"1\.mlp\.up_proj": 16},
        "alpha_pattern": {"o_proj": 1},
    }
    options = [
        patterns,
        patterns | {"use_rslora": True},
        {"target_modules": ["q_proj", "down_proj"], "layers_to_transform": [1]},
        {"target_modules": r".*0\.self_attn\.[kv]_proj", "r": 1},
        {"target_modules": ["up_proj"], "exclude_modules": ["model.layers.0.mlp.up_proj"]},
    ]
    models = {
        tmp_path / str(n): save_adapter(base, tmp_path / str(n), n, **fields)
        for n, fields in enumerate(options)
    }
    assert_as_peft(stage, models | {None: base}, PROMPTS * 3)


def test_waiting_for_a_slot_holds_up_neither_the_base_nor_a_higher_priority(stage, base, tmp_path):
    for n in range(4):
        save_adapter(base, tmp_path / str(n), n)
    first, second, third, fourth = (adapters.add(stage, tmp_path / str(n)) for n in range(4))
    engine = stage.create_engine(local.NoPeers())

    def add(name, adapter, tokens, priority=0):
        params, namespace = SamplingParams(tokens), Namespace(adapter=adapter)
        engine.add(Request(name, (1, 2), params, priority, namespace=namespace))
        engine.step()

    add("first", first, 100), add("second", second, 100), add("third", third, 1)
    for n in range(20):
        add(f"base {n}", 0, 1)
    add("urgent", fourth, 1, priority=-1)
    for _ in range(10):
        engine.step()
    assert {*engine.requests} - {"third"} == {"first", "second"}
    local.run(engine, [])


def edit_config(**changes):
    def edit(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return edit


def edit_weights(change):
    def edit(folder):
        path = folder / "adapter_model.safetensors"
        change(weights := {n: w.clone() for n, w in load_file(path).items()})
        save_file(weights, path)

    return edit


def rename(old, new):
    def change(weights):
        for name in list(weights):
            weights[name.replace(old, new)] = weights.pop(name)

    return edit_weights(change)


def drop(part):
    return edit_weights(lambda weights: [weights.pop(n) for n in list(weights) if part in n])


Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (edit_config(use_dora=True), "use_dora in its adapter_config.json is true"),
        (edit_config(modules_to_save=["lm_head"]), "modules_to_save"),
        (edit_config(bias="all"), "bias in its"),
        (edit_config(peft_type="IA3"), "peft_type"),
        (edit_config(init_lora_weights="pissa"), "init_lora_weights"),
        (edit_config(alora_invocation_tokens=[1]), "alora_invocation_tokens"),
        (edit_config(r=5), "is 4, but its adapter_config.json says 5"),
        (edit_config(r="many"), r"cannot be read .*\$\.r"),
        (edit_config(rank_pattern={"(": 2}), "cannot be read"),
        (edit_config(target_modules=["v_proj"]), "q_proj, which its .* does not target"),
        (edit_weights(lambda w: w[f"{Q}.lora_A.weight"].fill_(torch.nan)), "lora_A.* not finite"),
        (edit_weights(lambda w: w.update({f"{Q}.lora_A.weight": torch.ones(4, 9)})), r"\[64, 9\]"),
        (edit_weights(lambda w: w.update({f"{Q}.bias": torch.ones(4)})), "is no lora_A"),
        (drop("0.self_attn.q_proj.lora_B"), "no pair"),
        (drop("layers.1."), "no weights for model.layers.1.self_attn"),
        (rename("layers.1.", "layers.2."), "layers.2.* no projection here; check that it is for"),
        (lambda f: (f / "adapter_model.safetensors").write_text("x"), "cannot be read"),
        (lambda f: (f / "adapter_model.safetensors").unlink(), "has no adapter_model.safetensors"),
        (shutil.rmtree, "is not a folder"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_adapter_is_refused_with_its_cause(stage, base, tmp_path, edit, words):
    save_adapter(base, tmp_path / "a", target_modules=["q_proj", "v_proj"])
    edit(tmp_path / "a")
    with pytest.raises(SetupError, match=words):
        adapters.add(stage, tmp_path / "a")


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"r": 17}, "its rank is 17 .* --max-lora-rank is 16"),
        ({"target_modules": ["lm_head"]}, "it changes lm_head"),
        ({"target_modules": ["embed_tokens"]}, "lora_embedding_A is no lora_A"),
    ],
)
def test_what_peft_allows_and_is_not_applied_is_refused(stage, base, tmp_path, fields, words):
    save_adapter(base, tmp_path, **fields)
    with pytest.raises(SetupError, match=words):
        adapters.add(stage, tmp_path)


def test_a_config_with_a_byte_order_mark_reads_like_a_clean_one(stage, base, tmp_path):
    model, path = save_adapter(base, tmp_path), tmp_path / "adapter_config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_as_peft(stage, {tmp_path: model}, PROMPTS[:1])


def test_deltas_of_a_tower_are_refused_only_while_it_is_served(tmp_path):
    model = Seeing(tmp_path, "gemma3").model
    adapted = save_adapter(model, tmp_path / "all")
    save_adapter(model, tmp_path / "text", exclude_modules=TOWERS)
    stage = local.load(tmp_path, **SETTINGS)
    adapters.add(stage, tmp_path / "text")
    with pytest.raises(SetupError, match="changes the tower"):
        adapters.add(stage, tmp_path / "all")
    text_only = local.load(tmp_path, language_model_only=True, **SETTINGS)
    assert_as_peft(text_only, {tmp_path / "all": adapted}, PROMPTS[:1])


def test_experts_that_are_adapted_one_by_one_equal_the_merged_model(tmp_path):
    """Under transformers 4, each expert's matrices were modules."""
    save_family(tmp_path / "base", "mixtral")
    adapters.save_looped_adapter(tmp_path / "base", tmp_path / "a")
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "a/merged")
    assert_as_peft(local.load(tmp_path / "base", **SETTINGS), {tmp_path / "a": merged})
    with pytest.raises(SetupError, match=r"stage\.lora_experts is on"):
        adapters.add(local.load(tmp_path / "base", lora_experts=False, **SETTINGS), tmp_path / "a")
