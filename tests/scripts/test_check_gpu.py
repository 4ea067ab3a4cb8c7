"""scripts/check_gpu.sh and its parts, as far as they run with no GPU."""

import importlib
import os
import platform
import re
import shutil
import subprocess
import sys
from importlib.metadata import packages_distributions, version
from types import SimpleNamespace

import pytest

from scripts import pack_wheels
from tests.support import ROOT
from tests.support.devices import gpu
from tests.support.models.looped import save_looped

pytestmark = [pytest.mark.slow, pytest.mark.skipif(gpu.IS_REAL, reason="run the script itself")]

# A Python that finds a GPU, lacks NIXL, and fails only the benchmark.
PRETENDER = """#!/bin/bash
case "$*" in
  "-P "*nixl*) echo nixl ;;
  -) echo "| card | 1 x A |" ;;
  *gpu/kernels.py) echo "| idle share | 1% |" >>"$CHECK_GPU_FIGURES"; exit 3 ;;
esac
"""
# As if nothing but pytest, the stage's five packages and their own needs were installed.
BARE = """
import sys, pytest
for name in "hypothesis numba llvmlite nixl zmq psutil pydantic fastapi".split():
    sys.modules[name] = None
sys.path.append("scripts/bench")
import tests.support.devices.gpu, gpu.kernels, gpu.operations
sys.exit(pytest.main())
"""


# Imports the files that it is given, and what the processes of a cluster on GPUs import.
IMPORTER = """
import glob, runpy, sys
sys.modules |= dict.fromkeys(sys.argv[1].split())
for file in [*glob.glob("tests/**/conftest.py", recursive=True), *sys.argv[2:]]:
    runpy.run_path(file)
import pdloop.cli.app, pd.cluster, pd.router.process, pd.worker.process, pd.worker.worker
import pd.grammars.builder_process, router.app, stage.devices.gpu
"""
SCRIPT = ROOT / "scripts/check_gpu.sh"


@pytest.fixture
def check(tmp_path):
    """Runs a copy of the script, which does not see whether this checkout has an archive."""
    (tmp_path / "scripts").mkdir()
    script = shutil.copy(SCRIPT, tmp_path / "scripts")

    def run(python, *parts):
        environment = os.environ | {"PYTHON": str(python)}
        return subprocess.run([script, *parts], env=environment, capture_output=True, text=True)

    return run


def executable(path, text):
    path.write_text(text)
    path.chmod(0o755)
    return path


def install(folder, *packages):
    """Write packages that are given as "name version requirement..."."""
    for name, number, *needs in map(str.split, packages):
        (info := folder / f"{name}-{number}.dist-info").mkdir(parents=True)
        lines = [f"Name: {name}", f"Version: {number}", *(f"Requires-Dist: {n}" for n in needs)]
        (info / "METADATA").write_text("\n".join(lines))
        (info / "RECORD").write_text(f"{name}.py,,\n{info.name}/METADATA,,\n../../bin/{name},,")
        (folder / f"{name}.py").touch()
    return pack_wheels.by_name([str(folder)])


@pytest.fixture
def packing(tmp_path, monkeypatch):
    """The packing script, with an archive of its own and three small packages to download."""
    packages = "fastapi 9 absent>=2", "absent 2", "pytest 99"
    monkeypatch.setattr(pack_wheels, "download", lambda folder: install(folder, *packages))
    monkeypatch.setattr(pack_wheels, "requirements", lambda: ["fastapi>=9", "pytest"])
    monkeypatch.setattr(pack_wheels, "ARCHIVE", tmp_path / "wheels/packages.tar.xz")
    monkeypatch.setattr(pack_wheels, "PYTHON", "{}.{}".format(*sys.version_info))
    monkeypatch.setattr(pack_wheels, "MACHINE", platform.machine())
    monkeypatch.setattr(sys, "path", [*sys.path])
    return pack_wheels


def test_with_no_gpu_the_triton_check_says_so_and_fails(check):
    run = check(sys.executable)
    assert run.returncode == 1 and "no torch that finds a GPU" in run.stderr


def test_the_triton_check_ends_with_one_table_and_fails_if_a_part_does(check, tmp_path):
    python = executable(tmp_path / "python", PRETENDER)
    run = check(python)
    assert run.returncode == 1
    assert re.sub(r" in \d+ s", "", run.stdout.partition("## Report\n\n")[2]).splitlines() == [
        "| what | result |",
        "|---|---|",
        "| card | 1 x A |",
        "| stage benchmark | FAILED |",
        "| handoff | skipped, for lack of nixl |",
        "| stage operations | passed |",
        "| stage tests | passed |",
        "| cluster tests | passed |",
        "| cluster benchmark | passed |",
        "| ranks | skipped, for lack of a second GPU |",
        "| idle share | 1% |",
    ]
    assert check(python, "handoff", "cluster").returncode == 0
    run = check(python, "handoff")
    assert run.returncode == 1 and "every step was skipped" in run.stderr


def test_a_part_has_the_time_that_later_ones_do_not_reserve(check, tmp_path, monkeypatch):
    python = executable(tmp_path / "python", PRETENDER)
    executable(tmp_path / "timeout", '#!/bin/bash\necho "limit $6"')
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    limits = [int(each) for each in re.findall(r"limit (\d+)", check(python).stdout)]
    assert 100 < limits[0] < limits[1] < limits[-1] <= 590
    assert int(re.search(r"limit (\d+)", check(python, "cluster").stdout)[1]) > 450


def test_parts_find_what_was_unpacked_in_a_folder_that_is_then_removed(check, tmp_path):
    (tmp_path / ".wheels").mkdir()
    (tmp_path / ".wheels/packages.tar.xz").touch()
    cases = """*--unpack*) touch "$3/unpacked" ;;
      *gpu/cluster.py) ls "${PYTHONPATH#*:}/unpacked" ;;
    esac"""
    run = check(executable(tmp_path / "python", PRETENDER.replace("esac", cases)), "cluster")
    assert run.returncode == 0
    assert not os.access(re.search(r"\S+/unpacked", run.stdout)[0], os.F_OK)


def test_all_that_the_parts_import_or_ask_for_is_packed_or_comes_with_torch():
    installed = pack_wheels.by_name(sys.path)
    there = pack_wheels.choose(installed, host={}) | pack_wheels.ASSUMED | {"pdloop"}
    asked = re.findall(r'(?:local \w+=|\$1 ".*?" \d+ )"(.*?)"', SCRIPT.read_text())
    assert set(" ".join(asked).split()) - there == {"$stage", "$tests"}
    absent = [
        module
        for module, names in packages_distributions().items()
        if there.isdisjoint(map(pack_wheels.name_of, names))
    ]
    assert {"numba", "matplotlib", "ray"} <= set(absent)
    files = set(re.findall(r"(?:tests|scripts/bench)/\S+\.py", SCRIPT.read_text()))
    subprocess.run([sys.executable, "-c", IMPORTER, " ".join(absent), *files], cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("host", "chosen"),
    [
        ([], "models hub"),
        (["models 5 hub<2", "hub 1.5"], ""),
        (["models 4 hub", "hub 2"], "models"),
        (["models 5 hub<2", "hub 0.9"], "models hub"),
    ],
    ids=["bare", "older but enough", "too old", "one that rejects what stands in"],
)
def test_a_packed_package_hides_the_hosts_only_if_a_requirement_rules_that_out(
    tmp_path, monkeypatch, host, chosen
):
    monkeypatch.setattr(pack_wheels, "requirements", lambda: ["models>=5", "hub>=1"])
    packed = install(
        tmp_path / "packed", "models 6 hub>=2 torch spare;extra=='a'", "hub 2", "spare 1"
    )
    assert pack_wheels.choose(packed, install(tmp_path / "host", *host)) == set(chosen.split())


def test_unpacking_gives_what_the_host_lacks_and_the_version_of_pdloop(packing, tmp_path, capsys):
    packing.pack()
    (target := tmp_path / "target").mkdir()
    packing.unpack(target)
    assert {path.name for path in target.glob("*.py")} == {"fastapi.py", "absent.py"}
    assert packing.by_name([str(target)])["pdloop"].version == version("pdloop")
    assert f"fastapi 9 stands in for the host's {version('fastapi')}." in capsys.readouterr().out


def test_packages_for_another_python_are_refused(packing, tmp_path, monkeypatch):
    packing.pack()
    monkeypatch.setattr(packing, "PYTHON", "3.99")
    with pytest.raises(SystemExit, match=r"the archive is for Python 3\.99"):
        packing.unpack(tmp_path)


def test_an_archive_over_the_limit_is_refused_with_the_numbers(packing, monkeypatch):
    monkeypatch.setattr(packing, "LIMIT_MB", 0)
    with pytest.raises(SystemExit, match=r"take 0\.0 MB; the limit is 0 MB"):
        packing.pack()
    assert not packing.ARCHIVE.exists()


def test_the_stage_part_needs_none_of_the_packages_of_the_cpu_or_the_cluster():
    files = "tests/stage/kernels/test_operations.py", "tests/stage/devices/test_triton_engine.py"
    command = [sys.executable, "-c", BARE, "--noconftest", "-k", "qwen2", *files]
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    assert " 1 passed" in subprocess.check_output(command, cwd=ROOT, env=environment, text=True)


def test_the_triton_benchmark_runs_through_at_a_tiny_size(tmp_path, monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "scripts/bench")
    bench = importlib.import_module("gpu.kernels")
    sizes = {"ROUNDS": 1, "STREAMS": (2,), "CONTEXT": 16, "TOKENS": 1, "COPIED_BYTES": 1024}
    for name, value in sizes.items():
        monkeypatch.setattr(bench, name, value)
    save_looped(tmp_path, "nanbeige", num_hidden_layers=1)
    monkeypatch.setenv("CHECK_GPU_FIGURES", str(figures := tmp_path / "figures"))
    bench.measure(cuda := gpu.LateCuda(), gpu.device(cuda), tmp_path, dtype="float32")
    rows = [line.split(" | ")[0] for line in capsys.readouterr().out.splitlines()]
    assert {"| greedy", "| 2"} <= set(rows)
    for figure in ("time for a token", "share of the bandwidth", "idle share"):
        assert f"| {figure}, 2 streams | " in figures.read_text()


def test_each_triton_operation_is_timed_beside_torch_at_a_tiny_size(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts/bench")
    bench = importlib.import_module("gpu.operations")
    heads = bench.HEADS._replace(heads=2, kv_heads=1, head_dim=16)
    sizes = {"HEADS": heads, "PASSES": [(2, 1, 20), (1, 20, 20)], "GATE_UP": (32, 256), "COPIES": 1}
    sizes |= {"MATMUL_ROWS": (1, 65), "EXPERTS": 2, "HIDDEN": 256, "WIDTH": 8, "EXPERT_ROWS": [3]}
    for name, value in (sizes | {"ROUTING": bench.Routing(1, True)}).items():
        monkeypatch.setattr(bench, name, value)
    monkeypatch.setenv("CHECK_GPU_FIGURES", str(figures := tmp_path / "figures"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bench.measure(gpu.LateCuda(), "bfloat16", tuning_budget=0)
    rows = dict(line[2:].split(" | ") for line in figures.read_text().splitlines())
    assert all("1.00 of torch's" in figure for figure in rows.values())
    assert "by torch._scaled_mm, untuned" in rows["gate and up for 65 rows, FP8 by 128"]
    assert {"attention of 1 x 20 of 20 tokens, fp8 KV", "experts for 3 rows, FP8 by 128"} < set(
        rows
    )


def test_the_triton_check_describes_the_card_and_the_versions(monkeypatch, capsys):
    card = SimpleNamespace(name="H100", major=9, minor=0, total_memory=80 * 2**30)
    cuda = SimpleNamespace(is_available=lambda: True, device_count=lambda: 2)
    cuda.get_device_properties = lambda _: card
    monkeypatch.setattr("torch.cuda", cuda)
    exec(re.search(r"(?s)import platform.*?(?=END)", SCRIPT.read_text())[0], {})
    card, versions = capsys.readouterr().out.splitlines()
    assert (
        card == "| card | 2 x H100, sm_90, 80 GiB |" and f"triton {version('triton')}" in versions
    )
