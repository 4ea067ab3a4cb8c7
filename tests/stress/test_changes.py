"""A cluster under load, while its weights and its adapters change and its workers are killed."""

import random
import threading
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from itertools import product

import pytest
import transformers

from stage.runner.ranks import Overwrite
from tests.support.engines import local
from tests.support.models import adapters
from tests.support.models.checkpoints import VOCAB
from tests.support.serving.cluster import events, serve, until

pytestmark = pytest.mark.slow

CLIENTS, TOKENS, NAMES = 12, 24, ("a", "b", "c")
MARGIN = 0.002  # between the top two log-probs; rounding moves them by about 1e-5


def expected_replies(tiny, versions, folders, rng):
    """Return prompts with no near tie, and the tokens for each version, adapter and prompt."""
    stage = local.load(tiny, enable_lora=True, kv_tokens=8192)
    engine, hashes = stage.create_engine(local.NoPeers()), [adapters.add(stage, f) for f in folders]
    prompts = [tuple(rng.choices(range(VOCAB), k=rng.randint(1, 70))) for _ in range(40)]
    replies, unclear = {}, set()
    for version, folder in versions.items():
        engine.scheduler.drop_cache()
        stage.weights.change(Overwrite(str(folder)))
        cases = list(product([0, *hashes], prompts))
        given = [prompt for _, prompt in cases], [adapter for adapter, _ in cases]
        results = adapters.generate(engine, *given, max_tokens=TOKENS, logprobs=2)
        for (adapter, prompt), tokens in zip(cases, results, strict=True):
            replies[version, adapter, prompt] = [token.id for token in tokens]
            if any(a - b < MARGIN for (_, a), (_, b) in (token.top_logprobs for token in tokens)):
                unclear.add(prompt)
    return [prompt for prompt in prompts if prompt not in unclear], replies


def client(server, prompts, replies, seen, rng, stop):
    while not stop.is_set():
        prompt, model = rng.choice(prompts), rng.choice([None, *NAMES])
        with server.stream(prompt, max_tokens=TOKENS, model=model, n=2) as response:
            *chunks, last = events(response)
        assert last == "[DONE]", last
        choices = [chunk["choices"][0] for chunk in chunks]
        ends = [choice["pdloop"] for choice in choices if choice["finish_reason"]]
        ((version, adapter),) = {(e["weight_version"], e.get("adapter_hash", "0")) for e in ends}
        assert (adapter == "0") == (model is None)
        for index in range(2):
            tokens = [t for each in choices if each["index"] == index for t in each["token_ids"]]
            assert tokens == replies[version.split()[0], int(adapter, 16), prompt], "a wrong token"
        seen.update(["requests", *["resumed"] * any(each["resumes"] for each in ends)])
        seen[version.split()[0], adapter] = 1


def change(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text


def update(server, versions, seen, rng, stop):
    while not stop.wait(rng.uniform(0.1, 1.5)):
        version, number = rng.choice(list(versions)), seen["updates"]
        name = f"{version} {number}"
        change(
            server,
            "/update_weights_from_disk",
            model_path=str(versions[version]),
            weight_version=name,
        )
        seen["updates"] += 1


def swap(server, folders, seen, rng, stop):
    load = partial(change, server, "/v1/load_lora_adapter")
    while not stop.wait(rng.uniform(0.05, 0.5)):
        load(lora_name=rng.choice(NAMES), lora_path=str(rng.choice(folders)), load_inplace=True)
        load(lora_name="passing", lora_path=str(rng.choice(folders)))
        change(server, "/v1/unload_lora_adapter", lora_name="passing")
        seen["adapter changes"] += 3


def kill(server, seen, rng, stop):
    while not stop.wait(rng.uniform(0.5, 3)):
        server.kill(rng.choice(server.workers()))
        server.wait_until_whole()
        seen["kills"] += 1


def test_every_reply_is_that_of_the_version_and_adapter_that_it_names(tiny, tmp_path, rng, seconds):
    versions = {"default": tiny} | {
        name: adapters.save_changed(tiny, tmp_path / name, seed) for seed, name in enumerate("xy")
    }
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny)
    for seed, folder in enumerate(folders := [tmp_path / str(n) for n in range(4)]):
        adapters.save_adapter(base, folder, seed)
    prompts, replies = expected_replies(tiny, versions, folders, rng)
    options = ["--dtype", "float32", "--kv-tokens", 2048, "--routers", 2, "--log-level", "warning"]
    options += ["--prefill", 1, "--decode", 1, "--both", 1, "--prefill-tp", 2, "--max-loras", 2]
    options += ["--kv-offloading-size", 2**-8, "--kv-disk-path", tmp_path / "disk"]
    options += ["--set", "stage.always_load=true", "--lora-modules"]
    with serve(tiny, *options, *(f"{name}={folders[0]}" for name in NAMES)) as server:
        jobs = [partial(client, server, prompts, replies)] * CLIENTS
        jobs += partial(update, server, versions), partial(swap, server, folders)
        jobs.append(partial(kill, server))
        stop, tallies = threading.Event(), [Counter() for _ in jobs]

        def is_over():
            awaited = "updates", "kills", "resumed"
            has_seen_all = all(any(seen[name] for seen in tallies) for name in awaited)
            return has_seen_all or any(job.done() for job in running)

        with ThreadPoolExecutor(len(jobs)) as pool:
            running = [
                pool.submit(job, seen, random.Random(rng.random()), stop)
                for job, seen in zip(jobs, tallies, strict=True)
            ]
            try:
                wait(running, seconds * 2 / 3 if seconds < 60 else seconds, FIRST_EXCEPTION)
                until(is_over, seconds=120)
            finally:
                stop.set()
        for job in running:
            job.result()
    totals = sum(tallies, Counter())
    served = [key for key in totals if isinstance(key, tuple)]
    print({k: n for k, n in totals.items() if k not in served}, len(served), "pairs were served")
    assert len(served) > len(versions)
