"""Counts what an engine's sequences wait for and how busy its device is, to name a shortage."""

from stage.api import Demand
from stage.scheduler.batch import Batch, Operation
from stage.scheduler.scheduler import Scheduler
from stage.scheduler.sequence import Wait, WorkKey


class DemandMeter:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler, self._busy_s, self._bare_s = scheduler, 0.0, 0.0

    def observe(self, batch: Batch, seconds: float) -> None:
        """More load would share the bare cost of a loop, unless its prompts fill it already."""
        self._busy_s += seconds
        cost_model, half = self._scheduler.cost_model, self._scheduler.settings.token_budget / 2
        has_streams = WorkKey.DECODE_RECURRENT in batch.works
        for each in batch.passes:
            if each.operation is Operation.RECURRENT and (
                has_streams or sum(span.stop - span.start for span in each.spans) <= half
            ):
                self._bare_s += cost_model.step_s / cost_model.loops

    def read(self) -> Demand:
        scheduler = self._scheduler
        queues, admission = scheduler.queues, scheduler.admission
        head = admission.head
        lacks_slot = bool(
            head and head.allocation and not scheduler.kv_cache.has_slots(head.allocation)
        )
        lacks_pages = bool(head) and not lacks_slot
        streams = sum(each.num_computed >= each.prompt_len for each in queues.running)
        exports = sum(each.is_export for each in queues.waiting)
        unread = exports if lacks_pages or admission.full_shares else 0
        blocked = len(queues.waiting) - exports if head else 0
        return Demand(
            prompts=len(queues.running) - streams + len(queues.waiting) - unread - blocked,
            streams=streams,
            lacking_pages=(blocked if lacks_pages else 0) + len(queues[Wait.PAGE]),
            lacking_slots=blocked if lacks_slot else 0,
            behind_importers=unread,
            busy_s=self._busy_s,
            bare_s=self._bare_s,
        )
