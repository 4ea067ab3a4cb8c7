"""Which scheme a config gives each layer, and how stacks of experts are read."""

import json
import tarfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from stage.api import SetupError
from stage.collectives import SINGLE_RANK
from stage.kernels.quantization import QuantizedWeight
from stage.loading.quantized.formats import find_format
from stage.loading.quantized.fp4 import Mxfp4, Nvfp4
from stage.loading.quantized.rounding import imitate
from stage.loading.tensors import Headers, RandomWeights, SafetensorsFiles
from stage.loading.weight_reader import WeightReader
from tests.support import SHARED

LAYER = "model.layers.5."
STACK = f"{LAYER}mlp.experts.gate_up_proj"
QUERY, EXPERT = f"{LAYER}self_attn.q_proj", f"{LAYER}mlp.experts.7.up_proj"
GPT_OSS = {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}


def format_of(config):
    return find_format({"quantization_config": config}, lambda _: {})


def reader_of(source, config=None):
    return WeightReader(source, config and format_of(config), None, SINGLE_RANK.partition)


def files_of(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    return SafetensorsFiles([folder / "model.safetensors"], str)


def kind(scheme):
    return scheme and scheme.kind


@pytest.fixture(scope="module")
def published():
    """Each published model's files, by its name."""
    if not (path := SHARED / "checkpoints" / "published_configs.tar.xz").is_file():
        pytest.skip("the published configs are not beside this clone")
    models = {}
    with tarfile.open(path) as archive:
        for member in archive:
            if (name := Path(member.name)).suffix == ".json":
                files = models.setdefault(name.parent.name.partition("--")[2], {})
                files[name.name] = json.load(archive.extractfile(member))
    return models


def published_format(files):
    return find_format(files["config.json"], lambda name: files.get(name, {}))


def test_every_published_format_is_taken_but_that_with_mxfp8(published):
    refused = {}
    for model, files in published.items():
        try:
            published_format(files)
        except SetupError as error:
            refused[model] = str(error).split(" in ")[0]
    assert refused == {"MiniMax-M3-NVFP4": "quant_algo 'MXFP8'"}


@pytest.mark.parametrize(
    ("model", "kinds"),
    [
        ("gpt-oss-120b", {STACK: "mxfp4", QUERY: None, f"{LAYER}mlp.router": None}),
        ("DeepSeek-V3.2", {EXPERT: "fp8", f"{LAYER}self_attn.indexer.wk": "fp8"}),
        ("DeepSeek-V3.2-NVFP4", {EXPERT: "nvfp4", f"{LAYER}self_attn.indexer.wk": None}),
        ("DeepSeek-V3.1-NVFP4", {f"{LAYER}self_attn.o_proj": "nvfp4", "lm_head": None}),
        ("Kimi-K2.5", {EXPERT: "int4", QUERY: None, "model.layers.0.mlp.up_proj": None}),
        ("Kimi-K2.6-NVFP4", {EXPERT: "nvfp4", QUERY: None, "lm_head": None}),
        ("GLM-5.2-FP8", {f"{LAYER}mlp.shared_experts.gate_proj": "fp8", f"{LAYER}mlp.gate": None}),
        ("GLM-5.2-NVFP4", {EXPERT: "nvfp4", "model.layers.1.mlp.up_proj": None, QUERY: None}),
        ("MiniMax-M2.5", {f"{LAYER}mlp.experts.0.gate_proj": "fp8", f"{LAYER}mlp.gate": None}),
        ("MiniMax-M2.5-NVFP4", {EXPERT: "nvfp4", QUERY: None, f"{LAYER}mlp.gate": None}),
        ("Qwen3-235B-A22B-NVFP4", {EXPERT: "nvfp4", QUERY: "nvfp4", f"{LAYER}mlp.gate": None}),
        ("Qwen3.6-35B-A3B-NVFP4", {EXPERT: "nvfp4", "model.layers.3.self_attn.q_proj": "fp8"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_published_config_tells_which_layers_are_quantised(published, model, kinds):
    found = published_format(published[model])
    assert {layer: kind(found.declared_scheme(layer)) for layer in kinds} == kinds


@pytest.mark.parametrize(
    ("in_config", "on_disk"),
    [
        ("model.language_model.layers.5.mlp.up_proj", f"language_model.{LAYER}mlp.up_proj"),
        (f"language_model.{QUERY}", "model.language_model.layers.5.self_attn.q_proj"),
        ("lm_head", "language_model.lm_head"),
        (EXPERT, f"{LAYER}block_sparse_moe.experts.7.w3"),
        (f"{LAYER}block_sparse_moe.experts.7.w3", EXPERT),
    ],
)
def test_a_config_may_name_a_layer_as_it_is_in_memory(in_config, on_disk):
    table = {in_config: {"quant_algo": "NVFP4"}}
    mixed = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": table}
    group = {"targets": [in_config], "weights": {"num_bits": 4}, "format": "nvfp4-pack-quantized"}
    compressed = {"quant_method": "compressed-tensors", "config_groups": {"g": group}}
    for found in map(format_of, (mixed, compressed)):
        assert (kind(found.scheme(on_disk)), found.scheme(f"{on_disk}0")) == ("nvfp4", None)


def test_what_a_config_leaves_plain_is_still_read_if_it_is_stored_in_fp8():
    found = format_of({"quant_method": "fp8", "modules_to_not_convert": ["model.layers.5"]})
    assert (found.declared_scheme(QUERY), kind(found.scheme(QUERY))) == (None, "fp8")
    assert kind(found.declared_scheme("model.layers.50.self_attn.q_proj")) == "fp8"


def test_a_stack_in_mxfp4_is_read_as_transformers_reads_it_and_its_bias_is_left(tmp_path):
    torch.manual_seed(0)
    blocks, scales = torch.randint(256, (3, 10, 2, 16)).byte(), torch.randint(99, 140, (3, 10, 2))
    stored = {"_blocks": blocks, "_scales": scales.byte(), "_bias": torch.ones(3, 10)}
    source = files_of(tmp_path, {STACK + end: tensor for end, tensor in stored.items()})
    reader = reader_of(source, GPT_OSS)
    assert reader.has_matrix(STACK)
    ours = list(reader.stack(STACK, 3, 10, 64, is_transposed=True))
    theirs = convert_moe_packed_tensors(blocks, scales.byte(), dtype=torch.float32).mT
    assert torch.equal(torch.stack([each.dequantize() for each in ours]), theirs)
    for rows in slice(1, None, 2), torch.tensor([8, 0, 2]):
        assert torch.equal(ours[1][rows].dequantize(), theirs[1][rows])
    with pytest.raises(SetupError, match="gate_up_proj_bias has no place"):
        source.check_all_used()


def test_a_stack_in_mxfp4_is_checked_from_its_headers():
    headers = {f"{STACK}_blocks": ("U8", (3, 10, 2, 16)), f"{STACK}_scales": ("U8", (3, 10, 2))}
    reader = reader_of(Headers(headers, str), GPT_OSS)
    assert [each.shape for each in reader.stack(STACK, 3, 10, 64)] == [(10, 64)] * 3
    with pytest.raises(SetupError, match=r"weight_blocks has shape \[3, 10, 2, 16\], but mxfp4"):
        reader.stack(STACK, 3, 10, 96)


@pytest.mark.parametrize("config", [None, GPT_OSS], ids=["plain", "mxfp4"])
def test_a_plain_stack_may_be_transposed(tmp_path, config):
    stored = torch.randn(3, 8, 6)
    reader = reader_of(files_of(tmp_path, {STACK: stored}), config)
    assert torch.equal(torch.stack([*reader.stack(STACK, 3, 6, 8, is_transposed=True)]), stored.mT)


def test_random_weights_are_quantised_only_where_the_config_says():
    reader = reader_of(RandomWeights(torch.bfloat16), GPT_OSS)
    first, second = reader.stack(STACK, 2, 10, 64, is_transposed=True)
    assert first.is_fp4 and first.shape == (10, 64) and not torch.equal(first.values, second.values)
    assert not isinstance(reader.matrix(QUERY, 10, 64), QuantizedWeight)


@pytest.mark.parametrize("scheme", [Mxfp4(), Nvfp4()], ids=kind)
def test_a_random_weight_keeps_its_direction_and_about_its_size_in_fp4(scheme):
    plain = RandomWeights(torch.bfloat16).read("w", (10, 256))
    narrow = imitate(plain, scheme).dequantize()
    assert torch.cosine_similarity(narrow, plain.float()).min() > 0.99
    assert 0.65 < narrow.norm() / plain.norm() < 1.55
