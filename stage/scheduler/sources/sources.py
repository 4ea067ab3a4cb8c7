"""An engine's sources of pages, with the loads from them and the stores into them."""

from collections.abc import Callable, Iterable
from itertools import compress

from stage import connector as events
from stage.api import TierUsage
from stage.connector import Connector
from stage.scheduler.batching.cost_model import CostModel
from stage.scheduler.profile import EngineProfile
from stage.scheduler.resources.kv_cache_manager import KVCacheManager
from stage.scheduler.sequence import Sequence, Wait
from stage.scheduler.sources.copier import Copier, CopyEnded, Disk
from stage.scheduler.sources.loads import LoadResult, Loads
from stage.scheduler.sources.peer import PeerSource
from stage.scheduler.sources.stores import Stores
from stage.scheduler.sources.tiers import DiskTier, HostTier, Tier
from stage.settings import StageSettings


class Sources:
    def __init__(
        self,
        settings: StageSettings,
        profile: EngineProfile,
        kv_cache: KVCacheManager,
        cost_model: CostModel,
        copier: Copier,
        connector: Connector,
        disk: Disk | None,
        clock: Callable[[], float],
    ) -> None:
        groups, page_bytes = profile.groups, profile.page_bytes
        host = HostTier(copier, profile.host_pages, page_bytes, len(groups), kv_cache.history)
        near: list[Tier] = [host] if profile.host_pages else []
        far: list[Tier] = [DiskTier(copier, disk, groups, page_bytes, clock)] if disk else []
        by_speed = [*near, PeerSource(connector, groups, page_bytes), *far]
        self.host_pool, self._tiers = host.pool, near + far
        self.loads = Loads(by_speed, kv_cache, cost_model, clock, settings.always_load)
        self.stores = Stores(self._tiers, kv_cache, clock)
        self._kv_cache, self._copier, self._page_bytes = kv_cache, copier, page_bytes
        kv_cache.on_cached, kv_cache.epoch = self.stores.on_cached, disk.epoch if disk else 0

    @property
    def is_busy(self) -> bool:
        return bool(self.stores or self.loads or self.loads.waiting)

    @property
    def is_copying(self) -> bool:
        """Whether something may end of which only `poll` would learn."""
        return bool(self._tiers) and self.is_busy

    @property
    def usage(self) -> dict[str, TierUsage]:
        tiers = {tier.name: tier.usage for tier in self._tiers}
        return {"pool": self._kv_cache.pool.usage(self._page_bytes), **tiers}

    def awaited_peers(self, sequences: Iterable[Sequence]) -> tuple[str, ...]:
        """Return the peers from which these sequences may still load."""
        waits = Wait.LOOKUP, Wait.ADMISSION, Wait.READS
        holders = (each.request.holder for each in sequences if each.blocked_on in waits)
        return tuple(sorted({holder.worker for holder in holders if holder}))

    def handle(self, event: events.ConnectorEvent) -> None:
        """Follow a load from a peer."""
        match event:
            case events.Loaded(lease, done, seconds):
                self.loads.end(lease, done, seconds)
            case events.Failed(lease):
                self.loads.detach(lease)
            case events.Released(lease):
                self.loads.end(lease, [])

    def poll(self, lacks_pages: bool) -> Iterable[LoadResult]:
        """Return the waits that are over. `lacks_pages` says that a request waits for pages."""
        self.stores.cancel_slow(lacks_pages)
        self._apply(self._copier.poll() if self._tiers else [])
        return self.loads.take_results()

    def drop_stores(self) -> bool:
        """Free the pages that only stores hold, and return whether there were any."""
        if cancelled := self.stores.cancel_pinning():
            self._apply(self._copier.poll(wait_for=cancelled))
        return bool(cancelled)

    def reset(self) -> None:
        for tier in self._tiers:
            tier.reset(self._kv_cache.epoch)

    def _apply(self, copies: list[CopyEnded]) -> None:
        for ended in copies:
            if ended.number in self.stores:
                self.stores.end(ended)
                continue
            tier = self.loads[ended.number].source
            assert isinstance(tier, Tier)
            tier.on_ended(ended)
            pages = list(compress(self.loads[ended.number].pinned, ended.done))
            self.loads.end(ended.number, ended.done, ended.seconds)
            self._kv_cache.pool.mark_stored(pages)
