"""Time one core's matmul of a few rows in each format of weights, against the memory's rate.

The shapes are the gate and up of an expert of gpt-oss and of DeepSeek V3. Copies of a weight take
turns, so that each comes from memory.

Run it on a quiet machine: .venv/bin/python scripts/bench/cpu/engine/matmuls.py
"""

import os

os.environ["OMP_NUM_THREADS"] = "1"  # read at import

import argparse
import sys
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch

from stage.kernels.base import LinearKind
from stage.kernels.cpu import CpuKernels, fastest_dtype, memory
from stage.loading.quantized.compressed_tensors import Integers
from stage.loading.quantized.fp4 import Mxfp4, Nvfp4
from stage.loading.quantized.fp8 import Fp8
from stage.loading.quantized.rounding import imitate

sys.path.append(str(Path(__file__).parents[2]))
from lib.tables import markdown

SHAPES = (5760, 2880), (4096, 7168)
SCHEMES = {
    "mxfp4": Mxfp4(),
    "nvfp4": Nvfp4(),
    "int4": Integers(4, (1, 32), is_packed=True, has_input_order=False),
    "fp8": Fp8(8, (128, 128)),
}
STREAMED_BYTES = 2**28


def rate(size: int, calls: list[Callable[[], object]], rounds: int) -> float:
    """Return the bytes a second of the median call. Most are too short to be interrupted."""
    return size / median(timeit.timeit(call, number=1) for call in calls * rounds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", action="append", choices=SCHEMES)
    parser.add_argument("--rows", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--dtype", default=fastest_dtype())
    args = parser.parse_args()
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    pieces = memory.allocate((16, STREAMED_BYTES // 16 // 4), torch.int32).fill_(1).numpy()
    table = []
    for outputs, inputs in SHAPES:
        plain = torch.randn(outputs, inputs).bfloat16()
        for name in args.only or SCHEMES:
            kernels, scheme = CpuKernels(getattr(torch, args.dtype)), SCHEMES[name]
            weight, size = imitate(plain, scheme), scheme.bytes(outputs, inputs)
            x, kind = torch.randn(args.rows, inputs).to(kernels.dtype), LinearKind.SILU_GATED
            copies = [kernels.linear(weight, None, kind) for _ in range(STREAMED_BYTES // size)]
            streamed = rate(size, [partial(copy, x) for copy in copies], args.rounds)
            reading = rate(pieces[0].nbytes, [piece.max for piece in pieces], args.rounds)
            rates = f"{size / streamed * 1e3:.2f}", f"{streamed / 1e9:.1f}", f"{reading / 1e9:.1f}"
            table.append(
                [str(scheme), f"{outputs} x {inputs}", *rates, f"{streamed / reading:.0%}"]
            )
    header = ["weights", "shape", "ms", "GB/s", "a plain read, GB/s", "reached"]
    print(f"{args.dtype}, {args.rows} rows\n\n{markdown(header, table)}")


if __name__ == "__main__":
    main()
