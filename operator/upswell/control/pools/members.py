"""One member of a pool: what is remembered of it between divisions, and how it is put to the allocator."""

import math
import time
from collections.abc import Collection
from dataclasses import dataclass, field

from upswell.api.clock import parse_timestamp
from upswell.cache.autoscalers import Autoscaler
from upswell.cache.caches import Caches
from upswell.cache.pools import Demand
from upswell.cache.targets import Target
from upswell.capacity.model import DRAIN_SECONDS, HeldPod, Member
from upswell.control.interfaces import SleepView
from upswell.control.pools.templates import PodShape
from upswell.placement.node_info import PodInfo
from upswell.sources.pods import Workload

_PAUSE_SECONDS = 10.0
"""A member keeps its place in the queue through so short a gap, as between one client's tries."""
_STUCK_SECONDS, _STUCK_FOR_SECONDS = 30.0, 300.0
_DELETION_SECONDS = 2.0
"""A pod whose place has been taken out of the replicas is deleted within this time."""
_REPLICA_SET_SECONDS = 2.0
"""A Deployment's controller only passes a count on to a ReplicaSet, whose own controller needs a moment more."""
_SURGE_SECONDS = 10.0
"""Pods beyond the replicas that are still there after this long are not about to stop."""


@dataclass(slots=True)
class _PodTimes:
    """On the monotonic clock."""

    placed_at: float
    ready_at: float | None = None
    leaving_since: float | None = None
    passed_over_until: float = -math.inf


@dataclass(slots=True, eq=False)
class TrackedMember:
    """An autoscaler whose pods ask for a pool's resource."""

    autoscaler: Autoscaler
    target: Target
    shape: PodShape
    placed: list[PodInfo] = field(default_factory=list)
    """Its pods on the pool's nodes, but for those that are stopping."""
    elsewhere: int = 0
    """Its pods on other nodes, which the pool neither counts nor takes."""
    surge: list[PodInfo] = field(default_factory=list)
    """Those of a rolling update, which no lower count would remove. They are not among the `placed`."""
    is_decided: bool = False
    """Its autoscaler has said what it wants."""
    _times: dict[str, _PodTimes] = field(default_factory=dict)
    _given_at: dict[str, float] = field(default_factory=dict)
    _last_replicas: int = 0
    _last_allowed: int = 0
    _ordered: int = 0
    """The highest count for which its controller could still create pods."""
    _lagged_at: float = -math.inf
    _startup: float = 0
    _waiting: tuple[float, float] | None = None
    """Since when it has wanted its next pod, and when it last did."""
    _unused_since: float | None = None
    _stuck_until: float = -math.inf
    _surge_since: float | None = None
    _surplus_since: float | None = None

    def follow(self, target: Target, shape: PodShape, *, has_caught_up: bool, now: float) -> None:
        if shape is not self.shape and shape != self.shape:  # What kept its pod from its room may have been mended.
            self._stuck_until = -math.inf
        self.target, self.shape = target, shape
        self._lagged_at = self._lagged_at if has_caught_up else now

    @property
    def replicas(self) -> int:
        return self.target.scale.replicas if self.target.scale else 0

    def workload(self, caches: Caches) -> Workload:
        return self.target.workload(caches.pods)

    def given_up(self, workload: Workload, now: float) -> Collection[str]:
        """The pods that have yielded but are not stopping yet. To call that off now would only start another pod."""
        self._given_at = {uid: at for uid, at in self._given_at.items() if now - at < _DELETION_SECONDS}
        leaving = [uid for uid, times in self._times.items() if times.leaving_since is not None]
        fall, self._last_replicas = self._last_replicas - self.replicas, self.replicas
        self._given_at |= dict.fromkeys(leaving if fall >= len(leaving) else (), now)
        if len(workload.pods) <= self.replicas:  # They have gone, or others have gone in their place.
            self._given_at = {}
        return self._given_at

    def describe(self, resource: str, caches: Caches, sleep: SleepView, now: float) -> Member:
        workload, replicas = self.workload(caches), self.replicas
        here = {info.pod.uid for info in self.placed}
        others = (pod for pod in workload.pods if pod.uid not in here and pod.uid not in self._given_at)
        self.elsewhere = sum(pod.lifecycle.node is not None for pod in others)
        # Until its autoscaler has decided, the pods that it has are safe, and none is taken for those that it lacks.
        decided, has = caches.pools.demands.get(self.autoscaler.identity.uid), min(replicas, len(here) + self.elsewhere)
        demand, self.is_decided = decided or Demand(replicas, has, has, replicas, chooses_pods=False), bool(decided)
        replicas = max(replicas, sleep.is_waking)
        demand, is_surging, is_swapping = self._as_revision(_since_then(demand, replicas, sleep), replicas, caches)
        counts = demand.wanted, demand.needed, demand.floor, replicas
        wanted, needed, floor, replicas = (max(0, count - self.elsewhere) for count in counts)
        self._set_surge_aside(replicas, now)
        self._surplus_since = (self._surplus_since or now) if len(self.placed) > wanted else None
        pods = self._held_pods(resource, workload, sleep, now)
        if self.shape.is_ordered:  # Room that was made for a later pod would stand empty.
            needed = min(needed, len(pods) + (not self._awaits_own_pod))
        unbound = sum(pod.lifecycle.node is None and pod.uid not in here for pod in workload.pods)
        ordered = self._still_ordered(workload, now) - self.elsewhere
        pending = max(unbound, max(replicas, self._last_allowed, ordered) - len(pods))
        priority = caches.pools.priority(self.shape.priority_class)
        if is_stuck := now < self._stuck_until or priority is None:
            replicas = max(replicas, len(pods) + 1)  # It may still try for room that is free.
        return Member(
            name=str(self.autoscaler),
            size=self.shape.record.usage.requests[resource],
            wanted=wanted,
            needed=min(needed, wanted),
            floor=floor,
            priority=priority or 0,
            pods=pods,
            replicas=replicas,
            pending=pending,
            idle_for=sleep.idle_for,
            is_on_standby=sleep.is_on_standby,
            can_hold=sleep.can_hold
            or any(pod.uid not in here and pod.uid not in self._given_at for pod in workload.ready),
            waited=self._waited(wanted > len(pods), None if pods else sleep.held_since, now),
            startup=self._startup,
            is_failing=bool(pods and not workload.ready) and all(pod.lifecycle.trouble for pod in workload.pods),
            is_surging=is_surging,
            is_swapping=is_swapping,
            is_stuck=is_stuck,
            chooses_pods=demand.chooses_pods,
            shape=self.shape.key,
        )

    def note_result(self, leaving: frozenset[str], *, allowed: int, has_unused_room: bool, now: float) -> None:
        self._last_allowed = allowed
        for uid, times in self._times.items():
            times.leaving_since = (times.leaving_since or now) if uid in leaving else None
        is_excused = self._awaits_own_pod or self._is_controller_behind(now)
        self._unused_since = (self._unused_since or now) if has_unused_room and not is_excused else None
        if self._unused_since and now - self._unused_since > _STUCK_SECONDS:
            self._unused_since, self._stuck_until = None, now + _STUCK_FOR_SECONDS

    def _still_ordered(self, workload: Workload, now: float) -> int:
        """A controller that lags acts on each count in turn, even on one that we have lowered again since."""
        earlier = self._ordered if self._is_controller_behind(now) else 0
        self._ordered = max(earlier, self.replicas if len(workload.pods) < self.replicas else 0)
        return self._ordered

    def _is_controller_behind(self, now: float) -> bool:
        return now - self._lagged_at < _REPLICA_SET_SECONDS

    @property
    def _awaits_own_pod(self) -> bool:
        return self.shape.is_ordered and not all(info.pod.ready for info in self.placed)

    def _set_surge_aside(self, replicas: int, now: float) -> None:
        """The allocator would take them for pods that are about to go, and have a taker wait for their room."""
        excess = max(0, len(self.placed) - replicas)
        count = min(excess, len(self.surge))
        self._surge_since = (self._surge_since or now) if excess > count else None
        if self._surge_since and now - self._surge_since > _SURGE_SECONDS:
            count, self._surge_since = excess, None
        if count:
            self.placed.sort(key=lambda info: (not info.pod.ready, info.pod.created or "", info.pod.name), reverse=True)
        self.surge, self.placed = self.placed[:count], self.placed[count:]

    def _as_revision(self, demand: Demand, replicas: int, caches: Caches) -> tuple[Demand, bool, bool]:
        """Its demand as its RevisionSet's move changes it, and whether it is surging or swapping."""
        (namespace, name, _), sets = self.autoscaler.identity, caches.revision_sets
        bounds, revision_set = sets.bounds_of(self.autoscaler, replicas), sets.set_of(namespace, name)
        if bounds and bounds.is_zero:
            return demand._replace(wanted=0, floor=0), False, False
        if bounds is None or revision_set is None:
            return demand, False, False
        if bounds.most is not None:  # Its autoscaler may have yet to follow.
            demand = demand._replace(wanted=min(demand.wanted, bounds.most))
        if "room" in revision_set.status.get("move", ()):
            # An old pod makes way for each new one, and no other member may get that room in between.
            return demand._replace(floor=min(bounds.least, demand.wanted)), False, True
        if not revision_set.traffic:  # A first revision is like any other model that starts.
            return demand._replace(needed=max(demand.needed, 1), floor=min(demand.floor, demand.wanted)), False, False
        floor = math.ceil(demand.floor * revision_set.traffic.get(name, 0) / 100)
        return demand._replace(floor=min(floor, demand.wanted)), bounds.least > demand.needed, False

    def _waited(self, is_waiting: bool, held_since: float | None, now: float) -> float:
        if not is_waiting:
            return 0
        since = self._waiting[0] if self._waiting and now - self._waiting[1] < _PAUSE_SECONDS else now
        self._waiting = since, _ = min(since, now if held_since is None else held_since), now
        return now - since

    def _held_pods(self, resource: str, workload: Workload, sleep: SleepView, now: float) -> list[HeldPod]:
        if len(self.placed) != len(self._times):
            self._waiting = None
        if len(self.placed) > len(self._times):
            self._unused_since, self._stuck_until = None, -math.inf
        self._times = {info.pod.uid: self._timed(info, workload, now) for info in self.placed}
        # While its last pod drains, a member's requests are held, and they must not wait too long for nothing.
        patience = (
            min(DRAIN_SECONDS, sleep.hold_timeout / 3) if sleep.held_since and len(self.placed) == 1 else DRAIN_SECONDS
        )
        # No taker is to wait for good on a scale-down of the member's own that does not come to an end.
        is_overdue = self._surplus_since is not None and now - self._surplus_since > DRAIN_SECONDS
        removable, pods = set() if is_overdue else self._removable(workload), []
        for info in sorted(self.placed, key=lambda info: sleep.requests_by_pod.get(info.pod.uid, 0)):
            pod, times = info.pod, self._times[info.pod.uid]
            if times.leaving_since and now - times.leaving_since > patience:
                times.leaving_since, times.passed_over_until = None, now + DRAIN_SECONDS
            held = HeldPod(
                uid=pod.uid,
                node=info.node_name or "",
                amount=pod.usage.requests[resource],
                age=now - times.placed_at,
                ready_for=None if times.ready_at is None else now - times.ready_at,
                is_leaving=times.leaving_since is not None,
                can_go=pod.uid in removable and now >= times.passed_over_until,
            )
            pods.append(held)
        return pods

    def _removable(self, workload: Workload) -> set[str]:
        """A StatefulSet loses its highest ordinal, and any other kind its pods that are not ready before the others."""
        if self.target.ref.kind == "StatefulSet":
            # If that one is on a node outside the pool, a scale-down would free nothing here.
            bound = ((len(pod.name), pod.name, pod.uid) for pod in workload.pods if pod.lifecycle.node)
            return {uid for *_, uid in sorted(bound)[-1:]}
        return {it.pod.uid for it in self.placed if not it.pod.ready} or {it.pod.uid for it in self.placed}

    def _timed(self, info: PodInfo, workload: Workload, now: float) -> _PodTimes:
        pod = info.pod
        if (times := self._times.get(pod.uid)) is None:
            times = _PodTimes(placed_at=now)
            if pod.phase == "Running" and pod.created:  # It began before we came to look, as under the last owner.
                start = next((it.lifecycle.start for it in workload.pods if it.uid == pod.uid), None)
                times.placed_at = now - max(0, time.time() - parse_timestamp(pod.created))
                times.ready_at = min(now, times.placed_at + (start[1] if start else 0)) if pod.ready else None
                self._startup = start[1] if start else self._startup
        if pod.ready and times.ready_at is None:
            times.ready_at, self._startup = now, now - times.placed_at
        return times


def _since_then(demand: Demand, replicas: int, sleep: SleepView) -> Demand:
    """Sleep and wake-ups do not wait for the autoscaler, so its last decision may be from before one of them."""
    if demand.replicas and not replicas:
        demand = demand._replace(wanted=demand.floor, needed=0)
    wants_pod = sleep.wants_pod or bool(replicas and not demand.replicas)
    return demand._replace(
        wanted=max(demand.wanted, wants_pod), needed=max(demand.needed, sleep.held_since is not None)
    )
