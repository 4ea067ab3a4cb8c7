"""Holds each tenant that has a `max_running` to so many attempts, over all routers."""

from router.counters import Resource, SharedCounters
from router.dispatch.generation import Generation
from router.settings import RouterSettings


class RunningLimits:
    """Routers take a tenant's free places in the order in which their requests have arrived."""

    def __init__(self, settings: RouterSettings, counters: SharedCounters) -> None:
        named = (settings.tenants or {}).items()
        self.limits = {name: each.max_running for name, each in named if each.max_running}
        self._counters = counters

    def take(self, generation: Generation) -> bool:
        """Count an attempt, unless it must wait. Two routers cannot both take the last place."""
        counters, tenant = self._counters, generation.tenant
        if tenant not in self.limits:
            return True
        arrived = int(generation.timeline.arrived * 1e6)
        self.note_next(tenant, arrived)
        if arrived > min(filter(None, counters.of_each_router(Resource.HELD_SINCE, tenant))):
            return False
        counters.add(Resource.RUNNING, 1, tenant)
        if is_over := counters.total(Resource.RUNNING, tenant) > self.limits[tenant]:
            self.release(generation)
        return not is_over

    def release(self, generation: Generation) -> None:
        if generation.tenant in self.limits:
            self._counters.add(Resource.RUNNING, -1, generation.tenant)

    def note_next(self, tenant: str, arrived: int) -> None:
        """Show the other routers when a tenant's next request here has arrived. 0 is for none."""
        before = self._counters.own(Resource.HELD_SINCE, tenant)
        self._counters.add(Resource.HELD_SINCE, arrived - before, tenant)
