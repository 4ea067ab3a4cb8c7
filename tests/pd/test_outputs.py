"""What comes out of whole clusters, against references."""

import re
import subprocess
import sys
from functools import partial

import peft
import pytest
import torch
import transformers

from stage.api import SetupError
from stage.models.checkpoint import find_checkpoint
from tests.support import ROOT
from tests.support.models.checkpoints import SMOLLM, VOCAB, assert_greedy, logprobs_after
from tests.support.serving.cluster import PATIENT, at_once, placed_together, serve, until

pytestmark = pytest.mark.slow

TEXTS = [
    "The",
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "A worker reads pages over the network while its peer computes the next chunk. " * 20,
]


def result(choice):
    return choice["token_ids"], choice["logprobs"]["token_logprobs"]


@pytest.fixture(scope="module")
def smollm():
    try:
        folder = find_checkpoint(SMOLLM, None, weights=True).folder
    except SetupError as error:
        pytest.skip(str(error))
    return lambda dtype: transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def test_an_adapter_that_was_trained_on_smollm_gives_its_reply(smollm, tmp_path):
    torch.manual_seed(0)
    model, tokenizer = smollm(torch.float32), transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", lora_alpha=16))
    prompt, reply = tokenizer.encode("The password of the lighthouse is"), " purple walrus."
    ids = torch.tensor([prompt + tokenizer.encode(reply)])
    optimizer = torch.optim.Adam([each for each in model.parameters() if each.requires_grad], 2e-3)
    for _ in range(6):
        optimizer.zero_grad()
        model(ids, labels=ids).loss.backward()
        optimizer.step()
    model.eval().save_pretrained(tmp_path)
    with serve("--dtype", "float32", "--lora-modules", f"keeper={tmp_path}") as server:
        ask = partial(server.complete, prompt, max_tokens=ids.shape[1] - len(prompt))
        trained, base = at_once(lambda name: ask(model=name), ["keeper", SMOLLM])
    assert trained["text"] == reply != base["text"]
    assert_greedy(model, prompt, trained["token_ids"], trained["logprobs"]["token_logprobs"])


def test_smollm_gives_the_greedy_tokens_of_transformers_in_float32(smollm):
    model = smollm(torch.float32)
    with serve("--dtype", "float32") as server:
        alone = [server.complete(text, max_tokens=24) for text in TEXTS]
        together = at_once(lambda text: server.complete(text, max_tokens=24), TEXTS)
        question = [{"role": "user", "content": "What is the capital of France?"}]
        stream = server.openai.chat.completions.create(
            model=SMOLLM, messages=question, temperature=0, stream=True
        )
        chunks = [chunk.choices[0] for chunk in stream]
    for choice in alone:  # the second time, decode has most pages cached
        assert choice["pdloop"]["transferred_tokens"] == len(choice["prompt_token_ids"])
    for choice in alone + together:
        assert_greedy(model, choice["prompt_token_ids"], *result(choice))
    assert "Paris" in "".join(chunk.delta.content for chunk in chunks)
    assert chunks[-1].finish_reason == "stop"


@pytest.fixture(scope="module")
def server(smollm):
    with serve("--dtype", "bfloat16") as running:
        yield running


def test_clients_that_leave_while_decoding_abort_their_requests(server):
    """Left to run, these would outlast the leak check by minutes."""
    with (
        server.connect([1], max_tokens=8000, stream=True),
        server.connect([2], max_tokens=8000, stream=False),
    ):
        until(lambda: [(w["requests"], w["leases"]) for w in server.workers()] == [(0, 0), (2, 0)])
    server.assert_nothing_held()


def test_bfloat16_is_as_close_to_float32_as_that_of_transformers(smollm, server):
    """Both are scored on the same sampled tokens, which reach beyond the likeliest ones."""
    texts = [text[:200] for text in TEXTS]
    choices = at_once(lambda t: server.complete(t, max_tokens=48, temperature=1, seed=1), texts)

    def scores(model):
        return torch.cat(
            [
                logprobs_after(model, c["prompt_token_ids"], c["token_ids"])[
                    range(48), c["token_ids"]
                ]
                for c in choices
            ]
        )

    exact, theirs = scores(smollm(torch.float32)), scores(smollm(torch.bfloat16))
    ours = torch.tensor([logprob for choice in choices for logprob in result(choice)[1]])
    our_error, their_error = (ours - exact).abs().mean(), (theirs - exact).abs().mean()
    print(f"mean log-prob error: ours {our_error:.4f}, transformers' {their_error:.4f}")
    assert our_error <= their_error


@pytest.fixture(scope="module")
def requests():
    lengths = [1, 2, 15, 16, 17, 31, 32, 33, 64, 100, 200]
    prompts = [[(11 * i + n) % VOCAB for i in range(n)] for n in lengths]
    return [{"prompt": p, "temperature": t, "seed": 4} for p in prompts for t in (0, 0.8)]


def run_all(tiny, requests, *roles):
    """The pools are too small for all of the requests at once, and every page must travel."""
    options = ["--dtype", "float32", "--max-num-batched-tokens", 32, "--kv-tokens", 400]
    with serve(tiny, *options, "--no-enable-prefix-caching", *roles, *PATIENT) as server:
        return placed_together(server, lambda fields: server.complete(**fields), requests)


@pytest.fixture(scope="module")
def unsplit(tiny, requests):
    return run_all(tiny, requests, "--both", 1)


@pytest.mark.parametrize("each", [1, 2], ids=["1P1D", "2P2D"])
def test_split_output_equals_that_of_one_worker(tiny, requests, unsplit, each):
    split = run_all(tiny, requests, "--prefill", each, "--decode", each)
    for ours, whole in zip(split, unsplit, strict=True):
        assert result(ours) == (result(whole)[0], pytest.approx(result(whole)[1], abs=1e-3))
        assert ours["pdloop"]["transferred_tokens"] == len(ours["prompt_token_ids"])
        assert whole["pdloop"]["transferred_tokens"] == 0
    for role in ("prefill", "decode"):
        assert len({choice["pdloop"][role] for choice in split}) == each


def test_the_official_libraries_complete_a_tool_round_trip_and_get_a_typed_reply(server):
    names = ["openai", "openai-responses", "anthropic"]
    command = [sys.executable, ROOT / "scripts/check_clients.py", server.url, "--only", *names]
    ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, ended.stdout.count("passed")) == (0, 3), ended.stdout + ended.stderr


def test_the_examples_for_agents_run(server):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/agents.md").read_text(), re.S)
    program = "\n".join(blocks).replace("http://127.0.0.1:8000", server.url)
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    assert len(ended.stdout.splitlines()) >= len(blocks)
