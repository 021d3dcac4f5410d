"""scaleUpDelay and scaleDownDelay: a change must have been wanted for that long."""

import math
from collections import deque
from typing import Generic, TypeVar

from upswell.scaling.recommendation import Recommendation, Rule
from upswell.scaling.settings import Settings

_BUCKET_SECONDS = 2

Value = TypeVar("Value", int, float)


class RollingMax(Generic[Value]):
    """The highest value of the last so many seconds, counted in whole buckets."""

    def __init__(self, bucket: float = _BUCKET_SECONDS) -> None:
        self._bucket = bucket
        self._peaks: deque[tuple[int, Value]] = deque()

    def record(self, value: Value, *, seconds: float, now: float) -> Value:
        """Returns the highest value, this one included."""
        index, buckets = math.floor(now / self._bucket), math.ceil(seconds / self._bucket)
        while self._peaks and self._peaks[-1][1] <= value:
            self._peaks.pop()
        while self._peaks and self._peaks[0][0] + buckets <= index:
            self._peaks.popleft()
        if not self._peaks or self._peaks[-1][0] != index:
            self._peaks.append((index, value))
        return self._peaks[0][1]

    def shift(self, seconds: int) -> None:
        self._peaks = deque((index + math.ceil(seconds / self._bucket), peak) for index, peak in self._peaks)

    def lasts_until(self, seconds: float) -> float:
        return self._end(self._peaks[0][0], seconds)

    def exceeds_until(self, value: float, seconds: float) -> float:
        return max((self._end(index, seconds) for index, peak in self._peaks if peak > value), default=-math.inf)

    def _end(self, index: int, seconds: float) -> float:
        return (index + math.ceil(seconds / self._bucket)) * self._bucket


class Delays:
    """Applies scaleUpDelay and scaleDownDelay.

    The count goes up only to the lowest that was wanted during the first, and down to the highest during the second.
    """

    def __init__(self, *, current: int, now: float) -> None:
        self._highest = RollingMax[int]()
        self._negated_lowest = RollingMax[int]()
        self._negated_lowest.record(-current, seconds=0, now=now)

    def shift(self, seconds: int) -> None:
        self._highest.shift(seconds)
        self._negated_lowest.shift(seconds)

    def bridge(self, settings: Settings, *, current: int, now: float) -> None:
        """Time without decisions, as in an outage, is no proof that a change has been wanted."""
        self._highest.record(current, seconds=settings.down_delay, now=now)
        self._negated_lowest.record(-current, seconds=settings.up_delay, now=now)

    def apply(self, step: Recommendation, settings: Settings, *, current: int, now: float) -> Recommendation:
        # Panic remembers a spike for a whole window. That memory is not load that has lasted.
        wanted_now = step.needed if step.rule is Rule.PANIC_HOLD and settings.up_delay else step.replicas
        lowest = -self._negated_lowest.record(-wanted_now, seconds=settings.up_delay, now=now)
        highest = self._highest.record(step.replicas, seconds=settings.down_delay, now=now)
        if step.replicas > max(current, lowest) and current > 0:
            until = self._negated_lowest.lasts_until(settings.up_delay)
            return step.overruled(max(current, lowest), Rule.UP_DELAY, until)
        if step.replicas < min(current, highest):
            until = self._highest.lasts_until(settings.down_delay)
            return step.overruled(min(current, highest), Rule.DOWN_DELAY, until)
        return step
