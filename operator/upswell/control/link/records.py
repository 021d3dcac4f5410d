"""What a replica knows of each activator and each route."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from upswell.activation import slots
from upswell.control.link.trust import Activator
from upswell.link.channel import Channel
from upswell.link.messages import Down, DropSources, Grant, Route, RouteReport, SetRoute, SetSources, Up
from upswell.network.source_sets import SourceSet
from upswell.revisions.canary import Tally

_FRESH_SECONDS = 3.0
_MISSED_SECONDS = 30.0
"""How long load stays incomplete for a silent activator that is no longer in the route's slices."""


@dataclass(frozen=True, slots=True)
class Load:
    """A route's load, over all activators. Moments are on the monotonic clock."""

    held: int = 0
    in_flight: int = 0
    concurrency: float = 0.0
    """Held and in flight, averaged over the last second."""
    rps: float = 0.0
    idle: float = 0.0
    """Seconds since `active_at`, and at most since this replica first published the route."""
    active_at: float | None = None
    """When a request was last held or in flight, or a TCP relay carried bytes."""
    per_pod: dict[str, int] = field(default_factory=dict)
    """Requests and TCP connections on each pod, whether or not the route still lists it."""
    tcp_per_pod: dict[str, int] = field(default_factory=dict)
    """The part of `per_pod` that is relayed as TCP."""
    connections: dict[str, int] = field(default_factory=dict)
    """Clients' open connections on each activator that has the route. One that is not reporting counts at least 1."""
    timed_out_at: float | None = None
    """When a request last ran out of `holdTimeout`."""
    tally: Tally = Tally()  # noqa: RUF009
    """Since this replica first heard of the route."""
    held_since: float | None = None
    holding_nodes: tuple[str, ...] = ()
    """The nodes on which requests are held, starting with the longest wait."""
    complete: bool = False
    """Every activator that has the route, or should have it, reported recently."""
    current: bool = False
    """Complete, and every report was made after the route's latest version took effect."""


@dataclass(frozen=True, slots=True)
class Timeline:
    """One wake-up as an activator saw it, on this replica's monotonic clock."""

    node: str
    seen: float
    address_known: float
    first_byte: float


@dataclass(slots=True, eq=False)
class Session:
    """An activator that is connected, or that may still be serving routes without a link."""

    uid: str
    name: str
    heard_at: float
    activator: Activator | None = None
    channel: Channel[Up] | None = None
    draining: bool = False
    follows_shards: bool = False
    source_sets: set[SourceSet] = field(default_factory=set)
    """Those that it has been sent on this connection, and whose changes it gets."""

    def send(self, message: Down) -> None:
        if self.channel:
            self.channel.send(message)

    def follow(self, source_sets: frozenset[SourceSet]) -> None:
        for each in source_sets - self.source_sets if self.follows_shards else ():
            self.source_sets.add(each)
            self.send(SetSources(each.key, each.sources.ranges, list(each.addresses)))

    def unfollow(self, source_sets: set[SourceSet]) -> None:
        if source_sets:
            self.source_sets -= source_sets
            self.send(DropSources([each.key for each in source_sets]))


@dataclass(slots=True, eq=False)
class Assignment:
    """One route on one activator: what was last sent, what was last reported, and its slots."""

    session: Session
    report: RouteReport | None = None
    sent: tuple[Route, bool] | None = None
    serial: int = 0
    announced: bool = False
    """The listener has been told that requests are waiting here for a pod."""
    allocation: slots.Allocation = field(default_factory=slots.Allocation)
    source_sets: frozenset[SourceSet] = frozenset()
    """Those of the route as last sent. The activator needs them even after the route has been withdrawn."""

    def send(self, route: Route, source_sets: frozenset[SourceSet], *, retiring: bool, epoch: int = 0) -> None:
        if self.sent != (route, retiring):
            self.sent, self.source_sets = (route, retiring), source_sets
            self.session.follow(source_sets)
            self.serial += 1
            self.session.send(SetRoute(self.serial, route, retiring, self.allocation.serial, epoch))

    def connections(self, now: float) -> int:
        if (report := self.report) is None:
            return 1
        # An older activator reports no connections, but each of its requests and TCP relays has one.
        busy = report.held + max(report.in_flight, sum(report.per_pod.values()))
        return max(report.connections, busy, int(now - self.session.heard_at >= _FRESH_SECONDS))

    def disconnect(self) -> None:
        self.report, self.sent, self.serial, self.announced = None, None, 0, False
        self.allocation.present, self.allocation.serial = False, 0


@dataclass(slots=True, eq=False)
class RouteState:
    """One route, and the activators that have it. They may have it before it is published and after it is withdrawn."""

    route: Route | None = None
    source_sets: frozenset[SourceSet] = frozenset()
    to: frozenset[str] = frozenset()
    assignments: dict[str, Assignment] = field(default_factory=dict)
    epoch: int = 0
    since: float = 0.0
    active_at: float = -math.inf
    timed_out_at: float = -math.inf
    tally: Tally = Tally()  # noqa: RUF009
    reports_requests: bool = False
    rebalance_due: bool = False
    unknown: slots.Allocation = field(default_factory=slots.Allocation)
    """What the last owner may have granted to activators that have not reported to this one."""
    awaited: set[str] = field(default_factory=set)
    """Those of them that the stored slices name."""

    def take_over(self, route: Route, unheard: list[Session], now: float, epoch: int = 0) -> None:
        """Start by assuming that the `unheard` activators are serving the route, and that every slot is taken."""
        self.since, self.epoch = now, epoch
        self.unknown.reserved = Counter({pod.uid: route.max_concurrency for pod in route.pods})
        self.awaited = {session.uid for session in unheard}
        for session in unheard:
            self.assign(session)

    def assign(self, session: Session) -> Assignment:
        return self.assignments.get(session.uid) or self.assignments.setdefault(session.uid, Assignment(session))

    def record(self, session: Session, report: RouteReport, now: float) -> bool:
        """Store a report, and return whether the listener should be told of a change."""
        assignment = self.assign(session)
        before, had_connections = assignment.report, assignment.connections(now) > 0
        assignment.report = report
        if before:
            self.tally = self.tally.plus(_tally(report).minus(_tally(before)))
        assignment.allocation.record(report, now=now)
        if report.active_ago is not None:
            self.active_at = max(self.active_at, now - report.active_ago)
        if report.timed_out_ago is not None:
            self.timed_out_at = max(self.timed_out_at, now - report.timed_out_ago)
        leaving = session.draining or session.uid not in self.to or not (self.route and self.route.in_path)
        drained = leaving and had_connections and not assignment.connections(now)
        return drained or before is None or _acknowledgement(before) != _acknowledgement(report)

    def drop(self, uid: str) -> bool:
        """The activator has dropped the route. If we sent it again meanwhile, it stays, and this returns False."""
        assignment = self.assignments.get(uid)
        if assignment is None or (assignment.report and assignment.report.route_serial < assignment.serial):
            return False
        del self.assignments[uid]
        return True

    def reports(self) -> dict[str, RouteReport]:
        return {uid: assignment.report for uid, assignment in self.assignments.items() if assignment.report}

    def rebalance(self, *, gathered: bool) -> None:
        """Share out the pods' slots anew. Until the activators have `gathered`, unknown ones may have some."""
        route, self.rebalance_due = self.route, False
        if route is None or not route.max_concurrency:
            return
        allocations = {uid: assignment.allocation for uid, assignment in self.assignments.items()}
        for uid, allocation in allocations.items():
            allocation.expects_traffic = uid in self.to and not self.assignments[uid].session.draining
        self.awaited = {uid for uid in self.awaited if uid in allocations and not allocations[uid].present}
        if self.awaited or not gathered:
            slots.limit_unknown(self.unknown, allocations.values(), route.max_concurrency)
            allocations[""] = self.unknown
        groups = [[pod.uid for pod in route.pods if pod.ready is ready] for ready in (True, False)]
        for uid in slots.rebalance(allocations, groups, route.max_concurrency):
            self.assignments[uid].session.send(Grant(allocations[uid].serial, route.id, dict(allocations[uid].granted)))

    def load(self, now: float) -> Load:
        fresh, complete = [], self.to <= self.assignments.keys()
        for uid, assignment in self.assignments.items():
            silence = now - assignment.session.heard_at
            if assignment.report and silence < _FRESH_SECONDS:
                fresh.append((assignment, assignment.report))
            elif uid in self.to or silence < _MISSED_SECONDS:
                complete = False
        reports = [report for _, report in fresh]
        # A report says how long ago the last byte was. Only one that says "now" stays true until the next.
        active_at = now if any(report.active_ago == 0 for report in reports) else self.active_at
        waiting = sorted((each for each, report in fresh if report.held), key=lambda each: each.allocation.held_since)
        return Load(
            held=sum(report.held for report in reports),
            in_flight=sum(report.in_flight for report in reports),
            concurrency=sum(report.concurrency for report in reports),
            rps=sum(report.rps for report in reports),
            idle=now - max(active_at, self.since),
            active_at=active_at if math.isfinite(active_at) else None,
            per_pod=_added(report.per_pod for report in reports),
            tcp_per_pod=_added(report.tcp_per_pod for report in reports),
            connections={uid: assignment.connections(now) for uid, assignment in self.assignments.items()},
            timed_out_at=self.timed_out_at if math.isfinite(self.timed_out_at) else None,
            tally=self.tally,
            held_since=min(now, waiting[0].allocation.held_since) if waiting else None,
            holding_nodes=tuple(each.session.activator.node for each in waiting if each.session.activator),
            complete=complete,
            current=complete and all(report.route_serial == assignment.serial for assignment, report in fresh),
        )


def _added(counts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    """Adding Counters takes ten times as long, and each route's load is asked for several times a second."""
    total: dict[str, int] = {}
    for each in counts:
        for uid, count in each.items():
            if count > 0:
                total[uid] = total.get(uid, 0) + count
    return total


def _tally(report: RouteReport) -> Tally:
    return Tally(report.requests, report.succeeded, report.failed)


def _acknowledgement(report: RouteReport) -> object:
    return report.route_serial, report.listening, report.reached, report.problem
