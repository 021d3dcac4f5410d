"""Which requests of a route wait, and which pod each one gets. Nothing here depends on the protocol."""

import asyncio
import hmac
import logging
import math
from itertools import islice
from time import monotonic
from typing import Protocol

from upswell.activator.affinity import Affinity
from upswell.activator.backends import UNLIMITED, Backend, Endpoint, PortQueue, Waiter
from upswell.activator.budgets import Budget, Share
from upswell.activator.chooser import Chooser
from upswell.activator.ignoring import Ignored
from upswell.activator.stats import FailureLog, RequestStats
from upswell.activator.streams import Stream
from upswell.link.messages import FirstByte, Route

log = logging.getLogger(__name__)

INITIAL_WINDOW = 16
MIN_WINDOW = 8
_BACK_OFF_SECONDS = 5.0
"""After this long, refusals no longer narrow the window. They may be ordinary ones, and the backlog must end."""
_STEP_SECONDS = 0.5
_GROWTH = 1.5
_CLEAR_WITHIN_SECONDS = 5.0
_MOST_PASSED_OVER = 256
"""With session affinity, a request whose pod has room may pass this many whose pods have none."""


class SlowStart:
    """Limits how fast a backlog is released when no `maxConcurrency` is set. Each pod gets `window` requests at a time.

    The window stays small while that clears the backlog soon enough, which spares a pod that has just started. If not,
    it widens, since the requests may be long ones that a pod runs side by side. It narrows when a pod says it is full.
    """

    def __init__(self, backlog: int, now: float) -> None:
        self.window = INITIAL_WINDOW
        self._backlog = backlog
        self._began_at = self._stepped_at = now
        self._overloaded = False

    def overloaded(self) -> None:
        if not self._overloaded and self._stepped_at - self._began_at < _BACK_OFF_SECONDS:
            self._overloaded = True
            self.window = max(MIN_WINDOW, self.window // 2)

    def step(self, backlog: int, now: float) -> None:
        elapsed = now - self._stepped_at
        if elapsed < 0.9 * _STEP_SECONDS:
            return
        clearing = (self._backlog - backlog) / elapsed
        if not self._overloaded and backlog > clearing * _CLEAR_WITHIN_SECONDS:
            self.window = min(math.ceil(self.window * _GROWTH), 2**20)
        self._backlog, self._stepped_at, self._overloaded = backlog, now, False


class Connection(Protocol):
    """A client's connection, as its route knows it."""

    transport: asyncio.Transport

    def sweep(self, now: float) -> None:
        """Called about once a second, in place of a timer for each connection."""

    def dismiss(self) -> None:
        """Its client is no longer admitted."""


class Observer(Protocol):
    """Receives a throttler's news."""

    def changed(self, throttler: "Throttler") -> None:
        """The route should be reported to the owner now, and its pods may need probing."""

    def woke(self, throttler: "Throttler", timeline: FirstByte) -> None:
        """The first reply has come after requests had to wait for a pod."""


RoutePort = tuple["Throttler", PortQueue]
"""A port of a route, at which requests are held and counted."""


class Throttler:
    """Balances one route's requests over its pods, and holds those for which no pod has room.

    A waiter is held from `hold` until `leave` or its own `forward`. It has a pod's slot from `forward` until `release`.
    """

    def __init__(self, route: Route, observer: Observer, *, memory: Budget, sockets: Budget) -> None:
        self.route = route
        self.stats = RequestStats(monotonic())
        self.failures = FailureLog(route.name)
        self.memory, self.sockets = Share(memory), Share(sockets)
        self.connections: set[Connection] = set()
        self.reading_ahead: set[Stream] = set()
        """Connections that have no pod yet, and are still being read."""
        self.queues: dict[str, PortQueue] = {}
        self.choosers: dict[PortQueue, Chooser[RoutePort]] = {}
        """For each port whose requests a split passes on to other routes."""
        self.backends: dict[str, Backend] = {}
        self.slots: dict[str, int] = {}
        self.ignored = Ignored(route)
        self.held = 0
        self.leaving_since: float | None = None
        """Since when clients have been asked to reconnect, because this activator is leaving the route."""
        self.waking_since: float | None = None
        self.slow_start: SlowStart | None = None
        self._observer = observer
        self._affinity = Affinity()
        self._is_dispatching = self._dispatch_again = False
        self._departed: dict[str, Backend] = {}
        self._former_queues: list[PortQueue] = []
        self.update(route)

    # Changes that come from the owner, the probes and the beacons.

    def update(self, route: Route) -> None:
        self.route = route
        self.ignored = Ignored(route)
        known, self.backends = self._departed | self.backends, {}
        for pod in route.pods:
            backend = self.backends[pod.uid] = known.pop(pod.uid) if pod.uid in known else Backend(pod)
            backend.pod, backend.listed = pod, True
            backend.was_ready |= pod.ready
            if pod.address not in (None, backend.address):
                backend.address, backend.address_at, backend.probed = pod.address, monotonic(), False
        for backend in known.values():
            backend.listed = False
        self._departed = {uid: backend for uid, backend in known.items() if backend.in_flight}
        queues, self.queues = self.queues, {}
        for port in route.ports:
            queue = self.queues[port.name] = queues.pop(port.name) if port.name in queues else PortQueue(port)
            queue.port = port
        for queue in queues.values():
            queue.sync({})
            self._former_queues.append(queue)
        self._apply_slots()
        self.refresh()

    def set_slots(self, slots: dict[str, int]) -> None:
        self.slots = slots
        self._apply_slots()
        self.dispatch()
        self._observer.changed(self)

    def accept_beacon(self, secret: bytes, address: str) -> bool:
        for backend in self.backends.values():
            beacon = backend.pod.beacon
            if beacon and hmac.compare_digest(beacon.encode(), secret):
                if backend.pod.address is None and backend.address != address and not backend.beacon_disputed:
                    self._locate(backend, address)
                return True
        return False

    def _locate(self, backend: Backend, address: str) -> None:
        """Anyone who may read the pod knows its secret, so if two addresses present it, we wait for the kubelet."""
        if backend.address is None:
            backend.address, backend.address_at = address, monotonic()
        else:
            log.warning("%s: ignoring a beacon from both %s and %s", self.route.name, backend.address, address)
            backend.address, backend.probed, backend.beacon_disputed = None, False, True
        self.refresh()

    def refresh(self) -> None:
        """Call it when a pod may have become usable or unusable."""
        now = monotonic()
        for backend in self.backends.values():
            backend.admitted_at = (backend.admitted_at or now) if backend.usable else None
        for queue in self.queues.values():
            queue.sync(self.backends)
        self.dispatch()
        self._observer.changed(self)

    def _apply_slots(self) -> None:
        limited = self.route.max_concurrency
        self.slots = {uid: count for uid, count in self.slots.items() if limited and uid in self.backends}
        for uid, backend in self.backends.items():
            backend.slots = self.slots.get(uid, 0) if limited else UNLIMITED

    # Calls from waiters.

    def places(self, queue: PortQueue) -> list[RoutePort]:
        """Where the requests that arrive on this port may go. The largest share comes first."""
        return chooser.options if (chooser := self.choosers.get(queue)) else [(self, queue)]

    def take(self, queue: PortQueue, waiter: Waiter) -> Endpoint | None:
        """Take a pod's slot, if one is free and nobody is waiting for it."""
        if self.route.affinity_seconds:
            # Without a slow start, those that wait are waiting for other pods.
            may_pass = not (queue.waiters and self.slow_start)
            endpoint = self._own_pod(queue, waiter, UNLIMITED) if queue.usable and may_pass else None
        else:
            endpoint = None if queue.waiters else queue.choose()
        if endpoint:
            endpoint.backend.in_flight += 1
        return endpoint

    def _own_pod(self, queue: PortQueue, waiter: Waiter, window: int) -> Endpoint | None:
        """The pod that the waiter's client belongs to, if it has room."""
        seconds = self.route.affinity_seconds
        endpoint = self._affinity.endpoint_for(waiter.client_address(), queue, seconds=seconds, now=monotonic())
        backend = endpoint.backend
        if not backend.slots:  # Other activators have all of its slots, and the owner may never move one here.
            return queue.choose(window)
        return endpoint if backend.in_flight < min(backend.slots, backend.baseline + window) else None

    def reclaim(self, endpoint: Endpoint) -> None:
        """Take a slot even if none is free, for work that the pod has already begun."""
        backend = endpoint.backend
        backend.in_flight += 1
        if not backend.listed:
            self._departed[backend.pod.uid] = backend

    def hold(self, queue: PortQueue, waiter: Waiter, *, first: bool = False) -> None:
        queue.waiters[waiter] = None
        if first:
            queue.waiters.move_to_end(waiter, last=False)
        self.held += 1
        if self.waking_since is None and not queue.usable:
            self.waking_since = waiter.since
        if len(queue.waiters) == 1 or self.route.max_concurrency:
            self._observer.changed(self)

    def leave(self, queue: PortQueue, waiter: Waiter) -> None:
        if waiter in queue.waiters:
            del queue.waiters[waiter]
            self.held -= 1
            if not self.held:
                self.slow_start = None
                self._observer.changed(self)

    def release(self, endpoint: Endpoint) -> None:
        backend = endpoint.backend
        backend.in_flight -= 1
        if backend.in_flight >= backend.slots or not backend.listed:
            self._observer.changed(self)  # The owner is waiting for this slot to be free.
        if self.held:
            self.dispatch()

    def refused(self, queue: PortQueue, endpoint: Endpoint, waiter: Waiter | None) -> None:
        """A pod refused a connection, and is skipped until it accepts one. The waiter may go to another pod."""
        if not endpoint.refusing:
            endpoint.refusing = True
            queue.sync(self.backends)
            self._observer.changed(self)
        self.overloaded()
        if waiter:
            self.hold(queue, waiter, first=True)
        self.release(endpoint)

    def overloaded(self) -> None:
        if self.slow_start:
            self.slow_start.overloaded()

    def first_byte(self, endpoint: Endpoint) -> None:
        seen, backend, now = self.waking_since, endpoint.backend, monotonic()
        self.waking_since = None
        # A pod that was admitted before the wait began had only refused a connection, which is not a wake-up.
        if seen is not None and backend.admitted_at is not None and backend.admitted_at >= seen:
            ages = now - seen, now - max(seen, backend.address_at), now - backend.admitted_at, 0.0
            self._observer.woke(self, FirstByte(self.route.id, *ages))

    # Time-outs, and releasing the queue.

    def tick(self, now: float) -> None:
        self.stats.sample(now)
        self.failures.flush(now)
        for queue in self._all_queues():
            while queue.waiters and now - queue.oldest().since >= self.route.hold_timeout:
                if not self.route.refusal:
                    self.stats.timed_out_at = now
                queue.oldest().time_out()
            for endpoint in queue.endpoints.values():
                endpoint.pool.prune(now)
        if not self.stats.count:
            self.waking_since = None
        if not self.connections:
            self._former_queues = [queue for queue in self._former_queues if queue.waiters]
        if self.slow_start and any(queue.usable for queue in self.queues.values() if queue.waiters):
            self.slow_start.step(self.held, now)
            self.dispatch()
        else:
            self.slow_start = None

    def dispatch(self) -> None:
        """A waiter may fail at once and release its slot, which calls this again. Thousands must not recurse."""
        self._dispatch_again = True
        if self._is_dispatching:
            return
        self._is_dispatching = True
        try:
            while self._dispatch_again:
                self._dispatch_again = False
                self._forward_waiters()
        finally:
            self._is_dispatching = False

    def _forward_waiters(self) -> None:
        queues = [queue for queue in self.queues.values() if queue.waiters and queue.usable]
        if queues and self.slow_start is None and not self.route.max_concurrency:
            self.slow_start = SlowStart(self.held, monotonic())
            for backend in self.backends.values():
                backend.baseline = backend.in_flight
        window = self.slow_start.window if self.slow_start else UNLIMITED
        while queues := [queue for queue in queues if queue.waiters]:
            queue = min(queues, key=lambda queue: queue.oldest().since)
            if queue.oldest().has_left():
                queue.oldest().abandon()
            elif found := self._next_to_forward(queue, window):
                waiter, endpoint = found
                self.leave(queue, waiter)
                endpoint.backend.in_flight += 1
                waiter.forward(endpoint)
                if self.route.max_concurrency:
                    self._observer.changed(self)
            else:
                queues.remove(queue)

    def _next_to_forward(self, queue: PortQueue, window: int) -> tuple[Waiter, Endpoint] | None:
        if (endpoint := queue.choose(window)) is None:
            return None
        if not self.route.affinity_seconds:
            return queue.oldest(), endpoint
        for waiter in islice(queue.waiters, _MOST_PASSED_OVER):
            if endpoint := self._own_pod(queue, waiter, window):
                return waiter, endpoint
        return None

    # Figures for reports.

    def _all_queues(self) -> list[PortQueue]:
        return [*self.queues.values(), *self._former_queues]

    def wanting(self) -> bool:
        return any(queue.waiters and not queue.usable for queue in self.queues.values())

    def held_since(self) -> float | None:
        return min((queue.oldest().since for queue in self._all_queues() if queue.waiters), default=None)

    def tcp_per_pod(self) -> dict[str, int]:
        backends = self._departed | self.backends
        return {uid: each.tcp_connections for uid, each in backends.items() if each.tcp_connections}

    def per_pod(self) -> dict[str, int]:
        return {uid: each.in_flight for uid, each in (self._departed | self.backends).items() if each.in_flight}
