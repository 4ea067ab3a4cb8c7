"""The trials of norms and of sampling. A check's inputs are made on the host."""

from collections.abc import Iterator
from functools import partial
from itertools import product

import torch
from torch import Tensor

from stage.kernels.base import (
    MASK_BITS,
    NO_SLOT,
    Branch,
    Kernels,
    SamplingMetadata,
    SamplingTables,
)
from stage.kernels.gpu import TritonKernels, rowwise, sampling
from stage.kernels.gpu.trials.base import EPS, HOST, LAUNCHES, Check, Random, Trial, Work, Workload

# Each is (temperature, top-k, top-p, min-p, and the repetition, presence and frequency penalties).
_SAMPLING_WAYS = [
    (0.0, 0, 1.0, 0.0, 1.0, 0.0, 0.0),
    (0.0, 0, 1.0, 0.0, 1.5, 0.5, 0.5),
    (1.0, 0, 1.0, 0.01, 1.0, 0.0, 0.0),
    (0.7, 20, 0.8, 0.0, 1.1, 0.0, 0.0),
    (1.0, 0, 0.5, 0.0, 1.0, 1.0, 0.0),
]


def norm_trials(kernels: TritonKernels) -> Iterator[Trial]:
    for name, norm in sorted({norm.operation: norm for norm in kernels.norms}.items()):
        check = partial(_norm_check, len(norm.weight), norm.bias is not None, kernels.dtype)
        yield Trial(name, rowwise.WARPS, check, partial(_norms, norm))


def sampling_trial(kernels: TritonKernels, vocab: int) -> Trial:
    make_check = partial(_sampling_check, vocab, kernels.dtype)
    return Trial(
        sampling.operation(vocab), sampling.TILES, make_check, lambda: make_check()(kernels)
    )


def _norm_check(width: int, has_bias: bool, dtype: torch.dtype) -> Check:
    """Try each form of a branch, with its output whole and in parts."""
    random = Random(HOST, dtype)
    weights, whole = random(2, width), random(3, width)
    residual, parts = (
        random(3, width, dtype=torch.float32),
        random(3, 3, width, dtype=torch.float32),
    )

    def check(kernels: Kernels) -> Work:
        norm = kernels.norm(weights[0], EPS, weights[1] if has_bias else None)
        second = kernels.norm(weights[1], EPS)
        forms = [(None, False), *[(second, False), (second, True)] * (not has_bias)]
        summed = parts if isinstance(kernels, TritonKernels) else parts.sum(dim=0)
        start, *outputs = (each.to(kernels.device) for each in (residual, whole, summed))

        def work() -> list[Tensor]:
            results = [norm(start)]
            for output, form in product(outputs, forms):
                results += norm(x := start.clone(), Branch(output, *form)), x
            return results

        return work

    return check


def _norms(norm: rowwise.Norm) -> Workload:
    x, output = norm.weight.new_zeros(2, 1, len(norm.weight))
    return lambda: [norm(x, Branch(output)) for _ in range(LAUNCHES)]


def _sampling_check(vocab: int, dtype: torch.dtype) -> Check:
    """Sample a row in each way. The second slot's tables serve every row that has penalties."""
    random, rows = Random(HOST, dtype), range(len(_SAMPLING_WAYS))
    logits, counts = 3 * random(len(rows), vocab), (2 * random(2, vocab)).abs().int()
    masks = (2**20 * random(2, -(-vocab // MASK_BITS), dtype=torch.float32)).int()
    tables = counts, random(2, vocab, dtype=torch.float32), masks
    slots = [NO_SLOT if way[-3:] == (1, 0, 0) else 1 for way in _SAMPLING_WAYS]
    columns = *zip(*_SAMPLING_WAYS, strict=True), slots, slots, rows, rows, rows

    def check(kernels: Kernels) -> Work:
        device = kernels.device
        sample = partial(
            kernels.sample,
            logits.to(device),
            SamplingMetadata._make(torch.tensor(column).to(device) for column in columns),
            SamplingTables._make(table.to(device) for table in tables),
        )
        return lambda: [result[:, None] for result in sample()]

    return check
