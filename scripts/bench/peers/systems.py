"""The servers that compare.py measures, and how each is started."""

import sys
from ctypes.util import find_library
from dataclasses import dataclass, field
from pathlib import Path

from stage.api import SetupError

from peers.loads import AZURE, CLOSED, LOADS, LONG, POISSON

CORES = {0, 1}
CONTEXT = 4096  # vLLM's limit on prompt plus output
SPLIT, SPLIT_INT8, ADAPTIVE = "pdloop split", "pdloop split int8", "pdloop adaptive"
PDLOOP, VLLM, LLAMA_BF16, LLAMA_Q8 = "pdloop", "vLLM", "llama.cpp bf16", "llama.cpp Q8_0"


@dataclass(frozen=True)
class System:
    name: str
    family: str
    command: list[object]
    loads: tuple[str, ...] = LOADS
    environment: dict[str, str] = field(default_factory=dict)
    outdone_at: tuple[str, ...] = ()  # loads at which another setting of the family is better


def pdloop(model: str) -> list[System]:
    serve: list[object] = [sys.executable, "-m", "pdloop", "serve", model]
    return [
        System(SPLIT, PDLOOP, serve),
        System(SPLIT_INT8, PDLOOP, [*serve, "--quantization", "int8", "--kv-cache-dtype", "int8"]),
        System(ADAPTIVE, PDLOOP, [*serve, "--placement", "adaptive"], (AZURE,)),
    ]


def vllm(python: Path, model: str, dtype: str) -> list[System]:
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
    serve += ["--model", model, "--dtype", dtype, "--max-model-len", CONTEXT]
    small = [*serve, "--max-num-batched-tokens", 48, "--max-num-seqs", 16]
    return [
        System("vLLM defaults", VLLM, serve, LOADS, environment),
        System("vLLM 48-token batches", VLLM, small, LOADS, environment, (LONG, *POISSON)),
    ]


def llama(server: Path, gguf: Path, family: str) -> list[System]:
    serve: list[object] = [server.absolute(), "-m", gguf]
    serve += ["-t", 2, "-np", 8, "-c", 32768, "--cache-ram", 0]
    return [
        System(f"{family} -fa {fa}", family, [*serve, "-fa", fa], CLOSED) for fa in ("on", "off")
    ]
