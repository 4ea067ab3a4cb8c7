"""A hybrid model with an MTP layer on a real cluster."""

import json

import pytest

from tests.support.models.checkpoints import assert_greedy, save_tokenizer
from tests.support.models.drafting import Drafting
from tests.support.models.families import LONG_PROMPTS
from tests.support.serving.cluster import serve

pytestmark = pytest.mark.slow

# As Qwen3.5's does, it opens a thought that it leaves out of earlier turns.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\nLet me think about that.{% endif %}"
)


def test_caching_drafts_and_the_handoff_are_right_together_between_unequal_degrees(tmp_path):
    model = Drafting(tmp_path, "qwen3_5_text").model
    save_tokenizer(tmp_path, TEMPLATE)
    drafts = json.dumps({"method": "mtp", "num_speculative_tokens": 2})
    options = "--dtype", "float32", "--kv-tokens", 1024, "--prefill-tp", 2, "-sc", drafts
    settings = "--set", "stage.always_load=true", "--set", "stage.ridge_rows=1000"
    with serve(tmp_path, *options, *settings) as server:
        prompt, hits = LONG_PROMPTS[0], []
        for _ in range(3):
            reply = server.post(prompt, max_tokens=20).json()
            (choice,), details = reply["choices"], reply["usage"]["prompt_tokens_details"]
            assert_greedy(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])
            assert not choice["pdloop"]["resumes"]
            hits.append((details["cached_tokens"], choice["pdloop"]["loaded_tokens"]["peer"]))
            prompt = [*prompt, *choice["token_ids"], 7]
        assert hits == [(0, 0), (48, 16), (64, 16)]

        def usage(*turns):
            roles = ["user", "assistant"] * len(turns)
            messages = [{"role": r, "content": text} for r, text in zip(roles, turns, strict=False)]
            body = {"messages": messages, "max_tokens": 3}
            return server.http.post("/v1/chat/completions", json=body).json()["usage"]

        assert usage("a" * 62)["prompt_tokens"] == 70 + 35
        assert usage("a" * 62, "b", "c")["prompt_tokens_details"]["cached_tokens"] == 64
