"""Which GPU each worker gets. This process starts no CUDA of its own."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cache

from stage.api import SetupError

_VISIBLE = "CUDA_VISIBLE_DEVICES"
_COUNT = "import torch; print(torch.cuda.is_available() and torch.cuda.device_count() or 0)"


@dataclass(frozen=True)
class GpuShare:
    name: str  # as CUDA_VISIBLE_DEVICES spells it
    sharers: int

    def apply_to(self, environment: MutableMapping[str, str]) -> None:
        """Into that of its worker, to which it is the only GPU."""
        environment[_VISIBLE] = self.name
        # Without NVLink, UCX would by default read through host memory and TCP.
        environment.setdefault("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "on")
        # It would also for memory from torch's other allocators, which peers cannot map.
        for variable in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):
            environment.pop(variable, None)


def visible(device: str) -> list[str]:
    """None if the workers are to run on the CPU."""
    count, listed = 0 if device == "cpu" else _count(), os.environ.get(_VISIBLE)
    if device == "cuda" and not count:
        hidden = "" if listed is None else f" with {_VISIBLE}={listed}"
        raise SetupError(
            f"--device cuda finds no GPU{hidden}; check that `nvidia-smi` shows one and that "
            "torch is a CUDA build, or use --device cpu"
        )
    # CUDA takes the listed GPUs up to the first that it does not know.
    names = range(count) if listed is None else listed.split(",")[:count]
    return [str(name).strip() for name in names]


def assign(names: list[str], slots: Iterable[int], held: Mapping[int, str]) -> dict[int, str]:
    """Each place keeps the GPU that it holds, or takes the first of those with the fewest."""
    slots = list(slots) if names else []
    taken = {slot: held[slot] for slot in slots if slot in held}
    for slot in slots:
        if slot not in taken:
            taken[slot] = min(names, key=list(taken.values()).count)
    return taken


@cache
def _count() -> int:
    """As a worker's torch sees it. A host with no driver is spared the seconds of that import."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    answer = subprocess.run([sys.executable, "-P", "-c", _COUNT], capture_output=True, text=True)
    if answer.returncode:
        cause = answer.stderr.strip().rpartition("\n")[2]
        raise SetupError(f"cannot count the GPUs ({cause}); mend torch, or use --device cpu")
    return int(answer.stdout.split()[-1])
