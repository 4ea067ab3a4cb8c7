"""The GPU if there is one. Otherwise Triton's interpreter, behind a stream that runs late.

Import this before anything imports Triton, which chooses between the two at that moment.
"""

import os
import random
from collections import deque
from dataclasses import dataclass
from itertools import product

import torch

IS_REAL = torch.cuda.is_available()
if not IS_REAL:
    os.environ.setdefault("TRITON_INTERPRET", "1")

from triton.language import target_info  # noqa: E402

from stage.devices.cuda import CudaRuntime  # noqa: E402
from stage.devices.gpu import GpuDevice  # noqa: E402
from stage.kernels.gpu.attention import tiles  # noqa: E402
from stage.kernels.gpu.jit import next_power_of_2  # noqa: E402
from stage.kernels.gpu.linear import CUBLAS, MatmulTile  # noqa: E402
from tests.support.devices import arithmetic, interpreter, libraries, replay  # noqa: E402

if os.environ.get("TRITON_INTERPRET") == "1":
    arithmetic.complete()
    interpreter.hasten()
    target_info.cuda_capability_geq = replay.branching(lambda *least: least <= LateCuda.capability)
if not IS_REAL:
    libraries.stand_in_for_torch()


_LONG_BLOCKS = tiles.NARROW_TILES[0]._replace(key_bytes=2**16)


class LateCuda:
    """`CudaRuntime` on CPU tensors. What is launched runs in order, but at random later moments."""

    device = torch.device("cpu")
    name, capability, processors = "interpreter", (9, 0), 1

    def __init__(self, seed=0):
        self.pins = self.replays = self.launches = self.max_behind = 0
        self._random = random.Random(seed)
        self._queued = deque()

    def attach(self):
        pass

    def use_own_stream(self):
        pass

    def pinned(self, size):
        self.pins += 1
        return torch.zeros(size, dtype=torch.uint8)

    def free_and_total(self):
        return 2**34, 2**34

    def peak(self, work):
        return 0

    def held(self):
        return 0

    def launch(self, work):
        self._queued.append(work)
        self.launches += 1
        self.max_behind = max(self.max_behind, len(self._queued))
        self.run_some()

    def event(self):
        return _LateEvent(self, self.launches)

    def graph_pool(self):
        return []

    def capture(self, work, pool):
        self.run_until(self.launches)
        pool.append(outputs := work())

        def replay():
            self.replays += 1
            for shared in (tensor for each in pool for tensor in each):
                shared.fill_(-7)  # another graph's outputs may lie in this one's scratch memory
            for output, result in zip(outputs, work(), strict=True):
                output.copy_(result)
            return outputs

        return replay

    def seconds(self, work):
        work()
        return 1.0

    @property
    def ran(self):
        return self.launches - len(self._queued)

    def run_some(self):
        if self._random.random() < 0.2:
            self.run_until(self._random.randint(self.ran, self.launches))

    def is_noticed(self):
        """An event may seem unfinished after a later one has been seen to finish."""
        return self._random.random() < 0.7

    @torch.inference_mode()
    def run_until(self, launches):
        while self.ran < launches:
            self._queued.popleft()()


@dataclass
class _LateEvent:
    cuda: LateCuda
    launches: int

    def query(self):
        self.cuda.run_some()
        return self.cuda.ran >= self.launches and self.cuda.is_noticed()

    def synchronize(self):
        self.cuda.run_until(self.launches)


def cuda(seed=0):
    return CudaRuntime() if IS_REAL else LateCuda(seed)


class UntunedGpu(GpuDevice):
    """With no search, and Triton's matmul wherever it applies. One program interprets fastest."""

    def tune(self, kernels, shape, budget_s, ranks):
        if kernels.device.type == "cpu":
            kernels.context.choices[tiles.operation(shape, is_decode=True)] = _LONG_BLOCKS
        for linear, rows in product(kernels.linears, (16, 64, 128)):
            ours = [each for each in linear.candidates(rows) if isinstance(each, MatmulTile)]
            tile = ours[-1] if ours else CUBLAS
            if ours and kernels.device.type == "cpu":
                outputs, inputs = (max(32, next_power_of_2(size)) for size in linear.weight.shape)
                tile = MatmulTile(rows, outputs, inputs * kernels.dtype.itemsize, stages=1)
            kernels.context.choices[linear.operation(rows)] = tile


def device(calls=None):
    return UntunedGpu(calls or cuda(), host_memory=2**34, sharers=1)
