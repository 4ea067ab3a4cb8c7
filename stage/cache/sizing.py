"""Sizes the KV pool to a worker's memory, and the longest request to that pool."""

from dataclasses import dataclass, replace

from stage.api import PAGE_TOKENS, SetupError
from stage.cache.layout import pages_for
from stage.settings import StageSettings

_GIB = 2**30
_DEFAULT_POOL = 2 * _GIB  # the most that a pool in host memory takes unless it is given a size
_DEFAULT_GPU_PAGES = 2**18  # likewise on a GPU, where a tiny model would get millions
OVERHEAD = _GIB // 2  # the interpreter, torch and a batch's activations
_GPU_OVERHEAD = _GIB  # what torch cannot count: the context, loaded kernels, graphs and UCX
_FOR_ADAPTERS = "for adapters (see --max-loras, --max-lora-rank and stage.lora_experts)"


@dataclass(frozen=True)
class MemoryNeeds:
    """The sizes, in bytes, from which the size of a pool follows."""

    weights: int
    narrow_weights: int  # if those that are stored in a narrower type stay in it
    page: int  # of 16 tokens, which take a page in each cache group
    row: int  # of the hidden states that go with those pages
    offloaded: int = 0  # this rank's share of the host memory for cached pages
    states: int = 0  # of the pages that the pool has besides, for one sequence's recurrent states
    frames: int = 0  # the room in which the tower encodes; a GPU's is measured instead
    adapters: int = 0  # the slots for them


@dataclass(frozen=True)
class GpuMemory:
    total: int
    available: int  # what other processes leave
    sharers: int  # the workers on this GPU, this one included
    peak: int | None  # of the weights and a trial run, once that has been measured


def fit_host(settings: StageSettings, needs: MemoryNeeds, memory: int) -> StageSettings:
    page_cost = round(needs.page * (1 + settings.swap_share))
    fixed = {"for weights": needs.narrow_weights, "to run": OVERHEAD}
    states = round(needs.states * (1 + settings.swap_share))
    fixed |= {"for recurrent states": states} if states else {}
    fixed |= {"for images (see --mm-processor-kwargs)": needs.frames} if needs.frames else {}
    fixed |= {_FOR_ADAPTERS: needs.adapters} if needs.adapters else {}
    fixed |= {"for --kv-offloading-size": needs.offloaded} if needs.offloaded else {}
    pool = "for KV and its swap space", page_cost, _DEFAULT_POOL // needs.page
    pages = _pages(settings, "memory", memory, fixed, *pool)
    return replace(settings, kv_tokens=pages * PAGE_TOKENS)


def fit_gpu(
    settings: StageSettings, needs: MemoryNeeds, gpu: GpuMemory, host: int
) -> StageSettings:
    """Size a pool to a share of the whole GPU, so that it does not matter who starts first."""
    running = max(0, (gpu.peak or 0) - needs.weights - needs.adapters)
    fixed = {"for weights": needs.weights, "to run": running + _GPU_OVERHEAD}
    fixed |= {"for recurrent states": needs.states} if needs.states else {}
    fixed |= {_FOR_ADAPTERS: needs.adapters} if needs.adapters else {}
    pool = "for KV", needs.page + needs.row, _DEFAULT_GPU_PAGES
    pages = _pages(settings, "GPU memory", gpu.total // gpu.sharers, fixed, *pool)
    wanted = sum(fixed.values()) - _GPU_OVERHEAD + pages * (needs.page + needs.row)
    if wanted > gpu.available:
        lower = "--gpu-memory-utilization" if settings.kv_tokens is None else "--kv-tokens"
        raise SetupError(
            f"too little GPU memory: a worker needs {_gib(wanted)}, but other processes leave "
            f"{_gib(gpu.available)} of the GPU's {_gib(gpu.total)}; end them, or lower {lower}"
        )
    swapped = round(settings.swap_share * (pages * needs.page + needs.states))
    if (copies := swapped + needs.offloaded) > host:
        lower = "--kv-offloading-size" if needs.offloaded else "stage.swap_space"
        raise SetupError(
            f"too little memory: a worker needs {_gib(copies)} of the host's for copies of KV, "
            f"but its share is {_gib(host)}; lower {lower}"
        )
    return replace(settings, kv_tokens=pages * PAGE_TOKENS)


def _pages(
    settings: StageSettings,
    kind: str,
    share: int,
    fixed: dict[str, int],
    purpose: str,
    page_cost: int,
    default_max: int,
) -> int:
    """Return the pool's pages, or raise. An explicit size ignores `gpu_memory_utilization`."""
    if settings.kv_tokens is None:
        share = int(share * settings.gpu_memory_utilization)
    fitting = (share - sum(fixed.values())) // page_cost
    pages = pages_for(settings.kv_tokens or 0) or max(1, min(default_max, fitting))
    if pages <= fitting:
        return pages
    tokens = fitting * PAGE_TOKENS
    cure = f"lower --kv-tokens to {tokens}" if tokens > 0 else "choose a smaller model"
    if settings.kv_tokens is None and settings.gpu_memory_utilization < 1:
        cure = f"raise --gpu-memory-utilization, {cure}"
    if "for recurrent states" in fixed and settings.speculate:
        cure = f"lower --speculate, {cure}"
    if "for --kv-offloading-size" in fixed:
        cure = f"lower --kv-offloading-size, {cure}"
    parts = ", ".join(f"{_gib(size)} {what}" for what, size in fixed.items())
    raise SetupError(
        f"too little {kind}: a worker needs {parts} and {_gib(pages * page_cost)} {purpose}, "
        f"but its share is {_gib(share)}; {cure}, or start fewer workers"
    )


def tier_bytes(flag: str, gib: float, page: int) -> int:
    """Return the size of a tier, and refuse one that is too small to be of any use."""
    if 0 < (size := gib * _GIB) < 2 * page:
        raise SetupError(f"{flag} {gib:g} GiB is less than two pages of {page} bytes; raise it")
    return int(size)


def _gib(size: int) -> str:
    return f"{size / _GIB:.2f} GiB"


def resolve_max_model_len(asked: int | None, context: int, pool: int) -> int:
    """Return the limit on prompt plus output. An explicit one is met or refused, never lowered."""
    if asked is None:
        return min(context, pool)
    if asked > context:
        raise SetupError(
            f"--max-model-len {asked} exceeds the model's context; use {context} or less"
        )
    if asked > pool:
        raise SetupError(
            f"--max-model-len {asked} exceeds the KV pool of {pool} tokens; "
            "lower it, or raise --kv-tokens"
        )
    return asked
