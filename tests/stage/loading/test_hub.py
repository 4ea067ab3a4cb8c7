"""Models by their hub id, from a mock hub on loopback, through the real client library."""

import hashlib
import json
import os
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from tests.support.models.checkpoints import edit_config, save_dense
from tests.support.serving.cluster import SERVE, serve

pytestmark = pytest.mark.slow

COMMIT, SHARD = "a" * 40, "weights/part[1].safetensors"


class Handler(BaseHTTPRequestHandler):
    """The hub has `org/model`, and `org/gated`, whose files it lists but does not give."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").split("/")
        _, _, name, action, revision, *path = parts
        folder = self.server.folder
        files = {
            str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()
        }
        if name not in ("model", "gated"):
            self.answer(404, headers={"X-Error-Code": "RepoNotFound"})
        elif revision not in ("main", COMMIT):
            self.answer(404, headers={"X-Error-Code": "RevisionNotFound"})
        elif action == "revision":
            listed = [{"rfilename": each} for each in files]
            self.answer(
                200, json.dumps({"id": f"org/{name}", "sha": COMMIT, "siblings": listed}).encode()
            )
        elif action == "tree":
            tree = [
                {"type": "file", "path": p, "size": len(c), "oid": etag(c)}
                for p, c in files.items()
            ]
            self.answer(200, json.dumps(tree).encode())
        elif name == "gated":
            self.answer(403, headers={"X-Error-Code": "GatedRepo"})
        else:
            self.send_file("/".join(path), files.get("/".join(path)))

    do_HEAD = do_GET

    def send_file(self, path, content):
        if content is None:
            self.answer(404, headers={"X-Error-Code": "EntryNotFound"})
        elif wanted := self.headers["Range"]:
            first, last = map(int, wanted.removeprefix("bytes=").split("-"))
            self.answer(206, content[first : last + 1])
        else:
            self.server.fetched += [path] * (self.command == "GET")
            self.answer(200, content, {"ETag": etag(content)})

    def answer(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            **(headers or {}),
        }.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def etag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    """One shard has an odd name in a folder, and the index does not name `consolidated`."""
    save_dense(folder := tmp_path_factory.mktemp("published"), shard="200KB")
    index, first = folder / "model.safetensors.index.json", min(folder.glob("*.safetensors"))
    index.write_text(index.read_text().replace(first.name, SHARD))
    (folder / "weights").mkdir()
    shutil.copy(first.rename(folder / SHARD), folder / "consolidated.safetensors")
    return folder


@pytest.fixture
def hub(published, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.folder, server.fetched = shutil.copytree(published, tmp_path / "hub"), []
        own = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
        }
        others = {k: v for k, v in os.environ.items() if not k.lower().startswith(("hf_", "http"))}
        server.environment = others | own
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def refusal(hub, *arguments, **variables):
    command = [*SERVE, *arguments, "--port", "0", "--device", "cpu"]
    ended = subprocess.run(
        command, env=hub.environment | variables, capture_output=True, text=True, timeout=100
    )
    assert ended.returncode == 1 and "Traceback" not in ended.stderr
    assert not [name for name in hub.fetched if name.endswith(".safetensors")]
    return ended.stderr.splitlines()[-1]


def switch_off(hub):
    hub.shutdown()
    hub.server_close()


def test_the_shards_that_the_index_names_are_fetched_and_then_no_network_is_needed(hub):
    def reply(**variables):
        with serve(
            "org/model", "--both", 1, "--dtype", "float32", env=hub.environment | variables
        ) as server:
            return server.complete("Hi")["token_ids"]

    first = reply()
    assert SHARD in hub.fetched and "consolidated.safetensors" not in hub.fetched
    assert len(set(hub.fetched)) == len(hub.fetched)
    switch_off(hub)
    assert reply() == reply(HF_HUB_OFFLINE="1") == first


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"model_type": "mamba"}, "the architecture 'mamba'"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quant_method 'hqq'"),
        ({"rope_scaling": {"type": "dynamic"}}, "RoPE type 'dynamic'"),
        ({"intermediate_size": 32}, "down_proj.weight has shape [64, 96]"),
    ],
    ids=lambda value: str(value)[:18],
)
def test_a_model_is_refused_before_its_weights_are_fetched(hub, changes, words):
    edit_config(hub.folder, **changes)
    assert words in refusal(hub, "org/model")


def test_an_adapter_is_refused_before_any_weights_are_fetched(hub):
    (hub.folder / "adapter_config.json").write_text('{"peft_type": "LORA"}')
    (hub.folder / "adapter_model.safetensors").write_text("weights")
    assert "has an adapter (adapter_config.json)" in refusal(hub, "org/model")


def test_a_missing_tokenizer_is_refused_before_the_download(hub):
    (hub.folder / "tokenizer.json").unlink()
    assert "has no tokenizer.json" in refusal(hub, "org/model")


def test_a_flag_that_contradicts_the_stored_type_is_refused_before_the_download(hub):
    edit_config(hub.folder, quantization_config={"quant_method": "fp8"})
    assert "stored as fp8" in refusal(hub, "org/model", "--quantization", "int8")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["org/gated"], "is gated; accept its terms"),
        (["org/other"], "was not found on the hub"),
        (["org/not/a name"], "was not found on the hub"),
        (["org/model", "--revision", "v9"], "has no revision v9"),
    ],
    ids=str,
)
def test_each_refusal_of_the_hub_has_its_own_message(hub, arguments, words):
    assert words in refusal(hub, *arguments)


def test_a_model_that_is_not_cached_says_why_it_cannot_be_fetched(hub):
    assert "HF_HUB_OFFLINE is set" in refusal(hub, "org/model", HF_HUB_OFFLINE="1")
    switch_off(hub)
    assert "the hub cannot be reached" in refusal(hub, "org/model")
