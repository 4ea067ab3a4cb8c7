"""A user's own modules take the place of none of ours, in any of our processes."""

import os
import subprocess
import sys

import pytest

from tests.support.serving import cluster

pytestmark = pytest.mark.slow

OURS = ["pd", "router", "stage", "transport"]
LIBRARIES = ["token", "secrets", "dataclasses", "yaml", "torch"]
PYTHON_M = [sys.executable, "-m", "pdloop"]


def plant(folder, names):
    for name in names:
        (folder / f"{name}.py").write_text("raise SystemExit('shadowed')")


@pytest.mark.parametrize("command", [PYTHON_M, cluster.SERVE[:1]], ids=["python -m", "script"])
@pytest.mark.parametrize("kind", ["modules", "packages", "folders"])
def test_the_command_ignores_the_users_folder_even_on_pythonpath(tmp_path, command, kind):
    for name in OURS:
        if kind == "modules":
            plant(tmp_path, [name])
        else:
            (tmp_path / name).mkdir()
            plant(tmp_path / name, ["__init__"] if kind == "packages" else [])
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": "."}}
    run = subprocess.run(
        [*command, "serve", "--port", "x"], capture_output=True, text=True, **where
    )
    assert run.stderr.startswith("pdloop: port cannot be 'x'")


@pytest.mark.slow
def test_python_m_serves_from_among_the_users_modules(tiny, tmp_path, monkeypatch):
    (library := tmp_path / "on the path").mkdir()
    plant(tmp_path, OURS + LIBRARIES)
    plant(library, OURS)
    monkeypatch.setattr(cluster, "SERVE", [*PYTHON_M, "serve"])
    where = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(library)}}
    with cluster.serve(tiny, "--dtype", "float32", "--kv-tokens", 64, **where) as server:
        assert server.complete([1, 2])["pdloop"]["transferred_tokens"] == 2


def test_a_script_beside_a_clone_imports_the_package_and_not_the_clones_folder(tmp_path):
    for name in ["pdloop", *OURS]:
        (tmp_path / name).mkdir()
    (script := tmp_path / "ask.py").write_text("from pdloop import Cluster, SamplingParams")
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True)
