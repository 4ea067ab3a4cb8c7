"""The trial of adapters' deltas, which have one candidate."""

from functools import partial

import torch
from torch import Tensor

from stage.kernels.adapters import NO_ADAPTER, AdapterTables, pack
from stage.kernels.base import Kernels
from stage.kernels.gpu.trials.base import HOST, Check, Random, Trial, Work

_INPUTS, _WIDTHS, _ROWS = 1100, (40, 300), 19


def trial(highest: int, dtype: torch.dtype) -> Trial:
    return Trial(f"adapters of rank {highest}", ["Triton"], partial(_check, highest, dtype))


def _check(highest: int, dtype: torch.dtype) -> Check:
    """Mix rows of no adapter with those of two, of which one lacks a projection."""
    random, values, places = Random(HOST, dtype), list[Tensor](), []
    scales = torch.zeros(2 * len(_WIDTHS), highest)
    for at, rank in enumerate([highest, 1, 0, -(-highest // 2)]):
        width = _WIDTHS[at % 2]
        places.append((sum(map(len, values)), rank, at % 2 * _WIDTHS[0], width))
        own, scales[at, :rank] = pack(random(rank, _INPUTS), random(width, rank), 1 / _INPUTS)
        values.append(own.flatten())
    entries = torch.tensor([(0, NO_ADAPTER, 2)[row % 3] for row in range(_ROWS)], dtype=torch.int32)
    given = random(_ROWS, sum(_WIDTHS)) / 8, random(_ROWS, _INPUTS), entries

    def check(kernels: Kernels) -> Work:
        tables = torch.cat(values), torch.tensor(places), scales
        add = kernels.adapters(AdapterTables._make(each.to(kernels.device) for each in tables))
        start, x, entries = (each.to(kernels.device) for each in given)

        def work() -> list[Tensor]:
            add(out := start.clone(), x, entries, 0, len(_WIDTHS))
            return [out]

        return work

    return check
