"""One GPU: tuning, kernels against torch's attention and the memory limit, and whole tokens.

scripts/check_gpu.sh runs it. It always times low-bit matmuls and int8 KV. Whole tokens are in
8 bits only with --quantization and --kv-cache-dtype.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

from stage.api import PAGE_TOKENS, SamplingParams
from stage.cache.layout import PageLayout, pages_for
from stage.devices.cuda import CudaRuntime
from stage.devices.cuda_graphs import CudaGraphStream
from stage.devices.gpu import GpuDevice
from stage.engine import Engine
from stage.kernels.base import (
    NO_SLOT,
    NO_WINDOW,
    AttentionSpec,
    KVPool,
    LinearKind,
    SamplingMetadata,
)
from stage.kernels.gpu import matmul, trials
from stage.kernels.quantization import EIGHT_BIT_TYPES, FP8, QuantizedWeight, quantize
from stage.models.base import Model
from stage.models.checkpoint import Checkpoint
from stage.settings import StageSettings
from stage.startup import Stage

sys.path.append(str(Path(__file__).parents[1]))
from lib import OURO_SHAPE
from lib.decoding import decode, steady
from lib.tables import markdown, report, spread

ROUNDS = 3
LAYERS = 16  # that a timed pass sweeps, so that KV comes from memory and not from the cache
# (sequences, new tokens of each, all its tokens)
PASSES = [(1, 1, 1024), (1, 1, 16384), (16, 1, 1024), (64, 1, 256), (1, 2048, 2048)]
STREAMS, CONTEXT, TOKENS = (1, 8, 64), 256, 16
MATMUL_ROWS = 1, 2048
COPIED_BYTES = 2**30


def memory_rate(cuda: CudaRuntime) -> float:
    """Return the bytes that a plain copy reads and writes in a second."""
    source, target = torch.randn(2, COPIED_BYTES // 4, device=cuda.device)
    return 2 * COPIED_BYTES / cuda.seconds(lambda: target.copy_(source))


def attention_row(cuda: CudaRuntime, model: Model, rate: float, shape: tuple) -> list[str]:
    """Time both attentions. Ours also applies RoPE and writes pages; torch gets ready KV."""
    (sequences, new, tokens), config, kernels = shape, model.config, model.kernels
    count, like = pages_for(tokens), {"dtype": kernels.dtype, "device": cuda.device}
    layout = PageLayout(LAYERS, config.num_kv_heads, config.head_dim, kernels.dtype.itemsize)
    pages = torch.randn(sequences * count + 1, *layout.shape, **like)
    tables = torch.randperm(sequences * count).view(sequences, count).to(cuda.device, torch.int32)
    pool = KVPool(pages, tables, model.cos_sin_cache(tokens), config.num_heads, (NO_WINDOW,))
    spans = np.array([(tokens - new, tokens, 0, slot) for slot in range(sequences)], np.int32)
    built = kernels.build_attn_metadata(pool, spans, sequences * new, is_decode=new == 1)
    attn_metadata = torch.from_numpy(built).to(cuda.device)
    width = (config.num_heads + 2 * config.num_kv_heads) * config.head_dim
    qkv = torch.randn(sequences * new, width, **like)
    spec = AttentionSpec(config.head_dim**-0.5)

    def seconds(pool: KVPool) -> float:
        attend = kernels.attention(pool, attn_metadata, is_decode=new == 1)
        return cuda.seconds(lambda: [attend(qkv, layer, spec) for layer in range(LAYERS)]) / LAYERS

    ours, in_int8 = seconds(pool), seconds(trials.in_eight_bits(pool, torch.int8))

    q = torch.randn(sequences, config.num_heads, new, config.head_dim, **like)
    kv = torch.randn(LAYERS, 2, sequences, config.num_kv_heads, tokens, config.head_dim, **like)
    how = {"is_causal": new > 1, "enable_gqa": config.num_heads > config.num_kv_heads}
    theirs = cuda.seconds(lambda: [scaled_dot_product_attention(q, k, v, **how) for k, v in kv])
    theirs, limit = theirs / LAYERS, kv[0].nbytes / rate
    return [
        f"{sequences} x {new:,} of {tokens:,} tokens",
        *(f"{each * 1e6:,.1f}" for each in (ours, theirs, limit)),
        f"{ours / theirs:.2f}",
        f"{limit / ours:.0%}",
        f"{in_int8 * 1e6:,.1f}",
    ]


def matmul_rows(cuda: CudaRuntime, model: Model, rate: float) -> Iterator[list[str]]:
    """Time the model's gate and up in each format, with the fastest candidate."""
    config, kernels = model.config, model.kernels
    outputs, inputs = 2 * config.intermediate_size, config.hidden_size
    plain = torch.randn(outputs, inputs, dtype=kernels.dtype, device=cuda.device)
    int8, groups = quantize(plain, torch.int8), -(-inputs // 128)
    scales, zeros = int8.scales.half().repeat(1, groups), int8.values[:, :groups] & 15
    formats = {
        "unquantised": plain,
        "int8": int8,
        "FP8": quantize(plain, FP8),
        "int4 by 128": QuantizedWeight(int8.values[:, ::2], scales, 128, bits=4, zeros=zeros),
    }
    for name, weight in formats.items():
        copies = (weight[torch.arange(outputs)] for _ in range(LAYERS))
        layers = [kernels.linear(each, None, LinearKind.SILU_GATED) for each in copies]
        times = [fastest_seconds(cuda, layers, plain.new_ones(n, inputs)) for n in MATMUL_ROWS]
        reached = layers[0].weight.nbytes / rate / times[0]
        report(f"share of the bandwidth, {name} matmul", f"{reached:.0%}")
        yield [name, *(f"{each * 1e6:,.1f}" for each in times), f"{reached:.0%}"]


def fastest_seconds(cuda: CudaRuntime, layers: list[matmul.Linear], x: torch.Tensor) -> float:
    first, times = layers[0], []
    for candidate in first.candidates(len(x)):
        with mock.patch.dict(first.context.choices, {first.operation(len(x)): candidate}):
            times.append(cuda.seconds(lambda: [layer(x) for layer in layers]))
    return min(times) / len(layers)


def sampling_rows(cuda: CudaRuntime, stage: Stage) -> Iterator[list[str]]:
    kernels, tables = stage.model.kernels, stage.buffers.sampling
    logits = 3 * torch.randn(
        STREAMS[-1], tables.counts.shape[1], dtype=kernels.dtype, device=cuda.device
    )
    ways = {"greedy": (0.0, 0, 1.0), "top-p": (1.0, 0, 0.9), "top-k and top-p": (1.0, 50, 0.9)}
    for name, how in ways.items():
        fields = *how, 0.0, 1.0, 0.0, 0.0, NO_SLOT, NO_SLOT, 1, 0, 0
        columns = (torch.full([len(logits)], value, device=cuda.device) for value in fields)
        took = cuda.seconds(partial(kernels.sample, logits, SamplingMetadata(*columns), tables))
        yield [name, f"{took * 1e6:,.1f}"]


def token_seconds(cuda: CudaRuntime, engine: Engine, streams: int) -> tuple[float, float]:
    """Return the seconds of a token, and those of its calls when they are repeated with no engine.

    The device is taken to be idle for the difference.
    """
    calls, run = [], CudaGraphStream.run

    def recorded(*given: object) -> object:
        calls.append(given)
        return run(*given)

    def timed(work: Callable[[], object]) -> float:
        cuda.event().synchronize()
        began = time.perf_counter()
        work()
        cuda.event().synchronize()
        return (time.perf_counter() - began) / TOKENS

    with steady(engine, streams, CONTEXT - TOKENS, SamplingParams(CONTEXT, top_p=0.9)):
        with mock.patch.object(CudaGraphStream, "run", recorded):
            served_s = timed(lambda: decode(engine, TOKENS))
        return served_s, timed(lambda: [run(*given) for given in calls])


def token_rows(cuda: CudaRuntime, stage: Stage, rate: float) -> Iterator[list[str]]:
    engine, config = stage.create_engine(SimpleNamespace(poll=list)), stage.model.config
    head = config.vocab_size * config.hidden_size
    layers = config.parameters - head * (1 if config.tie_embeddings else 2)
    element_bytes = 1 if stage.settings.quantization else stage.model.kernels.dtype.itemsize
    weights = (layers * stage.profile.loops + head) * element_bytes
    for streams in STREAMS:
        rounds = (token_seconds(cuda, engine, streams) for _ in range(ROUNDS))
        served, alone = zip(*rounds, strict=True)
        limit = (
            weights + stage.buffers.kv.pages[0].nbytes * streams * CONTEXT / PAGE_TOKENS
        ) / rate
        figures = {
            "time for a token": f"{spread([each * 1e3 for each in served], 2)} ms",
            "share of the bandwidth": f"{limit / median(served):.0%}",
            "idle share": f"{max(0, 1 - median(alone) / median(served)):.1%}",
        }
        for name, value in figures.items():
            report(f"{name}, {streams} stream{'s' * (streams > 1)}", value)
        yield [str(streams), *figures.values()]


@torch.inference_mode()
def measure(cuda: CudaRuntime, device: GpuDevice, folder: Path, **types: str) -> None:
    room, began = STREAMS[-1] * (CONTEXT + 8 * TOKENS), time.perf_counter()
    settings = StageSettings(load_format="dummy", kv_tokens=room, max_num_seqs=STREAMS[-1], **types)
    stage = Stage(Checkpoint(folder), settings, device)
    started_s, rate = time.perf_counter() - began, memory_rate(cuda)
    report("model", f"{folder.name} in {stage.settings.dtype}, started in {started_s:.0f} s")
    report("bandwidth of a copy", f"{rate / 1e9:,.0f} GB/s")
    header = ["streams", "a token", "share of the bandwidth", "idle"]
    print(markdown(header, token_rows(cuda, stage, rate)), "\n")
    choices = stage.model.kernels.context.choices
    print(markdown(["operation", "chosen"], ((k, str(v)) for k, v in choices.items())), "\n")
    header = ["attention of one layer", "ours, µs", "torch", "KV at that rate", "ratio", "reached"]
    header += ["ours with int8 KV"]
    print(markdown(header, [attention_row(cuda, stage.model, rate, each) for each in PASSES]), "\n")
    header = ["gate and up", *(f"µs for {rows:,}" for rows in MATMUL_ROWS), "reached for 1"]
    print(markdown(header, matmul_rows(cuda, stage.model, rate)), "\n")
    print(markdown([f"sampling {STREAMS[-1]} rows", "µs"], sampling_rows(cuda, stage)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, default=OURO_SHAPE, help="a folder")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization", choices=EIGHT_BIT_TYPES)
    parser.add_argument("--kv-cache-dtype", choices=["auto", *EIGHT_BIT_TYPES], default="auto")
    options, runtime = vars(parser.parse_args()), CudaRuntime()
    measure(runtime, GpuDevice(runtime, host_memory=0, sharers=1), options.pop("model"), **options)
