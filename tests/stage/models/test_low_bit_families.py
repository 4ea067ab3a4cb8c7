"""The families with layers of their own, in the formats and the types in which they are served."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from stage.api import Request, SamplingParams
from tests.support.devices import gpu
from tests.support.engines import local
from tests.support.engines.ranks import group
from tests.support.models.checkpoints import edit_config, logprobs_after
from tests.support.models.families import LONG_PROMPTS, save_family
from tests.support.models.quantized import WAYS, assert_serves, save_quantized, save_tensors

pytestmark = pytest.mark.slow

WHOLE_GROUPS = {"kv_lora_rank": 32, "q_lora_rank": 32, "v_head_dim": 16}


def assert_every_path_serves(folder, dequantized):
    with group(folder, 2) as stage:
        assert_serves(stage, dequantized)
    settings = {"max_num_batched_tokens": 36, "max_num_seqs": 1}
    assert_serves(local.load(folder, gpu.device(), **settings), dequantized, max_tokens=2)


@pytest.mark.parametrize(
    ("family", "way", "changes"),
    [
        ("deepseek_v32", "fp8 in partial blocks", {}),
        ("deepseek_v3", "modelopt nvfp4", WHOLE_GROUPS),
        ("deepseek_v3", "packed int4 reordered with zeros", WHOLE_GROUPS),
        ("minimax_m2", "fp8 in partial blocks", {}),
        ("dory", "compressed fp8 by channel", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_quantised_checkpoint_gives_its_dequantised_model(tmp_path, family, way, changes):
    save_family(tmp_path / "plain", family, **changes)
    assert_every_path_serves(*save_quantized(tmp_path / "plain", tmp_path, WAYS[way]))


def test_gpt_oss_in_mxfp4_gives_the_model_that_transformers_dequantises(tmp_path):
    save_family(dequantized := tmp_path / "plain", "gpt_oss")
    folder, plain = shutil.copytree(dequantized, tmp_path / "mxfp4"), {}
    stored = load_file(folder / "model.safetensors")
    for name, weight in list(stored.items()):
        if weight.dim() == 3:
            count, inputs, outputs = stored.pop(name).shape
            blocks = torch.randint(256, (count, outputs, inputs // 32, 16)).byte()
            scales = torch.randint(121, 125, blocks.shape[:3]).byte()
            stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            weight = convert_moe_packed_tensors(blocks, scales, dtype=torch.float32)
        plain[name] = weight
    save_tensors(folder, stored), save_tensors(dequantized, plain)
    edit_config(folder, quantization_config={"quant_method": "mxfp4"})
    assert_every_path_serves(folder, dequantized)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("gpt_oss", {"dtype": "bfloat16"}),
        ("deepseek_v32", {"dtype": "bfloat16"}),
        ("minimax_m2", {"dtype": "bfloat16"}),
        ("dory", {"dtype": "bfloat16"}),
        ("gpt_oss", {"kv_cache_dtype": "int8"}),
        ("dory", {"kv_cache_dtype": "int8"}),
        ("deepseek_v3", {"quantization": "int8"}),
    ],
    ids=str,
)
def test_rounding_moves_the_typical_logprob_little(tmp_path, family, settings):
    """A close choice of experts or of tokens may go the other way, so the median is compared."""
    model, prompt = save_family(tmp_path, family), LONG_PROMPTS[0]
    expected = logprobs_after(model, prompt[:1], prompt[1:])[range(len(prompt) - 1), prompt[1:]]
    engine = local.load(tmp_path, **settings).create_engine(local.NoPeers())
    request = Request("scored", tuple(prompt), SamplingParams(2, prompt_logprobs=0))
    ((first, _),) = local.run(engine, [request])
    ours = torch.tensor([token.logprob for token in first.prefill_stats.prompt_logprobs])
    assert (ours - expected).abs().median() < expected.std() / 10
