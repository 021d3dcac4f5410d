"""Prometheus series read from the live autoscalers at each scrape, so that they vanish with their object."""

import asyncio
import sys
import time
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from upswell.api.capacity_pool import CAUSES
from upswell.cache.autoscalers import AutoscalerCache
from upswell.cache.revision_sets import RevisionSet
from upswell.control.autoscaler.reconciler import AutoscalerReconciler
from upswell.control.pools.division import Division
from upswell.control.sharding.coordinator import Coordinator
from upswell.kube.watches import Watches
from upswell.runtime import conditions

_PER_AUTOSCALER = {
    "desired_pods": "The count last decided on.",
    "actual_pods": "The replicas in the target's spec.",
    "ready_pods": "The target's ready pods.",
    "min_pods": "minReplicas.",
    "max_pods": "maxReplicas.",
    "asleep": "With activation: 1 while the target sleeps at zero.",
    "on_standby": "With activation: 1 while the target's last pod is on standby.",
    "held_requests": "With activation: the requests that wait in activators.",
    "autoscaler_ready": "1 if the Ready condition is True.",
}
_PER_METRIC = {
    "stable_value": "The total over the workload, averaged over the stable window.",
    "panic_value": "The total over the workload, averaged over the panic window.",
    "target_value": "The value that one pod should carry.",
    "panicking": "1 while the metric's KPA is in panic.",
    "metric_available": "1 if the metric's latest reading succeeded.",
}
_PER_SET = {"revision_set_ready": "1 if the RevisionSet's Ready condition is True."}
_PER_REVISION = {
    "revision_traffic_percent": "The share of its RevisionSet's traffic that is in force.",
    "revision_rejected": "1 if the spec asks for the revision, but it has been rejected.",
}
_PER_POOL = {
    "pool_capacity": "How much of its resource the CapacityPool divides.",
    "pool_used": "How much of that its members' pods hold, stopping ones included.",
    "pool_ready": "1 if its Ready condition is True.",
}
_PER_MEMBER = {
    "pool_wanted_pods": "The pods that the member would run without the pool.",
    "pool_granted_pods": "The pods that the pool grants it.",
}

Values = dict[str, float | None]


class Exporter(Collector):
    """The gauges of the process, and those of each autoscaler and RevisionSet that it acts on."""

    def __init__(
        self,
        reconcilers: Mapping[str, AutoscalerReconciler],
        revision_sets: Collection[RevisionSet],
        autoscalers: AutoscalerCache,
        watches: Watches,
        coordinator: Coordinator,
    ) -> None:
        self._reconcilers, self._autoscalers = reconcilers, autoscalers
        self._revision_sets, self._watches = revision_sets, watches
        self._coordinator = coordinator

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily(
            "upswell_leader", "1 on the replica that holds the Lease.", float(self._coordinator.leads)
        )
        yield GaugeMetricFamily("upswell_tasks", "The asyncio tasks that have not ended.", len(asyncio.all_tasks()))
        yield GaugeMetricFamily("upswell_memory_blocks", "The blocks that Python has in use.", sys.getallocatedblocks())
        yield self._watch_ages()
        # While it cannot renew its Lease, another replica may be exporting the same autoscalers.
        is_acting, shards = self._coordinator.fence.held, self._coordinator.shards
        acting = [it for it in self._reconcilers.values() if is_acting and self._autoscalers.exists(it.autoscaler)]
        yield GaugeMetricFamily("upswell_owned_autoscalers", "The autoscalers that this replica acts on.", len(acting))
        yield GaugeMetricFamily("upswell_owned_shards", "The shards that it holds.", len(shards.held) * is_acting)
        yield GaugeMetricFamily("upswell_shards", "The shards that the work is divided into.", shards.count)
        yield from _gauges(_PER_AUTOSCALER, ["namespace", "name"], map(_autoscaler_row, acting))
        rows = (row for reconciler in acting for row in _metric_rows(reconciler))
        yield from _gauges(_PER_METRIC, ["namespace", "name", "metric"], rows)
        changes = CounterMetricFamily(
            "upswell_scale_changes", "Changes of count written.", labels=["namespace", "name", "direction"]
        )
        for reconciler in acting:
            for direction, count in reconciler.autoscaler.changes.items():
                changes.add_metric([*_labels(reconciler), direction], count)
        yield changes
        yield from _gauges(_PER_SET, ["namespace", "name"], map(_set_row, self._revision_sets))
        rows = (row for revision_set in self._revision_sets for row in _revision_rows(revision_set))
        yield from _gauges(_PER_REVISION, ["namespace", "name", "revision"], rows)

    def _watch_ages(self) -> Metric:
        oldest: dict[str, float] = {}
        for watch in self._watches:
            oldest[str(watch.resource)] = max(watch.age(), oldest.get(str(watch.resource), 0))
        ages = GaugeMetricFamily(
            "upswell_watch_age_seconds", "Time since the API server confirmed our view of a kind.", labels=["resource"]
        )
        for resource, age in oldest.items():
            ages.add_metric([resource], age)
        return ages


class PoolExporter(Collector):
    """The gauges of each CapacityPool that this process divides, and those of its members."""

    def __init__(self, divisions: Collection[Division]) -> None:
        self._divisions = divisions

    def collect(self) -> Iterator[Metric]:
        yields = CounterMetricFamily("upswell_pool_yields", "Pods that members gave up.", labels=["pool", "cause"])
        pools, members = list[tuple[list[str], Values]](), list[tuple[list[str], Values]]()
        for division in self._divisions:
            name, status = division.pool.identity.name, division.pool.status
            is_ready = conditions.condition_of(status, conditions.READY).get("status") == "True"
            values = {"pool_capacity": status.get("capacity"), "pool_used": status.get("used"), "pool_ready": is_ready}
            pools.append(([name], values))
            for member in status.get("members", ()):
                values = {"pool_wanted_pods": member["wanted"], "pool_granted_pods": member["granted"]}
                members.append(([name, *member["name"].split("/")], values))
            for cause in CAUSES:
                yields.add_metric([name, cause], division.yields[cause])
        yield from _gauges(_PER_POOL, ["pool"], pools)
        yield from _gauges(_PER_MEMBER, ["pool", "namespace", "name"], members)
        yield yields


def _gauges(helps: dict[str, str], labels: list[str], rows: Iterable[tuple[list[str], Values]]) -> Iterable[Metric]:
    families = {name: GaugeMetricFamily(f"upswell_{name}", text, labels=labels) for name, text in helps.items()}
    for label_values, values in rows:
        for name, value in values.items():
            if value is not None:
                families[name].add_metric(label_values, float(value))
    return families.values()


def _labels(reconciler: AutoscalerReconciler) -> list[str]:
    return [reconciler.autoscaler.identity.namespace, reconciler.autoscaler.distinct_name]


def _autoscaler_row(reconciler: AutoscalerReconciler) -> tuple[list[str], Values]:
    status, spec = reconciler.status.latest, reconciler.autoscaler.spec_now
    return _labels(reconciler), {
        "desired_pods": status.get("desiredScale"),
        "actual_pods": status.get("actualScale"),
        "ready_pods": status.get("readyPods"),
        "min_pods": spec.min_replicas if spec else None,
        "max_pods": spec.max_replicas if spec else None,
        "asleep": status["activation"].get("state") == "Asleep" if "activation" in status else None,
        "on_standby": status["activation"].get("state") == "Standby" if "activation" in status else None,
        "held_requests": status.get("activation", {}).get("held"),
        "autoscaler_ready": conditions.condition_of(status, conditions.READY).get("status") == "True",
    }


def _metric_rows(reconciler: AutoscalerReconciler) -> Iterator[tuple[list[str], Values]]:
    seen, now = Counter[str](), time.monotonic()
    for key, scaler in reconciler.collector.scalers.scalers.items() if reconciler.collector else ():
        # One name can be read from several pages, and two series must not share their labels.
        name = str(key.metric)
        seen[name] += 1
        known = not scaler.has_lapsed(now=now)
        values: Values = {
            "stable_value": scaler.stable if known else None,
            "panic_value": scaler.panic if known else None,
            "target_value": scaler.settings.target,
            "panicking": scaler.panicking,
            "metric_available": not scaler.is_blind(now=now),
        }
        yield [*_labels(reconciler), name if seen[name] == 1 else f"{name}#{seen[name]}"], values


def _set_row(revision_set: RevisionSet) -> tuple[list[str], Values]:
    is_ready = conditions.condition_of(revision_set.status, conditions.READY).get("status") == "True"
    return list(revision_set.identity[:2]), {"revision_set_ready": is_ready}


def _revision_rows(revision_set: RevisionSet) -> Iterator[tuple[list[str], Values]]:
    traffic = revision_set.traffic
    for entry in revision_set.status.get("revisions", ()):
        values: Values = {
            "revision_traffic_percent": traffic.get(entry["name"], 0),
            "revision_rejected": bool(entry.get("rejected") and entry.get("wanted")),
        }
        yield [*revision_set.identity[:2], entry["name"]], values
