"""A simulated GPU that computes nothing and keeps time.

It stands in for `CudaRuntime`, on tensors that have no values. Each kernel takes as long as its
bytes or its arithmetic would on a stated card. The host's time is real, except inside a launch,
where stated costs replace those of the simulation. Waiting for an event moves the clock forward.
Other threads run by the real clock, so beside them the engine's thread has to wait for real.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.jit import KernelInterface

from stage.api import PAGE_TOKENS
from stage.collectives import Partition
from stage.devices.cuda import Work
from stage.devices.gpu import GpuDevice
from stage.kernels.gpu import TritonKernels, trials
from stage.kernels.gpu.linear import CUBLAS
from stage.layers.weight_loader import WeightLoader
from stage.models.checkpoint import Checkpoint
from stage.settings import StageSettings
from stage.startup.stage import Stage

_MATMULS = {"linear", "mm", "addmm", "bmm"}
_NO_KERNEL = {"empty", "empty_like", "empty_strided", "new_empty", "_unsafe_view"}


@dataclass(frozen=True)
class Card:
    name: str = "H100"
    bytes_per_s: float = 3e12  # what a large copy reaches
    flops: float = 8e14  # in 16 bits, likewise
    kernel_s: float = 1e-6  # between two kernels of a graph
    processors: int = 132
    link_bytes_per_s: float = 3.7e11  # to the other cards of a group, in each direction
    collective_s: float = 15e-6  # however small it is
    pcie_bytes_per_s: float = 5e10  # to the host, in each direction
    pcie_s: float = 10e-6  # for a copy, however small it is
    # What the host spends in the driver.
    torch_call_s: float = 8e-6
    triton_launch_s: float = 25e-6
    graph_launch_s: float = 30e-6
    pipe_s: float = 10e-6  # to send a call to one other rank


class Kernel(NamedTuple):
    name: str
    size: float  # bytes read and written
    flops: float = 0
    size_per_token: float = 0  # of attention, for each token of the context
    flops_per_pair: float = 0  # likewise, for each pair of a query and a token
    link_s: float = 0  # of a collective


class TimedLink(TorchFunctionMode):
    """In this mode, a copy between the host and the device blocks for as long as PCIe would."""

    def __init__(self, card: Card) -> None:
        super().__init__()
        self._card, self._directions = card, (threading.Lock(), threading.Lock())

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not Tensor.copy_ or args[0].is_meta == args[1].is_meta:
            return function(*args, **kwargs or {})
        with self._directions[args[0].is_meta]:
            time.sleep(self._card.pcie_s + args[0].nbytes / self._card.pcie_bytes_per_s)
        return args[0]


class TimedCuda(TorchDispatchMode):
    device = torch.device("meta")
    capability = 9, 0

    def __init__(self, card: Card) -> None:
        super().__init__()
        self.card, self.processors = card, card.processors
        self.busy_s = self.waited_s = self.free_at = 0.0  # by the simulated clock
        self.kernels: list[Kernel] = []  # of the latest launch
        self.context = self.pairs = 0  # of the latest attention metadata
        self._link, self._is_beside_threads = TimedLink(card), False
        self._offset_s = 0.0  # from the real clock to the simulated one
        self._driver_s = 0.0  # of the current launch
        self._chosen_share = 0.0  # of the experts, by the latest routing
        self._activations: dict[int, Tensor] = {}  # made by the current launch, by their storage

    def now(self) -> float:
        return time.perf_counter() + self._offset_s

    def spend(self, seconds: float) -> None:
        """Count time as the host's without taking it."""
        self._offset_s += seconds

    @contextmanager
    def beside_threads(self) -> Iterator[None]:
        """Sleep through waits, and count the time that other threads take away from a launch."""
        self._is_beside_threads = True
        yield
        self._is_beside_threads = False

    # What `CudaRuntime` offers.

    def use_own_stream(self) -> None:
        self._link.__enter__()  # for the life of the calling thread

    def pinned(self, size: int) -> Tensor:
        return torch.from_numpy(np.zeros(size, np.uint8))  # which takes no memory until written

    def free_and_total(self) -> tuple[int, int]:
        return 80 * 2**30, 80 * 2**30

    def peak(self, work: Callable[[], object]) -> int:
        return 0

    def held(self) -> int:
        return 0

    def graph_pool(self) -> None:
        return None

    def launch(self, work: Callable[[], None]) -> None:
        with self.off_the_clock():
            self._trace(work)
            seconds = sum(map(self._seconds, self.kernels))
        self.spend(self._driver_s)
        # The first kernel could start sooner, but to count the device as idle is the safe side.
        self.free_at = max(self.free_at, self.now()) + seconds
        self.busy_s += seconds

    def capture(self, work: Work, pool: None) -> Work:
        outputs, kernels = self._trace(work), self.kernels

        def replay() -> Sequence[Tensor]:
            self.kernels += kernels
            self._driver_s += self.card.graph_launch_s
            return outputs

        return replay

    def event(self) -> Any:
        done_at = self.free_at
        self.spend(self.card.torch_call_s)

        def synchronize() -> None:
            wait_s = max(0, done_at - self.now())
            if not self._is_beside_threads:
                self.spend(wait_s)
            elif wait_s:
                time.sleep(wait_s)
            self.waited_s += wait_s

        return SimpleNamespace(query=lambda: self.now() >= done_at, synchronize=synchronize)

    # Turning operations into kernels.

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._driver_s += self.card.torch_call_s
        name, kwargs = operation.overloadpacket.__name__, kwargs or {}
        if name == "copy_" and args[0].device != args[1].device:
            self.kernels.append(Kernel("copy", args[0].nbytes))
            return args[0] if args[0].is_meta else args[0].zero_()
        given, result = _tensors((args, kwargs)), operation(*args, **kwargs)
        known = set(map(_storage, given))
        made = [each for each in _tensors(result) if _storage(each) not in known]
        self._activations |= {_storage(each): each for each in made}
        if (made or operation._schema.is_mutable) and name not in _NO_KERNEL:
            self._add(name, given + made)
        return result

    def launch_collective(self, name: str, sent_bytes: float) -> None:
        card = self.card
        self._driver_s += card.torch_call_s
        link_s = card.collective_s + sent_bytes / card.link_bytes_per_s
        self.kernels.append(Kernel(name, 0, link_s=link_s))

    def launch_triton(self, name: str, arguments: dict[str, Any]) -> None:
        self._driver_s += self.card.triton_launch_s
        if name == "_route":
            rows, top_k = arguments["chosen"].shape
            self._chosen_share = 1 - (1 - top_k / arguments["COUNT"]) ** rows
        if name in ("_matmul", "_expert_matmul"):
            self._add_matmul(name, arguments)
        elif name == "_attend_latent":
            _, _, width, _, dim, rope = arguments["SIZES"]
            out, flops = arguments["out"], 2 * arguments["HEADS"] * (2 * dim + rope)
            self.kernels.append(Kernel(name, 2 * out.nbytes, 0, width * out.itemsize, flops))
        elif name == "_scan":  # each stream reads and writes its state; prompts are not counted
            heads, _, key_dim, dim, _ = arguments["SIZES"]
            states = 2 * 4 * arguments["rows"] * heads * key_dim * dim * (arguments["CHUNK"] == 1)
            self.kernels.append(Kernel(name, states + arguments["mixed"].nbytes))
        elif name in ("_shrink", "_expand"):  # as if each row had an adapter of its own, up to 8
            own = arguments["x" if name == "_shrink" else "out"]
            values = min(len(own), 8) * arguments["RANK"] * own.shape[1] * 2
            self.kernels.append(Kernel(name, values + own.nbytes))
        elif name != "_attend":
            self._add(name, _tensors(arguments))
        elif arguments["IS_WIDE"]:  # the first section is charged with all
            self.kernels.append(Kernel(name, 0))
        else:
            size, dim, pages = 2 * arguments["out"].nbytes, arguments["DIM"], arguments["pages"]
            per_token = pages[0, :, 0].nbytes / PAGE_TOKENS  # with the scales, if any
            self.kernels.append(Kernel(name, size, 0, per_token, 4 * arguments["HEADS"] * dim))

    def _add(self, name: str, tensors: list[Tensor]) -> None:
        """Count activations and weights. Of other buffers, a kernel touches only a few rows."""
        activations = [each for each in tensors if _storage(each) in self._activations]
        size, flops = sum(each.nbytes for each in activations), 0
        if name in _MATMULS:
            others = (each for each in tensors if _storage(each) not in self._activations)
            weight = max(others, key=Tensor.numel)
            size, flops = size + weight.nbytes, 2 * activations[0].shape[-2] * weight.numel()
        self.kernels.append(Kernel(name, size, flops))

    def _add_matmul(self, name: str, arguments: dict[str, Any]) -> None:
        """Count weights as stored. Of experts, count those that rows would choose at random."""
        size = sum(each.nbytes for each in _tensors(arguments["weight"]))
        size *= self._chosen_share if name == "_expert_matmul" else 1
        size += arguments["x"].nbytes + arguments["out"].nbytes
        sizes, rows = arguments["sizes"], arguments["out"].shape[-2]
        self.kernels.append(Kernel(name, size, 2 * rows * sizes.outputs * sizes.inputs))

    def _trace(self, work: Callable[[], Any]) -> Any:
        self.kernels, self._driver_s, self._activations = [], 0, {}
        with self:
            return work()

    def _seconds(self, kernel: Kernel) -> float:
        size = kernel.size + kernel.size_per_token * self.context
        flops = kernel.flops + kernel.flops_per_pair * self.pairs
        work_s = max(size / self.card.bytes_per_s, flops / self.card.flops)
        return self.card.kernel_s + work_s + kernel.link_s

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """Beside other threads, a wait for the interpreter's lock or for a core still counts."""
        clock = time.thread_time if self._is_beside_threads else time.perf_counter
        began = clock()
        yield
        self.spend(began - clock())


@dataclass(frozen=True)
class TimedCollectives:
    """These are rank 0's collectives over a ring, in a group whose other ranks are never late."""

    cuda: TimedCuda
    partition: Partition

    def all_reduce(self, x: Tensor) -> None:
        self.cuda.launch_collective("all-reduce", 2 * x.nbytes * (1 - 1 / self.partition.degree))

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        self.cuda.launch_collective("all-gather", out.nbytes - x.nbytes)

    def exchange(self, numbers: Sequence[int]) -> list[list[int]]:
        return [list(numbers)] * self.partition.degree

    def broadcast(self, message: object) -> None:
        self.cuda.spend((self.partition.degree - 1) * self.cuda.card.pipe_s)

    def take_reports(self) -> list[object]:
        return []


def _tensors(tree: object) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


@contextmanager
def simulated_stage(
    folder: Path, cuda: TimedCuda, takes_cublas: bool = False, degree: int = 1, **settings: Any
) -> Iterator[Stage]:
    """Yield the real stage of the model whose config.json is in the folder, on the timed device.

    Nothing is tuned. Each operation takes its last Triton candidate, or else cuBLAS if asked to.
    """
    build = TritonKernels.build_attn_metadata

    def valueless(_: WeightLoader, name: str, *shape: int) -> Tensor:
        return torch.empty(shape, device="meta")

    def launcher(kernel: Any, _grid: object) -> Callable[..., None]:
        return lambda *args, **kwargs: cuda.launch_triton(
            kernel.fn.__name__, dict(zip(kernel.arg_names, args, strict=False)) | kwargs
        )

    def note_context(kernels: TritonKernels, pool: Any, spans: Any, *rest: Any) -> Any:
        with cuda.off_the_clock():
            cuda.context = int(spans[:, 1].sum())
            cuda.pairs = sum((b - a) * (a + b + 1) // 2 for a, b, *_ in spans.tolist())
        return build(kernels, pool, spans, *rest)

    def choose(_: GpuDevice, kernels: TritonKernels, shape: Any, *_rest: Any) -> None:
        for trial in trials.for_model(kernels, shape):
            ours = [each for each in trial.candidates if not isinstance(each, str)]
            is_cublas = takes_cublas and CUBLAS in trial.candidates
            chosen = CUBLAS if is_cublas else (ours or trial.candidates)[-1]
            kernels.context.choices[trial.operation] = chosen

    with (
        mock.patch.object(WeightLoader, "tensor", valueless),
        mock.patch.object(KernelInterface, "__getitem__", launcher),
        mock.patch.object(GpuDevice, "tune", choose),
        mock.patch.object(TritonKernels, "build_attn_metadata", note_context),
    ):
        chosen = StageSettings(load_format="dummy", **settings)
        ranks = TimedCollectives(cuda, Partition(0, degree))
        yield Stage(Checkpoint(folder), chosen, GpuDevice(cuda, 2**38, 1), ranks)
