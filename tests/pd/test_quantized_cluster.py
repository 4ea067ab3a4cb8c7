"""Quantised weights and 8-bit KV through a split cluster."""

import pytest

from tests.support.engines import local
from tests.support.models.checkpoints import SIZES, save_dense
from tests.support.models.quantized import (
    TOLERANCE,
)
from tests.support.serving.cluster import serve, until

pytestmark = pytest.mark.slow

OPTIONS = ["--dtype", "float32", "--kv-tokens", 1024, "--max-num-batched-tokens", 48]


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_kv_scales_travel_with_their_pages_which_take_half_the_bytes(tmp_path, kind):
    """Split equals whole for prompts around the edges of pages, cold and then cached."""
    save_dense(tmp_path, head_dim=64)
    prompts = [[(n + 7 * i) % 256 for i in range(n)] for n in (1, 15, 16, 17, 32, 33, 49)]
    engine = local.load(tmp_path, quantization=kind, kv_cache_dtype=kind).create_engine(
        local.NoPeers()
    )
    whole = local.generate(engine, prompts, max_tokens=5)
    pages = sum(-(-len(prompt) // 16) for prompt in prompts)
    elements = pages * 16 * 2 * SIZES["num_hidden_layers"] * SIZES["num_key_value_heads"] * 64
    wide_bytes = 2 * elements  # what 16-bit KV would take
    with serve(tmp_path, *OPTIONS, "--quantization", kind, "--kv-cache-dtype", kind) as server:
        for is_cached in (False, True):
            for prompt, tokens in zip(prompts, whole, strict=True):
                reply = server.post(prompt, max_tokens=5).json()
                (choice,), details = reply["choices"], reply["usage"]["prompt_tokens_details"]
                assert choice["token_ids"] == [token.id for token in tokens]
                expected = pytest.approx([token.logprob for token in tokens], abs=TOLERANCE)
                assert choice["logprobs"]["token_logprobs"] == expected
                assert details["cached_tokens"] == is_cached * ((len(prompt) - 1) // 16 * 16)
                assert choice["pdloop"]["transferred_tokens"] and not choice["pdloop"]["resumes"]
            if not is_cached:
                until(lambda: server.count("transfer_bytes") > 0.5 * wide_bytes)
                server.assert_nothing_held()
                moved = server.count("transfer_bytes")
    assert moved < 0.56 * wide_bytes
