"""One run: a trace, a pool of pods, and an autoscaler at the operator's cadence."""

import math
from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from upswell.api.source import MetricKey, SourceType
from upswell.api.spec import Spec, Strategy
from upswell.scaling.flow import Flow
from upswell.scaling.scaler_set import DECIDE_EVERY, ScalerSet, ScaleState
from upswell.simulation.gauges import Gauge, counts_finished, gauge_of
from upswell.simulation.hpa import LOOP_SECONDS, Hpa
from upswell.simulation.pool import Pool, Second
from upswell.simulation.trace import Trace
from upswell.sources.flows import engine_matchers
from upswell.sources.load import Traffic

LATE_AFTER = 1.0
OVERTIME = 24 * 3600
"""A queue that outlasts the trace by this long is left to the pods that there are."""
_SKIP_STEP = 60
"""Skips are whole minutes, so that every loop keeps its phase. Schedules change on the minute too."""
_ADAPTIVE_MEMORY = 8 * 3600
"""Adaptive's history fades by a factor of e each hour and is never quite gone, so for it a skip is not exact."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Pods:
    """The modelled pods: the requests that each runs at once, its seconds to start, and how many are ready at first."""

    slots: int = 4
    startup: float = 60
    initial: int = 1


@dataclass(frozen=True, slots=True, eq=False)
class Result:
    """The waits and the cost of one run."""

    waits: NDArray[np.float64]
    """Of each request, in the order of arrival."""
    pod_seconds: float
    seconds: float
    replicas: NDArray[np.int32]
    """The count asked for during each second."""
    wake_ups: Sequence[tuple[float, float]] = ()

    @property
    def late_fraction(self) -> float:
        return float((self.waits > LATE_AFTER + 1e-9).mean())

    @property
    def mean_pods(self) -> float:
        return self.pod_seconds / self.seconds if self.seconds else float(self.replicas[0])

    @property
    def scale_changes(self) -> int:
        return int(np.count_nonzero(np.diff(self.replicas)))

    def wait(self, quantile: float) -> float:
        return float(np.quantile(self.waits, quantile))

    def to_json(self) -> dict[str, Any]:
        return {
            "requests": len(self.waits),
            "late_fraction": round(self.late_fraction, 6),
            "wait_p50": round(self.wait(0.5), 3),
            "wait_p99": round(self.wait(0.99), 3),
            "pod_seconds": round(self.pod_seconds, 3),
            "scale_changes": self.scale_changes,
            "replicas": self.replicas.tolist(),
        }


class Policy(Protocol):
    """Whatever sets the replicas during a run."""

    def tick(self, second: Second, *, current: int, ready: int, now: int) -> int:
        """The replicas from now on. This is all that a policy is shown, so none can see the future."""


class IdleSkipper:
    """Finds the part of an idle stretch in which no decision can change. Without a spec, the fleet is fixed."""

    def __init__(self, spec: Spec | None = None, began_at: float = 0) -> None:
        self._spec, self._began_at = spec, began_at
        self._settling_time = settling_time(spec) if spec else 0

    def seconds(self, *, now: int, quiet_since: int, next_arrival: float, replicas: int) -> int:
        """How much may be skipped from `now`. Since `quiet_since` no request or pod has come or gone."""
        if (
            now - quiet_since < self._settling_time
            or (room := int(next_arrival - now) // _SKIP_STEP * _SKIP_STEP) < _SKIP_STEP
        ):
            return 0
        if (spec := self._spec) is None:
            return room
        schedule = spec.schedule_at(self._began_at + now - _SKIP_STEP)
        if replicas > max(1, spec.during(schedule).min_replicas):
            return 0
        for ahead in range(0, room + 1, _SKIP_STEP) if spec.schedules else ():
            if spec.schedule_at(self._began_at + now + ahead) != schedule:
                return max(0, ahead - _SKIP_STEP)
        return room


def settling_time(spec: Spec) -> float:
    """After so long without load, the windows, panic, the delays and the wait for sleep have all run out."""
    delays = spec.behavior.scale_up_delay + spec.behavior.scale_down_delay
    delays += spec.behavior.scale_to_zero_delay if spec.metrics_decide_zero else 0
    seconds = (
        2 * spec.observe_window_seconds + delays + (spec.activation.idle_after if spec.activation else 0) + _SKIP_STEP
    )
    return max(seconds, _ADAPTIVE_MEMORY) if spec.scaling_strategy is Strategy.ADAPTIVE else seconds


def simulate(
    spec: Spec, trace: Trace, pods: Pods, on_hour: Callable[[], object] | None = None, *, policy: Policy | None = None
) -> Result:
    """`policy` takes the place of the spec's own, for a caller that wraps it."""
    policy, idle = policy or policy_of(spec, trace, pods), IdleSkipper(spec, trace.began_at)
    return run(policy, trace, pods, wakes=spec.activation is not None, idle=idle, on_hour=on_hour)


def policy_of(spec: Spec, trace: Trace, pods: Pods) -> Policy:
    return (_HpaPolicy if spec.scaling_strategy is Strategy.HPA else Operator)(spec, pods, trace.began_at)


def simulate_fixed(replicas: int, trace: Trace, slots: int) -> Result:
    return run(_FixedPolicy(), trace, Pods(slots=slots, initial=replicas), idle=IdleSkipper())


def run(
    policy: Policy,
    trace: Trace,
    pods: Pods,
    *,
    wakes: bool = False,
    idle: IdleSkipper | None = None,
    on_hour: Callable[[], object] | None = None,
) -> Result:
    """With `wakes`, a request that finds no replica asks for one in the same instant, as an activator has it do."""
    pool = Pool(trace, slots=pods.slots, startup=pods.startup, initial=pods.initial)
    replicas, now, last = array("i"), 0, trace.span + OVERTIME
    quiet_since = hours = 0
    while not pool.is_done and now < last:
        if wakes and not pool.replicas and pool.next_arrival < now + 1:
            pool.resize(1, now=pool.next_arrival)
        replicas.append(pool.replicas)
        second = pool.run_second(now)
        now += 1
        wanted = policy.tick(second, current=pool.replicas, ready=pool.ready, now=now)
        if any(second) or not wanted == pool.replicas == pool.ready:
            quiet_since = now
            if wanted != pool.replicas:
                pool.resize(wanted, now=now)
        elif idle:
            skipped = idle.seconds(now=now, quiet_since=quiet_since, next_arrival=pool.next_arrival, replicas=wanted)
            replicas.extend(array("i", [wanted]) * skipped)
            now += skipped
        while on_hour and hours < now // 3600:
            hours += 1
            on_hour()
    pool.resize(max(1, pool.replicas), now=now)
    pool.serve(until=math.inf)
    return Result(
        np.array(pool.starts) - trace.arrivals,
        pool.pod_seconds(),
        pool.ends_at,
        np.array(replicas[: max(1, math.ceil(pool.ends_at))]),
        pool.wake_ups,
    )


class Operator:
    """Feeds a ScalerSet as the operator's loop does: a sample every second, a decision every other or when urgent."""

    def __init__(self, spec: Spec, pods: Pods, began_at: float = 0) -> None:
        self.scaler_set = ScalerSet(spec)
        self._spec, self._pods, self._began_at = spec, pods, began_at
        self._sources = [
            (key, gauge_of(source) or Gauge.UNFINISHED, self.scaler_set.scalers[key], engine_matchers(key) is not None)
            for source in spec.metrics_sources
            for key in [source.key]
        ]
        self._decided_at = -DECIDE_EVERY
        self._active_at = self._clock = 0
        self._from_zero = not pods.initial
        self._startup: float | None = None

    def tick(self, second: Second, *, current: int, ready: int, now: int) -> int:
        decided = self.decide(second, current=current, ready=ready, now=now)
        return current if decided is None else decided

    def needed_now(self, wanted: int, *, current: int) -> int:
        return self.scaler_set.needed_now(wanted, current=current, now=self._clock)

    def permits_early_sleep(self) -> bool:
        return not self.scaler_set.spec.min_replicas and self.scaler_set.permits_sleep(now=self._clock, is_early=True)

    def decide(self, second: Second, *, current: int, ready: int, now: int) -> int | None:
        """Take the second's sample. None if no decision is due."""
        # The scalers' clock stands still while idle time is skipped, since they would take a gap for an outage.
        unix_time, self._clock = self._began_at + now, self._clock + 1
        now = self._clock
        self._from_zero = not ready and (self._from_zero or not current)
        if ready:
            self._startup = self._pods.startup  # A ready pod's status tells how long it took.
        if any(second):
            self._active_at = now
        urgent = False
        for key, gauge, scaler, is_engine in self._sources:
            seen = second.on_ready_pods() if key.scrape_target.is_per_pod else second
            flow = (
                self._flow(key, seen, ready, is_engine=is_engine) if scaler.strategy.reads_flow or is_engine else None
            )
            scaler.record(self._total(key, gauge, seen, ready), now=now, flow=flow, ready=ready)
            urgent |= scaler.is_urgent(current=current, ready=ready)
        if not (urgent or now - self._decided_at >= DECIDE_EVERY):
            return None
        self._decided_at = now
        if self._spec.schedules and (schedule := self._spec.schedule_at(unix_time)) != self.scaler_set.schedule:
            self.scaler_set.configure(self._spec, schedule)
        activation = self._spec.activation
        is_idle = (
            activation and not self.scaler_set.spec.min_replicas and now - self._active_at >= activation.idle_after
        )
        is_off = self.scaler_set.spec.max_replicas == 0  # The pool lets the pods that go finish their requests.
        if current and activation and (is_off or (is_idle and self.scaler_set.permits_sleep(now=now))):
            self.scaler_set.forget_load()
            return 0
        return self.scaler_set.decide(ScaleState(current=current, ready=ready, startup=self._startup), now=now).replicas

    def _flow(self, key: MetricKey, second: Second, ready: int, *, is_engine: bool) -> Flow:
        """A scaler gets the metrics that the operator would ask the pods or the activators for, and no others."""
        activation = self._spec.activation
        held = second.waiting if activation and (activation.max_concurrency or not ready) else 0
        if key.scrape_target.type is SourceType.ACTIVATOR:
            return Traffic(held, second.running + second.waiting, second.arrived).flow
        waiting = second.waiting - held if ready else 0
        if is_engine:
            pods = [(second.running / ready, waiting / ready)] if ready else []
            finished = second.finished if counts_finished(key) else None
            return Flow(running=second.running, waiting=waiting + held, finished=finished, pods=pods)
        finished = second.finished if activation and activation.idle_metric else None
        return Flow(running=second.running + waiting, waiting=held, finished=finished, shows_queue=False)

    def _total(self, key: MetricKey, gauge: Gauge, second: Second, ready: int) -> float | None:
        if ready or not key.scrape_target.is_per_pod:
            return gauge.total(second, self._pods.slots)
        if not self._from_zero:
            return None
        held = second.waiting if self._spec.activation else 0
        return held if key.counts_requests else 0


class _HpaPolicy:
    def __init__(self, spec: Spec, pods: Pods, began_at: float) -> None:
        self._spec, self._slots, self._began_at = spec, pods.slots, began_at
        self._hpa = Hpa(spec, current=pods.initial)
        self._gauges = [(gauge_of(source) or Gauge.UNFINISHED, source.target) for source in spec.metrics_sources]

    def tick(self, second: Second, *, current: int, ready: int, now: int) -> int:
        if now % LOOP_SECONDS:
            return current
        spec = self._spec.during(self._spec.schedule_at(self._began_at + now))
        needs = [gauge.total(second.on_ready_pods(), self._slots) / target for gauge, target in self._gauges if ready]
        return self._hpa.decide(spec, needs, current=current, ready=ready, now=now)


class _FixedPolicy:
    def tick(self, second: Second, *, current: int, ready: int, now: int) -> int:
        return current
