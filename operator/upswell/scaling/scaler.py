"""One metric of one PodAutoscaler: its own windows, panic state and delays."""

import math
from dataclasses import replace

from upswell.api.source import DEFAULT_CONCURRENCY
from upswell.api.spec import Averaging
from upswell.scaling.delays import Delays
from upswell.scaling.flow import Flow
from upswell.scaling.recommendation import Recommendation, Rule, Sizing
from upswell.scaling.settings import Settings
from upswell.scaling.slots import Slots
from upswell.scaling.strategies import STRATEGIES
from upswell.scaling.strategies.base import Snapshot
from upswell.scaling.window import AVERAGE_DIGITS, Window, round_half_away

FRESH_SECONDS = 4
"""A sample older than this no longer vouches for the present."""
_LARGEST_LOAD = 1e30


def is_load(value: float) -> bool:
    """Negative, NaN, infinite and absurdly large values are no reading."""
    return 0 <= value <= _LARGEST_LOAD


class Scaler:
    """Keeps the samples of one metric, and asks its strategy for a count.

    The rules here hold for every strategy: the delays, the warm-up, and that an unreliable sample leaves no dip.
    """

    def __init__(self, settings: Settings) -> None:
        self.slots = Slots()
        self.strategy = STRATEGIES[settings.strategy]()
        self.settings = self._with_learned_target(settings)
        self.sampled_at: float | None = None
        self.zero_since: float | None = None
        """Since when every sample has been 0. It is None while there is load, and until a full reading shows none."""
        self._stable = Window(settings.stable_window)
        self._panic = Window(settings.panic_window)
        self._last_total = 0.0
        self._last_is_unreliable = False
        self._warming_since: float | None = None
        self._unsettled_until = -math.inf
        self._surging = False
        self._resized = False
        self._decided_at = math.inf
        self._delays: Delays | None = None

    @property
    def stable(self) -> float | None:
        return self._average(self._stable)

    @property
    def panic(self) -> float | None:
        return self._average(self._panic)

    @property
    def panicking(self) -> bool:
        return self.strategy.panicking

    @property
    def sizing(self) -> Sizing | None:
        """The figures behind Adaptive's last count. It is None for the other strategies."""
        return self.strategy.sizing

    def configure(self, settings: Settings) -> None:
        """New settings apply at once, and the samples that still fit stay."""
        if settings.strategy is not self.settings.strategy:
            self.strategy = STRATEGIES[settings.strategy]()
        settings = self._with_learned_target(settings)
        if self.sampled_at is None:
            self._stable, self._panic = Window(settings.stable_window), Window(settings.panic_window)
        else:
            self._resized |= (settings.stable_window, settings.panic_window) != (len(self._stable), len(self._panic))
            self._stable.resize(settings.stable_window, now=self.sampled_at)
            self._panic.resize(settings.panic_window, now=self.sampled_at)
        self.strategy.retarget(self.settings.target, settings.target)
        self.settings = settings

    def record(
        self, total: float | None, *, now: float, partial: bool = False, flow: Flow | None = None, ready: int = 0
    ) -> None:
        """Take this second's total. None is a failed reading; `partial` is one from too few of the pods.

        `flow` and `ready` show a pod's slots and the queue. Adaptive reads them instead of the total.
        """
        self._last_is_unreliable = partial or total is None or not is_load(total)
        if total is None or not is_load(total):
            return
        second = math.floor(now)
        if partial and not self.has_lapsed(now=now):
            # The pods that did not answer may be the busy ones. Their absence must not leave a dip in the windows.
            total = max(total, self.stable or 0)
        if self.sampled_at is None or self.has_lapsed(now=now):
            self._clear_windows()
            self.strategy.resume()
            self._warming_since = now
        elif second <= self.sampled_at:
            return  # The windows would add it to this second's first sample.
        else:
            for missed in range(math.floor(self.sampled_at) + 1, second):
                self._write(self._last_total, missed)
        self._write(total, second)
        if round_half_away(total, AVERAGE_DIGITS):
            self.zero_since = None
        elif self.zero_since is None and not partial:
            self.zero_since = now
        self._last_total, self.sampled_at = total, now
        if flow is None:
            return
        self.slots.observe(flow, ready=ready, window=self.settings.stable_window, now=now)
        if self.settings.learns_target and self._learned_target() != self.settings.target:
            self.configure(self.settings)
        self.strategy.observe(flow, self.settings, ready=ready, partial=partial, now=now)

    def shift(self, seconds: int) -> None:
        """Add so many seconds to every moment that it remembers, for a process with another clock."""
        self.sampled_at, self.zero_since, self._warming_since = (
            None if moment is None else moment + seconds
            for moment in (self.sampled_at, self.zero_since, self._warming_since)
        )
        self._unsettled_until += seconds
        self._decided_at += seconds
        self._stable.shift(seconds)
        self._panic.shift(seconds)
        self.slots.shift(seconds)
        self.strategy.shift(seconds)
        if self._delays:
            self._delays.shift(seconds)

    def use_learned_target(self) -> None:
        """For slots that were restored together with the strategy, whose counts are for that target already."""
        self.settings = self._with_learned_target(self.settings)
        self.configure(self.settings)

    def distrust_history(self, *, now: float) -> None:
        """The samples so far may lack some load, so nothing shrinks until they have left the window."""
        self._unsettled_until = now + self.settings.stable_window

    def _learned_target(self) -> float:
        slots = self.slots
        if slots.is_known:
            return max(1, round(self.strategy.utilization * slots.count, 2))
        # Requests never wait in sight on a web server, so its slots would never be found.
        return max(1, slots.count) if slots.shows_queue or slots.is_known else DEFAULT_CONCURRENCY

    def _with_learned_target(self, settings: Settings) -> Settings:
        return replace(settings, target=self._learned_target()) if settings.learns_target else settings

    def load_in_pods(self, *, now: float) -> float:
        """Of the latest sample alone. Until a queue has shown a pod's slots, no load is known to need a second pod."""
        is_unknown = self.settings.learns_target and self.slots.shows_queue and not self.slots.is_known
        return 0 if is_unknown or self.has_lapsed(now=now) else self._last_total / self.settings.target

    def is_blind(self, *, now: float) -> bool:
        return self._last_is_unreliable or self.sampled_at is None or now - self.sampled_at > FRESH_SECONDS

    def is_warming(self, *, now: float) -> bool:
        return self._warming_since is not None and now < self._warm_at(self._warming_since)

    def has_full_window(self, *, now: float) -> bool:
        return self._warming_since is None or now >= self._warming_since + self.settings.stable_window

    def cap_peak(self, most: int) -> None:
        """Panic keeps what it had, not what it once asked for in vain."""
        self.strategy.cap_peak(most)

    def forget_load(self) -> None:
        self._clear_windows()
        self.strategy.forget_load()

    def _clear_windows(self) -> None:
        self._stable, self._panic = Window(self.settings.stable_window), Window(self.settings.panic_window)
        self._delays = self.zero_since = None
        self.slots.forget_load()
        self._last_total = 0.0

    def is_urgent(self, *, current: int, ready: int) -> bool:
        """Whether the newest sample should not wait for the next tick. Ask once per sample."""
        was_surging = self._surging
        self._surging = self.strategy.is_surging(self.settings, panic=self.panic or 0, ready=ready)
        return (self._surging and not was_surging) or (
            current == 0 and self._last_total > 0 and not self._last_is_unreliable
        )

    def recommend(self, *, current: int, ready: int, now: float, startup: float | None = None) -> Recommendation | None:
        """None means that there is no data, which is not the same as no load."""
        stable, panic = self.stable, self.panic
        if stable is None or panic is None or self.has_lapsed(now=now):
            return None
        snapshot = Snapshot(
            settings=self.settings, stable=stable, panic=panic, current=current, ready=ready, startup=startup
        )
        if (step := self.strategy.recommend(snapshot, now=now)) is None:
            return None
        self._delays = self._delays or Delays(current=current, now=now)
        if now - self._decided_at > FRESH_SECONDS:
            self._delays.bridge(self.settings, current=current, now=now)
        self._decided_at = now
        step = self._with_queue(_never_backwards(step, snapshot), snapshot, now)
        step = self._delays.apply(step, self.settings, current=current, now=now)
        if step.replicas < current and now < self._unsettled_until:
            step = step.overruled(current, Rule.WARM_UP, self._unsettled_until)
        return self._while_warming(step, current, now)

    def _with_queue(self, step: Recommendation, snapshot: Snapshot, now: float) -> Recommendation:
        slots, settings = self.slots, self.settings
        if settings.learns_target and slots.shows_queue and not slots.is_known:
            # Until requests wait, the pods may be able to run far more than they have been seen to.
            self.cap_peak(most := max(1, snapshot.current, settings.activation_scale))
            if step.replicas > most:
                return step.overruled(most, Rule.SLOTS_UNKNOWN)
        return self.strategy.allow_for_queue(step, slots, snapshot, now=now)

    def _while_warming(self, step: Recommendation, current: int, now: float) -> Recommendation:
        """What came before our first sample is unknown, and may still call for the present count."""
        if self._warming_since is None:
            return step
        until = self._warm_at(self._warming_since)
        if now >= until:
            self._warming_since = None
        elif step.replicas < current or (step.replicas == current > step.needed and (step.until or 0) > 0):
            return step.overruled(current, Rule.WARM_UP, max(until, step.until or 0))
        return step

    def has_lapsed(self, *, now: float) -> bool:
        """After a gap of a whole window, the last total says nothing about the present."""
        return self.sampled_at is not None and now - self.sampled_at > max(self.settings.stable_window, FRESH_SECONDS)

    def _warm_at(self, since: float) -> float:
        return since + max(self.settings.stable_window, self.settings.down_delay)

    def _write(self, total: float, second: int) -> None:
        self._stable.record(total, now=second)
        self._panic.record(total, now=second)

    def _average(self, window: Window) -> float | None:
        # Read as of the last sample: the silence since then is not a fall in load.
        if self.sampled_at is None:
            return None
        if self.settings.averaging is Averaging.EXPONENTIAL:
            # A grown window lacks its older samples, and their weight must not count as zeros.
            weight = 1 - (1 - window.alpha) ** len(window.values(now=self.sampled_at)) if self._resized else 1
            return window.weighted_average(now=self.sampled_at) / weight if weight else 0.0
        return window.average(now=self.sampled_at)


def _never_backwards(step: Recommendation, snapshot: Snapshot) -> Recommendation:
    """Rates and tolerances count from ready pods, which lag the replicas. They may slow a move, not reverse it."""
    least, most = sorted((step.needed, snapshot.current))
    if step.replicas < least:
        if least == step.needed:
            return step.overruled(least, Rule.LOAD)
        # A floor such as activationScale may have had the last word, but it is not what keeps the count this low.
        is_at_rate = least >= math.ceil(snapshot.settings.max_up_rate * max(1, snapshot.ready))
        return step.overruled(least, Rule.UP_RATE if is_at_rate else Rule.TOLERANCE)
    if step.replicas > most and step.rule in (Rule.DOWN_RATE, Rule.TOLERANCE):
        return step.overruled(most, Rule.LOAD if most == step.needed else step.rule)
    return step
