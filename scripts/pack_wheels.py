#!/usr/bin/env python3
"""Pack what scripts/check_gpu.sh needs on a host with no network, beyond torch and Triton.

The result is one archive in .wheels/, for Python 3.12 and CUDA 13 on x86-64 Linux.
"""

import argparse
import lzma
import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Iterator
from importlib.metadata import Distribution, distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
ARCHIVE = ROOT / ".wheels/packages.tar.xz"
PYTHON, MACHINE, LIMIT_MB = "3.12", "x86_64", 55

ASSUMED = {"torch", "triton"}
UNUSED = {"matplotlib", "numba"}  # Only plots and the CPU's kernels import these.
FOR_TESTS = {
    "anthropic",
    "httpx",
    "hypothesis",
    "openai",
    "pytest",
    "pytest-timeout",
    "pytest-xdist",
}
# NIXL's kernels for expert parallelism are half of its wheel. The others are UCX's own benchmark,
# a client for downloads, scripts, C headers and numpy's tests.
LEFT_OUT = "nixl_ep*", "*/ucx/*perftest*", "hf_xet*", "bin", "include", "numpy/**/tests"
FILTERS = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "dict_size": 2**26}]


def name_of(requirement: str) -> str:
    return re.sub(r"[_.]", "-", re.match(r"[\w.-]+", requirement)[0].lower())


def requirements() -> list[str]:
    """Return the requirements in pyproject.toml that the check needs and a host may lack."""
    needed = [each for each in PROJECT["dependencies"] if name_of(each) not in ASSUMED | UNUSED]
    return needed + [r for r in PROJECT["optional-dependencies"]["dev"] if name_of(r) in FOR_TESTS]


def download(folder: Path) -> None:
    # llguidance has no wheel for a glibc before 2.31, and pip takes only the tags that are named.
    glibcs = [*(f"manylinux_2_{minor}" for minor in range(31, 16, -1)), "manylinux2014"]
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", folder]
    pip += ["--only-binary=:all:", "--python-version", PYTHON, "--no-warn-conflicts"]
    pip += [f"--platform={glibc}_{MACHINE}" for glibc in glibcs]
    pip += ["--upgrade", "--constraint", ROOT / "constraints.txt"]
    # NIXL's own requirements would bring torch and a build for CUDA 12.
    pin = re.search(r"(?m)^nixl(==\S+)", (ROOT / "constraints.txt").read_text())[1]
    nixl = ["--no-deps", "nixl", f"nixl-cu13{pin}"]
    for wanted in ([each for each in requirements() if name_of(each) != "nixl"], nixl):
        if subprocess.run([*pip, *wanted]).returncode:
            sys.exit("pack_wheels: pip could not fetch the packages; its reason is above")
    for pattern in LEFT_OUT:
        for path in list(folder.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


def pack() -> None:
    """Write the archive. As wheels the same files are too large, so they are compressed anew."""
    with tempfile.TemporaryDirectory() as scratch:
        download(folder := Path(scratch, "packages"))
        packed = Path(scratch, ARCHIVE.name)
        with lzma.open(packed, "w", filters=FILTERS) as xz, tarfile.open(None, "w", xz) as archive:
            archive.add(folder, ".")
        if (size_mb := packed.stat().st_size / 1e6) >= LIMIT_MB:
            sys.exit(f"pack_wheels: the packages take {size_mb:.1f} MB; the limit is {LIMIT_MB} MB")
        ARCHIVE.parent.mkdir(exist_ok=True)
        shutil.move(packed, ARCHIVE)
        print(f"{ARCHIVE} holds {len(by_name([str(folder)]))} packages in {size_mb:.1f} MB.")


def by_name(path: list[str]) -> dict[str, Distribution]:
    """Return the packages on a search path. Of two with one name, Python imports the first."""
    return {name_of(str(each.name)): each for each in reversed(list(distributions(path=path)))}


def unmet(packages: dict[str, Distribution]) -> Iterator[tuple[str, str]]:
    """Yield the names of a package and of one that it needs, for each need that is not met."""
    from packaging.requirements import Requirement

    pending, seen = [("pdloop", each) for each in requirements()], set()
    for user, text in pending:
        wanted, name = Requirement(text), name_of(text)
        if wanted.marker and not wanted.marker.evaluate({"extra": ""}):
            continue
        if name not in packages or not wanted.specifier.contains(packages[name].version, True):
            yield user, name
        elif name not in seen:
            seen.add(name)
            pending += [(name, each) for each in packages[name].requires or []]


def choose(packed: dict[str, Distribution], host: dict[str, Distribution]) -> set[str]:
    """Return the packed packages to use. The host's own stay unless a requirement rules them out.

    The packed ones fit each other, so a host's package that rejects one gives way to its own.
    """
    chosen = set()
    while True:
        needs = unmet(host | {name: packed[name] for name in chosen})
        more = {user if name in chosen else name for user, name in needs} & packed.keys()
        if more <= chosen:
            return chosen
        chosen |= more


def unpack(target: Path) -> None:
    """Fill a folder for PYTHONPATH with what this Python lacks."""
    host = by_name(sys.path)
    with tempfile.TemporaryDirectory(dir=target) as scratch, tarfile.open(ARCHIVE) as archive:
        archive.extractall(scratch, filter="data")
        sys.path.insert(0, scratch)  # `unmet` imports packaging, which the host may lack.
        chosen = choose(packed := by_name([scratch]), host)
        ours = "{}.{} on {}".format(*sys.version_info[:2], platform.machine())
        if chosen and ours != (needed := f"{PYTHON} on {MACHINE}"):
            sys.exit(f"pack_wheels: the archive is for Python {needed}, and this is {ours}")
        for name in sorted(chosen & host.keys()):
            print(f"{name} {packed[name].version} stands in for the host's {host[name].version}.")
        for file in [file for name in chosen for file in packed[name].files]:
            if ".." not in file.parts and Path(scratch, file).exists():
                (target / file).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, file).rename(target / file)
    # pdloop runs from the checkout, but its server reads the version from the metadata.
    (info := target / f"pdloop-{PROJECT['version']}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: pdloop\nVersion: {PROJECT['version']}\n")
    print(f"Unpacked {len(chosen)} of {len(packed)} packages.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unpack", type=Path, metavar="FOLDER", help=unpack.__doc__)
    folder = parser.parse_args().unpack
    unpack(folder) if folder else pack()
