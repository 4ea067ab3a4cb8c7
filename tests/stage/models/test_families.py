"""Every family against transformers. A checkpoint that is accepted gives no wrong token."""

import json
import logging
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from stage.api import SetupError
from stage.models.checkpoint import Checkpoint, find_checkpoint
from stage.weights import check_model
from tests.support.engines import local
from tests.support.models import families
from tests.support.models.checkpoints import assert_greedy, edit_config, save_dense
from tests.support.models.families import FAMILIES, LONG_PROMPTS, PROMPTS, save_family

pytestmark = pytest.mark.slow


def assert_as(model, folder, prompts=PROMPTS, max_tokens=12, **settings):
    checked = find_checkpoint(str(folder), None, weights=True).folder
    stage = local.load(checked, **{"max_num_batched_tokens": 40, "kv_tokens": 320} | settings)
    results = local.generate(stage.create_engine(local.NoPeers()), prompts, max_tokens=max_tokens)
    for prompt, tokens in zip(prompts, results, strict=True):
        assert_greedy(model, prompt, [t.id for t in tokens], [t.logprob for t in tokens])
    return stage


def reloaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"]
    return model


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    save_file(edit(weights) or weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_equals_transformers(tmp_path, family, kernels):
    assert_as(save_family(tmp_path, family), tmp_path, kernels=kernels)


@pytest.mark.parametrize("family", FAMILIES)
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


# Keys that no family writes by default, but that a config may have.
ADDED = {
    "layer_types": [["full_attention", "sliding_attention"], ["chunked_attention"] * 2],
    "sliding_window": [9],
    "use_sliding_window": [True],
    "rope_scaling": [{"type": "linear", "factor": 2.0}, {"rope_type": "dynamic", "factor": 2.0}],
    "rope_theta": [70.0],
    "partial_rotary_factor": [0.5],
    "original_max_position_embeddings": [24],
    "head_dim": [8],
    "is_causal": [False],
    "attention_bias": [True],
    "mlp_bias": [True],
    "final_logit_softcapping": [2.0],
}
ADDED_TO_ROPE = {
    "attention_factor": [1.5],
    "beta_fast": [2],
    "beta_slow": [0.2],
    "truncate": [False],
    "factor": [3.0],
    "partial_rotary_factor": [0.5],
    "mscale": [2.0],
}


def other_values(key, value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [
            value + 1 if value <= 4 and isinstance(value, int) else type(value)(value / 2),
            value * 64,
        ]
    if isinstance(value, list):
        return [value[::-1], [0]]
    return ["gelu_pytorch_tanh", "silu", "relu"] if "_act" in key else [2] if value is None else []


def changed_configs(config, added=ADDED):
    """Yield the config with each key changed, removed or added in turn, also in its sections."""
    for key, value in config.items():
        if key.endswith(("_id", "_index")) or key in ("model_type", "vision_config", "dtype"):
            continue
        yield f"without {key}", {name: own for name, own in config.items() if name != key}
        for other in other_values(key, value):
            yield f"{key}={other}", config | {key: other}
        if isinstance(value, dict):
            for name, inner in changed_configs(
                value, ADDED_TO_ROPE if "rope_type" in value else {}
            ):
                yield f"{key}: {name}", config | {key: inner}
    for key, values in added.items():
        yield from ((f"{key}={value}", config | {key: value}) for value in values)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_change_of_the_config_is_followed_as_transformers_does_or_refused(tmp_path, family):
    save_family(tmp_path, family)
    path, agreed, wrong = tmp_path / "config.json", 0, []
    for name, config in changed_configs(json.loads(path.read_text())):
        path.write_text(json.dumps(config))
        try:
            stage = local.load(tmp_path, kv_tokens=80, max_num_seqs=1)
        except SetupError:
            continue
        prompt = LONG_PROMPTS[1][: stage.max_model_len - 3]
        (tokens,) = local.generate(stage.create_engine(local.NoPeers()), [prompt], max_tokens=3)
        try:
            assert_greedy(
                reloaded(tmp_path), prompt, [t.id for t in tokens], [t.logprob for t in tokens]
            )
            agreed += 1
        except AssertionError:
            wrong.append(name)
        except Exception:  # transformers has no answer for this config, so there is none to miss
            continue
    assert not wrong
    assert agreed > 20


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


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe", "gemma3"])
def test_weights_under_the_names_that_transformers_5_holds_in_memory_load_too(tmp_path, family):
    model = save_family(tmp_path, family)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert_as(model, tmp_path)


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
        assert local.load(folder).signature == local.load(tiny).signature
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
    del headers[name := next(each for each in headers if "layers.1.self_attn.o_proj" in each)]
    with pytest.raises(SetupError, match=f"{name.removeprefix('language_model.')} is missing"):
        check_model(Checkpoint(tmp_path), headers)
