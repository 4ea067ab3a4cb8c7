"""Quantised checkpoints and `--quantization`, against the models that they stand for."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file

from stage.api import SetupError
from stage.devices.reference import ReferenceDevice
from stage.kernels.quantization import FP8, QuantizedWeight, quantize
from stage.kernels.reference import ReferenceKernels
from stage.loading.quantized import modelopt
from stage.loading.quantized.formats import find_format
from stage.loading.quantized.rounding import round_weight
from stage.models.checkpoint import Checkpoint
from stage.settings import StageSettings
from stage.startup.opening import check_model
from tests.support.engines import local
from tests.support.models import quantized
from tests.support.models.checkpoints import edit_config, save_dense
from tests.support.models.families import save_family
from tests.support.models.looped import Naive, save_looped
from tests.support.models.quantized import (
    CHANNEL,
    MAIN_WAYS,
    TOLERANCE,
    WAYS,
    Way,
    assert_serves,
    group_of,
    save_quantized,
    save_tensors,
)

ROUNDED = {"int8": Way("compressed", 8, CHANNEL), "fp8": Way("fp8", 8, CHANNEL)}
WRITTEN_BY = Path(__file__).with_name("written_by")
FP4_WAYS = "modelopt nvfp4", "compressed mxfp4"


def load_and_watch(folder, memory=2**34, **settings):
    """Return the stage, the weights that its kernels were given, and the memory that it expects."""
    seen = SimpleNamespace(linear=[], embedding=[], experts=[])

    class Kernels(ReferenceKernels):
        def linear(self, weight, bias, kind):
            seen.linear.append(weight)
            return super().linear(weight, bias, kind)

        def embedding(self, weight):
            seen.embedding.append(weight[:])
            return super().embedding(weight)

        def experts(self, weights, *how):
            seen.experts.append(list(weights))
            return super().experts(seen.experts[-1], *how)

    class Device(ReferenceDevice):
        def kernels(self, dtype):
            return Kernels(dtype)

        def size_kv_pool(self, settings, needs):
            seen.needs = needs
            return super().size_kv_pool(settings, needs)

    seen.stage = local.load(folder, Device(memory), **settings)
    seen.bytes = sum(
        tensor.nbytes
        for weight in seen.linear + seen.embedding
        for tensor in (vars(weight).values() if isinstance(weight, QuantizedWeight) else [weight])
        if isinstance(tensor, torch.Tensor)
    )
    return seen


def check_headers(folder, quantization=None):
    with safe_open(folder / "model.safetensors", "pt") as file:
        slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
        headers = {name: (each.get_dtype(), each.get_shape()) for name, each in slices.items()}
    check_model(Checkpoint(folder), headers, StageSettings(quantization=quantization))


def edit_tensors(folder, edit):
    tensors = load_file(folder / "model.safetensors")
    edit(tensors)
    save_tensors(folder, tensors)


def assert_serves_looped(stage, dequantized):
    prompt = list(range(3, 22))
    (tokens,) = local.generate(stage.create_engine(local.NoPeers()), [prompt], max_tokens=3)
    _, expected = Naive(dequantized).generate(prompt, 3)
    assert [t.logprob for t in tokens] == pytest.approx([e[2] for e in expected], abs=TOLERANCE)


@pytest.fixture(scope="module")
def moe(tmp_path_factory):
    save_family(folder := tmp_path_factory.mktemp("moe"), "qwen3_moe", moe_intermediate_size=32)
    return folder


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS)
def test_each_format_gives_the_logprobs_of_its_dequantised_model(tiny, tmp_path, way):
    """`gptq` and `gptq_v2` hold the same asymmetric weights."""
    folder, dequantized = save_quantized(tiny, tmp_path, WAYS[way])
    check_headers(folder)
    assert_serves(local.load(folder), dequantized)


@pytest.mark.parametrize(
    "library", sorted(path.parent.name for path in WRITTEN_BY.glob("*/expected.json"))
)
def test_what_a_library_wrote_gives_the_logprobs_of_that_library(library):
    folder = WRITTEN_BY / library
    case = json.loads((folder / "expected.json").read_text())
    engine = local.load(folder, kernels="reference").create_engine(local.NoPeers())
    (tokens,) = local.generate(engine, [case["prompt"]], max_tokens=4)
    assert [token.id for token in tokens] == case["token_ids"]
    assert [token.logprob for token in tokens] == pytest.approx(case["logprobs"], abs=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("way", [*MAIN_WAYS, *FP4_WAYS])
def test_quantised_experts_give_the_logprobs_of_the_dequantised_model(moe, tmp_path, way):
    folder, dequantized = save_quantized(moe, tmp_path, WAYS[way])
    check_headers(folder)
    assert_serves(local.load(folder), dequantized)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "phi3", "mixtral", "gemma3"])
def test_biases_permuted_rows_routers_and_renamed_layers_may_be_quantised(tmp_path, family):
    save_family(tmp_path / "plain", family)
    way = Way("gptq", is_symmetric=False, shuffle="branch")
    folder, dequantized = save_quantized(tmp_path / "plain", tmp_path, way, {r"\.gate": way})
    assert_serves(local.load(folder), dequantized)


def test_an_exit_gate_may_be_quantised(tmp_path, tmp_path_factory):
    way = Way("compressed", 8, CHANNEL)
    plain = save_looped(tmp_path_factory.mktemp("ouro"), "ouro")
    folders = save_quantized(plain, tmp_path, way, {"exit_gate": way})
    check_headers(folders[0])
    ours, expected = (local.load(each, kernels="reference").model for each in folders)
    state = torch.randn(3, ours.config.hidden_size) / 8
    torch.testing.assert_close(ours.gate(state, state), expected.gate(state, state))


@pytest.mark.slow
def test_stacked_experts_have_stacked_scales(moe, tmp_path):
    folder, dequantized = save_quantized(moe, tmp_path, Way("fp8", 8, (16, 16)))

    def stack(tensors):
        for experts in (f"model.layers.{layer}.mlp.experts" for layer in (0, 2)):
            for name, parts in {"gate_up": ("gate", "up"), "down": ("down",)}.items():
                for end in ("", "_scale_inv"):
                    names = [
                        [f"{experts}.{i}.{p}_proj.weight{end}" for p in parts] for i in range(5)
                    ]
                    joined = [torch.cat(list(map(tensors.pop, each))) for each in names]
                    tensors[f"{experts}.{name}_proj{end}"] = torch.stack(joined)

    edit_tensors(folder, stack)
    check_headers(folder)
    assert_serves(local.load(folder), dequantized)


@pytest.mark.slow
def test_q_k_and_v_keep_scales_that_differ_tenfold_in_one_matmul(tiny, tmp_path):
    plain = shutil.copytree(tiny, tmp_path / "plain")
    factors = {"q_proj": 0.1, "v_proj": 10, "o_proj": 0.1}
    edit_tensors(plain, lambda t: [w.mul_(factors.get(n.split(".")[-2], 1)) for n, w in t.items()])
    folder, dequantized = save_quantized(plain, tmp_path, WAYS["fp8 by tensor"])
    q, k, v = load_and_watch(folder).linear[1].scales[[0, 64, 96], 0]
    assert q * 5 < k < v / 5
    assert_serves(local.load(folder), dequantized)


def test_fp4_parts_are_fused_with_their_own_tensor_scales_but_not_with_other_types(tiny, tmp_path):
    way, others = WAYS["compressed nvfp4"], {"0.mlp.up_proj": WAYS["packed int4"]}
    others["1.mlp.up_proj"] = WAYS["compressed mxfp4"]
    groups = {"a": group_of(way, "Linear")}
    for name, other in others.items():
        layout = quantized.config_of(other)["format"]
        groups[name] = group_of(other, f"model.layers.{name}") | {"format": layout}
    folder, dequantized = save_quantized(tiny, tmp_path, way, others, config_groups=groups)
    seen = load_and_watch(folder)
    assert len(seen.linear[1].row_scales.unique()) == 3 and len(seen.linear) == 11
    assert_serves(seen.stage, dequantized)


def test_fp8_scales_that_are_powers_of_two_may_be_stored_as_exponents(tiny, tmp_path):
    way = Way("fp8", 8, (32, 32), scale_type=torch.float8_e8m0fnu)
    folder, dequantized = save_quantized(tiny, tmp_path, way, scale_fmt="ue8m0")
    name = "model.layers.0.mlp.up_proj.weight_scale_inv"
    edit_tensors(folder, lambda t: t.update({name: t[name].view(torch.uint8)}))
    check_headers(folder)
    assert_serves(local.load(folder, kernels="reference"), dequantized)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_parts_that_cannot_be_fused_stay_narrow_and_give_the_same_results(tmp_path, family):
    """A name wins over an expression, and that over a class. Both activations are covered."""
    save_family(tmp_path / "plain", family)
    way, wide, odd = WAYS["packed int4"], WAYS["packed int8 with zeros"], WAYS["fp8 by channel"]
    first = "model.layers.0.self_attn.v_proj"
    groups = {"a": group_of(way, "Linear"), "b": group_of(wide, "re:.*(v|up)_proj$")}
    groups["c"] = group_of(odd, first) | {"format": "float-quantized"}
    exceptions = {first: odd, "(v|up)_proj": wide, "1.self_attn.k_proj": None}
    config = {"config_groups": groups, "ignore": ["lm_head", r"re:.*1\.self_attn\.k"]}
    folder, dequantized = save_quantized(tmp_path / "plain", tmp_path, way, exceptions, **config)
    seen = load_and_watch(folder)
    assert sum(isinstance(weight, QuantizedWeight) for weight in seen.linear) == 13
    assert_serves(local.load(folder), dequantized)


@pytest.mark.slow
def test_experts_of_different_types_give_the_same_results_with_a_warning(moe, tmp_path, caplog):
    exceptions = {
        r"0\.mlp.experts.1.up_proj": None,
        r"2\.mlp.experts.3.down_proj": WAYS["gptq int8"],
    }
    dynamic = {r"-:.*0\.mlp.experts.1.up": {}, r"+:.*2\.mlp.experts.3.down": {"bits": 8}}
    folder, dequantized = save_quantized(moe, tmp_path, WAYS["gptq"], exceptions, dynamic=dynamic)
    assert_serves(local.load(folder), dequantized)
    assert caplog.text.count("quantised in different ways") == 2


def test_experts_get_one_form_if_only_some_have_zeros_an_order_or_wide_scales(moe, tmp_path):
    way = Way("gptq", scale_type=torch.float16)
    odd = Way("gptq", is_symmetric=False, shuffle="branch")
    folder, dequantized = save_quantized(moe, tmp_path, way, {r"experts\.2\..*": odd})
    seen = load_and_watch(folder)
    weights = [weight for layer in seen.experts for pair in layer for weight in pair]
    forms = {(w.zeros is None, w.input_order is None, w.scales.dtype) for w in weights}
    assert len(weights) == 20 and forms == {(False, False, torch.float32)}
    assert_serves(seen.stage, dequantized)


@pytest.mark.slow
@pytest.mark.parametrize("is_tied", [False, True])
def test_the_head_and_the_embedding_may_be_quantised(tmp_path, is_tied):
    save_dense(tmp_path / "plain", tie_word_embeddings=is_tied)
    way, table = Way("packed", is_symmetric=False), WAYS["packed int8 with zeros"]
    groups = {"a": group_of(way, "Linear"), "b": group_of(table, "Embedding")}
    exceptions, config = {"lm_head": way, "embed_tokens": table}, {"config_groups": groups}
    folder, dequantized = save_quantized(
        tmp_path / "plain", tmp_path, way, exceptions, ignore=[], **config
    )
    assert_serves(local.load(folder), dequantized)


def test_a_quantised_head_wins_over_the_embedding_that_it_was_tied_to(tiny, tmp_path):
    way = WAYS["gptq"]
    folder, dequantized = save_quantized(tiny, tmp_path, way, {"lm_head": way}, lm_head=True)
    edit_config(folder, tie_word_embeddings=True)
    assert_serves(local.load(folder, kernels="reference"), dequantized)


@pytest.mark.parametrize(
    ("way", "name", "rewrite"),
    [
        ("gptq_v2", "quantize_config.json", dict),
        ("awq", "quant_config.json", lambda _: {"w_bit": 4, "q_group_size": 16, "version": "GEMM"}),
        ("modelopt by tensor", "hf_quant_config.json", lambda config: {"quantization": config}),
    ],
)
def test_a_file_may_stand_in_for_the_config_key(tiny, tmp_path, way, name, rewrite):
    folder, _ = save_quantized(tiny, tmp_path, WAYS[way])
    expected = load_and_watch(folder).stage.weights.signature
    quantized.move_config(folder, name, rewrite)
    assert load_and_watch(folder).stage.weights.signature == expected


def test_a_file_supplies_the_format_that_the_config_key_leaves_out(tiny, tmp_path):
    folder, dequantized = save_quantized(tiny, tmp_path, WAYS["gptq_v2"])
    quantized.move_config(folder, "quantize_config.json")
    edit_config(folder, quantization_config={"quant_method": "gptq", "bits": 4, "group_size": 16})
    assert_serves(local.load(folder, kernels="reference"), dequantized)


@pytest.mark.parametrize("scale_type", [torch.float16, torch.bfloat16])
def test_kernels_get_no_zeros_order_or_wide_scales_that_they_do_not_need(
    tiny, tmp_path, scale_type
):
    folder, _ = save_quantized(tiny, tmp_path, Way("gptq", scale_type=scale_type))
    _, *layers = load_and_watch(folder).linear
    assert [(w.zeros, w.input_order, w.scales.dtype) for w in layers] == [
        (None, None, scale_type)
    ] * 8


def with_inputs(kind):
    group = quantized.group_of(WAYS["compressed fp8 by channel"], "Linear")
    return {"config_groups": {"group_0": group | {"input_activations": kind}}}


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize(
    ("way", "config", "is_allowed"),
    [
        ("fp8 by channel", {"activation_scheme": "dynamic"}, True),
        ("fp8 by tensor", {"activation_scheme": "static"}, True),
        ("fp8 by channel", {}, False),
        ("modelopt by tensor", {}, True),
        ("compressed fp8 by channel", with_inputs({"type": "float", "num_bits": 8}), True),
        ("compressed fp8 by channel", with_inputs({"type": "int", "num_bits": 8}), False),
        ("compressed fp8 by channel", with_inputs(None), False),
    ],
)
def test_only_a_checkpoint_that_declares_fp8_activations_allows_them(
    tiny, tmp_path, way, config, is_allowed, load_format
):
    """That lasts through fusing, and through a rank's slices."""
    folder, _ = save_quantized(tiny, tmp_path, replace(WAYS[way], config=WAYS[way].config | config))
    layers = load_and_watch(folder, load_format=load_format).linear[1:]
    layers += [layers[0][:8], layers[0].columns(range(16))]
    assert {weight.allows_fp8_inputs for weight in layers} == {is_allowed}


def test_weights_that_are_rounded_at_load_or_alone_allow_no_fp8_activations(tiny):
    assert not any(w.allows_fp8_inputs for w in load_and_watch(tiny, quantization="fp8").linear)
    (scheme,) = modelopt.read_format({"quant_algo": "FP8_PB_WO"}).schemes
    assert not scheme.allows_fp8_inputs


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_weights_take_their_stored_size_and_sizing_expects_that(tmp_path, way):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "vocab_size": 16, "num_hidden_layers": 1}
    save_dense(tmp_path / "plain", **sizes)
    block = (128, 128) if WAYS[way].is_fp8 else (1, 32)
    folder, _ = save_quantized(tmp_path / "plain", tmp_path, replace(WAYS[way], block=block))
    seen, stored = load_and_watch(folder), (folder / "model.safetensors").stat().st_size
    assert seen.bytes == pytest.approx(stored, rel=0.1)
    assert seen.needs.weights == seen.needs.narrow_weights == pytest.approx(seen.bytes, rel=0.1)
    random = load_and_watch(folder, load_format="dummy")
    assert random.needs.weights == pytest.approx(random.bytes, rel=0.1)
    assert random.bytes == pytest.approx(seen.bytes, rel=0.1)


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
@pytest.mark.parametrize("way", [*FP4_WAYS, "awq", "fp8 in partial blocks"])
def test_a_scheme_tells_the_size_of_its_weights(tiny, tmp_path, way, load_format):
    """These checkpoints have float32 scales. Random integers get no zero points."""
    folder, _ = save_quantized(tiny, tmp_path, WAYS[way])
    (scheme,) = find_format(Checkpoint(folder).config, lambda _: {}).schemes
    scheme = replace(scheme, has_zeros=scheme.has_zeros and load_format == "auto")
    for weight in load_and_watch(folder, load_format=load_format).linear[1:]:
        held = sum(each.nbytes for each in vars(weight).values() if torch.is_tensor(each))
        assert held == scheme.bytes(*weight.shape, scale_bytes=4)


def test_the_fingerprint_covers_scales_but_not_those_of_activations_and_kv(tiny, tmp_path):
    folder, _ = save_quantized(tiny, tmp_path, WAYS["fp8 by tensor"])
    before, attention = load_and_watch(folder).stage.weights.signature, "model.layers.0.self_attn"
    unused = "k_scale", "v_proj.v_scale", "kv_scale", "k_proj.output_scale", "q_proj.input_scale"
    edit_tensors(folder, lambda t: t.update({f"{attention}.{n}": torch.ones(()) for n in unused}))
    assert load_and_watch(folder).stage.weights.signature == before
    edit_tensors(folder, lambda t: t[f"{attention}.q_proj.weight_scale"].mul_(2))
    after = load_and_watch(folder).stage.weights.signature
    assert [key for key in after if after[key] != before[key]] == ["weights fingerprint"]


@pytest.mark.slow
@pytest.mark.parametrize("family", ["phi3", "qwen3_moe", "gemma3_text", "ouro", "huginn_raven"])
@pytest.mark.parametrize("kind", ROUNDED)
def test_rounding_at_load_covers_the_layers_and_makes_the_head_int8(tmp_path, family, kind):
    """Routers, exit gates and an untied embedding stay as they are."""
    (plain := tmp_path / "plain").mkdir()
    is_looped, is_tied = (
        family in ("ouro", "huginn_raven"),
        family in ("gemma3_text", "huginn_raven"),
    )
    (save_looped if is_looped else save_family)(plain, family)
    head = {"(embed_tokens|wte)" if is_tied else "lm_head": ROUNDED["int8"]}
    _, dequantized = save_quantized(plain, tmp_path, ROUNDED[kind], head)
    check_headers(plain, kind)
    (assert_serves_looped if is_looped else assert_serves)(
        local.load(plain, quantization=kind), dequantized
    )


@pytest.mark.parametrize("dtype", [torch.int8, FP8])
def test_a_large_weight_is_rounded_without_a_large_float32_copy(dtype):
    torch.manual_seed(0)
    weight = torch.randn(2051, 1024).bfloat16()
    with torch.profiler.profile(profile_memory=True) as profile:
        rounded = round_weight(weight, dtype)
    assert max(event.self_cpu_memory_usage for event in profile.events()) <= weight.numel()
    assert torch.equal(rounded.dequantize(), quantize(weight, dtype).dequantize())


@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_sizing_and_costs_count_the_bytes_of_rounded_weights_and_kv(tiny, load_format):
    wide = load_and_watch(tiny, load_format=load_format)
    narrow = load_and_watch(
        tiny, load_format=load_format, quantization="fp8", kv_cache_dtype="int8"
    )
    for seen in wide, narrow:
        assert seen.needs.narrow_weights == pytest.approx(seen.bytes, rel=0.05)
    before, after = wide.stage.profile.costs, narrow.stage.profile.costs
    assert after.loop / before.loop == pytest.approx(1 / 4)
    assert after.kv_read / before.kv_read == pytest.approx(narrow.needs.page / wide.needs.page)


@pytest.mark.parametrize(
    ("way", "accepted", "refused"),
    [("fp8 by tensor", "fp8", "int8"), ("gptq int8", "int8", "fp8"), ("awq", None, "int8")],
)
def test_the_flag_must_agree_with_weights_that_are_quantised(
    tiny, tmp_path, way, accepted, refused
):
    folder, _ = save_quantized(tiny, tmp_path, WAYS[way])
    signature = load_and_watch(folder, quantization=accepted).stage.weights.signature
    assert signature == load_and_watch(folder).stage.weights.signature
    words = f"--quantization {refused} cannot apply .* {re.escape(signature['weight type'])}"
    with pytest.raises(SetupError, match=words):
        local.load(folder, quantization=refused)


def compressed(layout="pack-quantized", targets=("Linear",), **weights):
    groups = {"g": {"targets": targets, "weights": {"num_bits": 4, "group_size": 16} | weights}}
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 16}
AWQ = GPTQ | {"quant_method": "awq"}
MIXED = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' .* one of: fp8, "),
        ({"quant_method": "mxfp8"}, "quant_method 'mxfp8'"),
        ({"quant_method": "mxfp4", "modules_to_not_convert": [3]}, "modules_to_not_convert"),
        ({"quant_method": ["awq"]}, r"quant_method \['awq'\]"),
        ("awq", "quantization_config in config.json is 'awq'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo 'NVFP4_AWQ'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "group_size 32"),
        (MIXED, "quantized_layers .* each layer's quant_algo"),
        (MIXED | {"quantized_layers": {"lm_head": {"quant_algo": "MXFP8"}}}, "quant_algo 'MXFP8'"),
        (MIXED | {"quantized_layers": {"lm_head": "FP8"}}, "lm_head .* an object"),
        ({"quant_method": "fp8", "scale_fmt": "ue5m3"}, "scale_fmt 'ue5m3'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, "weight_block_size"),
        (AWQ | {"version": "gemv"}, "version 'gemv'"),
        (AWQ | {"version": "marlin"}, "version 'marlin'"),
        (AWQ | {"backend": "llm-awq"}, "backend 'llm-awq'"),
        (AWQ | {"bits": 8}, "bits 8"),
        (GPTQ | {"bits": 3}, "bits 3 .* one of: 4, 8"),
        (GPTQ | {"group_size": 0}, "group_size in config.json is 0"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin'"),
        (GPTQ | {"checkpoint_format": "gptq", "format": "gptq_v2"}, "format 'gptq_v2'"),
        (GPTQ | {"is_marlin_format": True}, "is_marlin_format"),
        (GPTQ | {"rotation": "hadamard"}, "rotation 'hadamard'"),
        (GPTQ | {"dynamic": {"+:.*q_proj": {"bits": 2}}}, "bits 2"),
        (GPTQ | {"dynamic": {"-:(": {}}}, "dynamic .* regular expression"),
        (compressed("nvfp4-pack-quantized", type="int"), "type 'int'"),
        (compressed("nvfp4-pack-quantized", symmetric=False), "symmetric False"),
        (compressed("mxfp4-pack-quantized"), "group_size 16"),
        (compressed("marlin-24"), "format 'marlin-24'"),
        (compressed("dense"), "format 'dense'"),
        (compressed(num_bits=2), "num_bits 2"),
        (compressed(type="float"), "type 'float'"),
        (compressed(strategy="tensor_group"), "strategy 'tensor_group'"),
        (compressed("float-quantized", type="float", num_bits=8, symmetric=False), "symmetric"),
        (compressed(targets=["re:*q_proj"]), r"targets .* '\*q_proj'.* regular expression"),
        (compressed() | {"ignore": ["re:["]}, "ignore .* regular expression"),
        (compressed() | {"ignore": [3]}, "ignore .* a list of names"),
        (compressed() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (compressed() | {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_a_format_that_cannot_be_served_is_refused_from_its_config_alone(
    tiny, tmp_path, config, words
):
    shutil.copy(tiny / "config.json", tmp_path)
    edit_config(tmp_path, quantization_config=config)
    with pytest.raises(SetupError, match=words):
        check_model(Checkpoint(tmp_path), None)


def test_mlx_weights_are_refused_by_name(tiny):
    with pytest.raises(SetupError, match="MLX weights"):
        local.load(tiny, hf_overrides={"quantization": {"group_size": 64, "bits": 4}})


@pytest.mark.parametrize(
    ("way", "config", "words"),
    [
        ("gptq", {"group_size": 32}, r"scales has shape \[4, 64\], but int4 with group size 32"),
        ("awq", {"group_size": 12}, "group size 12 is not a multiple of 8"),
        ("gptq", {"bits": 8}, "qweight has shape .* int8"),
        ("gptq", {"quant_method": "awq", "checkpoint_format": None}, "qweight has shape"),
        ("fp8 in partial blocks", {"weight_block_size": None}, "weight_scale_inv has shape"),
        ("packed int4", {"ignore": ["re:.*k_proj"]}, "k_proj .* the config ignores it"),
        ("packed int4", compressed(targets=["re:.*q_proj"]), "k_proj .* no target for it"),
        ("modelopt nvfp4", {"quant_algo": "FP8"}, "weight has the type U8, but fp8"),
        ("modelopt nvfp4", MIXED | {"quantized_layers": {"x": {"quant_algo": "FP8"}}}, "no target"),
    ],
)
def test_a_config_that_does_not_fit_the_weights_is_refused(tiny, tmp_path, way, config, words):
    folder, _ = save_quantized(tiny, tmp_path, WAYS[way], **config)
    for start in check_headers, local.load:
        with pytest.raises(SetupError, match=words):
            start(folder)


ORDERED = "packed int4 reordered with zeros"


@pytest.mark.parametrize(
    ("way", "part", "change", "words"),
    [
        ("fp8 by tensor", "weight_scale", None, "weight_scale or weight_scale_inv is missing"),
        ("awq", "qzeros", None, "qzeros is missing"),
        ("awq", "qweight", None, "are missing"),
        ("fp8 by tensor", "weight", lambda t: (t.float() * torch.nan).to(t.dtype), "is NaN"),
        (ORDERED, "weight_zero_point", None, "weight_zero_point is missing"),
        (ORDERED, "weight_g_idx", None, "weight_g_idx is missing"),
        ("fp8 by tensor", "weight", lambda t: t.to(torch.float8_e5m2), "the type F8_E5M2"),
        ("fp8 by tensor", "weight", lambda t: t.float(), "weight_scale has no place"),
        ("fp8 by channel", "weight_scale", lambda t: t.byte(), "weight_scale has the type U8"),
        ("awq", "qweight", lambda t: t.half(), "qweight has the type F16"),
        ("awq", "scales", lambda t: t.T, r"scales has shape \[96, 4\]"),
        ("awq", "scales", lambda t: t / 0, "scales is not finite"),
        ("gptq", "g_idx", lambda t: t.clamp(max=2), "g_idx does not make groups"),
        ("gptq", "bias", lambda t: t + 1, "bias is not zero"),
        ("packed int4", "weight_shape", lambda t: t - 1, r"weight_shape is \[95, 63\]"),
        ("int8 by channel", "weight_zero_point", lambda _: torch.ones(96, 1).char(), "not zero"),
        ("modelopt by tensor", "pre_quant_scale", lambda _: torch.ones(64), "has no place"),
        ("modelopt nvfp4", "weight_scale_2", None, "weight_scale_2 is missing"),
        ("modelopt nvfp4", "weight_scale", lambda t: t.view(torch.uint8), "has the type U8"),
        ("compressed nvfp4", "weight_global_scale", lambda t: t * 0, "scales is not finite"),
        ("compressed mxfp4", "weight_scale", lambda t: t | 255, "scales is not finite"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_missing_or_wrong_tensor_is_refused_by_name(tiny, tmp_path, way, part, change, words):
    folder, _ = save_quantized(tiny, tmp_path, WAYS[way])

    def edit(tensors):
        tensor = tensors.pop(name := f"model.layers.1.mlp.up_proj.{part}", None)
        tensors.update({name: change(tensor)} if change else {})

    edit_tensors(folder, edit)
    with pytest.raises(SetupError, match=rf"model\.layers\.1\.mlp\.up_proj.*{words}"):
        local.load(folder, kernels="reference")


@pytest.mark.parametrize("way", MAIN_WAYS)
def test_an_override_may_name_the_format_and_only_an_idle_one_gets_a_warning(tmp_path, caplog, way):
    save_dense(tmp_path / "plain")
    folder, dequantized = save_quantized(tmp_path / "plain", tmp_path, WAYS[way])
    overrides = {"quantization_config": Checkpoint(folder).config["quantization_config"], "idle": 1}
    edit_config(folder, quantization_config=None)
    caplog.clear()
    stage = local.load(folder, hf_overrides=overrides)
    assert [message.split()[0] for message in caplog.messages] == ["idle"]
    assert_serves(stage, dequantized)
