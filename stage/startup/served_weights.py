"""The weights and adapters that a rank serves: what identifies their KV, and how they change."""

import json
import zlib
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import torch

from stage.api import FINGERPRINT, Namespace, NeedsRestart
from stage.collectives import Collectives
from stage.kernels.weight_memory import OTHER_FORM
from stage.layers.weight_loader import WeightLoader
from stage.loading.adapter_files import AdapterFiles
from stage.loading.weight_reader import CHECKSUMS
from stage.models.base import Model
from stage.models.checkpoint import Checkpoint
from stage.runner.adapter_bank import AdapterBank
from stage.runner.page_plan import PagePlan
from stage.runner.ranks import Change, DropAdapter, Overwrite
from stage.settings import StageSettings
from stage.startup.opening import build_model, check_new_weights, open_weights
from stage.tiers.disk import DiskPages
from stage.tiers.folder import EntryFolder


class ServedWeights:
    """KV means the same to two engines, of whatever degrees, only if their signatures are equal."""

    signature: dict[str, str]
    fingerprint: int

    def __init__(
        self,
        model: Model,
        loader: WeightLoader,
        adapters: AdapterBank | None,
        checkpoint: Checkpoint,
        settings: StageSettings,
        pages: PagePlan,
        ranks: Collectives,
    ) -> None:
        self.disk: DiskPages | None = None
        self._model, self._adapters, self._checkpoint = model, adapters, checkpoint
        self._settings, self._pages, self._ranks = settings, pages, ranks
        assert settings.max_model_len
        # A page on a disk outlives the cluster, so more than the signature decides what it means.
        # Within LongRoPE's short context, no page's namespace says which factors it was made with.
        self._meaning = {
            "config.json": json.dumps(checkpoint.config, sort_keys=True),
            "is always short": str(settings.max_model_len <= model.config.short_context),
        }
        self._sign(loader)

    def open_disk(self, folder: EntryFolder) -> DiskPages:
        """Open the pages that these weights have made. Those of other weights are never seen."""
        pages, meaning = self._pages, self._meaning | self.signature
        self.disk = DiskPages(folder, meaning, pages.cut, pages.part_bytes, self._ranks.partition)
        return self.disk

    def can_serve(self, namespace: Namespace) -> bool:
        has_adapter = not namespace.adapter or namespace.adapter in (self._adapters or ())
        return has_adapter and namespace.weights in (0, self.fingerprint)

    def check(self, folder: Path) -> int:
        """Return the fingerprint of the weights in a folder, unless they cannot be served."""
        return check_new_weights(self._model, self._checkpoint, self._settings, folder)

    def change(self, change: Change) -> Future[Any] | None:
        """Change the weights or the adapters on all ranks. No batch may use what is replaced.

        A new adapter is ready, or is refused, when the future that this returns is done.
        """
        self._ranks.broadcast(change)
        return self.apply(change)

    def apply(self, change: Change) -> Future[Any] | None:
        """Make a change on this rank alone."""
        match change:
            case Overwrite(folder):
                self._overwrite(Path(folder))
            case AdapterFiles() if self._adapters:
                return self._adapters.add(change)
            case DropAdapter(adapter) if self._adapters:
                self._adapters.drop(adapter)
        return None

    def _overwrite(self, folder: Path) -> None:
        model = self._model
        config, loader, _ = open_weights(
            self._checkpoint, self._settings, torch.float32, model.kernels, self._ranks, folder
        )
        build_model(type(model), config, loader)
        if self._adapters and loader.adapted and not self._adapters.fits(loader.adapted):
            raise NeedsRestart(OTHER_FORM)
        self._sign(loader)
        if self.disk:
            self.disk.set_meaning(self._meaning | self.signature)

    def _sign(self, loader: WeightLoader) -> None:
        settings, config, pages = self._settings, self._model.config, self._pages
        page = f"{pages.whole.shape} {pages.cut}" if pages.states else pages.whole.shape
        shares = self._ranks.exchange([loader.checksum])
        self.fingerprint = sum(each for (each,) in shares) % CHECKSUMS
        self.signature = {
            "dtype": settings.dtype,
            "weight type": loader.weight_type,
            "KV type": settings.kv_cache_dtype,
            "loops": str(settings.loops),
            "page layout": f"{settings.device} {settings.kernels} {settings.kv_layout} {page}",
            FINGERPRINT: f"{self.fingerprint:016x}",
            "model config": str(config),
            "attention": f"{zlib.crc32(str(config.attention).encode()):08x}",
        }
