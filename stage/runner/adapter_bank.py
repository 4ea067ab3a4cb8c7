"""A rank's share of each loaded adapter in host memory, and the device's slots for a few."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import torch
from torch import Tensor

from stage.kernels.adapters import NO_ADAPTER, AdapterTables, pack
from stage.layers.adapters import AdaptedLayers
from stage.loading.adapter_files import AdapterFiles
from stage.loading.adapter_weights import plain_name, read_deltas
from stage.models.base import Model
from stage.settings import StageSettings


class _Sizes(NamedTuple):
    values: int
    projections: int


def slots_bytes(layers: AdaptedLayers, settings: StageSettings) -> int:
    values, projections = _slot_sizes(layers, settings)
    return settings.max_loras * (2 * values + projections * (32 + 4 * settings.max_lora_rank))


def _slot_sizes(layers: AdaptedLayers, settings: StageSettings) -> _Sizes:
    each_rank = sum(projection.row_elements for projection in layers.projections)
    return _Sizes(settings.max_lora_rank * each_rank, len(layers.projections))


class AdapterBank:
    """An adapter fills only as much of a slot as its ranks need, so it is copied in three parts."""

    def __init__(
        self,
        model: Model,
        layers: AdaptedLayers,
        settings: StageSettings,
        host_memory: Callable[[int], Tensor],
    ) -> None:
        self._model, self._layers, self._host_memory = model, layers, host_memory
        self._sizes, self._max_rank = _slot_sizes(layers, settings), settings.max_lora_rank
        self._loaded: dict[int, Future[AdapterTables]] = {}
        self._packer = ThreadPoolExecutor(1, "adapters")
        kernels, rows = model.kernels, settings.max_loras * self._sizes.projections
        self._tables = AdapterTables(
            kernels.allocate_pages((settings.max_loras * self._sizes.values,), torch.int16),
            torch.zeros(rows, 4, dtype=torch.int64, device=kernels.device),
            torch.zeros(rows, self._max_rank, device=kernels.device),
        )
        layers.add_deltas = kernels.adapters(self._tables)

    def __contains__(self, adapter: int) -> bool:
        return adapter in self._loaded

    def fits(self, other: AdaptedLayers) -> bool:
        """Tell whether this rank still has the same inputs, which low bits can reorder."""
        pairs = zip(self._layers.projections, other.projections, strict=True)
        columns = ((ours.columns, theirs.columns) for ours, theirs in pairs)
        return all(a is None or b is None or torch.equal(a, b) for a, b in columns)

    def create_entries(self, max_rows: int) -> None:
        device = self._model.kernels.device
        self._layers.entries = torch.full([max_rows], NO_ADAPTER, dtype=torch.int32, device=device)

    def entry(self, slot: int | None) -> int:
        """Return the entry of a row whose adapter is in this slot, or of a row with none."""
        return NO_ADAPTER if slot is None else slot * self._sizes.projections

    def add(self, files: AdapterFiles) -> Future[AdapterTables]:
        """Pack an adapter in another thread. The result raises `SetupError` if it does not fit."""
        if files.id not in self._loaded:
            self._loaded[files.id] = self._packer.submit(self._pack, files)
        return self._loaded[files.id]

    def drop(self, adapter: int) -> None:
        self._loaded.pop(adapter, None)

    def fill(self, slot: int, adapter: int) -> None:
        packed, (values, places, scales) = self._loaded[adapter].result(), self._tables
        start, rows = slot * self._sizes.values, slice(self.entry(slot), self.entry(slot + 1))
        values[start : start + len(packed.elements)].copy_(packed.elements, non_blocking=True)
        scales[rows].copy_(packed.scales, non_blocking=True)
        places[rows].copy_(packed.places, non_blocking=True)[:, 0] += start

    def set_entries(self, entries: Tensor) -> None:
        self._layers.entries[: len(entries)] = entries

    def _pack(self, files: AdapterFiles) -> AdapterTables:
        model, layers, projections = self._model, self._layers, self._layers.projections
        names = [plain_name(each.name) for each in projections]
        shapes = {name: each[1:3] for name, each in zip(names, projections, strict=True)}
        deltas = read_deltas(files, model.weight_name, shapes, self._max_rank, bool(model.tower))
        ranks = [len(deltas[name].a) if name in deltas else 0 for name in names]
        size = sum(rank * each.row_elements for rank, each in zip(ranks, projections, strict=True))
        packed = AdapterTables(
            self._host(torch.int16, size),
            self._host(torch.int64, len(names), 4),
            self._host(torch.float32, len(names), self._max_rank),
        )
        start, places = 0, []
        for at, (name, projection, rank) in enumerate(zip(names, projections, ranks, strict=True)):
            places.append((start, rank, layers.first_outputs[at], projection.shape[0]))
            if rank:
                a, b, scale = deltas[name]
                values, packed.scales[at, :rank] = pack(*projection.share(a, b), scale)
                packed.elements[start : (start := start + values.numel())] = values.flatten()
        packed.places.copy_(torch.tensor(places))
        return packed

    def _host(self, dtype: torch.dtype, *shape: int) -> Tensor:
        size = torch.Size(shape).numel()
        return self._host_memory((size + 1) * dtype.itemsize).view(dtype)[:size].view(shape)
