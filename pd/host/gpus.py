"""Assigning GPUs to workers' ranks, without initialising CUDA in this process."""

import ctypes
import os
import subprocess
import sys
from collections import Counter
from collections.abc import Mapping, MutableMapping
from dataclasses import dataclass
from functools import cache

from pd.host.resources import warn_once
from stage.api import SetupError

_VISIBLE_DEVICES = "CUDA_VISIBLE_DEVICES"
_COUNT = "import torch; print(torch.cuda.is_available() and torch.cuda.device_count() or 0)"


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
    """Return the names of the usable GPUs. The list is empty if workers are to run on the CPU."""
    count, listed = 0 if device == "cpu" else _count(), os.environ.get(_VISIBLE_DEVICES)
    if device == "cuda" and not count:
        hidden = "" if listed is None else f" with {_VISIBLE_DEVICES}={listed}"
        raise SetupError(
            f"--device cuda finds no GPU{hidden}; check that `nvidia-smi` shows one and that "
            "torch is a CUDA build, or use --device cpu"
        )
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
def _count() -> int:
    """Count the GPUs that a worker's torch sees. Without a driver, skip torch's slow import."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    result = subprocess.run([sys.executable, "-P", "-c", _COUNT], capture_output=True, text=True)
    if result.returncode:
        cause = result.stderr.strip().rpartition("\n")[2]
        raise SetupError(f"cannot count the GPUs ({cause}); repair torch, or use --device cpu")
    return int(result.stdout.split()[-1])
