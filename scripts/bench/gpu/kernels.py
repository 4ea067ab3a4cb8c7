"""One GPU: a first start with its tuning, whole tokens against the memory limit, and sampling.

scripts/check_gpu.sh runs it.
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

import torch

from stage.api import PAGE_TOKENS, SamplingParams
from stage.devices.cuda import CudaRuntime
from stage.devices.cuda_graphs import CudaGraphStream
from stage.devices.gpu import GpuDevice
from stage.engine import Engine
from stage.kernels.base import (
    NO_SLOT,
    SamplingMetadata,
)
from stage.kernels.quantization import EIGHT_BIT_TYPES
from stage.models.checkpoint import Checkpoint
from stage.settings import StageSettings
from stage.startup.stage import Stage

sys.path.append(str(Path(__file__).parents[1]))
from lib import OURO_SHAPE
from lib.decoding import decode, steady
from lib.tables import markdown, report, spread

ROUNDS = 3
STREAMS, CONTEXT, TOKENS = (1, 8, 64), 256, 16
COPIED_BYTES = 2**30


def memory_rate(cuda: CudaRuntime) -> float:
    """Return the bytes that a plain copy reads and writes in a second."""
    source, target = torch.randn(2, COPIED_BYTES // 4, device=cuda.device)
    return 2 * COPIED_BYTES / cuda.seconds(lambda: target.copy_(source))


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
    engine = stage.create_engine(SimpleNamespace(poll=list))
    layers, head = stage.plan.parameters.active, stage.plan.parameters.head
    element_bytes = 1 if stage.settings.quantization else stage.model.kernels.dtype.itemsize
    weights = (layers * stage.profile.limits.loops + head) * element_bytes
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
    print(markdown([f"sampling {STREAMS[-1]} rows", "µs"], sampling_rows(cuda, stage)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", type=Path, default=OURO_SHAPE, help="a folder")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization", choices=EIGHT_BIT_TYPES)
    parser.add_argument("--kv-cache-dtype", choices=["auto", *EIGHT_BIT_TYPES], default="auto")
    options, runtime = vars(parser.parse_args()), CudaRuntime()
    measure(runtime, GpuDevice(runtime, host_memory=0, sharers=1), options.pop("model"), **options)
