"""One family for each layout of the cache through a split cluster, against transformers."""

import json

import pytest

from tests.support.models import families
from tests.support.models.checkpoints import assert_greedy, edit_config
from tests.support.models.families import LONG_PROMPTS, PROMPTS, save_family
from tests.support.serving.cluster import at_once, serve

pytestmark = pytest.mark.slow


# Full attention, a window, both, keys that change with the context's length, and latent KV.
@pytest.mark.parametrize("family", ["qwen3", "mistral", "gemma3_text", "phi3", "deepseek_v32"])
def test_each_layout_gives_the_tokens_of_transformers_cold_and_cached(tmp_path, family):
    """YaRN is turned on by a flag, and only the tokenizer names an end of the text."""
    model, options = save_family(tmp_path, family), ["--dtype", "float32", "--kv-tokens", 1024]
    if family == "qwen3":
        edit_config(tmp_path, rope_parameters={"rope_theta": 500.0}, eos_token_id=None)
        (tmp_path / "generation_config.json").unlink()
        options += ["--hf-overrides", json.dumps({"rope_scaling": families.YARN})]
    prompts = [*LONG_PROMPTS, PROMPTS[2]]  # whose reply makes LongRoPE change its factors
    with serve(tmp_path, *options, "--max-num-batched-tokens", 48) as server:
        for cached in (0, 1):
            replies = at_once(lambda prompt: server.post(prompt, max_tokens=20).json(), prompts)
            for prompt, reply in zip(prompts, replies, strict=True):
                (choice,), details = reply["choices"], reply["usage"]["prompt_tokens_details"]
                assert_greedy(
                    model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"]
                )
                assert details["cached_tokens"] == cached * (len(prompt) // 16 * 16)
                assert choice["pdloop"]["transferred_tokens"] and not choice["pdloop"]["resumes"]
        ended = server.complete("a", ignore_eos=False, logit_bias={0: 100})
        assert (ended["token_ids"], ended["finish_reason"]) == ([0], "stop")
