"""scripts/check_gpu.sh and its parts, as far as they run with no GPU."""

import importlib
import os
import re
import subprocess
import sys
from importlib.metadata import version
from types import SimpleNamespace

import pytest

from tests.support import ROOT
from tests.support.devices import gpu
from tests.support.models.looped import save_looped

pytestmark = [pytest.mark.slow, pytest.mark.skipif(gpu.IS_REAL, reason="run the script itself")]

# A Python that finds a GPU, lacks NIXL, and fails only the benchmark.
PRETENDER = """#!/bin/bash
case "$*" in
  "-I "*nixl*) echo nixl ;;
  -) echo "| card | 1 x A |" ;;
  *gpu/kernels.py) echo "| idle share | 1% |" >>"$CHECK_GPU_FIGURES"; exit 3 ;;
esac
"""
# As if nothing but pytest, the stage's five packages and their own needs were installed.
BARE = """
import sys, pytest
for name in "hypothesis numba llvmlite nixl zmq msgspec psutil pydantic fastapi".split():
    sys.modules[name] = None
sys.path.append("scripts/bench")
import tests.support.devices.gpu, gpu.kernels
sys.exit(pytest.main())
"""


def check(python, *parts):
    command, environment = [ROOT / "scripts/check_gpu.sh", *parts], {"PYTHON": str(python)}
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_with_no_gpu_the_triton_check_says_so_and_fails():
    run = check(sys.executable)
    assert run.returncode == 1 and "no torch that finds a GPU" in run.stderr


def test_the_triton_check_ends_with_one_table_and_fails_if_a_part_does(tmp_path):
    python = tmp_path / "python"
    python.write_text(PRETENDER)
    python.chmod(0o755)
    run = check(python)
    assert run.returncode == 1
    assert re.sub(r" in \d+ s", "", run.stdout.partition("## Report\n\n")[2]).splitlines() == [
        "| what | result |",
        "|---|---|",
        "| card | 1 x A |",
        "| stage benchmark | FAILED |",
        "| handoff | skipped, for lack of nixl |",
        "| stage tests | passed |",
        "| cluster tests | passed |",
        "| cluster benchmark | passed |",
        "| ranks | skipped, for lack of a second GPU |",
        "| idle share | 1% |",
    ]
    assert check(python, "handoff", "cluster").returncode == 0


def test_the_stage_part_needs_only_pytest_and_its_five_packages():
    files = "tests/stage/kernels/test_operations.py", "tests/stage/devices/test_triton_engine.py"
    command = [sys.executable, "-c", BARE, "--noconftest", "-k", "mistral", *files]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert " 1 passed" in subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_the_triton_benchmark_runs_through_at_a_tiny_size(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts/bench")
    bench = importlib.import_module("gpu.kernels")
    sizes = {"ROUNDS": 1, "LAYERS": 1, "PASSES": [(2, 1, 20), (1, 20, 20)]}
    sizes |= {"STREAMS": (2,), "CONTEXT": 16, "TOKENS": 1, "COPIED_BYTES": 1024, "MATMUL_ROWS": [1]}
    for name, value in sizes.items():
        monkeypatch.setattr(bench, name, value)
    save_looped(tmp_path, "nanbeige", num_hidden_layers=1)
    monkeypatch.setenv("CHECK_GPU_FIGURES", str(figures := tmp_path / "figures"))
    bench.measure(cuda := gpu.LateCuda(), gpu.device(cuda), tmp_path, dtype="float32")
    rows = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()]
    assert {
        "| 2 x 1 of 20 tokens",
        "| 1 x 20 of 20 tokens",
        "| int4 by 128",
        "| greedy",
        "| 2",
    } <= set(rows)
    for figure in ("time for a token", "share of the bandwidth", "idle share"):
        assert f"| {figure}, 2 streams | " in figures.read_text()


def test_the_triton_check_describes_the_card_and_the_versions(monkeypatch, capsys):
    card = SimpleNamespace(name="H100", major=9, minor=0, total_memory=80 * 2**30)
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2)
    cuda.get_device_properties = lambda _: card
    monkeypatch.setattr("torch.cuda", cuda)
    exec(
        re.search(r"(?s)import platform.*?(?=END)", (ROOT / "scripts/check_gpu.sh").read_text())[0],
        {},
    )
    card, versions = capsys.readouterr().out.splitlines()
    assert (
        card == "| card | 2 x H100, sm_90, 80 GiB |" and f"triton {version('triton')}" in versions
    )
