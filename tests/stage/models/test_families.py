"""Every family against transformers. A checkpoint that is accepted gives no wrong token."""

import json
import logging
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from stage.api import SetupError
from stage.models.checkpoint import Checkpoint, find_checkpoint
from stage.settings import StageSettings
from stage.startup.opening import check_model
from tests.support.engines import local
from tests.support.models import families
from tests.support.models.checkpoints import assert_greedy, edit_config, save_dense
from tests.support.models.families import FAMILIES, LONG_PROMPTS, PROMPTS, save_family

pytestmark = pytest.mark.slow

COUNTING = """
import json, pathlib, sys, types
from stage.collectives import Partition
from stage.models import model_class
from stage.models.counting import count_parameters
for folder in sys.argv[1:]:
    raw = json.loads(pathlib.Path(folder, "config.json").read_text())
    family, ranks = model_class(raw["model_type"]), types.SimpleNamespace(partition=Partition(1, 2))
    count_parameters(family, family.read_config(raw), ranks)
assert "torch._dynamo" not in sys.modules
"""


def assert_as(model, folder, prompts=PROMPTS, max_tokens=12, **settings):
    checked = find_checkpoint(str(folder), None, weights=True).folder
    stage = local.load(checked, **{"max_num_batched_tokens": 40, "kv_tokens": 320} | settings)
    results = local.generate(stage.create_engine(local.NoPeers()), prompts, max_tokens=max_tokens)
    for prompt, tokens in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, [t.id for t in tokens], [t.logprob for t in tokens])
    return stage


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    save_file(edit(weights) or weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_transformers(tmp_path, family, kernels):
    assert_as(save_family(tmp_path, family), tmp_path, kernels=kernels)


@pytest.mark.parametrize("family", sorted(FAMILIES.keys() - {"dory", "nemotron_h"}))
def test_a_config_as_transformers_4_wrote_it_loads_too(tmp_path, family):
    model = save_family(tmp_path, family)
    whole = json.loads((tmp_path / "config.json").read_text())
    config = whole.get("text_config", whole)
    whole["torch_dtype"], rope = whole.pop("dtype"), config.pop("rope_parameters")
    if "gemma" in family:
        config["rope_local_base_freq"], rope = (
            rope["sliding_attention"]["rope_theta"],
            rope["full_attention"],
        )
        config["sliding_window_pattern"] = len(config.pop("layer_types"))
    if family == "ministral":
        config["model_type"] = "mistral"
    config |= {key: rope.pop(key) for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    kind = rope.pop("rope_type")
    config["rope_scaling"] = (
        None if kind == "default" else rope | {"type": kind.replace("longrope", "su")}
    )
    (tmp_path / "config.json").write_text(json.dumps(whole))
    assert_as(model, tmp_path, LONG_PROMPTS)


@pytest.mark.parametrize(
    "extra",
    [{"attention_factor": 1.3}, {"mscale": 1.5, "mscale_all_dim": 0.7}, {"factor": None}],
    ids=str,
)
def test_each_way_to_state_the_amplitude_of_yarn_equals_transformers(tmp_path, extra):
    model = save_family(tmp_path, "qwen3", rope_parameters=families.YARN | extra)
    assert_as(model, tmp_path, LONG_PROMPTS)


@pytest.mark.parametrize("name", ["rope_scaling", "rope_parameters"])
def test_an_override_turns_on_yarn_keeps_theta_and_lengthens_the_context(tmp_path, name):
    sizes = {"max_position_embeddings": families.ORIGINAL}
    model = save_family(tmp_path / "yarn", "qwen3", **sizes)
    save_family(tmp_path, "qwen3", rope_parameters={"rope_theta": 500.0}, **sizes)
    yarn = {key: value for key, value in families.YARN.items() if key != "rope_theta"}
    assert assert_as(model, tmp_path, hf_overrides={name: yarn}).max_model_len == 256


def test_an_override_reaches_the_text_model_inside_another(tmp_path):
    model = save_family(tmp_path / "wide", "gemma3", sliding_window=40)
    save_family(tmp_path, "gemma3")
    for overrides in ({"sliding_window": 40}, {"text_config": {"sliding_window": 40}}):
        assert_as(model, tmp_path, LONG_PROMPTS, hf_overrides=overrides)


@pytest.mark.parametrize(
    "family", ["mixtral", "qwen3_moe", "gemma3", "mistral3", "kimi_k25", "minimax_m2"]
)
def test_weights_under_the_names_that_transformers_5_holds_in_memory_load_too(tmp_path, family):
    model = save_family(tmp_path, family)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_as(model, tmp_path)


@pytest.mark.parametrize("family", ["deepseek_v3", "glm4_moe"])
def test_a_layer_for_drafts_is_skipped_but_no_ordinary_layer(tmp_path, family):
    model = save_family(tmp_path, family)
    drafts = {f"model.layers.2.{name}.weight": torch.ones(64) for name in ("enorm", "hnorm")}
    edit_weights(tmp_path, lambda weights: weights.update(drafts))
    assert_as(model, tmp_path, PROMPTS[:1])
    with pytest.raises(SetupError, match=r"layers\.1\..* has no place"):
        local.load(tmp_path, hf_overrides={"num_hidden_layers": 1, "num_nextn_predict_layers": 1})


@pytest.mark.parametrize(
    ("family", "name", "value"),
    [("deepseek_v3", "qk_rope_head_dim", 7), ("dory", "n_input_layers", 3)],
)
def test_a_count_that_must_be_even_is_refused_by_name(tmp_path, family, name, value):
    save_family(tmp_path, family)
    halves = {"layer_types": ["full_attention", "mlp"] * 5, "num_hidden_layers": 10}
    with pytest.raises(SetupError, match=f"{name} in config.json is {value}; set it to an even"):
        local.load(tmp_path, hf_overrides=(halves if family == "dory" else {}) | {name: value})


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("deepseek_v3", {"attention_bias": True, "rope_interleave": False, "q_lora_rank": None}),
        ("deepseek_v32", {"index_head_dim": 8, "attention_bias": True}),
        ("dory", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("dory", {"n_input_layers": 0, "n_output_layers": 2}),
    ],
    ids=str,
)
def test_options_that_change_the_weights_equal_transformers(tmp_path, family, changes):
    assert_as(save_family(tmp_path, family, **changes), tmp_path, LONG_PROMPTS)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_counted_parameters_are_those_of_the_stored_matrices(tmp_path, family):
    save_family(tmp_path, family)
    stage = local.load(tmp_path, kernels="reference")
    skipped = "vis", "projector", "connector", "bias", "conv1d"
    stored = load_file(tmp_path / "model.safetensors")
    matrices = [
        w for name, w in stored.items() if w.dim() > 1 and not any(map(name.count, skipped))
    ]
    layers, active, head, table = stage.plan.parameters
    assert layers + head + table == sum(map(torch.numel, matrices))
    experts = stage.model.config.experts
    unchosen = experts and len(experts.layers) * (experts.count - experts.routing.top_k)
    across = 2 * 32 if family == "nemotron_h" else 3 * 64  # its experts are ungated and latent
    assert layers - active == (unchosen * across * experts.width if experts else 0)


def test_counting_parameters_does_not_import_torchs_compiler(tmp_path):
    """That would add seconds to every start."""
    folders = [tmp_path / family for family in ("deepseek_v32", "gpt_oss", "minimax_m2", "dory")]
    for folder in folders:
        save_family(folder, folder.name)
    subprocess.run([sys.executable, "-c", COUNTING, *folders], check=True)


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_8_bit_kv_is_refused_with_latent_kv(tmp_path, kind):
    save_family(tmp_path, "deepseek_v3")
    with pytest.raises(SetupError, match=f"--kv-cache-dtype {kind} is not supported with latent"):
        local.load(tmp_path, kv_cache_dtype=kind)
    with pytest.raises(SetupError, match="not supported with latent"):
        check_model(Checkpoint(tmp_path), None, StageSettings(kv_cache_dtype=kind))


def test_an_override_reaches_the_rope_of_gemmas_full_layers(tmp_path):
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
    full = {"rope_type": "yarn", "rope_theta": 70.0} | scaling
    ropes = families.GEMMA["rope_parameters"] | {"full_attention": full}
    model = save_family(tmp_path / "yarn", "gemma3_text", rope_parameters=ropes)
    save_family(tmp_path, "gemma3_text")
    stage = assert_as(model, tmp_path, hf_overrides={"rope_scaling": scaling, "rope_theta": 70.0})
    assert stage.model.config.max_positions == 16384


@pytest.mark.parametrize(
    ("family", "settings", "words"),
    [
        ("llama", {"hf_overrides": {"rope_scalling": {}, "rms_norm_eps": 1}}, "rope_scalling in"),
        ("gemma3_text", {"dtype": "float16"}, "may overflow"),
    ],
)
def test_what_a_user_may_not_expect_gets_one_warning(tmp_path, caplog, family, settings, words):
    save_family(tmp_path, family)
    caplog.clear()
    local.load(tmp_path, **settings)
    (warning,) = caplog.messages
    assert words in warning


def test_a_bad_override_is_not_blamed_on_the_file_alone(tiny):
    with pytest.raises(SetupError, match="with --hf-overrides applied, factor"):
        local.load(tiny, hf_overrides={"rope_scaling": {"type": "yarn", "factor": 1e308}})


def test_one_file_of_weights_wins_over_an_index_that_is_left_over(tmp_path):
    save_dense(tmp_path, "qwen2", shard="100KB")
    assert_as(save_dense(tmp_path), tmp_path)
    assert (tmp_path / "model.safetensors.index.json").exists()


def test_a_stored_head_that_differs_wins_over_the_tie_with_a_warning(tmp_path, caplog):
    model = save_dense(tmp_path)
    edit_config(tmp_path, tie_word_embeddings=True)
    with caplog.at_level(logging.WARNING, "stage"):
        assert_as(model, tmp_path)
    assert "lm_head.weight differs" in caplog.text


@pytest.mark.parametrize("keeps_the_embedding", [False, True])
def test_a_stored_head_that_is_the_embedding_is_held_once(tmp_path, keeps_the_embedding):
    def store_the_head(weights):
        table = (weights.get if keeps_the_embedding else weights.pop)("model.embed_tokens.weight")
        weights["lm_head.weight"] = table.clone()

    model = save_dense(tmp_path, tie_word_embeddings=True)
    edit_weights(tmp_path, store_the_head)
    ours = assert_as(model, tmp_path).model
    assert ours.lm_head is ours.embed_tokens


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.layers.0.self_attn.rotary_emb.inv_freq", torch.ones(8), None),
        ("model.layers.0.self_attn.rotary_emb.cos_cached", torch.ones(8), None),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "q_proj.bias has no place"),
        ("model.layers.0.mlp.up_proj.weight_scale", torch.ones(1), "weight_scale has no place"),
        (
            "lm_head.weight",
            torch.ones(259, 64).to(torch.float8_e4m3fn),
            "lm_head.weight has the type F8",
        ),
        ("model.norm.weight", torch.ones(1, 64), r"model.norm.weight has shape \[1, 64\]"),
    ],
    ids=lambda value: str(value)[-16:],
)
def test_every_stored_tensor_is_used_or_knowingly_skipped(tiny, tmp_path, name, tensor, message):
    folder = shutil.copytree(tiny, tmp_path / "model")
    edit_weights(folder, lambda weights: weights.update({name: tensor}))
    if message is None:
        assert local.load(folder).weights.signature == local.load(tiny).weights.signature
    else:
        with pytest.raises(SetupError, match=message):
            local.load(folder)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_headers_alone_show_whether_weights_fit_their_config(tmp_path, family):
    save_family(tmp_path, family)
    headers = {
        name: ("F32", w.shape) for name, w in load_file(tmp_path / "model.safetensors").items()
    }
    check_model(Checkpoint(tmp_path), headers)
    name = "2.mixer.o_proj.weight" if family == "nemotron_h" else "1.self_attn.o_proj.weight"
    del headers[next(each for each in headers if each.endswith(f".{name}"))]
    with pytest.raises(SetupError, match=rf"model\.layers\.{name} is missing"):
        check_model(Checkpoint(tmp_path), headers)
