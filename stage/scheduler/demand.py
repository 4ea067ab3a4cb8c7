"""Counts an engine's sequences by what each is waiting for, so that a shortage can be named."""

from stage.api import Demand
from stage.scheduler.scheduler import Scheduler
from stage.scheduler.sequence import Wait


def count_demand(scheduler: Scheduler) -> Demand:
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
        busy_s=scheduler.cost_model.busy_s,
        bare_s=scheduler.cost_model.bare_s,
    )
