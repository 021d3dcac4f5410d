"""How long a spare pod stays. One that goes too soon costs a start-up time twice: paid for, and waited for."""

import math

from upswell.scaling.delays import RollingMax

_LEAST_HOLD, _LONGEST_HOLD = 10, 1200
_FADING_HOLDS = 0.4
"""Spare slots fall by a factor of e in this share of a hold."""
_UNDERSHOOT = 0.05
"""In pods. What is held sinks towards so much less than the need, since it would never quite reach the need itself."""


def hold_seconds(startup: float) -> float:
    """Two start-up times, within limits."""
    return min(max(2 * startup, _LEAST_HOLD), _LONGEST_HOLD)


class Hold:
    """Slots that rise with the need at once, and sink towards it ever more slowly.

    Pods far above the need go first, and within one hold. The last spare pod is the likeliest to be wanted again.
    """

    def __init__(self) -> None:
        self._slots = self._floor = self._within_chance = self._at = 0.0
        self._seconds = self._fading = hold_seconds(0)
        self._peaks, self._oldest_peaks = RollingMax[float](), RollingMax[float](bucket=10)

    def record(self, needed: float, *, pod_slots: float, startup: float, now: float) -> float:
        """Returns the slots to keep."""
        self._seconds, self._floor = hold_seconds(startup), needed - _UNDERSHOOT * pod_slots
        self._fading = _FADING_HOLDS * self._seconds
        self._within_chance = needed + 2 * math.sqrt(needed)
        faded = max(needed, self._floor + (self._slots - self._floor) * math.exp(min(0, self._at - now) / self._fading))
        peak = self._peaks.record(needed, seconds=self._seconds, now=now)
        oldest = self._oldest_peaks.record(needed, seconds=_LONGEST_HOLD, now=now)
        self._slots, self._at = min(faded, max(peak, self._within_chance), oldest), now
        return self._slots

    def shift(self, seconds: int) -> None:
        self._at += seconds
        self._peaks.shift(seconds)
        self._oldest_peaks.shift(seconds)

    def sinks_to(self, slots: float) -> float | None:
        """When, if the need stays as it is."""
        if slots <= self._floor:
            return None
        faded = self._at + self._fading_seconds(self._slots, slots)
        lapsed = max(self._at, self._peaks.exceeds_until(max(slots, self._within_chance), self._seconds))
        latest = max(self._at, self._oldest_peaks.exceeds_until(slots, _LONGEST_HOLD))
        return min(faded, latest, lapsed + self._fading_seconds(self._within_chance, slots))

    def _fading_seconds(self, start: float, end: float) -> float:
        return self._fading * math.log(max(1, (start - self._floor) / (end - self._floor)))
