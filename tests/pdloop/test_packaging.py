"""An install outside the checkout has all that it needs."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.support import ROOT
from tests.support.serving import cluster
from tests.support.serving.agents import TOOLS
from tests.support.serving.http import chat

pytestmark = pytest.mark.slow

PACKAGES = ("pdloop/", "pd/", "router/", "stage/", "transport/")


def run(*command, cwd=None):
    ended = subprocess.run(list(map(str, command)), cwd=cwd, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="this is no git checkout")
def test_a_wheel_built_from_a_git_url_serves_a_tool_call_and_the_page(tiny, tmp_path, monkeypatch):
    """The new environment borrows this one's dependencies, but not its link to the checkout."""
    source, home = tmp_path / "source", tmp_path / "environment"
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT).split()
    names = [name for name in listed if (ROOT / name).is_file()]
    for name in names:
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, source / name)
    author = "-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false"
    for step in (["init"], ["add", "."], ["commit", "--no-verify", "-m", "all"]):
        run("git", *author, *step, cwd=source)

    pip, offline = [sys.executable, "-m", "pip"], ["--no-deps", "--no-index"]
    run(*pip, "wheel", *offline, "--no-build-isolation", f"git+{source.as_uri()}", cwd=tmp_path)
    run(sys.executable, "-m", "venv", "--without-pip", home)
    run(*pip, "--python", home / "bin/python", "install", *offline, *tmp_path.glob("*.whl"))
    shutil.rmtree(source)
    (installed,) = home.glob("lib/*/site-packages")
    (installed / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    assert not [n for n in names if n.startswith(PACKAGES) and not (installed / n).is_file()]

    monkeypatch.setattr(cluster, "SERVE", [str(home / "bin/pdloop"), "serve"])
    monkeypatch.delenv("PYTHONPATH", raising=False)
    options = "--kv-tokens", 1024, "--set", "stage.kernels=reference"  # nothing to compile
    with cluster.serve(tiny, *options, cwd=tmp_path) as server:
        assert len(server.complete("hello")["token_ids"]) == 16
        reply = chat(server, tools=TOOLS[1:], tool_choice="required", max_tokens=99).json()
        assert reply["choices"][0]["message"]["tool_calls"][0]["function"]["name"] == "clock"
        assert "<title>pdloop</title>" in server.http.get("/").text
    assert str(installed) in run(
        home / "bin/python", "-c", "import router; print(router)", cwd=home
    )
