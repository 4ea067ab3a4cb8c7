"""What Prometheus scrapes: the routers' counts and the workers' gauges."""

import time
from collections.abc import Callable
from itertools import accumulate
from types import SimpleNamespace
from typing import Any

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily

from router.fleet.handle import WorkerHandle
from router.fleet.workers import Fleet
from router.monitoring.metrics import COUNTERS, HISTOGRAMS, LABELLED_COUNTERS, TENANT_COUNTERS
from router.supervision import Activity, Role, Totals, WorkerState
from stage.api import PAGE_TOKENS

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_GATEWAY_PREFIX = "vllm:"
_WorkerMetrics = dict[str, tuple[str, Callable[[WorkerHandle], float]]]  # name: help, getter
_WORKER_GAUGES: _WorkerMetrics = {
    "kv_cache_usage_perc": (
        "The share of the pool that requests hold, from 0 to 1.",
        lambda worker: worker.stats.pages_used / max(1, worker.pages),
    ),
    "kv_pages_used": ("Pages that requests hold.", lambda worker: worker.stats.pages_used),
    "kv_pages_quarantined": (
        "Pages that wait for the reads of an abandoned hand-off to end.",
        lambda worker: worker.stats.quarantined_pages,
    ),
    "kv_pages": ("Pages in the pool.", lambda worker: worker.pages),
    "leases": ("Open hand-offs.", lambda worker: worker.stats.leases),
    "worker_requests": ("Requests on the worker.", lambda worker: worker.stats.requests),
    "worker_up": ("1 if the worker is ready.", lambda worker: worker.state is WorkerState.READY),
}
_WORKER_COUNTERS: _WorkerMetrics = {
    "spec_decode_num_draft_tokens": ("Tokens drafted.", lambda worker: worker.stats.drafted),
    "spec_decode_num_accepted_tokens": ("Drafts accepted.", lambda worker: worker.stats.accepted),
    "encoded_frames": ("Images or tiles encoded.", lambda worker: worker.stats.encoded_frames),
    "transfer_bytes": ("KV read from other workers.", lambda worker: worker.stats.transfer_bytes),
    "transfer_seconds": ("Time spent on KV transfers.", lambda worker: worker.stats.transfer_s),
}
_TIER_GAUGES = {  # in the order of `TierUsage`
    "kv_tier_used_bytes": "KV that is held or cached in a tier. Workers share a disk.",
    "kv_tier_max_bytes": "The size of a tier. Workers share a disk.",
}


class Scrape:
    """The metrics of one scrape."""

    def __init__(self, prefix: str, model: str) -> None:
        self._prefix, self._model, self._families = prefix, model, list[Metric]()

    def render(self) -> bytes:
        registry: Any = SimpleNamespace(collect=lambda: self._families)
        return generate_latest(registry)

    def add_counts(self, activity: Activity, fleet: Fleet, began: float) -> None:
        totals = activity.totals | {"worker_failures": [float(fleet.num_failures)]}
        model = self._model
        for name, (text, bounds) in HISTOGRAMS.items():
            family, (*counts, total) = self._family(HistogramMetricFamily, name, text), totals[name]
            labels = [*map(str, map(float, bounds)), "+Inf"]
            family.add_metric([model], list(zip(labels, accumulate(counts), strict=True)), total)
            family.add_sample(f"{family.name}_created", {"model_name": model}, began)
        for name, text in COUNTERS.items():
            family = self._family(CounterMetricFamily, name, text)
            family.add_metric([model], totals[name][0], began)
        for name, (text, labels) in LABELLED_COUNTERS.items():
            self._add_labelled(totals, name, text, *labels)
        self._add_gauge("num_requests_waiting", "Sequences with no token yet.", activity.waiting)
        self._add_gauge(
            "num_requests_running", "Sequences past their first token.", activity.running
        )

    def add_workers(self, fleet: Fleet) -> None:
        workers = [([self._model, each.id, each.role], each) for each in fleet.workers.values()]
        gauges = dict(_WORKER_GAUGES)
        if self._prefix == _GATEWAY_PREFIX:
            self._add_for_gateways(fleet, gauges.pop("kv_cache_usage_perc")[0])
        for kind, metrics in (GaugeMetricFamily, gauges), (CounterMetricFamily, _WORKER_COUNTERS):
            for name, (text, read) in metrics.items():
                family = self._family(kind, name, text, "worker", "role")
                for labels, worker in workers:
                    family.add_metric(labels, read(worker))
        for place, (name, text) in enumerate(_TIER_GAUGES.items()):
            family = self._family(GaugeMetricFamily, name, text, "worker", "role", "tier")
            for labels, worker in workers:
                for tier, usage in worker.stats.tiers.items():
                    family.add_metric([*labels, tier], usage[place])
        text = "Requests preempted to make room."
        family = self._family(
            CounterMetricFamily, "num_preemptions", text, "worker", "role", "mode"
        )
        for labels, worker in workers:
            for mode, count in worker.stats.preemptions.items():
                family.add_metric([*labels, mode], count)

    def add_tenants(self, totals: Totals, fleet: Fleet) -> None:
        for name, text in TENANT_COUNTERS.items():
            self._add_labelled(totals, name, text, "tenant")
        text, labels = "A worker's time that went to a tenant.", ("worker", "role", "tenant")
        family = self._family(CounterMetricFamily, "tenant_device_seconds", text, *labels)
        for worker in fleet.workers.values():
            for tenant, seconds in worker.stats.tenant_seconds.items():
                family.add_metric([self._model, worker.id, worker.role, tenant], seconds)

    def _add_for_gateways(self, fleet: Fleet, usage_text: str) -> None:
        """A gateway takes the cluster for one server, and reads one series of each gauge."""
        ready = list(fleet.candidates)
        decoding = [each for each in ready if each.role is not Role.PREFILL] or ready
        pages, used = sum(w.pages for w in decoding), sum(w.stats.pages_used for w in decoding)
        self._add_gauge("kv_cache_usage_perc", usage_text, used / pages if pages else 1)
        sizes = {"block_size": str(PAGE_TOKENS), "num_gpu_blocks": str(pages)}
        self._add_gauge("cache_config_info", "The size of a page, and their number.", 1, **sizes)
        if (info := fleet.worker_info) and info.settings.get("enable_lora"):
            in_use = {each for w in ready for each, users in w.stats.adapters.items() if users}
            names = (name for name, adapter in fleet.serving.adapters.items() if adapter in in_use)
            self._add_gauge(
                "lora_requests_info",
                "The adapters that are in use. Its value is the time.",
                time.time(),
                max_lora=str(info.settings["max_loras"]),
                running_lora_adapters=",".join(names),
                waiting_lora_adapters="",
            )

    def _add_gauge(self, name: str, text: str, value: float, **labels: str) -> None:
        family = self._family(GaugeMetricFamily, name, text, *labels)
        family.add_metric([self._model, *labels.values()], value)

    def _add_labelled(self, totals: Totals, name: str, text: str, *labels: str) -> None:
        family = self._family(CounterMetricFamily, name, text, *labels)
        for key, cells in totals.items():
            if key.startswith(f"{name} "):
                family.add_metric([self._model, *key.split(" ", len(labels))[1:]], cells[0])

    def _family(self, kind: type, name: str, text: str, *labels: str) -> Any:
        self._families.append(kind(self._prefix + name, text, labels=["model_name", *labels]))
        return self._families[-1]
