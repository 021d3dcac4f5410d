"""One simulated member: its autoscaler, how it is put to the allocator, and how its pods follow the grant."""

import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from upswell.api.spec import Spec
from upswell.capacity.model import DRAIN_SECONDS, IDLE_SECONDS, HeldPod, Member
from upswell.placement.resources import ONE
from upswell.simulation.run import Operator, Pods, settling_time
from upswell.simulation.sharing.fleet import Fleet, Pod
from upswell.simulation.trace import Trace

MOST_PODS = 1000


class TooManyPodsError(Exception):
    """A member is too large to simulate."""

    def __init__(self, name: str, replicas: int) -> None:
        super().__init__(f"cannot simulate {replicas:,} pods of {name}: in a pool, the limit is {MOST_PODS:,} for each")


@dataclass(frozen=True, slots=True, kw_only=True)
class Workload:
    """An autoscaler, its pods and its requests."""

    name: str
    spec: Spec
    trace: Trace | None
    pods: Pods
    size: int = ONE
    """What a pod asks for, in thousandths of the resource's unit."""
    priority: int = 0
    has_selector: bool = False
    """Its Service has one, so its last pod goes only when it is idle."""


class SimulatedMember:
    """Does what the operator's autoscaler, lifecycle and pool controller do for one member."""

    def __init__(self, workload: Workload, began_at: float) -> None:
        if workload.pods.initial > MOST_PODS:
            raise TooManyPodsError(workload.name, workload.pods.initial)
        self.workload, spec, trace = workload, workload.spec, workload.trace
        self.arrivals = np.round(trace.arrivals + (trace.began_at - began_at), 6) if trace else np.empty(0)
        self.fleet = Fleet(self.arrivals, trace.durations if trace else np.empty(0), spec.activation)
        self.wanted = self._decided = workload.pods.initial
        self._operator = Operator(spec, workload.pods, began_at)
        self._settling_time = math.inf if spec.schedules else settling_time(spec)
        self._active_at = self._changed_at = self._pods_made = 0
        self._needed = self.wanted
        self._waiting_since: float | None = None

    def run_second(self, second: int) -> None:
        fleet, now = self.fleet, second + 1
        current, ready = len(fleet.pods), sum(pod.ready_at <= now for pod in fleet.pods)
        # A member at rest is not sampled, since nothing that it decides can change before its next request.
        is_settled = second - max(self._active_at, self._changed_at) > self._settling_time
        if is_settled and fleet.next_arrival >= now and self.wanted == ready == current <= 1:
            return
        if any(seen := fleet.run_second(second)):
            self._active_at = now
        if (decided := self._operator.decide(seen, current=current, ready=ready, now=now)) is not None:
            self._decided, self._needed = decided, self._operator.needed_now(decided, current=current)
        spec = self._operator.scaler_set.spec
        # A held request wakes it, and keeps it awake, without waiting for the next decision.
        self.wanted = max(self._decided, bool(spec.activation and spec.max_replicas and any(seen)))

    def describe(self, now: int) -> Member:
        workload, fleet, spec = self.workload, self.fleet, self._operator.scaler_set.spec
        pods = self._held_pods(now)
        if pods or not self.wanted:
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = min(now, fleet.waiting_since)
        return Member(
            name=workload.name,
            size=workload.size,
            wanted=self.wanted,
            needed=min(self.wanted, max(self._needed, bool(fleet.waiting))),
            floor=min(self.wanted, max(spec.min_replicas, not spec.can_wake)),
            priority=workload.priority,
            pods=pods,
            replicas=len(fleet.pods),
            idle_for=self._idle_for(now),
            can_hold=spec.activation is not None and not workload.has_selector,
            waited=0 if self._waiting_since is None else now - self._waiting_since,
            startup=workload.pods.startup,
        )

    def resize(self, replicas: int, named: Collection[str], now: int) -> list[Pod]:
        """Returns the pods that stop now. The others that are to go drain, which a later call can call off."""
        if replicas > MOST_PODS:
            raise TooManyPodsError(self.workload.name, replicas)
        fleet = self.fleet
        while len(fleet.pods) < replicas:
            self._pods_made, self._changed_at = self._pods_made + 1, now
            fleet.pods.append(Pod(f"{self.workload.name}/{self._pods_made}", now))
        leaving = []
        if surplus := len(fleet.pods) - replicas:
            leaving = sorted(fleet.pods, key=lambda pod: self._order_of_going(pod, named, now))[:surplus]
        for pod in fleet.pods:
            pod.leaving_since = (pod.leaving_since or now) if pod.uid in named else None
            if pod not in leaving:
                fleet.resume(pod, now)
        for pod in leaving:
            fleet.drain(pod, now)
        if stopping := [pod for pod in leaving if fleet.is_drained(pod, now)]:
            fleet.pods, self._changed_at = [pod for pod in fleet.pods if pod not in stopping], now
            if self.workload.spec.activation and not fleet.pods:
                self._operator.scaler_set.forget_load()
                self._decided = min(self._decided, self._operator.scaler_set.spec.min_replicas)
        return stopping

    def place(self, pod: Pod, node: str, now: float) -> None:
        pod.node, pod.placed_at, pod.ready_at = node, now, now + self.workload.pods.startup
        pod.free_at = [pod.ready_at] * self.workload.pods.slots

    @staticmethod
    def _order_of_going(pod: Pod, named: Collection[str], now: int) -> tuple[float, ...]:
        is_ready, is_serving = pod.ready_at <= now, pod.takes_until == math.inf
        return is_ready, pod.node is not None, pod.uid not in named, is_serving, pod.requests(now), -pod.created_at

    def _idle_for(self, now: int) -> float | None:
        idle = now - max(self._active_at, min((pod.ready_at for pod in self.fleet.pods), default=math.inf))
        is_idle = self.workload.spec.activation and idle >= IDLE_SECONDS and self._operator.permits_early_sleep()
        return idle if is_idle else None

    def _held_pods(self, now: int) -> list[HeldPod]:
        placed, activation = [pod for pod in self.fleet.pods if pod.node], self.workload.spec.activation
        patience = DRAIN_SECONDS
        if activation and self.fleet.waiting and len(placed) == 1:
            patience = min(patience, activation.hold_timeout / 3)
        is_starting, held = any(pod.ready_at > now for pod in placed), []
        for pod in sorted(placed, key=lambda pod: pod.requests(now)) if len(placed) > 1 else placed:
            if pod.leaving_since and now - pod.leaving_since > patience:
                pod.leaving_since, pod.passed_over_until = None, now + DRAIN_SECONDS
            is_ready = pod.ready_at <= now
            described = HeldPod(
                uid=pod.uid,
                node=pod.node or "",
                amount=self.workload.size,
                age=now - pod.placed_at,
                ready_for=now - pod.ready_at if is_ready else None,
                is_leaving=pod.leaving_since is not None,
                can_go=not (is_starting and is_ready) and now >= pod.passed_over_until,
            )
            held.append(described)
        return held
