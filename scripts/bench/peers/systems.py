"""The servers that compare.py measures, and how each is started."""

import sys
from ctypes.util import find_library
from dataclasses import dataclass, field
from pathlib import Path

from stage.api import SetupError

CORES = {0, 1}
AZURE, SHORT, LONG = LOADS = ("azure", "short", "long")
SPLIT, BOTH = "pdloop split", "pdloop --both 1"
PDLOOP, VLLM, LLAMA = "pdloop", "vLLM", "llama.cpp"


@dataclass(frozen=True)
class System:
    name: str
    family: str
    command: list[object]
    loads: tuple[str, ...] = LOADS
    environment: dict[str, str] = field(default_factory=dict)


def pdloop(model: str) -> list[System]:
    serve: list[object] = [sys.executable, "-m", "pdloop", "serve", model, "--dtype", "bfloat16"]
    return [
        System(SPLIT, PDLOOP, serve),
        System(BOTH, PDLOOP, [*serve, "--both", 1], (SHORT, LONG)),
        System("pdloop adaptive", PDLOOP, [*serve, "--placement", "adaptive"], (AZURE,)),
    ]


def vllm(python: Path, model: str) -> list[System]:
    # Not resolved: an environment's python is a link to one outside it.
    openmp = python.absolute().parents[1] / "lib" / "libiomp5.so"
    tcmalloc = find_library("tcmalloc_minimal")
    if not openmp.is_file():
        raise SetupError(f"{openmp} is missing, and vLLM is slower without it; add intel-openmp")
    if not tcmalloc:
        raise SetupError("vLLM is slower without tcmalloc; install libtcmalloc-minimal4")
    environment = {
        "LD_PRELOAD": f"{tcmalloc}:{openmp}",
        "VLLM_CPU_OMP_THREADS_BIND": "0-1",
        "VLLM_CPU_KVCACHE_SPACE": "2",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_USE_AOT_COMPILE": "0",  # else it fails to load its cache, and compiles at each start
    }
    serve: list[object] = [python.absolute(), "-m", "vllm.entrypoints.openai.api_server"]
    serve += ["--model", model, "--dtype", "bfloat16", "--max-model-len", 4096]
    small = ["--max-num-batched-tokens", 48, "--max-num-seqs", 16]
    return [
        System("vLLM defaults", VLLM, serve, environment=environment),
        System("vLLM 48-token batches", VLLM, [*serve, *small], environment=environment),
    ]


def llama(server: Path, gguf: Path) -> list[System]:
    serve: list[object] = [server.absolute(), "-m", gguf]
    serve += ["-t", 2, "-np", 8, "-c", 32768, "--cache-ram", 0]
    return [System(f"llama.cpp -fa {fa}", LLAMA, [*serve, "-fa", fa]) for fa in ("on", "off")]
