"""Holds each tenant that has a `max_running` to so many attempts, over all routers."""

from router.counters import Resource, SharedCounters
from router.dispatch.generation import Generation
from router.settings import RouterSettings


class RunningLimits:
    """Routers take a tenant's free places by their requests' priority, and then their arrival."""

    def __init__(self, settings: RouterSettings, counters: SharedCounters) -> None:
        named = (settings.tenants or {}).items()
        self.limits = {name: each.max_running for name, each in named if each.max_running}
        self._counters = counters

    def take(self, generation: Generation) -> bool:
        """Count an attempt, unless it must wait. Two routers cannot both take the last place."""
        counters, tenant = self._counters, generation.tenant
        if tenant not in self.limits:
            return True
        rank = generation.request.own_priority, int(generation.timeline.arrived * 1e6)
        self.note_next(tenant, *rank)
        fields = Resource.NEXT_PRIORITY, Resource.NEXT_ARRIVAL
        ranks = zip(*(counters.of_each_router(each, tenant) for each in fields), strict=True)
        if any(arrived and (priority, arrived) < rank for priority, arrived in ranks):
            return False
        counters.add(Resource.RUNNING, 1, tenant)
        if is_over := counters.total(Resource.RUNNING, tenant) > self.limits[tenant]:
            self.release(generation)
        return not is_over

    def release(self, generation: Generation) -> None:
        if generation.tenant in self.limits:
            self._counters.add(Resource.RUNNING, -1, generation.tenant)

    def note_next(self, tenant: str, priority: int = 0, arrived: int = 0) -> None:
        """Show the other routers a tenant's next request here, or by default that it has none."""
        self._counters.put(Resource.NEXT_PRIORITY, priority, tenant)
        self._counters.put(Resource.NEXT_ARRIVAL, arrived, tenant)
