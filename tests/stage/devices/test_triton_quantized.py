"""Quantised checkpoints on the GPU path, against the models that they stand for."""

import pytest

from tests.support.devices import gpu
from tests.support.engines import local
from tests.support.models.families import save_family
from tests.support.models.quantized import MAIN_WAYS, WAYS, assert_serves, save_quantized

pytestmark = pytest.mark.slow

# The interpreter takes milliseconds for each head of each layer. The second layer is dense.
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
SMALL |= {"num_experts": 3, "moe_intermediate_size": 32}


@pytest.mark.parametrize("way", [*MAIN_WAYS, "modelopt nvfp4", "gptq reordered by layer"])
def test_triton_gives_the_logprobs_of_the_dequantised_model(tmp_path, way):
    """In the last way, no two parts can be fused."""
    save_family(tmp_path / "plain", "qwen3_moe", **SMALL)
    folder, dequantized = save_quantized(tmp_path / "plain", tmp_path, WAYS[way])
    stage = local.load(folder, gpu.device(), max_num_batched_tokens=48, max_num_seqs=1)
    assert_serves(stage, dequantized, max_tokens=2)
