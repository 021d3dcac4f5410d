"""The routes that this activator has: their ports, their timers and their reports."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass, field
from time import monotonic

from upswell.activator.admission import MAX_WAITING, WAIT_SECONDS, AdmissionFilter
from upswell.activator.backends import PortQueue
from upswell.activator.beacons import BeaconCalls
from upswell.activator.budgets import Budget
from upswell.activator.listener import Listener
from upswell.activator.probes import Prober
from upswell.activator.reporter import Reporter
from upswell.activator.splits import Splits
from upswell.activator.throttler import Throttler
from upswell.http.sockets import cause
from upswell.link.messages import PING_SECONDS, REST_SECONDS, ChangeSources, FirstByte, Route, RouteReport, SetSources

log = logging.getLogger(__name__)

MEMORY_BYTES = 192 * 2**20
_TICK_SECONDS = 0.25
_TICKS_PER_SWEEP = 4
_LONGEST_RETIREMENT_SECONDS = 300.0
"""A withdrawn route's addresses go stale, so even a client that keeps coming cannot keep its ports open for ever."""


@dataclass(slots=True)
class RouteEntry:
    """One route on this activator, with the ports on which it listens."""

    throttler: Throttler
    prober: Prober
    route_serial: int = 0
    grant_serial: int = 0
    retiring_since: float | None = None
    visited_at: float = 0.0
    arrivals: int = 0
    ports: set[int] = field(default_factory=set)
    problem: str | None = None
    review_at: float | None = None
    """When its open connections are next checked against its policies."""

    def report(self, now: float) -> RouteReport:
        throttler, stats, held_since = self.throttler, self.throttler.stats, self.throttler.held_since()
        return RouteReport(
            id=throttler.route.id,
            route_serial=self.route_serial,
            grant_serial=self.grant_serial,
            listening=tuple(sorted(self.ports)),
            reached=self.prober.reached(now),
            problem=self.problem or self.prober.problem,
            held=throttler.held,
            in_flight=stats.count - throttler.held,
            concurrency=stats.concurrency,
            rps=stats.rps,
            per_pod=throttler.per_pod(),
            slots=throttler.slots,
            active_ago=stats.active_ago(now),
            oldest_held_ago=None if held_since is None else now - held_since,
            wanting=throttler.wanting(),
            connections=len(throttler.connections),
            tcp_per_pod=throttler.tcp_per_pod(),
            timed_out_ago=None if stats.timed_out_at is None else now - stats.timed_out_at,
            requests=stats.requests,
            succeeded=stats.succeeded,
            failed=stats.failed,
        )


class RouteTable:
    """The activator's routes by id. It opens and closes their ports, runs their timers, and drops those that retire."""

    def __init__(self, host: str, *, linger_seconds: float, sockets: int) -> None:
        self.entries: dict[str, RouteEntry] = {}
        self.synced = False
        """It has had every shard's routes at some time."""
        self.covered_at: float | None = None
        """Since when it has had a link to every shard's owner, and its routes."""
        self.reporter = Reporter(self.entries)
        self.beacon_calls = BeaconCalls(self.entries, self.reporter)
        most_waiting = min(MAX_WAITING, sockets // 8)
        self.admission = AdmissionFilter(most_waiting)
        self._splits = Splits(self.entries)
        self._host = host
        self._linger_seconds = linger_seconds
        self._memory, self._sockets = Budget(MEMORY_BYTES), Budget(sockets - most_waiting)
        self._listeners: dict[int, Listener] = {}
        self._closed: dict[int, tuple[str, float]] = {}
        """The resting ports, oldest first, each with its last route and when it was closed."""
        self._accepting = True
        self._changed: set[Throttler] = set()
        self._has_routes = asyncio.Event()

    def set_route(self, route: Route, *, serial: int, retiring: bool, grant_serial: int = 0) -> None:
        entry = self.entries.get(route.id)
        admits_others = entry is not None and entry.throttler.route.ingress != route.ingress
        is_new = entry is None
        if route.pods:
            self._review_splits_with(route.id)
        if entry is None:
            throttler = Throttler(route, self, memory=self._memory, sockets=self._sockets)
            entry = self.entries[route.id] = RouteEntry(throttler, Prober(throttler, lambda: self.changed(throttler)))
            entry.grant_serial = grant_serial
            self._has_routes.set()
            ports = ", ".join(str(port.listen) for port in route.ports if port.listen)
            log.info("%s is routed %s", route.name, f"from port {ports}" if ports else "through splits only")
        else:
            if admits_others or (entry.review_at and self._splits.leads_to_pods(route)):
                self._review(entry, route)
            entry.throttler.update(route)
        self._splits.route_changed(route.id, is_new=is_new)
        entry.route_serial = serial
        if not retiring:
            entry.retiring_since = None
        elif entry.retiring_since is None:
            entry.retiring_since = entry.visited_at = monotonic()
        self._sync_ports(entry, monotonic())
        if admits_others:
            self.admission.reconsider()

    def update_sources(self, message: SetSources | ChangeSources) -> None:
        self.admission.sources.apply(message)
        self.admission.reconsider(message.added if isinstance(message, ChangeSources) else None)
        if isinstance(message, SetSources) or message.removed:
            for entry in self.entries.values():
                if message.key in entry.throttler.route.source_keys:
                    entry.review_at = entry.review_at or monotonic()

    def _review(self, entry: RouteEntry, route: Route) -> None:
        """Dismiss the callers that `route` excludes, before any of its pods can be given their held requests."""
        if self._splits.leads_to_pods(route):
            self._dismiss_excluded(entry, route)
        else:
            # A new owner admits fewer callers until it has read the template, and no held request may be lost to that.
            entry.review_at = monotonic() + WAIT_SECONDS

    def _review_splits_with(self, route_id: str) -> None:
        """The route is about to have pods, which may be given the requests that other routes let in."""
        for entry in (self.entries[other] for other in self._splits.naming(route_id)):
            route = entry.throttler.route
            if entry.review_at and any(weight.route_id == route_id and weight.percent for weight in route.split):
                self._dismiss_excluded(entry, route)

    def _dismiss_excluded(self, entry: RouteEntry, route: Route) -> None:
        entry.review_at = None
        self.admission.dismiss_excluded(entry.throttler, route)

    def retire(self, route_id: str) -> None:
        if entry := self.entries.get(route_id):
            self.set_route(entry.throttler.route, serial=entry.route_serial, retiring=True)

    def grant(self, route_id: str, slots: dict[str, int], *, serial: int) -> None:
        if entry := self.entries.get(route_id):
            entry.grant_serial = serial
            entry.throttler.set_slots(slots)

    def drain(self, *, accepting: bool) -> None:
        self.reporter.draining, self._accepting = True, accepting
        for entry in self.entries.values():
            self._sync_ports(entry, monotonic())

    def throttlers(self) -> list[Throttler]:
        return [entry.throttler for entry in self.entries.values()]

    def connections(self) -> int:
        return self.admission.pending + sum(len(entry.throttler.connections) for entry in self.entries.values())

    def changed(self, throttler: Throttler) -> None:
        if not self._changed:
            asyncio.get_running_loop().call_soon(self._flush_changes)
        self._changed.add(throttler)

    def woke(self, throttler: Throttler, timeline: FirstByte) -> None:
        self.reporter.woke(throttler.route.name, timeline)

    def _flush_changes(self) -> None:
        changed, self._changed = self._changed, set()
        for throttler in changed:
            if entry := self.entries.get(throttler.route.id):
                entry.prober.sync()
                self.reporter.report_soon(throttler.route.id)

    async def run(self) -> None:
        while True:
            if not (self.entries or self.admission.pending):
                self._has_routes.clear()
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(PING_SECONDS + _TICK_SECONDS):
                        await self._has_routes.wait()
                self.reporter.report()
                self.sweep(monotonic())
                continue
            for _ in range(_TICKS_PER_SWEEP):
                await asyncio.sleep(_TICK_SECONDS)
                for entry in self.entries.values():
                    entry.throttler.tick(monotonic())
                self.admission.tick(monotonic(), linked_since=self.covered_at)
                self.reporter.report()
            self.sweep(monotonic())

    def sweep(self, now: float) -> None:
        while self._closed and now - self._closed[oldest := next(iter(self._closed))][1] >= REST_SECONDS:
            del self._closed[oldest]
        self.admission.sources.prune(entry.throttler.route for entry in self.entries.values())
        for route_id, entry in list(self.entries.items()):
            throttler = entry.throttler
            arrivals = throttler.stats.arrivals + throttler.stats.passed_on
            if entry.arrivals != arrivals or (entry.retiring_since is not None and self._is_in_use(throttler)):
                entry.visited_at, entry.arrivals = now, arrivals
            if entry.review_at and now >= entry.review_at:
                self._dismiss_excluded(entry, throttler.route)
            for connection in list(throttler.connections):
                connection.sweep(now)
            if entry.retiring_since is not None and now - entry.visited_at > self._linger_seconds:
                self.drop(route_id)
            else:
                self._sync_ports(entry, now)

    def _is_in_use(self, throttler: Throttler) -> bool:
        """A revision's work comes on the connections of other routes."""
        has_work = throttler.connections or throttler.stats.count or throttler.per_pod()
        return bool(has_work or self._splits.naming(throttler.route.id))

    def drop(self, route_id: str) -> None:
        entry = self.entries.pop(route_id)
        self._splits.route_changed(route_id)
        self._close(entry, set(entry.ports), monotonic())
        entry.prober.stop()
        entry.throttler.failures.flush(float("inf"))
        for queue in entry.throttler.queues.values():
            queue.sync({})
        log.info("%s is no longer routed", entry.throttler.route.name)
        self.reporter.set_owner(route_id, None)
        self.reporter.report_soon(route_id)

    def _sync_ports(self, entry: RouteEntry, now: float) -> None:
        """Open and close the route's ports."""
        throttler, retiring_since = entry.throttler, entry.retiring_since
        if throttler.route.in_path and retiring_since is None and not self.reporter.draining:
            throttler.leaving_since = None
        elif throttler.leaving_since is None:
            throttler.leaving_since = now
        overdue = retiring_since is not None and now - retiring_since > _LONGEST_RETIREMENT_SECONDS
        is_open = self._accepting and not overdue
        queues = {queue.port.listen: queue for queue in throttler.queues.values() if is_open and queue.port.listen}
        self._close(entry, entry.ports - queues.keys(), now)
        problem = None
        for port, queue in queues.items():
            if port in entry.ports:
                self._listeners[port].queue = queue
            else:
                problem = self._open(entry, queue, now) or problem
        if problem and problem != entry.problem:
            log.error("%s: %s", throttler.route.name, problem)
        entry.problem = problem

    def _open(self, entry: RouteEntry, queue: PortQueue, now: float) -> str | None:
        port = queue.port.listen
        last_user, closed_at = self._closed.get(port, (None, 0.0))
        resting = last_user not in (None, entry.throttler.route.id) and now - closed_at < REST_SECONDS
        if port in self._listeners or resting:
            return f"cannot listen on port {port}: another Service used it less than {REST_SECONDS / 60:g} minutes ago"
        try:
            self._listeners[port] = Listener(self._host, port, entry.throttler, queue, self.admission)
        except OSError as error:
            return f"cannot listen on port {port}: {cause(error)}"
        entry.ports.add(port)
        return None

    def _close(self, entry: RouteEntry, ports: set[int], now: float) -> None:
        for port in ports:
            self._listeners.pop(port).close()
            self._closed.pop(port, None)
            self._closed[port] = entry.throttler.route.id, now
        entry.ports -= ports
