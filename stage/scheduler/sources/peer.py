"""Another worker's pool as a source of pages."""

from stage.api import Phase
from stage.cache.groups import CacheGroups
from stage.cache.page_pool import PageName
from stage.connector import Cause, Connector
from stage.scheduler.sequence import Sequence
from stage.scheduler.sources.base import LoadCost, LoadId, PageSource

_BYTES_PER_S = 4e9


class PeerSource(PageSource):
    """It asks the worker that the router has named in a request, and only once."""

    name = "peer"

    def __init__(self, connector: Connector, groups: CacheGroups, page_bytes: int) -> None:
        self.cost = LoadCost(fixed_s=0.005, page_s=page_bytes / _BYTES_PER_S)
        self._connector, self._groups = connector, groups

    def claims(self, sequence: Sequence) -> list[set[bytes]] | None:
        request = sequence.request
        if not request.holder or request.phase is Phase.IMPORT:  # whose holder is its source's
            return None
        hashes, (_, pages, snapshot) = sequence.page_hashes, request.holder
        claims = [set(hashes[:pages])] * len(self._groups.paged)
        if state := self._groups.state:
            claims.append(set(state.names(hashes, snapshot if snapshot <= len(hashes) else 0)))
        return claims

    def load(self, sequence: Sequence, names: list[PageName], pages: list[int]) -> LoadId:
        request = sequence.request
        assert request.holder is not None
        sequence.spent_sources.add(self.name)
        states = sum(group == len(self._groups.paged) for group, _ in names)
        return self._connector.load(request.holder.worker, names, pages, request.priority, states)

    def cancel(self, load_id: LoadId) -> None:
        self._connector.cancel(str(load_id), "the load was given up", Cause.LINK)
