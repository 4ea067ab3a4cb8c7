"""Assigning GPUs to workers' ranks, without initialising CUDA in this process."""

import ctypes
import errno
import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from pd.host.resources import warn_once
from stage.api import SetupError

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_GPU_NAME = re.compile(r"\s*([0-9]|GPU-|MIG-)")
_ROOT = Path("/")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"  # on the PCI bus
_ADVICE = "see `nvidia-smi` and docs/gpu.md, or use --device cpu"
_COUNT = """
import json, warnings, torch
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
said = [str(each.message) for each in caught]
print(json.dumps([count, torch.__version__, torch.version.cuda, said]))
"""


@dataclass(frozen=True)
class GpuShare:
    group: str  # the worker's GPUs in the order of its ranks, as CUDA_VISIBLE_DEVICES lists them
    sharers: int  # the number of ranks on this rank's GPU

    def apply_to(self, environment: MutableMapping[str, str]) -> None:
        """Show a rank the GPUs of its worker. It uses the one whose index is its rank."""
        environment[_VISIBLE_DEVICES] = self.group
        # Without NVLink, UCX would by default read through host memory and TCP.
        environment.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        # UCX would do the same for memory from torch's other allocators, which peers cannot map.
        for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
            environment.pop(variable, None)
        # UCX's cache would keep a dead peer's pool allocated. `transport.cuda_ipc` takes its place.
        environment.setdefault("UCX_CUDA_IPC_CACHE", "n")


def visible(device: str) -> list[str]:
    """Return the names of the usable GPUs. The list is empty if workers are to run on the CPU.

    `auto` means the CPU only where no GPU was given, so that a broken one does not go unnoticed.
    """
    listed = os.environ.get(_VISIBLE_DEVICES)
    is_hidden = listed is not None and not _GPU_NAME.match(listed)  # such as "" or "-1"
    if device == "cpu" or (device == "auto" and is_hidden):
        return []
    count, cause = (0, "that hides them all") if is_hidden else _count()
    setting = "" if listed is None else f" with {_VISIBLE_DEVICES}={listed}"
    if not count and device == "cuda":
        raise SetupError(f"--device cuda finds no GPU{setting} ({cause}); {_ADVICE}")
    if not count and _has_nvidia_device():
        raise SetupError(f"this host's NVIDIA GPU cannot be used{setting} ({cause}); {_ADVICE}")
    # CUDA takes the listed GPUs up to the first that it does not know.
    names = range(count) if listed is None else listed.split(",")[:count]
    return [str(name).strip() for name in names]


def check_degree(degree: int, gpus: int) -> None:
    """Workers may share a GPU, but NCCL allows no two ranks of one worker on it."""
    if degree > gpus:
        raise SetupError(
            f"a worker of {degree} ranks needs {degree} GPUs, but this host has {gpus}; "
            f"lower --tensor-parallel-size, --prefill-tp and --decode-tp to {gpus} or less"
        )


def assign(
    names: list[str], degrees: Mapping[int, int], held: Mapping[int, list[str]]
) -> dict[int, list[str]]:
    """Return each slot's GPUs: those that it holds, or else the first with the fewest ranks."""
    assigned = {slot: held[slot] for slot in degrees if slot in held}
    for slot, degree in degrees.items():
        if names and slot not in assigned:
            check_degree(degree, len(names))
            assigned[slot] = sorted(names, key=count_ranks(assigned).__getitem__)[:degree]
    ranks = count_ranks(assigned)
    if any(len(own) > 1 and ranks[name] > 1 for own in assigned.values() for name in own):
        warn_once(
            f"{ranks.total()} ranks share {len(names)} GPUs, so a collective waits until all its "
            "ranks have their turn; pass --both 1 for a single worker, or lower the degrees"
        )
    return assigned


def count_ranks(assigned: Mapping[int, list[str]]) -> Counter[str]:
    return Counter(name for names in assigned.values() for name in names)


@cache
def _count() -> tuple[int, str]:
    """Return how many GPUs a worker's torch can use, and if none, the cause."""
    if cause := _driver_error():  # this spares most hosts without a GPU torch's slow import
        return 0, f"{cause}; install NVIDIA's driver, or add its folder to LD_LIBRARY_PATH"
    result = subprocess.run([sys.executable, "-P", "-c", _COUNT], capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise SetupError(f"cannot count the GPUs ({cause}); repair torch, or use --device cpu")
    count, version, cuda, warnings = json.loads(result.stdout.splitlines()[-1])
    if not cuda:
        return count, f"torch {version} is built without CUDA; install a CUDA build"
    said = " ".join(" ".join(warnings).split()).partition(" (Triggered internally")[0]
    return count, f"torch {version} for CUDA {cuda} " + (f"says: {said}" if said else "sees none")


def _driver_error() -> str | None:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        return str(error)
    return None


def _has_nvidia_device() -> bool:
    """Return whether this process was given a GPU, whether or not CUDA can use it.

    A container sees all its host's cards under /sys and /proc, but only its own under /dev.
    """
    if not all(map(_is_withheld, _ROOT.glob("dev/nvidia[0-9]*"))):
        return True
    # An installed driver makes no such file under WSL, or if its kernel module has not loaded.
    cards = _ROOT.glob("sys/bus/pci/devices/*")
    return not _driver_error() and ((_ROOT / "dev/dxg").exists() or any(map(_lacks_module, cards)))


def _is_withheld(node: Path) -> bool:
    """Return whether a cgroup denies the device, as Slurm's does to a job that asked for none."""
    try:
        os.close(os.open(node, os.O_RDONLY))
    except OSError as error:
        return error.errno == errno.EPERM  # a file's mode gives EACCES
    return False


def _lacks_module(card: Path) -> bool:
    """Return whether a PCI device is an NVIDIA GPU that no module has claimed, or only nouveau."""
    try:
        vendor, kind = ((card / name).read_text() for name in ("vendor", "class"))
    except OSError:
        return False
    is_claimed = (driver := card / "driver").exists() and driver.resolve().name != "nouveau"
    return vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS) and not is_claimed
