"""The interface that every strategy has, and the arithmetic that they share. Loads are totals over the workload."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from upswell.scaling.flow import Flow
from upswell.scaling.recommendation import EPSILON, Measure, Need, Recommendation, Rule, Sizing, pods_for
from upswell.scaling.settings import Settings
from upswell.scaling.slots import Slots


@dataclass(slots=True, kw_only=True)
class Snapshot:
    """What a strategy is shown of one metric and its target when it is asked for a count."""

    settings: Settings
    stable: float
    """The average load over the stable window."""
    panic: float
    """The average load over the panic window."""
    current: int
    """The replicas that the target asks for."""
    ready: int
    startup: float | None = None
    """The seconds that the newest pods took to become ready, if any has shown it."""


class BaseStrategy(ABC):
    """Turns the load of one metric into a count of pods. A subclass needs only `recommend`.

    The Scaler applies the delays and the warm-up afterwards, and the ScalerSet the bounds.
    """

    reads_flow: ClassVar[bool] = False
    """Whether it needs `observe` to be called even where the source is not an engine."""
    utilization: ClassVar[float] = 0.7
    """The share of a pod's learned slots to aim for, as in Knative. Full pods queue at every chance peak."""
    sizing: Sizing | None = None
    """How the last count came about, if not by dividing a window's average by the target."""

    @property
    def panicking(self) -> bool:
        return False

    @abstractmethod
    def recommend(self, snapshot: Snapshot, *, now: float) -> Recommendation | None:
        """None means that the strategy has no data yet."""

    def allow_for_queue(self, step: Recommendation, slots: Slots, snapshot: Snapshot, *, now: float) -> Recommendation:
        """A standing queue grows the fleet, and the fleet does not shrink to where one would form."""
        current, needed = snapshot.current, slots.pods_for_queue()
        if needed > max(step.replicas, current):
            most = max(math.ceil(snapshot.settings.max_up_rate * max(1, snapshot.ready)), step.replicas, current)
            step = Recommendation.of(Need(slots.load, slots.per_pod, Measure.QUEUE))
            return step.overruled(most, Rule.UP_RATE) if needed > most else step
        if step.replicas >= current:
            return step
        kept = current if slots.queue_stands else min(current, slots.pods_to_keep(now=now))
        return step.overruled(kept, Rule.QUEUE) if step.replicas < kept else step

    def is_surging(self, settings: Settings, *, panic: float, ready: int) -> bool:
        """Whether the load is so far above the ready pods that a decision should not wait for the next tick."""
        return False

    def observe(self, flow: Flow, settings: Settings, *, ready: int, partial: bool, now: float) -> None:
        """Take one second of requests. `partial` says that too few of the pods answered."""
        return

    def retarget(self, old: float, new: float) -> None:
        """The target per pod has changed."""
        return

    def cap_peak(self, most: int) -> None:
        """No count above `most` was granted, so none above it is worth keeping."""
        return

    def shift(self, seconds: int) -> None:
        """Its state has come from another process. Add so many seconds to every moment that it remembers."""
        return

    def resume(self) -> None:
        """Samples begin again after a gap of at least a whole window."""
        return

    def forget_load(self) -> None:
        """The target has gone to sleep, and the load from before must not size the fleet after it."""
        return


def follow(
    load: float, ready: int, settings: Settings, origin: Measure | Sizing = Measure.STABLE_WINDOW
) -> Recommendation:
    """One step towards the load, within the tolerances and rates."""
    step = Recommendation.of(Need(load, settings.target, origin))
    pods, needed = max(1, ready), step.needed
    if needed != pods and _is_tolerated(load, pods, settings):
        step = step.overruled(pods, Rule.TOLERANCE)
    elif needed > (most := math.ceil(settings.max_up_rate * pods)):
        step = step.overruled(most, Rule.UP_RATE)
    elif needed < (least := math.floor(pods / settings.max_down_rate)):
        step = step.overruled(least, Rule.DOWN_RATE)
    if needed > 0 and step.replicas < settings.activation_scale:
        step = step.overruled(settings.activation_scale, Rule.ACTIVATION)
    return step


def is_surge(load: float, ready: int, settings: Settings) -> bool:
    """Whether the load needs at least panicThreshold times the ready pods."""
    pods = max(1, ready)
    is_high = pods_for(load, settings.target) / pods >= settings.panic_threshold
    return is_high and not _is_tolerated(load, pods, settings)


def _is_tolerated(load: float, pods: int, settings: Settings) -> bool:
    use = load / pods / settings.target
    return 1 - settings.down_tolerance - EPSILON <= use <= 1 + settings.up_tolerance + EPSILON
