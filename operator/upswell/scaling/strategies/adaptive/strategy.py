"""Adaptive: the fewest pods that keep the share of late requests within lateFraction."""

import math
from dataclasses import replace

from upswell.scaling.flow import Flow
from upswell.scaling.recommendation import Recommendation, Rule, Sizing, SizingBasis, pods_for
from upswell.scaling.settings import Settings
from upswell.scaling.slots import Slots
from upswell.scaling.strategies.adaptive.demand import Demand
from upswell.scaling.strategies.adaptive.hold import Hold, hold_seconds
from upswell.scaling.strategies.adaptive.plans import Planner
from upswell.scaling.strategies.adaptive.queueing import Backlog, Capacity
from upswell.scaling.strategies.base import BaseStrategy, Snapshot, follow, is_surge

_ASSUMED_STARTUP = 10
"""Until a pod has shown how long it takes."""
_LONGEST_GAP = 30
"""At most so many seconds without a reading are filled in."""
_RESERVE_STARTUPS, _RESERVE_SECONDS = 30, 600
"""After a restart, what may be a reserve stays for so many start-up times, but no longer than so many seconds."""


class Adaptive(BaseStrategy):
    """Sizes the fleet for the offered load and the pods' start-up time. It reads the Flow, and not the windows."""

    reads_flow = True
    utilization = 1  # It finds its own headroom.

    def __init__(self) -> None:
        self._startup: float | None = None
        self._reset(Demand())

    def _reset(self, demand: Demand) -> None:
        self.demand = demand
        self.sizing = None
        self._panicking = False
        self._planner = Planner()
        self._capacity = Capacity()
        self._backlog = Backlog()
        self._needed = 0
        self._hold = Hold()
        self._last: tuple[int, Flow] | None = None
        self._found: int | None = None
        """The replicas that there were before we had any history."""

    @property
    def panicking(self) -> bool:
        """Pods were ordered for a queue, which is still there."""
        return self._panicking

    def forget_load(self) -> None:
        """What was learned of the pods stays true when the load is forgotten."""
        self._reset(Demand(self.demand))

    def shift(self, seconds: int) -> None:
        self._hold.shift(seconds)
        self._last = self._last and (self._last[0] + seconds, self._last[1])

    def is_surging(self, settings: Settings, *, panic: float, ready: int) -> bool:
        return is_surge(self.demand.offered, ready, settings)

    def allow_for_queue(self, step: Recommendation, slots: Slots, snapshot: Snapshot, *, now: float) -> Recommendation:
        """It clears a queue by its own plan, which may call off the pods that would come too late, but no ready one."""
        kept = min(snapshot.current, snapshot.ready) if slots.queue_stands else 0
        return step.overruled(kept, Rule.QUEUE) if step.replicas < kept else step

    def observe(self, flow: Flow, settings: Settings, *, ready: int, partial: bool, now: float) -> None:
        """In seconds without a reading, the rates were those of this one, and the counts moved evenly towards it."""
        second, (then, before) = math.floor(now), self._last or (math.floor(now) - 1, flow)
        if partial and (flow.unfinished < before.unfinished or not flow.unfinished):
            return  # The pods that did not answer may be the busy ones.
        self._last, steps = (second, flow), min(second - then, _LONGEST_GAP)
        for step in range(1, steps):
            running = before.running + (flow.running - before.running) * step / steps
            waiting = before.waiting + (flow.waiting - before.waiting) * step / steps
            self._advance(replace(flow, running=running, waiting=waiting), ready, settings)
        self._advance(flow, ready, settings)

    def recommend(self, snapshot: Snapshot, *, now: float) -> Recommendation | None:
        demand = self.demand
        settings, current, ready, startup = snapshot.settings, snapshot.current, snapshot.ready, snapshot.startup
        if not demand.seconds:
            return None
        self._startup = self._startup if startup is None else startup
        settings = replace(settings, target=self._capacity.pod_slots(settings.target))
        self._found = current if self._found is None else self._found
        planned, reason = self._planner.slots(
            demand, goal=settings.late_fraction, pod_slots=settings.target, startup=self._lead
        )
        standing = self._backlog.standing(demand, startup=self._lead)
        catch_up = self._backlog.catch_up(
            demand, ready_slots=ready * settings.target, has_room=self._capacity.has_room, startup=self._lead
        )
        wants = (planned, reason), (standing, SizingBasis.LOAD), (catch_up, SizingBasis.BACKLOG)
        slots, basis = max(wants, key=lambda it: it[0])
        self._panicking = demand.is_late and (self._panicking or basis is SizingBasis.BACKLOG)
        self.sizing = Sizing(
            offered=demand.present,
            slots=slots,
            basis=basis,
            pod_slots=settings.target,
            startup=self._startup,
            service_seconds=demand.service_seconds,
            late_fraction=demand.late_fraction,
        )
        step = follow(slots, ready, settings, self.sizing)
        self._needed = step.needed

        held = self._hold.record(max(planned, standing), pod_slots=settings.target, startup=self._lead, now=now)
        if step.replicas < (kept := min(current, pods_for(held, settings.target))):
            step = step.overruled(kept, Rule.START_UP_HOLD, self._hold.sinks_to(step.replicas * settings.target))

        # Clients that each wait for an answer never let a queue grow, so the offered load can read less than they need.
        unfinished = demand.running + demand.waiting
        fillable = ready if self._backlog.pods_are_overdue else current
        if step.replicas < (kept := min(current, fillable, pods_for(unfinished, settings.target))):
            step = step.overruled(kept, Rule.BUSY)

        lacking = max(settings.stable_window, self._history_seconds(self._found * settings.target)) - demand.seconds
        if lacking > 0 and step.replicas < (kept := min(current, self._found)):
            step = step.overruled(kept, Rule.WARM_UP, now + lacking)
        return step

    def _advance(self, flow: Flow, ready: int, settings: Settings) -> None:
        demand, target, goal, startup = self.demand, settings.target, settings.late_fraction, self._lead
        demand.observe(flow, ready=ready, target=target)
        is_short = ready < self._needed
        self._capacity.observe(demand, ready=ready, target=target, goal=goal, startup=startup, is_short=is_short)
        self._planner.observe(demand, ready=ready, pod_slots=self._capacity.pod_slots(target), startup=startup)
        self._backlog.observe(demand, ready=ready, is_short=is_short, startup=self._startup)

    @property
    def _lead(self) -> float:
        return _ASSUMED_STARTUP if self._startup is None else self._startup

    def _history_seconds(self, found_slots: float) -> float:
        """Far more pods than the load needs may be a reserve, which we found in the gap between two bursts."""
        is_reserve = found_slots > 2 * self.demand.mean
        waited = is_reserve * min(_RESERVE_STARTUPS * self._lead, _RESERVE_SECONDS)
        return max(waited, hold_seconds(self._lead))
