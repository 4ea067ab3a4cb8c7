"""Adapters, new weights and pauses on real clusters."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
import transformers

from tests.support import ROOT
from tests.support.models.adapters import save_adapter, save_changed
from tests.support.models.checkpoints import assert_greedy, save_dense
from tests.support.models.families import PROMPTS
from tests.support.serving.cluster import PATIENT, at_once, events, serve, stopped, until
from tests.support.serving.http import HELLO, assert_refused

pytestmark = pytest.mark.slow

OPTIONS = "--dtype", "float32", "--kv-tokens", 8192
PROMPT, LONG = PROMPTS[3], 4000
LOAD, UNLOAD, UPDATE = (
    "/v1/load_lora_adapter",
    "/v1/unload_lora_adapter",
    "/update_weights_from_disk",
)


def load_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype="float32")


def assert_from(model, choice, prompt=PROMPT):
    assert_greedy(model, prompt, choice["token_ids"], choice["logprobs"]["token_logprobs"])


def change(server, path, **body):
    response = server.http.post(
        path, json={name: str(v) if hasattr(v, "parent") else v for name, v in body.items()}
    )
    assert response.status_code == 200, response.text
    return response.json()


@contextmanager
def begun(server, max_tokens=LONG, **fields):
    """Yield a stream that has its first token, as a function that returns its whole choice."""
    with server.stream(PROMPT, max_tokens=max_tokens, **fields) as response:
        chunks = events(response)
        first = next(chunks)

        def finish():
            *rest, last = chunks
            assert last == "[DONE]", last
            parts = [chunk["choices"][0] for chunk in (first, *rest)]
            logprobs = [each for part in parts for each in part["logprobs"]["token_logprobs"]]
            tokens = [token for part in parts for token in part["token_ids"]]
            return parts[-1] | {"token_ids": tokens, "logprobs": {"token_logprobs": logprobs}}

        finish.chunks = chunks
        yield finish


def assert_likeliest(model, choice, start=0, stop=None):
    """A long reply may have near ties, so each token need only be as likely as the best."""
    tokens = choice["token_ids"][:stop]
    with torch.inference_mode():
        logits = model(torch.tensor([PROMPT + tokens[:-1]])).logits[0, len(PROMPT) - 1 + start :]
    ours = torch.tensor(choice["logprobs"]["token_logprobs"][start:stop])
    torch.testing.assert_close(ours, logits.log_softmax(dim=1).amax(dim=1), atol=2e-3, rtol=0)


@pytest.fixture(scope="module")
def files(tiny, tmp_path_factory):
    """The folder and the model of the base, of its next version, and of three adapters."""
    root, base = tmp_path_factory.mktemp("files"), load_model(tiny)
    found = {
        "base": (tiny, base),
        "new": (save_changed(tiny, root / "new"), load_model(root / "new")),
    }
    return found | {
        n: (root / n, save_adapter(base, root / n, seed)) for seed, n in enumerate("abc")
    }


@pytest.fixture(scope="module")
def cluster(tiny, files):
    named = [f"{name}={files[name][0]}" for name in "abc"]
    options = *OPTIONS, *PATIENT, "--served-model-name", "base", "--max-loras", 2
    with serve(tiny, *options, "--lora-modules", *named) as running:
        yield running


@pytest.fixture
def server(cluster, tiny):
    yield cluster
    change(cluster, "/resume")
    change(cluster, UPDATE, model_path=tiny, weight_version="default")
    cluster.assert_nothing_held()


def test_more_adapters_than_slots_equal_peft_split_and_cached_and_share_no_page(server, files):
    names = ["base", "a", "b", "c"]
    assert [card.id for card in server.openai.models.list()] == names
    assert server.http.get("/v1/models/b").json()["parent"] == "base"
    for cached in (0, 80):
        replies = at_once(lambda name: server.post(PROMPT, model=name).json(), names)
        for name, reply in zip(names, replies, strict=True):
            assert_from(files[name][1], choice := reply["choices"][0])
            assert choice["pdloop"]["transferred_tokens"] and reply["model"] == name
            assert reply["usage"]["prompt_tokens_details"]["cached_tokens"] == cached
    message = server.anthropic.messages.create(model="a", messages=HELLO, max_tokens=2)
    assert message.model == "a"


def test_a_request_keeps_its_adapter_when_the_name_changes_hands_and_it_resumes(
    server, files, tmp_path
):
    folder = shutil.copytree(files["a"][0], tmp_path / "adapter")
    (folder / "adapter_config.json").write_text((folder / "adapter_config.json").read_text() + " ")
    change(server, LOAD, lora_name="x", lora_path=folder)
    with begun(server, 300, model="x") as finish:
        change(server, "/pause?mode=keep")
        shutil.copytree(files["b"][0], folder, dirs_exist_ok=True)
        change(server, LOAD, lora_name="x", lora_path=folder, load_inplace=True)
        shutil.rmtree(folder)
        for worker in server.workers():
            server.kill(worker)
        server.wait_until_whole()
        change(server, "/resume")
        assert_likeliest(files["a"][1], finish())
    assert_from(files["b"][1], server.complete(PROMPT, model="x"))
    with begun(server, model="x") as finish:
        change(server, UNLOAD, lora_name="x")
        assert_refused(server.post(PROMPT, model="x"), 404, "model", "does not exist")
        server.kill(*server.workers("decode"))
        choice = finish()
    assert choice["pdloop"]["resumes"]
    assert_likeliest(files["b"][1], choice)
    server.wait_until_whole()


def test_a_refused_change_names_its_cause_and_changes_nothing(server, files, tiny, tmp_path):
    save_adapter(save_dense(tmp_path / "wider", hidden_size=32), other := tmp_path / "other")
    save_adapter(files["base"][1], high := tmp_path / "high", r=32)
    nan = save_changed(tiny, tmp_path / "nan", edit=lambda w: w["lm_head.weight"].fill_(torch.nan))
    models = server.http.get("/v1/models").json()
    for path, body, words in [
        (LOAD, {"lora_name": "a", "lora_path": other, "load_inplace": True}, "for this model"),
        (LOAD, {"lora_name": "n", "lora_path": high}, "--max-lora-rank is 16"),
        (LOAD, {"lora_name": "a", "lora_path": files["b"][0]}, "set load_inplace"),
        (LOAD, {"lora_name": "base", "lora_path": files["b"][0]}, "is the model's"),
        (LOAD, {"lora_name": "a\nb", "lora_path": files["b"][0]}, "printable"),
        (LOAD, {"lora_name": "n", "lora_path": tiny}, "has no adapter_config.json"),
        (LOAD, {"lora_name": "n", "lora_path": "/\0"}, "cannot be opened"),
        (LOAD, {"lora_name": "n"}, "lora_path: Field required"),
        (UPDATE, {"model_path": nan}, "lm_head.weight holds NaN"),
        (UPDATE, {"model_path": tmp_path / "wider"}, "hidden_size differs"),
        (UPDATE, {"model_path": files["a"][0]}, "load it as an adapter"),
        (UPDATE, {"model_path": tmp_path / "none"}, "is not a folder"),
        (UPDATE, {"model_path": "/" + "x" * 999}, "cannot be opened"),
    ]:
        body = {name: value if value is True else str(value) for name, value in body.items()}
        assert_refused(server.http.post(path, json=body), 400, None, words)
    assert_refused(server.http.post(UNLOAD, json={"lora_name": "n"}), 404, "lora_name", "'n'")
    assert_refused(server.http.post("/pause?mode=soon"), 400, "mode", "wait, abort or keep")
    assert server.http.get("/v1/models").json() == models
    for name in ("base", "a"):
        assert_from(files[name][1], server.complete(PROMPT, model=name))


def test_an_update_lets_streams_end_holds_new_requests_and_reaches_later_workers(server, files):
    pids = [worker["pid"] for worker in server.workers()]
    with ThreadPoolExecutor() as pool, begun(server) as finish:
        body = {"model_path": files["new"][0], "weight_version": "2"}
        updating = pool.submit(change, server, UPDATE, **body)
        until(lambda: server.complete([1], max_tokens=1)["pdloop"]["weight_version"] == "2")
        assert updating.result()["weight_version"] == "2"
        choice = finish()  # which nobody was reading meanwhile
    assert (choice["pdloop"]["weight_version"], len(choice["token_ids"])) == ("default", LONG)
    assert_likeliest(files["base"][1], choice)
    assert [worker["pid"] for worker in server.workers()] == pids
    assert_from(files["new"][1], server.complete(PROMPT))
    server.kill(*server.workers("prefill"))
    server.wait_until_whole()
    assert_from(files["new"][1], choice := server.complete(PROMPTS[2]), PROMPTS[2])
    assert choice["pdloop"]["transferred_tokens"]


def test_only_keep_lets_a_reply_span_versions(server, files):
    with begun(server) as finish:
        assert change(server, "/pause?mode=keep") == {"status": "paused"}
        change(server, UPDATE, model_path=files["new"][0], weight_version="2")
        assert server.http.get("/is_paused").json() == {"is_paused": True}
        change(server, "/resume")
        choice = finish()
    old, new = choice["pdloop"]["weight_versions"]
    assert (old, new["version"]) == ({"version": "default", "first_token": 0}, "2")
    assert_likeliest(files["base"][1], choice, stop=new["first_token"])
    assert_likeliest(files["new"][1], choice, start=new["first_token"])
    assert choice["pdloop"]["resumes"] == 0


def test_abort_ends_what_runs_and_later_requests_wait_for_the_resume(server):
    with ThreadPoolExecutor() as pool, begun(server) as finish, stopped(server):
        body = {"model": "base", "messages": HELLO, "max_tokens": 9}
        message = pool.submit(server.http.post, "/v1/messages", json=body)
        until(lambda: server.sample("num_requests_waiting"))
        change(server, "/pause")
        assert finish()["finish_reason"] == "abort"
        assert message.result().status_code == 503 and "paused" in message.result().text
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(server.complete, PROMPT)
        until(lambda: server.sample("num_requests_waiting"))
        server.assert_nothing_held()
        assert not waiting.done() and server.http.get("/health").status_code == 200
        change(server, "/resume")
        assert waiting.result()["finish_reason"] == "length"


def test_wait_returns_once_streams_have_ended_unless_it_is_resumed_first(server):
    with ThreadPoolExecutor() as pool, begun(server) as finish:
        with stopped(server):
            pausing = pool.submit(server.http.post, "/pause?mode=wait")
            until(lambda: server.http.get("/is_paused").json()["is_paused"])
            change(server, "/resume")
            assert_refused(pausing.result(), 503, None, "resumed before")
        change(server, "/pause?mode=wait")
        assert server.sample("num_requests_running") == 0
        assert finish()["finish_reason"] == "length"


def test_changed_files_are_served_once_no_old_worker_is_left(tiny, files, tmp_path):
    with serve(shutil.copytree(tiny, tmp_path / "model"), *OPTIONS, *PATIENT) as server:
        save_changed(tiny, tmp_path / "model")
        server.kill(*server.workers("prefill"))
        until(lambda: "files have changed" in server.log, seconds=60)
        assert_from(files["base"][1], server.complete(PROMPT))
        with begun(server) as finish:
            server.kill(*server.workers("decode"))
            *_, last = finish.chunks
        assert "files have changed" in last["error"]["message"]
        server.wait_until_whole()
        assert_from(files["new"][1], choice := server.complete(PROMPT))
        assert re.fullmatch("[0-9a-f]{16}", choice["pdloop"]["weight_version"])
        refusal = server.http.post(LOAD, json={"lora_name": "a", "lora_path": str(files["a"][0])})
        assert_refused(refusal, 400, None, "--enable-lora")


def test_a_lone_adapter_is_served_over_its_base_whose_weights_may_change_their_type(
    tiny, files, tmp_path
):
    """Weights of another type cannot be stored in place, so their workers are replaced."""
    narrow = shutil.copytree(tiny, tmp_path / "narrow")
    load_model(tiny).bfloat16().save_pretrained(narrow)
    adapted = save_adapter(load_model(narrow), tmp_path / "adapter", r=20)
    shutil.copytree(
        tiny,
        tmp_path / "adapter",
        ignore=shutil.ignore_patterns("model*", "config*"),
        dirs_exist_ok=True,
    )
    (tmp_path / "adapter/generation_config.json").write_text('{"eos_token_id": 77}')
    with serve(tmp_path / "adapter", *OPTIONS, "--both", 1) as server:
        ended = server.complete(PROMPT, ignore_eos=False, logit_bias={77: 100})
        assert ended["finish_reason"] == "stop"
        assert_refused(
            server.http.post(UNLOAD, json={"lora_name": server.model}), 400, "lora_name", "served"
        )
        assert_refused(server.http.post("/pause", json={"mode": "keep"}), 400, "mode", "query")
        assert [each.id for each in server.openai.models.list()] == [server.model, str(narrow)]
        assert_from(adapted, server.complete(PROMPT))
        change(server, UPDATE, model_path=files["new"][0])
        assert_from(files["new"][1], server.complete(PROMPT, model=str(narrow)))


def test_a_bad_adapter_at_the_start_is_one_line(tiny, files, tmp_path):
    save_adapter(files["base"][1], tmp_path, r=32)
    with serve(tiny, *OPTIONS, "--lora-modules", f"x={tmp_path}", wait=False) as server:
        assert server.process.wait(120) == 1
        assert "the adapter 'x' cannot be loaded: its rank is 32" in server.log.splitlines()[-1]


def test_the_manuals_training_loop_raises_the_reward(tmp_path, monkeypatch):
    (code,) = re.findall(
        r"```python\n(import .*?)```", (ROOT / "docs/weights.md").read_text(), re.S
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PDLOOP_ADMIN_KEY", "secret")
    exec(code, names := {})
    assert names["history"][0] < 0.35 and names["history"][-1] > 0.75
