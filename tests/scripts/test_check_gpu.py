"""scripts/check_gpu.sh and its parts, as far as they run with no GPU."""

import importlib
import os
import subprocess
import sys

import pytest

from tests.support import ROOT, gpu
from tests.support.looped import save_looped

pytestmark = [pytest.mark.slow, pytest.mark.skipif(gpu.IS_REAL, reason="run the script itself")]

# A Python that finds a GPU, lacks NIXL, and fails only the benchmark.
PRETENDER = """#!/bin/bash
case "$*" in
  "-I "*nixl*) echo nixl ;;
  *gpu/kernels.py) exit 3 ;;
esac
"""
# As if nothing but pytest, the stage's five packages and their own needs were installed.
BARE = """
import sys, pytest
for name in "hypothesis numba llvmlite nixl zmq msgspec psutil pydantic fastapi".split():
    sys.modules[name] = None
sys.path.append("scripts/bench")
import tests.support.gpu, gpu.kernels
sys.exit(pytest.main())
"""


def check(python, *parts):
    command, environment = [ROOT / "scripts/check_gpu.sh", *parts], {"PYTHON": str(python)}
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_with_no_gpu_the_triton_check_says_so_and_fails():
    run = check(sys.executable)
    assert run.returncode == 1 and "no torch that finds a GPU" in run.stderr


def test_the_triton_check_names_what_it_skips_and_fails_if_a_part_does(tmp_path):
    python = tmp_path / "python"
    python.write_text(PRETENDER)
    python.chmod(0o755)
    run = check(python)
    assert run.returncode == 1
    for line in ("stage benchmark: FAILED", "handoff: skipped, for lack of nixl", "tests: passed"):
        assert line in run.stdout
    assert check(python, "handoff", "cluster").returncode == 0


def test_the_stage_part_needs_only_pytest_and_its_five_packages():
    files = "tests/stage/kernels/test_operations.py", "tests/stage/devices/test_triton_engine.py"
    command = [sys.executable, "-c", BARE, "--noconftest", "-k", "mistral", *files]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert " 1 passed" in subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_the_triton_benchmark_runs_through_at_a_tiny_size(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts/bench")
    bench = importlib.import_module("gpu.kernels")
    sizes = {"ROUNDS": 1, "REPEATS": 1, "LAYERS": 1, "PASSES": [(2, 1, 20), (1, 20, 20)]}
    sizes |= {"STREAMS": (2,), "PROMPT": 2, "OUTPUTS": 2, "COPIED_BYTES": 1024}
    for name, value in sizes.items():
        monkeypatch.setattr(bench, name, value)
    save_looped(tmp_path, "nanbeige", num_hidden_layers=1)
    bench.report(gpu.LateCuda(), tmp_path, "float32")
    rows = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()]
    assert {"| 2 x 1 of 20 tokens", "| 1 x 20 of 20 tokens", "| greedy", "| 2"} <= set(rows)
