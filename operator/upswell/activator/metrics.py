"""The activator's own metrics. Requests only add to plain numbers, which are read here."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from upswell.activator.throttler import Throttler

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)
WAKE_SECONDS = Histogram(
    "upswell_activator_wake_seconds",
    "Time from the first held request to the first byte of a reply.",
    buckets=(0.25, 0.5, 0.75, 1, 1.5, 2.5, 5, 10, 30, 60, 120, 300),
    registry=REGISTRY,
)

_ROUTE = ["namespace", "name"]
_GAUGES: dict[str, tuple[str, Callable[[Throttler], int]]] = {
    "held_requests": ("Requests and TCP connections that wait for a pod.", lambda throttler: throttler.held),
    "in_flight_requests": (
        "Requests that pods are answering.",
        lambda throttler: throttler.stats.count - throttler.held,
    ),
    "held_bytes": ("Bytes kept for clients that wait or that read slowly.", lambda throttler: throttler.memory.used),
    "connections": ("Clients' open connections.", lambda throttler: len(throttler.connections)),
}
_OUTCOMES = (
    "bad_request",
    "client_left",
    "connect_failed",
    "connection_closed",
    "hold_timeout",
    "hook_path",
    "ignored",
    "not_admitted",
    "out_of_memory",
    "pod_failed",
    "queue_full",
    "reply_cut",
    "slow_headers",
    "switched_off",
    "too_many_connections",
)


class RouteCollector(Collector):
    """Reads the routes' figures whenever Prometheus scrapes us."""

    def __init__(self, throttlers: Callable[[], list[Throttler]], linked: Callable[[], bool]) -> None:
        self._throttlers = throttlers
        self._linked = linked

    def collect(self) -> Iterator[Metric]:
        current = self._throttlers()
        yield GaugeMetricFamily("upswell_activator_linked", "1 if linked to every replica.", self._linked())
        yield GaugeMetricFamily("upswell_activator_routes", "Routes on this activator.", len(current))
        blocks = sys.getallocatedblocks()
        yield GaugeMetricFamily("upswell_activator_memory_blocks", "The blocks that Python has in use.", blocks)
        # A deleted autoscaler's route lingers beside that of a new one with the same name.
        named: dict[str, list[Throttler]] = defaultdict(list)
        for throttler in current:
            named[throttler.route.name].append(throttler)
        gauges = [GaugeMetricFamily(f"upswell_activator_{n}", text, labels=_ROUTE) for n, (text, _) in _GAUGES.items()]
        requests = CounterMetricFamily("upswell_activator_requests", "Requests and TCP connections.", labels=_ROUTE)
        replies = CounterMetricFamily("upswell_activator_replies", "Pods' replies.", labels=[*_ROUTE, "code"])
        events = CounterMetricFamily(
            "upswell_activator_unrelayed", "Requests or tries that got no whole reply.", labels=[*_ROUTE, "reason"]
        )
        for name, throttlers in named.items():
            labels = name.rpartition("/")[::2]
            for gauge, (_, read) in zip(gauges, _GAUGES.values(), strict=True):
                gauge.add_metric(labels, sum(map(read, throttlers)))
            requests.add_metric(labels, sum(throttler.stats.arrivals for throttler in throttlers))
            for digit in range(1, 6):
                replies.add_metric(
                    [*labels, f"{digit}xx"], sum(throttler.stats.statuses[digit] for throttler in throttlers)
                )
            outcomes = sum((throttler.stats.outcomes for throttler in throttlers), Counter[str]())
            for reason in _OUTCOMES:
                events.add_metric([*labels, reason], outcomes[reason])
        yield from (*gauges, requests, replies, events)
