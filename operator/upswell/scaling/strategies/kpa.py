"""KPA, Knative's pod autoscaler."""

import math

from upswell.scaling.recommendation import Measure, Recommendation, Rule
from upswell.scaling.settings import Settings
from upswell.scaling.strategies.base import BaseStrategy, Snapshot, follow, is_surge


class Kpa(BaseStrategy):
    """Follows the stable average. A surge starts a panic, in which the panic average counts too and nothing shrinks."""

    def __init__(self) -> None:
        self.panic_since: float | None = None
        self.peak = 0
        """The highest count of this panic."""
        self._has_started = False

    @property
    def panicking(self) -> bool:
        return self.panic_since is not None

    def start(self, *, ready: int, now: float) -> None:
        """A fleet that we find already running may be in the middle of a surge, so it starts in panic."""
        self.panic_since, self.peak, self._has_started = now if ready > 1 else None, ready, True

    def recommend(self, snapshot: Snapshot, *, now: float) -> Recommendation:
        settings, ready = snapshot.settings, snapshot.ready
        if not self._has_started:
            self.start(ready=min(ready, snapshot.current), now=now)
        if is_surge(snapshot.panic, ready, settings):
            self.panic_since = now
        elif self.panic_since is not None and now > self.panic_since + settings.stable_window:
            self.panic_since, self.peak = None, 0

        step = follow(snapshot.stable, ready, settings)
        if self.panic_since is None:
            return step
        if snapshot.panic > snapshot.stable:
            step = follow(snapshot.panic, ready, settings, Measure.PANIC_WINDOW)
        if step.replicas < self.peak:
            return step.overruled(self.peak, Rule.PANIC_HOLD, self.panic_since + settings.stable_window)
        self.peak = step.replicas
        return step

    def is_surging(self, settings: Settings, *, panic: float, ready: int) -> bool:
        return is_surge(panic, ready, settings)

    def retarget(self, old: float, new: float) -> None:
        if new > old:
            # The peak is a count of pods at the old target.
            self.peak = math.ceil(self.peak * old / new)

    def cap_peak(self, most: int) -> None:
        self.peak = min(self.peak, most)

    def shift(self, seconds: int) -> None:
        self.panic_since = None if self.panic_since is None else self.panic_since + seconds

    def resume(self) -> None:
        self.forget_load()

    def forget_load(self) -> None:
        self.panic_since, self.peak, self._has_started = None, 0, False
