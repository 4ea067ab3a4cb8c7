"""Models against independent implementations, in one process."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from stage.api import SetupError
from stage.kernels.cpu import attention, linear, rowwise, sampling
from stage.kernels.cpu.attention.rotary import write_kv
from stage.kernels.cpu.linear.tasks import encode_rows
from stage.models.checkpoint import Checkpoint, find_checkpoint
from tests.support.engines import local
from tests.support.models.checkpoints import assert_greedy, edit_config, save_dense
from tests.support.models.families import PROMPTS


def engine(folder, **settings):
    return local.load(folder, max_num_batched_tokens=40, **settings).create_engine(local.NoPeers())


def assert_generates_as(model, running):
    for prompt, tokens in zip(
        PROMPTS, local.generate(running, PROMPTS, max_tokens=20), strict=True
    ):
        assert_greedy(model, prompt, [t.id for t in tokens], [t.logprob for t in tokens])


@pytest.fixture
def folder(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "model")


@pytest.mark.parametrize("kernels", ["tuned", "reference"])
@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"tie_word_embeddings": True, "num_key_value_heads": 4, "shard": "100KB"},
        {"attention_bias": True, "mlp_bias": True, "head_dim": 24, "rope_theta": 500.0},
    ],
    ids=["plain", "tied and sharded", "biased"],
)
def test_a_dense_model_equals_transformers(tmp_path, variant, kernels):
    model = save_dense(tmp_path, **variant)
    assert_generates_as(model, engine(tmp_path, kernels=kernels))


def test_a_seed_gives_the_same_tokens_in_any_batch_and_another_seed_does_not(tiny):
    running = engine(tiny)

    def sample(prompts, seed):
        params = {"max_tokens": 12, "temperature": 0.9, "top_k": 50, "top_p": 0.9, "seed": seed}
        return [[t.id for t in tokens] for tokens in local.generate(running, prompts, **params)]

    together = sample(PROMPTS, seed=5)
    assert together == [sample([prompt], seed=5)[0] for prompt in PROMPTS]
    assert all(a != b for a, b in zip(together, sample(PROMPTS, seed=6), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "quantization"),
    [("float32", None), ("bfloat16", None), ("bfloat16", "int8"), ("float16", None)],
)
def test_nothing_compiles_after_the_warm_up(tiny, dtype, quantization):
    running = engine(tiny, dtype=dtype, quantization=quantization)
    kernels = [write_kv, attention.on_vectors.attend, attention.on_amx.attend, sampling._sample]
    kernels += [linear.on_vectors.matmul, linear.on_amx.matmul, encode_rows, rowwise._norm]
    before = [len(kernel.signatures) for kernel in kernels]
    local.generate(
        running,
        PROMPTS,
        max_tokens=3,
        temperature=1,
        top_k=5,
        top_p=0.5,
        logprobs=2,
        prompt_logprobs=2,
    )
    assert [len(kernel.signatures) for kernel in kernels] == before


def test_dummy_weights_need_only_the_config_and_are_the_same_every_time(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    first, second = (local.load(tmp_path, load_format="dummy") for _ in range(2))
    assert first.weights.signature == second.weights.signature != local.load(tiny).weights.signature
    outputs = local.generate(first.create_engine(local.NoPeers()), PROMPTS, max_tokens=8)
    assert len({token.id for tokens in outputs for token in tokens}) > 8


def test_one_changed_weight_changes_the_fingerprint(tiny, folder):
    weights = load_file(tiny / "model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][50, 30] += 1
    save_file(weights, folder / "model.safetensors")
    ours, theirs = local.load(tiny).weights.signature, local.load(folder).weights.signature
    assert [key for key in ours if ours[key] != theirs[key]] == ["weights fingerprint"]


def test_eos_is_gathered_from_both_config_files(folder):
    (folder / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert Checkpoint(folder).eos_token_ids == {0, 5, 6}
    (folder / "generation_config.json").write_text('{"eos_token_id": "5"}')
    with pytest.raises(SetupError, match=r"eos_token_id in generation_config\.json is '5'"):
        _ = Checkpoint(folder).eos_token_ids


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, "architecture 'gpt2' .* llama, "),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "RoPE type 'dynamic' .* use one of"),
        ({"rope_scaling": {"type": "linear"}}, "factor in config.json is None"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor in config.json is None"),
        ({"rms_norm_eps": "small"}, "rms_norm_eps in config.json is 'small'"),
        ({"hidden_act": "gelu"}, "hidden_act 'gelu'"),
        ({"quantization_config": {"bits": 4}}, "quant_method None in config.json"),
        ({"hidden_size": None}, "hidden_size in config.json is None"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"num_hidden_layers": 1}, r"model.layers.1.* \(and 8 more\) has no place"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor 0.5"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types"),
        ({"num_hidden_layers": 3}, "model.layers.2.* is missing"),
        ({"intermediate_size": 32}, r"has shape \[64, 96\]"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused_by_name(folder, changes, message):
    edit_config(folder, **changes)
    with pytest.raises(SetupError, match=message):
        local.load(find_checkpoint(str(folder), None, weights=True).folder)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("config.json", None, "has no config.json"),
        ("config.json", "{", "cannot read .*config.json"),
        ("model.safetensors.index.json", '{"weight_map": []}', "weight_map .* is no mapping"),
        ("model.safetensors.index.json", '{"weight_map": {"a": "../b"}}', "outside its folder"),
        ("hf_quant_config.json", '{"quantization": {"quant_algo": "INT8"}}', "'INT8' in hf_quant"),
        ("model.safetensors", None, "has no model.safetensors"),
        ("model.safetensors", "version https://git-lfs", "cannot read .*model.safetensors"),
    ],
)
def test_a_missing_or_broken_file_is_named(folder, name, content, message):
    if "index" in name:
        (folder / "model.safetensors").unlink()
    (folder / name).write_text(content) if content else (folder / name).unlink()
    with pytest.raises(SetupError, match=message):
        local.load(find_checkpoint(str(folder), None, weights=True).folder)


@pytest.mark.parametrize("removed", [(), ("config.json", "model.safetensors")], ids=str)
def test_an_adapter_is_never_passed_over_in_a_base_model(folder, removed):
    (folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (folder / "adapter_model.safetensors").touch()
    for name in removed:
        (folder / name).unlink()
    with pytest.raises(SetupError, match=r"has an adapter \(adapter_config.json\).*load it as"):
        find_checkpoint(str(folder), None, weights=True)


def test_the_longest_request_is_lowered_to_the_pool_unless_it_was_asked_for(tiny):
    assert local.load(tiny, kv_tokens=100).max_model_len == 112
    with pytest.raises(SetupError, match="exceeds the KV pool of 112 tokens"):
        local.load(tiny, kv_tokens=100, max_model_len=113)
    with pytest.raises(SetupError, match="use 8192 or less"):
        local.load(tiny, kv_tokens=10000, max_model_len=8193)
