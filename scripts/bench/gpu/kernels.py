"""One GPU: kernels against torch's attention and the memory limit, and graphs against eager.

scripts/check_gpu.sh runs it.
"""

import argparse
import random
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import torch
from torch.nn.functional import scaled_dot_product_attention

from stage.api import Request, SamplingParams
from stage.cache.layout import PageLayout, pages_for
from stage.devices.cuda import CudaRuntime, Work
from stage.devices.gpu import GpuDevice
from stage.engine import Engine
from stage.kernels.base import AttentionSpan, KVPool, SamplingMetadata
from stage.models.base import Model
from stage.models.checkpoint import Checkpoint
from stage.settings import StageSettings
from stage.startup import Stage

sys.path.append(str(Path(__file__).parents[1]))
from lib import OURO_SHAPE
from lib.tables import markdown, spread

ROUNDS, REPEATS = 5, 10
LAYERS = 16  # that a timed pass sweeps, so that KV comes from memory and not from the cache
# (sequences, new tokens of each, all its tokens)
PASSES = [(1, 1, 1024), (1, 1, 16384), (16, 1, 1024), (64, 1, 256), (1, 2048, 2048)]
STREAMS, PROMPT, OUTPUTS = (1, 8, 64), 128, 24
COPIED_BYTES = 2**30


class Switchable(CudaRuntime):
    """This runtime can launch a graph's kernels one by one instead."""

    is_eager = False

    def capture(self, work: Work, pool: object) -> Work:
        replay = super().capture(work, pool)
        return lambda: work() if self.is_eager else replay()


@torch.inference_mode()
def seconds(cuda: CudaRuntime, work: Callable[[], object]) -> float:
    """Time the work as a graph, so that launches cost nothing."""

    def without_outputs() -> tuple[()]:
        work()
        return ()

    replay, times = cuda.capture(without_outputs, cuda.graph_pool()), []
    for _ in range(ROUNDS):
        began = time.perf_counter()
        for _ in range(REPEATS):
            cuda.launch(replay)
        cuda.event().synchronize()
        times.append((time.perf_counter() - began) / REPEATS)
    return median(times)


def memory_rate(cuda: CudaRuntime) -> float:
    """Return the bytes that a plain copy reads and writes in a second."""
    source, target = torch.randn(2, COPIED_BYTES // 4, device=cuda.device)
    return 2 * COPIED_BYTES / seconds(cuda, lambda: target.copy_(source))


def attention_row(cuda: CudaRuntime, model: Model, rate: float, shape: tuple) -> list[str]:
    """Time both attentions. Ours also applies RoPE and writes pages; torch gets ready KV."""
    (sequences, new, tokens), config, kernels = shape, model.config, model.kernels
    count, like = pages_for(tokens), {"dtype": kernels.dtype, "device": cuda.device}
    layout = PageLayout(LAYERS, config.num_kv_heads, config.head_dim, kernels.dtype.itemsize)
    pages = torch.randn(sequences * count + 1, *layout.shape, **like)
    pool = KVPool(pages, model.cos_sin_cache(tokens), config.num_heads, tokens)
    tables = torch.randperm(sequences * count).view(sequences, count).tolist()
    spans = [AttentionSpan(tokens - new, tokens, 0, table) for table in tables]
    attn_metadata = torch.from_numpy(kernels.build_attn_metadata(pool, spans, sequences * new))
    attend = kernels.attention(pool, attn_metadata.to(cuda.device))
    width = (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
    qkv = torch.randn(sequences * new, width, **like)
    ours = seconds(cuda, lambda: [attend(qkv, layer) for layer in range(LAYERS)]) / LAYERS

    q = torch.randn(sequences, config.num_heads, new, config.head_dim, **like)
    kv = torch.randn(LAYERS, 2, sequences, config.num_kv_heads, tokens, config.head_dim, **like)
    how = {"is_causal": new > 1, "enable_gqa": config.num_heads > config.num_kv_heads}
    theirs = seconds(cuda, lambda: [scaled_dot_product_attention(q, k, v, **how) for k, v in kv])
    theirs, limit = theirs / LAYERS, kv[0].nbytes / rate
    return [
        f"{sequences} x {new:,} of {tokens:,} tokens",
        *(f"{each * 1e6:,.1f}" for each in (ours, theirs, limit)),
        f"{ours / theirs:.2f}",
        f"{limit / ours:.0%}",
    ]


def sampling_rows(cuda: CudaRuntime, model: Model) -> Iterator[list[str]]:
    logits = 3 * torch.randn(STREAMS[-1], model.config.vocab_size, device=cuda.device)
    ways = {"greedy": (0.0, 0, 1.0), "sampled": (1.0, 0, 1.0), "top-k and top-p": (1.0, 50, 0.9)}
    for name, how in ways.items():
        columns = (torch.full([len(logits)], value, device=cuda.device) for value in (*how, 0.0, 1))
        metadata = SamplingMetadata(*columns)
        took = seconds(cuda, lambda metadata=metadata: model.kernels.sample(logits, metadata))
        yield [name, f"{took * 1e6:,.1f}"]


def step_ms(engine: Engine, streams: int, vocab: int) -> float:
    """Return the milliseconds of a step, timed from when every stream has its first token."""
    params = SamplingParams(OUTPUTS, temperature=0)
    for stream in range(streams):
        engine.add(Request(str(stream), tuple(random.choices(range(vocab), k=PROMPT)), params))
    waiting = set(engine.requests)
    while waiting:
        waiting -= {output.request_id for output in engine.step()}
    began, made = time.perf_counter(), 0
    while engine.requests or not engine.idle:
        made += len(engine.step())
    return (time.perf_counter() - began) / made * streams * 1e3


def step_rows(cuda: Switchable, stage: Stage, rate: float) -> Iterator[list[str]]:
    engine, config = stage.create_engine(SimpleNamespace(poll=list)), stage.model.config
    head = config.vocab_size * config.hidden_size
    layers = config.parameters - head * (1 if config.tie_embeddings else 2)
    weights = layers * stage.profile.loops + head
    for streams in STREAMS:
        times: dict[bool, list[float]] = {True: [], False: []}
        for cuda.is_eager in [True, False] * 3:
            times[cuda.is_eager].append(step_ms(engine, streams, config.vocab_size))
        kv = stage.buffers.kv.pages[0].nbytes * streams * pages_for(PROMPT + OUTPUTS // 2)
        limit = (weights * stage.model.kernels.dtype.itemsize + kv) / rate * 1e3
        eager, graphs = map(median, times.values())
        figures = f"{eager / graphs:.2f}", f"{limit:.2f}", f"{limit / graphs:.0%}"
        yield [str(streams), *(spread(each, 2) for each in times.values()), *figures]


def report(cuda: Switchable, folder: Path, dtype: str) -> None:
    room = STREAMS[-1] * (PROMPT + 2 * OUTPUTS)
    settings = StageSettings(dtype=dtype, load_format="dummy", kv_tokens=room)
    stage = Stage(Checkpoint(folder), settings, GpuDevice(cuda, host_memory=0, sharers=1))
    rate = memory_rate(cuda)
    print(f"{folder.name} in {stage.settings.dtype}; a copy moves {rate / 1e9:,.0f} GB/s\n")
    header = ["attention of one layer", "ours, µs", "torch", "KV at that rate", "ratio", "reached"]
    print(markdown(header, [attention_row(cuda, stage.model, rate, each) for each in PASSES]), "\n")
    print(markdown([f"sampling {STREAMS[-1]} rows", "µs"], sampling_rows(cuda, stage.model)), "\n")
    header = ["streams", "eager, ms a token", "graphs", "ratio", "memory limit", "reached"]
    print(markdown(header, step_rows(cuda, stage, rate)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, default=OURO_SHAPE, help="a folder")
    parser.add_argument("--dtype", default="auto")
    args = parser.parse_args()
    report(Switchable(), args.model, args.dtype)
