"""How many requests a pod can run at once, and how many pods a standing queue calls for.

An engine's running requests stop at its batch size, whatever the load. A target at or above that size is never passed,
so the source alone would keep the fleet as it is, or shrink it, while any number of requests wait.
"""

import enum
import math
from collections import deque
from statistics import fmean
from typing import NamedTuple

from upswell.scaling.flow import Flow
from upswell.scaling.recommendation import pods_for

_BRIEF_WAITS = 0.05
"""Requests wait for an engine's next step even where it has room. So few, as a share of those running, are no queue."""
_SHORT_SECONDS, _SHORT_QUEUED = 5, 3
"""A queue stands if it is seen in 3 of the last 5 seconds."""
_LONG_SECONDS, _LONG_QUEUED = 15, 10
"""It is lasting if it is seen in 10 of the last 15."""
_NEAR = 0.9
"""A queue marks a limit only if the pod runs at least this share of the most that one has run."""
_FAR_ABOVE = 1.5
"""A confirmed limit is given up if a pod runs this many times as much."""
_MANY_PODS = 1 / 3
"""A limit falls only if this share of the pods queue at a lower count."""
_UNCONFIRMED_SECONDS = 300.0
"""A limit is forgotten after so long, unless a lasting queue or one as long as the batch has confirmed it."""
_GROWTH = 1.1
"""Where routing is uneven, the fleet grows by this factor at a time."""
_UNEVEN_SECONDS = 600.0
"""The share of pods to load that this arrives at is kept for so long."""


class Basis(enum.StrEnum):
    """What is known of a pod's slots. The values appear in status."""

    MOST_SEEN = "MostSeen"
    QUEUE = "Queue"


class Second(NamedTuple):
    """What the pods showed of their slots and queues in one second."""

    unfinished: float
    is_queued: bool
    most_running: float
    busiest_queues: bool = False
    queued_share: float = 0
    """Of the pods."""
    fullness: float = 0
    """The mean share of a pod's slots that are taken. A pod with a queue counts as full."""


class Slots:
    """Learns how many requests one pod can run at once, and tells whether a queue stands."""

    def __init__(self) -> None:
        self.count = 0.0
        """The running count at which requests begin to wait, or until that is known, the most seen."""
        self.basis = Basis.MOST_SEEN
        self.engine: str | None = None
        self.shows_queue = True
        self.queue_stands = False
        self._limit, self._limit_seconds, self._limit_seen_at = 0.0, 0, -math.inf
        """The count when requests last waited at it, for how long they have in all, and when."""
        self._recent: deque[Second] = deque(maxlen=_LONG_SECONDS)
        self._loads: deque[float] = deque()
        self._ready = self._seconds_at_ready = 0
        self._uneven = (math.inf, -math.inf)
        """The load per pod that kept a queue away when routing was uneven, and when that is forgotten."""
        self._peak = (0.0, -math.inf)
        """The highest load at which a queue stood lately or a limit was given up, and when that is forgotten."""

    @property
    def is_known(self) -> bool:
        return self.basis is Basis.QUEUE

    @property
    def per_pod(self) -> float:
        return min(self.count, self._uneven[0])

    @property
    def load(self) -> float:
        """The running and waiting requests of the last few seconds."""
        return fmean(it.unfinished for it in self._last(_SHORT_SECONDS)) if self._recent else 0.0

    def restore(self, count: float, *, is_known: bool, engine: str | None) -> None:
        self.count, self.basis = count, Basis.QUEUE if is_known and count >= 1 else Basis.MOST_SEEN
        self.engine, self._limit, self._limit_seconds = engine, count, _LONG_QUEUED * self.is_known

    def shift(self, seconds: int) -> None:
        self._limit_seen_at += seconds
        self._uneven, self._peak = ((load, until + seconds) for load, until in (self._uneven, self._peak))

    def forget(self) -> None:
        """For when the pods have been replaced by others, which may be of another size."""
        self.count, self.basis, self._uneven = 0, Basis.MOST_SEEN, (math.inf, math.inf)
        self._limit_seconds = 0

    def forget_load(self) -> None:
        self._recent.clear()
        self._loads.clear()
        self.queue_stands, self._peak = False, (0.0, -math.inf)

    def observe(self, flow: Flow, *, ready: int, window: int, now: float) -> None:
        """Call it once a second."""
        self.shows_queue, self.engine = flow.shows_queue, flow.engine or self.engine
        if not flow.pods:
            self.forget_load()
            return
        self._recent.append(second := self._summarize(flow))
        if second.most_running > self.count:
            self.count = second.most_running
        if self.is_known and self._is_limit_outdated(now):
            self.basis, self._limit_seconds = Basis.MOST_SEEN, 0
            self._peak = max(self._peak[0] * (now < self._peak[1]), flow.unfinished), now + window
        self._seconds_at_ready, self._ready = self._seconds_at_ready + 1 if ready == self._ready else 1, ready
        if second.is_queued or self.queue_stands:
            self.queue_stands = sum(it.is_queued for it in self._last(_SHORT_SECONDS)) >= _SHORT_QUEUED
        if self.queue_stands:
            self._learn_limit(flow, now)
            if self.is_known:
                self._allow_for_routing(now)
            if self.load >= self._peak[0] or now >= self._peak[1]:
                self._peak = self.load, now + window
        if self.is_known:
            self._loads.append(flow.unfinished)
            while len(self._loads) > window:
                self._loads.popleft()
            if now >= self._uneven[1]:
                self._uneven = math.inf, math.inf

    def pods_for_queue(self) -> int:
        """The pods that would leave nothing waiting, or 0 if no queue stands or nobody can tell."""
        return self._pods_for(self.load) if self.queue_stands and self.is_known else 0

    def pods_to_keep(self, *, now: float) -> int:
        """With fewer, a queue would form again."""
        peak = self._peak[0] if now < self._peak[1] else 0
        if not (self.is_known and self._loads):
            return self._pods_for(peak) if self.count else 0
        return self._pods_for(max(self._loads[-1], self.load, fmean(self._loads), peak))

    def _summarize(self, flow: Flow) -> Second:
        most, waiting_there = max(flow.pods)
        if not (flow.waiting > 0 and flow.waiting >= _BRIEF_WAITS * flow.running):
            return Second(flow.unfinished, False, most)
        slots = max(self.count, most) or 1
        fullness = fmean(1 if waits else runs / slots for runs, waits in flow.pods)
        if not any(waits for _, waits in flow.pods):  # The requests wait in activators, for whichever pod is free.
            return Second(flow.unfinished, True, most, True, 1, fullness)
        share = fmean(waits > 0 for _, waits in flow.pods)
        return Second(flow.unfinished, True, most, waiting_there > 0 or share > 0.5, share, fullness)

    def _learn_limit(self, flow: Flow, now: float) -> None:
        """Only a queue at the most that a pod has run marks a limit. Below that, it is a stall or a sick pod."""
        *before, last = self._last(_SHORT_SECONDS)
        is_growing = last.most_running > max(it.most_running for it in before)
        if last.most_running and last.busiest_queues and not is_growing and last.most_running >= _NEAR * self.count:
            self.basis, self.count = Basis.QUEUE, max(self.count, 1)
            self._limit, self._limit_seen_at = self.count, now
            self._limit_seconds += _LONG_QUEUED if flow.waiting >= flow.running else 1
        # Longer requests fill the memory sooner, so the limit can fall. That shows on many pods, and lasts.
        overloaded = [it for it in self._recent if it.busiest_queues and it.queued_share >= _MANY_PODS]
        if (
            last.busiest_queues
            and len(overloaded) >= _LONG_QUEUED
            and (most := max(it.most_running for it in self._recent))
        ):
            self.basis, self.count = Basis.QUEUE, max(most, 1)
            self._limit, self._limit_seconds = self.count, _LONG_QUEUED

    def _is_limit_outdated(self, now: float) -> bool:
        """Pods that are kept below a limit that is too low would never show that they can run more."""
        if self._limit_seconds >= _LONG_QUEUED:
            return self.count > _FAR_ABOVE * self._limit
        return self.count > self._limit or now - self._limit_seen_at > _UNCONFIRMED_SECONDS

    def _allow_for_routing(self, now: float) -> None:
        """There are enough slots, but requests do not reach them evenly. More pods help unless half of them idle."""
        queued = [it for it in self._recent if it.is_queued]
        if len(queued) < _LONG_QUEUED or self._seconds_at_ready < _LONG_SECONDS:
            return
        load = fmean(it.unfinished for it in self._recent)
        if self._pods_for(load) <= self._ready and fmean(it.fullness for it in queued) > 0.5:
            self._uneven = load / pods_for(self._ready * _GROWTH, 1), now + _UNEVEN_SECONDS

    def _pods_for(self, load: float) -> int:
        return pods_for(load, self.per_pod)

    def _last(self, seconds: int) -> list[Second]:
        return list(self._recent)[-seconds:]
