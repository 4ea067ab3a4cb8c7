"""Names what a cluster was short of in a period, and what to try."""

from pd.control.balance.pressure import Period, RoleLoad
from router.supervision import Explanation, Role, Shortage

_ENOUGH = 0.5  # sequences that wait for a thing on average, for it to be short
_ROUTER_BEHIND = 0.6  # of the time in which a router has requests
_MIN_BEHIND_S = 1  # so that one large body is no verdict
_LONG_QUEUE_S = 1
_HELD = (
    "Requests queue all the same, perhaps for a tenant's max_running, a pause or their grammars."
)
_AUTO = "or --auto-roles"


def explain(period: Period, routers: int) -> Explanation:
    total = RoleLoad.sum(period.loads.values())
    waiting = _waiting_for(total)
    short: Shortage | None = max(waiting, key=waiting.__getitem__)
    behind = period.router_behind_s / max(period.router_active_s, 1e-9)
    if behind >= _ROUTER_BEHIND and period.router_behind_s >= _MIN_BEHIND_S:
        short = "router"
        verdict = f"The routers are short: they were behind for {behind:.0%} of their time."
        advice = f"Start with --routers {2 * routers}, on cores that no worker uses."
    elif short and waiting[short] >= _ENOUGH:
        cause, advice = _describe(short, total, period.loads)
        verdict = cause.format(f"on average {waiting[short]:.1f} sequences")
    else:
        short, verdict, (requests, queue_s) = None, "Nothing is short.", period.intervals["queue"]
        advice = _HELD if queue_s > requests * _LONG_QUEUE_S else ""
    return Explanation(
        short=short,
        verdict=verdict,
        advice=advice,
        seconds=round(period.seconds, 1),
        requests=round(period.intervals["queue"][0]),
        mean_seconds={name: sum_s / n for name, (n, sum_s) in period.intervals.items() if n},
        waiting_for=waiting,
    )


def _waiting_for(total: RoleLoad) -> dict[Shortage, float]:
    """Prompts that wait behind unread ones count against whatever keeps those unread."""
    after_prefill: dict[Shortage, float] = {
        "memory": total.lacking_pages,
        "decode": total.lacking_slots + total.behind_streams,
        "link": total.reading,
    }
    worst = max(after_prefill, key=after_prefill.__getitem__)
    is_clear = after_prefill[worst] >= _ENOUGH / 2  # or else the prefill worker's own pool is small
    after_prefill[worst if is_clear else "memory"] += total.behind_importers
    return {"prefill": total.behind_prompts, **after_prefill}


def _describe(short: Shortage, total: RoleLoad, loads: dict[Role, RoleLoad]) -> tuple[str, str]:
    def scale(role: Role) -> str:
        is_split = loads[role].workers or not loads[Role.BOTH].workers
        role, other = (role, f", {_AUTO}") if is_split else (Role.BOTH, "")
        return f"`pdloop scale --{role} {round(loads[role].workers) + 1}`{other}"

    match short:
        case "prefill":
            cures = (
                f"Try {scale(Role.PREFILL)}. If prompts repeat, --kv-offloading-size keeps more."
            )
            return "Prefill is short: {} waited behind other prompts.", cures
        case "decode" if total.lacking_slots > total.behind_streams:
            cures = f"Try a higher --max-num-seqs or --max-loras, or {scale(Role.DECODE)}."
            return "Decode is short: {} waited for a place in a batch.", cures
        case "decode":
            cures = f"Try {scale(Role.DECODE)}. --quantization int8 makes each step cheaper."
            return "Decode is short: its steps are so crowded that, in effect, {} waited.", cures
        case "memory":
            cures = f"Try a larger --kv-tokens, --kv-cache-dtype int8, or {scale(Role.DECODE)}."
            return "KV memory is short: {} waited for pages.", cures
        case _:
            cures = "Try a faster network in cluster.interface, --kv-cache-dtype int8, or --both."
            return "The link is short: {} waited for KV to be read.", cures
