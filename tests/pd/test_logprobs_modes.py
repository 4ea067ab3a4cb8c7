"""What each mode reports for sampled tokens, against transformers' own logits processors."""

import pytest
import torch
import transformers

from tests.support.engines import local
from tests.support.serving.cluster import serve

pytestmark = pytest.mark.slow

PROMPT = [5, 9, 33, 9, 120, 7, 9, 33]
PARAMS = {"temperature": 0.7, "top_k": 12, "top_p": 0.8, "repetition_penalty": 1.3, "seed": 3}
PROCESSORS = [
    transformers.RepetitionPenaltyLogitsProcessor(1.3),
    transformers.TemperatureLogitsWarper(0.7),
    transformers.TopKLogitsWarper(12),
    transformers.TopPLogitsWarper(0.8),
]


@torch.inference_mode()
def expected(folder, tokens, mode, processors=PROCESSORS):
    """Return the values of the whole vocabulary, at each of a reply's tokens."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    ids, rows = torch.tensor([PROMPT + tokens]), []
    process = transformers.LogitsProcessorList(processors if "processed" in mode else [])
    for known in range(len(PROMPT), ids.shape[1]):
        rows.append(process(ids[:, :known], model(ids[:, :known]).logits[:, -1]))
    return torch.cat(rows).log_softmax(dim=1) if "logprobs" in mode else torch.cat(rows)


def assert_close(ours, theirs):
    torch.testing.assert_close(torch.tensor(ours), theirs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("mode", ["processed_logprobs", "raw_logits", "processed_logits"])
def test_a_mode_gives_transformers_values_and_changes_no_token_or_score(tiny, mode):
    ours, usual = (
        local.load(tiny, logprobs_mode=each).create_engine(local.NoPeers())
        for each in (mode, "raw_logprobs")
    )
    for temperature, processors in (0.7, PROCESSORS), (0, PROCESSORS[:1]):
        params = PARAMS | {"temperature": temperature, "max_tokens": 6, "logprobs": 15}
        (tokens,), (raw,) = (local.generate(each, [PROMPT], **params) for each in (ours, usual))
        ids = [token.id for token in tokens]
        assert ids == [token.id for token in raw]
        theirs = expected(tiny, ids, mode, processors)
        assert_close([token.logprob for token in tokens], theirs[range(6), ids])
        assert_close([[v for _, v in t.top_logprobs] for t in tokens], theirs.topk(15).values)


def test_a_tiny_temperature_makes_the_likeliest_token_certain(tiny):
    engine = local.load(tiny, logprobs_mode="processed_logprobs").create_engine(local.NoPeers())
    (tokens,) = local.generate(engine, [PROMPT], max_tokens=3, temperature=2e-38, logprobs=0)
    assert [token.logprob for token in tokens] == [0, 0, 0]


def test_a_split_cluster_with_drafts_reports_processed_logprobs_and_scores_prompts_raw(tiny):
    options = "--dtype", "float32", "--kv-tokens", 2048, "--speculate", 2
    body = PARAMS | {"prompt": PROMPT, "max_tokens": 24, "logprobs": 15, "echo": True}
    body |= {"ignore_eos": True, "return_token_ids": True}
    with serve(tiny, *options, "--logprobs-mode", "processed_logprobs") as server:
        (choice,) = server.http.post("/v1/completions", json=body).json()["choices"]
    ids, values = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    assert_close(values[len(PROMPT) :], expected(tiny, ids, "processed_logprobs")[range(24), ids])
    assert min(choice["logprobs"]["top_logprobs"][-1].values()) == -9999
    with torch.inference_mode():
        model = transformers.AutoModelForCausalLM.from_pretrained(tiny, dtype="float32")
        raw = model(torch.tensor([PROMPT[:-1]])).logits[0].log_softmax(dim=1)
    assert_close(values[1 : len(PROMPT)], raw[range(len(raw)), PROMPT[1:]])
