"""Measure, on one core, a few layers of large models' shapes with random weights.

Run it on a quiet machine with 8 GiB free: .venv/bin/python scripts/bench/cpu/engine/large_models.py
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # read at import

import argparse
import gc
import sys
import timeit
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import psutil
import torch
from torch import Tensor

from stage.api import SamplingParams
from stage.cache.layout import PageLayout, pages_for
from stage.devices.cpu import CpuDevice
from stage.kernels.base import NO_WINDOW, KeyNorm, KVPool, LatentShape, SharedKey
from stage.kernels.cpu import CpuKernels, fastest_dtype
from stage.kernels.quantization import Weight
from stage.layers.weight_loader import WeightLoader
from stage.loading.weight_reader import release_freed_memory
from stage.models.checkpoint import Checkpoint
from stage.settings import StageSettings
from stage.startup.stage import Stage

sys.path.append(str(Path(__file__).parents[2]))
from lib import DEEPSEEK_SHAPE, GPT_OSS_SHAPE
from lib.decoding import decode, steady
from lib.rates import memory_rate
from lib.tables import markdown, spread

STEPS, CONTEXT, EXPERTS = 8, 16, 16
# A step reads only the chosen experts, so fewer of them change its time little.
SHRUNK = {"num_hidden_layers": 2, "vocab_size": 1024}
DEEPSEEK = {"n_routed_experts": EXPERTS, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
NVFP4 = {"quantization_config": {"quant_method": "modelopt", "quant_algo": "NVFP4"}}
GPT_OSS = {"num_local_experts": EXPERTS}
MODELS = {
    "DeepSeek V3, FP8": (DEEPSEEK_SHAPE, DEEPSEEK),
    "DeepSeek V3, NVFP4": (DEEPSEEK_SHAPE, DEEPSEEK | NVFP4),
    "gpt-oss, bfloat16": (GPT_OSS_SHAPE, GPT_OSS | {"quantization_config": None}),
    "gpt-oss, MXFP4": (GPT_OSS_SHAPE, GPT_OSS),
}
V3_2, HEADS = LatentShape(512, 64, index_heads=64, index_dim=128, top_k=2048), 128


def resident_bytes() -> int:
    gc.collect()
    release_freed_memory()
    return psutil.Process().memory_info().rss


def step_row(folder: Path, changes: dict, dtype: str, rounds: int) -> list[str]:
    sizes, rounded = list[tuple[str, int]](), WeightLoader._rounded

    def counted(loader: WeightLoader, name: str, weight: Weight) -> Weight:
        stored = rounded(loader, name, weight)
        tensors = [stored] if isinstance(stored, Tensor) else vars(stored).values()
        sizes.append((name, sum(x.nbytes for x in tensors if torch.is_tensor(x) and not x.is_meta)))
        return stored

    settings = {"dtype": dtype, "load_format": "dummy", "kv_tokens": 128, "max_num_seqs": 1}
    before = resident_bytes()
    with mock.patch.object(WeightLoader, "_rounded", counted):
        chosen = StageSettings(hf_overrides=SHRUNK | changes, **settings)
        stage = Stage(Checkpoint(folder), chosen, CpuDevice(2**35))
    resident, experts = resident_bytes() - before, stage.model.config.experts
    share = experts.routing.top_k / experts.count
    read = sum(size * (share if ".experts." in name else 1) for name, size in sizes)
    engine, times, shares = stage.create_engine(SimpleNamespace(poll=list)), [], []
    for _ in range(rounds):
        with steady(engine, 1, CONTEXT, SamplingParams(4 * STEPS)):
            times.append(timeit.timeit(lambda: decode(engine, STEPS), number=1) / STEPS)
        shares.append(100 * read / times[-1] / memory_rate())
    milliseconds, stored = [1e3 * each for each in times], sum(size for _, size in sizes)
    return [
        f"{read / 1e6:.0f}",
        spread(milliseconds),
        spread(shares, 0),
        f"{resident / stored:.2f}",
    ]


def attention_steps(dtype: torch.dtype, context: int) -> list[Callable[[], Any]]:
    """Return one layer's attention in a step of DeepSeek V3.2, without and with its indexer."""
    kernels, pages = CpuKernels(dtype), pages_for(context)
    layout = PageLayout(1, 1, V3_2.width, dtype.itemsize, vectors=1)
    stored = kernels.allocate_pages((pages, *layout.shape), dtype).normal_()
    table, rope = torch.randperm(pages).int()[None, None], torch.rand(1, context, 2, 32)
    pool = KVPool(stored, table, rope, HEADS, (NO_WINDOW,))
    spans = np.array([[context - 1, context, 0, 0]], np.int32)
    metadata = torch.from_numpy(kernels.build_attn_metadata(pool, spans, 1, is_decode=True))
    attention = kernels.attention(pool, metadata, is_decode=True)

    def inputs(heads: int, dim: int, norm: KeyNorm) -> SharedKey:
        shapes = (1, heads, dim), (1, heads, V3_2.rope_dim), (1, dim + V3_2.rope_dim)
        return SharedKey(*(torch.randn(each).to(dtype) for each in shapes), norm)

    latent = inputs(HEADS, V3_2.rank, KeyNorm(torch.ones(V3_2.rank), None, 1e-6))
    index = inputs(V3_2.index_heads, 64, KeyNorm(*torch.randn(2, V3_2.index_dim), 1e-6))
    weights = torch.randn(1, V3_2.index_heads).to(dtype)

    def sparse() -> Tensor:
        chosen = attention.choose_tokens(index, weights, 0, V3_2.top_k)
        return attention.attend_latent(latent, 0, 0.1, chosen)

    return [lambda: attention.attend_latent(latent, 0, 0.1, None), sparse]


def attention_row(dtype: torch.dtype, context: int, rounds: int) -> list[str]:
    steps = attention_steps(dtype, context)
    timed = [[1e3 * timeit.timeit(step, number=1) for step in steps] for _ in range(1 + rounds)]
    dense, sparse = zip(*timed[1:], strict=True)  # the first round may compile
    ratios = [b / a for a, b in timed[1:]]
    return [f"{context:,}", spread(dense), spread(sparse), spread(ratios, 2)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", default="", metavar="TEXT", help="only those named with it")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--dtype", default=fastest_dtype())
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    print(f"{args.dtype}, {memory_rate() / 1e9:.1f} GB/s\n")
    dtype = getattr(torch, args.dtype)
    rows = [attention_row(dtype, times * V3_2.top_k, args.rounds) for times in (1, 4, 16)]
    print(markdown(["context", "dense, ms", "with the indexer, ms", "ratio"], rows), end="\n\n")
    chosen = ((name, model) for name, model in MODELS.items() if args.models in name)
    rows = [[name, *step_row(*model, args.dtype, args.rounds)] for name, model in chosen]
    header = ["read in a step, MB", "step, ms", "% of the memory rate", "resident, over stored"]
    print(markdown(["shape", *header], rows))


if __name__ == "__main__":
    main()
